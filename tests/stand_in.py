"""Workers that take a trial's time without training, for exercising all that is around it."""

import json
import os
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

from safetensors.numpy import save_file

from cas.controller.search.coordinate import Coordinate
from cas.records.metrics import Metrics
from cas.records.trials import Point, Progress
from cas.values import to_json
from cas_workers.jobs import MeasureJob, Report, ScoreJob
from tests.controller.world import workload

METRICS = Metrics(nats=5000.0, words=1000, tokens=1000, bytes=5000)


def sleep_through(job, listen, stop):
    """Reports the worker's process id as its peak memory, so that tests can tell them apart.

    A short run takes a tenth of a second for each step.
    """
    if isinstance(job, MeasureJob):
        return Report(state="complete", workload=workload(job.inputs.base.name))
    if isinstance(job, ScoreJob):
        return Report(state="complete", finished=replace(job.model, valid=METRICS, test=METRICS))
    seconds = job.schedule.steps / 10 if job.schedule.steps <= 1000 else 0.5
    time.sleep(seconds)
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
    save_file({}, job.checkpoint, {"cas": json.dumps({"progress": to_json(progress)})})
    return Report(state="complete", progress=progress)


@contextmanager
def workers(short_runs, seconds):
    """Within this context a search has so many short runs, then its final run, on stand-ins."""
    from cas.run import study

    def plan_them(_, base, *more, **named):
        return replace(base, short_runs=short_runs, short_steps=round(10 * seconds))

    with (
        patch.object(
            study, "Executor", partial(study.Executor, runner=f"{__name__}:sleep_through")
        ),
        patch.object(Coordinate, "with_short_runs", plan_them),
        patch.object(Coordinate, "after_final_run", return_value=[]),
    ):
        yield
