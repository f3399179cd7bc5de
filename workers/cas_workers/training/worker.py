"""Running jobs in this process, with the base kept loaded from one to the next."""

import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import lru_cache
from logging.handlers import BufferingHandler
from typing import Any

import torch

from cas import clock
from cas.caches import entry
from cas.controller.costs import check_room
from cas.errors import CasError, DamagedFileError, InputError
from cas.machine import keep_heap_for_training, trim_heap
from cas.model.devices import choose_device, is_out_of_memory, memory_bytes
from cas.model.model import Tensors
from cas.pretrained.weights import base_traits, load_weights
from cas.records.trials import TrialState
from cas_workers import jobs
from cas_workers.jobs import DEVICE_ERROR, Job, JobInputs, Report
from cas_workers.training import data_parallel
from cas_workers.training.fast_paths import FATAL
from cas_workers.training.measure import measure, time_machine, untuned
from cas_workers.training.shaping import Shaper
from cas_workers.training.soup import average_runs
from cas_workers.training.teacher import write_shards
from cas_workers.training.threads import ALL_THREADS, Threads
from cas_workers.training.trial import DivergedError, TrialRun
from cas_workers.training.winner import score_winner


def run_job(
    job: Job, listen: Callable[[Report], None], stop: threading.Event | None = None
) -> Report:
    """The job's last report. A failure is reported, so a worker that is sound lives on."""
    began, latest, stop = clock.now(), Report(), stop or threading.Event()
    log, notes = logging.getLogger("cas"), BufferingHandler(sys.maxsize)
    is_exact = isinstance(job, jobs.TrainJob) and job.exact
    threads = Threads(max(1, ALL_THREADS // job.sharing), is_exact)

    def tell(**news: Any) -> None:
        nonlocal latest
        threads.adjust()
        latest = replace(latest, beats=latest.beats + 1, **news)
        listen(latest)

    log.addHandler(notes)
    FATAL.update(job.fatal_paths)
    try:
        last = _work(job, began, tell, stop)
    except Exception as error:
        # A file is no fault of the trial's, which can go on later.
        state: TrialState = "waiting" if isinstance(error, OSError | DamagedFileError) else "failed"
        last = replace(
            latest,
            state=state,
            ending="divergence" if isinstance(error, DivergedError) else "error",
            error=_explain(error),
            bad_input=isinstance(error, InputError),
            notes=((logging.DEBUG, traceback.format_exc()),),
        )
        is_cuda = DEVICE_ERROR.search(_explain(error)) and not isinstance(error, CasError)
        if is_cuda or FATAL - job.fatal_paths or data_parallel.Leader.is_stranded:
            last = replace(Report.of_broken_worker(error, FATAL), notes=last.notes)
    log.removeHandler(notes)
    if not last.lost:
        return_freed_memory()
    logged = ((record.levelno, record.getMessage()) for record in notes.buffer)
    return replace(last, notes=(*logged, *last.notes))


def _work(job: Job, began: float, tell: Callable[..., None], stop: threading.Event) -> Report:
    """`tell` takes fields of the running job's report, or nothing, to show that it is alive."""
    if not isinstance(job, jobs.ModelJob):
        return Report(state="complete", machine=time_machine(_device(job.device)))
    if isinstance(job, jobs.UntunedJob):
        return Report(state="complete", untuned=untuned(job, _device(job.device), tell))
    if isinstance(job, jobs.MeasureJob | jobs.ShapeJob):
        check_room(base_traits(job.inputs.base), memory_bytes(choose_device(job.device)))
    base = set_up(job.inputs, job.device)
    if isinstance(job, jobs.TrainJob):
        with closing(TrialRun(job, base, began, lambda now: tell(progress=now), stop)) as run:
            ending = run.run()
        state: TrialState = "complete" if ending else "waiting"
        return Report(state=state, progress=run.progress, ending=ending)
    if isinstance(job, jobs.AverageJob):
        return Report(state="complete", progress=average_runs(job, base, began, tell))
    if isinstance(job, jobs.ShapeJob):
        return Shaper(job, base, tell).run()
    if isinstance(job, jobs.ScoreJob):
        return Report(state="complete", finished=score_winner(job, base, tell))
    if isinstance(job, jobs.WriteJob):
        write_shards(job, base, tell, stop)
        return Report(state="complete")
    assert isinstance(job, jobs.MeasureJob)
    return Report(state="complete", workload=measure(job.inputs, base, job.blend))


def follow() -> Report:
    """The life of every worker of a data-parallel group but the first, which only an error ends."""
    try:
        while True:
            job = (assignment := data_parallel.hear()).job
            FATAL.update(job.fatal_paths)
            torch.set_num_threads(max(1, ALL_THREADS // job.sharing))
            data_parallel.Replica(assignment, set_up(job.inputs, job.device)).follow()
            return_freed_memory()
    except Exception as error:
        return Report.of_broken_worker(error, FATAL)


def set_up(inputs: JobInputs, device: str) -> Tensors:
    """Make this process ready to train, and return the base's weights on its device."""
    return loaded_base(inputs.base, _device(device))


def _device(asked: str) -> str:
    keep_heap_for_training()
    if (device := choose_device(asked)) == "cuda":
        compiled = entry("compiled", f"torch-{torch.__version__}")
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(compiled))
    return device


loaded_base = lru_cache(maxsize=1)(load_weights)


def _explain(error: Exception) -> str:
    if is_out_of_memory(error):
        return "Out of memory. Freeze more, use an adapter, or choose a smaller base."
    known = isinstance(error, CasError | OSError)
    return str(error) if known else f"{type(error).__name__}: {error}"


def return_freed_memory() -> None:
    """Between jobs, so that one trial's peak does not count against the next."""
    trim_heap()
    torch.cuda.empty_cache()
