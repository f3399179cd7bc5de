"""Workers that take a trial's time without training, for exercising all that is around it."""

import os
import time
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

from safetensors.numpy import save_file

from cas.controller.strategies import coordinate
from cas.metrics import Metrics
from cas.store.trial import Point, Progress
from cas_workers.training.jobs import Report, ScoreJob
from cas_workers.tune import searcher
from cas_workers.tune.trainable import Worker

METRICS = Metrics(nats=5000.0, words=1000, tokens=1000, bytes=5000)


def sleep_through(job, listen):
    """Reports the worker's process id as its peak memory, so that tests can tell them apart."""
    if isinstance(job, ScoreJob):
        return Report(state="complete", valid=METRICS, test=METRICS)
    seconds = job.schedule.seconds or 0.5
    time.sleep(seconds)
    save_file({}, job.checkpoint)
    point = Point(tokens=1000, train_seconds=seconds, nats_per_word=5, blocks=(5, 5))
    progress = Progress(
        steps=1,
        tokens=1000,
        train_seconds=seconds,
        device_seconds=seconds,
        peak_memory_bytes=os.getpid(),
        curve=(point,),
        metrics=METRICS,
    )
    return Report(state="complete", progress=progress)


class Sleeper(Worker):
    def runner(self):
        return sleep_through


class OneOfThree(Worker):
    """Holds its first job until three workers have one, however slowly they start."""

    def runner(self):
        def run(job, listen):
            folder = job.checkpoint.parent
            (folder / f"{os.getpid()}.arrived").touch()
            while len([*folder.glob("*.arrived")]) < 3:
                listen(Report(beats=time.monotonic_ns()))
                time.sleep(0.1)
            return sleep_through(job, listen)

        return run


@contextmanager
def workers(shape, worker=Sleeper):
    """Within this context a search has the rounds of `shape`, then a final trial, on stand-ins."""
    with (
        patch.object(searcher, "run_on_tune", partial(searcher.run_on_tune, worker=worker)),
        patch.object(coordinate.Coordinate, "shape", return_value=shape),
        patch.object(coordinate, "_reruns", return_value=[]),
    ):
        yield
