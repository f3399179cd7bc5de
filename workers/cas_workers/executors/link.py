"""The child's side of an executor: its link to the driver, and running a job beside it.

Both ends are this package, on private pipes, so messages are pickled. The driver sends a `Setup`,
then each `(ticket, Job)`. The child sends its `Pool`, then each `(ticket, Report)`.
"""

import os
import pickle
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from queue import SimpleQueue
from typing import IO, Any, NamedTuple, NoReturn

import psutil

from cas.controller.budget import Meter, TimeLeft
from cas.errors import CasError, InputError
from cas.machine import has_gpu_driver
from cas.records.studies import Hardware
from cas_workers.jobs import Job, Report

REPORT_SECONDS = 1.0
"""Between two reports of a running job, each of which is written to the database."""

Runner = Callable[[Job, Callable[[Report], None], threading.Event], Report]


class Setup(NamedTuple):
    hardware: Hardware
    runner: str
    scratch: Path
    again: bool = False
    """Whether workers have been lost, so that a cluster may have fewer than were asked for."""

    @property
    def stop_file(self) -> Path:
        """Once it exists, running jobs save themselves and end. Every worker can see it."""
        return self.scratch / "stop"


@dataclass(frozen=True, slots=True, kw_only=True)
class Pool:
    """The workers that a study can use."""

    workers: int
    gpus: bool
    """Whether each reserves a GPU."""
    one_machine: bool = True

    def devices(self, running: int) -> int:
        """How many devices `running` workers are charged as. Without GPUs there is just one."""
        return running if self.gpus else 1

    def sharing(self, running: int) -> int:
        """Among how many a machine's cores are divided while `running` workers run."""
        return running if self.one_machine else 1

    def time_left(self, meter: Meter) -> TimeLeft:
        alone, together = (meter.wall_seconds_left(self.devices(n)) for n in (1, self.workers))
        return TimeLeft(max(1e-3, alone), max(1e-3, together), self.workers)


def local_pool(hardware: Hardware) -> Pool:
    """One worker for each GPU unless fewer are asked for; without GPUs, one."""
    # torch takes seconds to import, so it is asked only where it could find a GPU.
    may_have_one = sys.platform != "linux" or has_gpu_driver()
    if hardware.device == "cuda" or (hardware.device == "auto" and may_have_one):
        from cas.model.devices import count_gpus

        if count := count_gpus(hardware.device):
            return Pool(workers=at_most(hardware, count, "GPUs"), gpus=True)
    return Pool(workers=hardware.workers or 1, gpus=False)


def at_most(hardware: Hardware, most: int, what: str) -> int:
    if (workers := hardware.workers or most) > most:
        raise InputError(f"There are {most} {what} for {workers} workers: use --workers {most}.")
    return workers


def send(pipe: IO[bytes], message: object) -> None:
    with suppress(OSError):  # The other end is gone, which `receive` finds out.
        pipe.write(pickle.dumps(message))
        pipe.flush()


def receive(pipe: IO[bytes], hear: Callable[[Any], None], on_close: Callable[[], None]) -> None:
    """In a thread, until the other end goes."""

    def listen() -> None:
        with pipe, suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                hear(pickle.load(pipe))
        on_close()

    threading.Thread(target=listen, daemon=True).start()


class Link:
    """The driver's jobs arrive in `jobs`, and `send` answers it."""

    def __init__(
        self, orders: IO[bytes], answers: IO[bytes], on_close: Callable[[Setup], None]
    ) -> None:
        self.setup: Setup = pickle.load(orders)
        self.jobs: SimpleQueue[tuple[int, Job]] = SimpleQueue()
        self.send = partial(send, answers)
        receive(orders, self.jobs.put, partial(on_close, self.setup))


class JobThread:
    """A job in a thread, so that the worker can report on it, and be told to stop it."""

    def __init__(self, runner: Runner, job: Job, stop_file: Path) -> None:
        self._report, self._stop, self._stop_file = Report(), threading.Event(), stop_file
        self._thread = threading.Thread(target=self._work, args=(runner, job), daemon=True)
        self._thread.start()

    def _work(self, runner: Runner, job: Job) -> None:
        try:
            self._report = runner(job, partial(setattr, self, "_report"), self._stop)
        except Exception as error:
            self._report = Report.of_broken_worker(error)

    def next_report(self) -> Report:
        """The last one as soon as there is one, or else the latest when one is due."""
        if self._stop_file.exists():
            self._stop.set()
        self._thread.join(REPORT_SECONDS)
        return self._report


def run_in_turn(
    setup: Setup, take: Callable[[], tuple[int, Job]], tell: Callable[[object], None]
) -> NoReturn:
    """The life of a worker that runs one job after another, and tells each one's reports."""
    runner = resolve_name(setup.runner)
    while True:
        ticket, job = take()
        thread, state = JobThread(runner, job, setup.stop_file), "running"
        while state == "running":
            tell((ticket, report := thread.next_report()))
            state = report.state


def run_child(serve: Callable[[Link], None]) -> NoReturn:
    """The `main` of an executor. It ends with its driver, even one that is killed."""
    orders, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    with Path(os.devnull).open("rb+") as nowhere:  # Libraries print, and their processes inherit.
        for stream in (0, 1):
            os.dup2(nowhere.fileno(), stream)
    link = Link(orders, answers, _end_all)
    try:
        serve(link)
    except CasError as error:
        link.send(error)
        threading.Event().wait()
    os._exit(1)


def _end_all(setup: Setup) -> None:
    kill(psutil.Process().children(recursive=True))
    shutil.rmtree(setup.scratch, ignore_errors=True)
    os._exit(0)


def kill(processes: Iterable[psutil.Process]) -> None:
    """Return once none of them can write a file any more."""
    killed, deadline = [], time.monotonic() + 5
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
            killed.append(process)
    for process in killed:
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)
