"""Jobs that behave as they are told to, and need no torch."""

import os
import sys
import time
from dataclasses import dataclass

from cas.records.trials import Progress
from cas_workers.jobs import Job, Report

RUNNER = f"{__name__}:run"


@dataclass(frozen=True, kw_only=True)
class Scripted(Job):
    inputs: None = None
    device: str = "cpu"
    then: str = "complete"
    seconds: float = 0


def run(job, listen, stop):
    """Its last report has the worker's process id as its steps."""
    deadline, beats = time.monotonic() + job.seconds, 0
    while time.monotonic() < deadline and not stop.wait(0.02):
        listen(Report(beats=(beats := beats + 1), progress=Progress(steps=os.getpid())))
    if job.then == "die":
        os._exit(1)
    if job.then == "abort":
        print("terminate called\n  what():  CUDA error: misaligned address", file=sys.stderr)
        os._exit(1)
    if job.then == "raise":
        raise RuntimeError("NCCL error in: utils.cpp\nLast error:\nno shared memory")
    if job.then == "hang":
        time.sleep(1000)
    state = "waiting" if stop.is_set() else "complete"
    return Report(state=state, progress=Progress(steps=os.getpid()), notes=((30, "A note."),))
