"""The driver's side of an executor, which is the same for all of them.

An executor runs in a child process. So it starts while the driver prepares the text, the driver
never imports Ray or opens a GPU, and whatever hangs can be killed without harm to the caller.
"""

import logging
import os
import queue
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Literal, Self

import psutil

from cas import clock
from cas.controller.policy import POLICY
from cas.errors import CasError, InputError
from cas.files import cache_folder
from cas.machine import FEW_KERNELS
from cas.records.plans import Machine
from cas.records.studies import Hardware
from cas_workers.executors.link import Pool, Setup, kill, receive, send
from cas_workers.jobs import DEVICE_ERROR, Job, Report, TimedJob

Kind = Literal["local", "tune", "train"]

_POLL_SECONDS, _LAST_WORDS_SECONDS = 0.2, 20
_START_SECONDS = 300.0
"""How long a job may wait for a worker."""
_SHORT_SPINS = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "1000"}
"""An exact run cannot give up a thread when a core is taken, so its threads soon sleep. Against
no spins, 1,000 trained bert-tiny 1.9 times as fast on two free cores, and 0.6 times with one taken.
For SmolLM2-135M it was 1.3 and 0.8. With 10,000, a taken core left bert-tiny 0.16."""


@dataclass(slots=True)
class _Running:
    patience_seconds: float
    due: float
    """When its worker counts as hung, unless it shows progress before."""
    beats: int = -1

    @property
    def has_begun(self) -> bool:
        return self.beats >= 0


class Executor:
    """Every job that is submitted gets a last report, whatever happens to its worker.

    `tests/executors` holds each kind to this interface. Only one thread may use it.
    """

    def __init__(
        self,
        kind: Kind,
        hardware: Hardware,
        runner: str = "cas_workers.training.worker:run_job",
        exact: bool = False,
    ) -> None:
        """`runner` names the function that a worker calls with each job.

        `exact` jobs keep all their threads on a busy machine, so those sleep instead of spinning.
        """
        self.kind, self._hardware, self._runner, self._exact = kind, hardware, runner, exact
        self.running: dict[int, _Running] = {}
        self._pool: Pool | None = None
        self._failed_starts = 0
        self._noted: set[tuple[int, str]] = set()
        self._family: set[psutil.Process] = set()
        self._fatal_paths: frozenset[str] = frozenset()

    def __enter__(self) -> Self:
        self._scratch = scratch_folder(shared=self._hardware.ray_address is not None)
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """No worker outlives this, and none is waited for."""
        self._end()
        shutil.rmtree(self._scratch, ignore_errors=True)

    @property
    def pool(self) -> Pool:
        """Waits until it is known."""
        while not self._pool:
            self.poll()
        return self._pool

    @property
    def group(self) -> int:
        """How many workers share each job. Waits for the pool, under any kind."""
        workers = self.pool.workers
        return workers if self.kind == "train" else 1

    @property
    def groups(self) -> Pool:
        """The pool, with a data-parallel group as one worker."""
        return replace(self.pool, workers=self.pool.workers // self.group)

    def submit(self, ticket: int, job: Job) -> None:
        """While fewer are running than the pool has workers."""
        self.running[ticket] = _Running(job.patience_seconds, clock.now() + _START_SECONDS)
        job = replace(job, device=self._hardware.device, fatal_paths=self._fatal_paths)
        send(self._orders, (ticket, job))

    def run(self, job: Job, while_waiting: Callable[[], None] = lambda: None) -> Report:
        """One job, while no other runs, to its last report. If it is lost, it is tried again."""
        return self.run_together([job], while_waiting)[0]

    def run_together(self, jobs: Sequence[Job], while_waiting: Callable[[], None]) -> list[Report]:
        """As `run`, for as many jobs as there are workers, at most."""
        reports = dict.fromkeys(range(len(jobs)), Report(state="waiting"))
        for _ in range(POLICY.attempts):
            for ticket, report in reports.items():
                if report.state == "waiting" and not report.error:
                    job = jobs[ticket]
                    self.submit(ticket, job.renewed() if isinstance(job, TimedJob) else job)
            while self.running:
                while_waiting()
                reports.update(self.poll())
        return list(reports.values())

    def answer(self, job: Job) -> Report:
        """As `run`, for a job that a plan cannot do without: its failure is raised."""
        if (report := self.run(job)).state == "complete":
            return report
        cause = report.error or f"The worker that was to try the base {report.lost}."
        raise (InputError if report.bad_input else CasError)(cause)

    def machine(self) -> Machine:
        """A worker's speeds and memory, measured now."""
        machine = self.answer(Job()).machine
        assert machine
        return machine

    def become(self, kind: Kind) -> None:
        """Give up the workers, which must be idle, for those of another kind."""
        if kind != self.kind:
            self._end()
            self.kind = kind
            self._start()

    def stop_jobs(self) -> None:
        """Ask the running jobs to save themselves and end."""
        self._setup.stop_file.touch()

    @property
    def has_begun(self) -> bool:
        """Whether any running job has reported. Until then its worker may still be starting."""
        return any(job.has_begun for job in self.running.values())

    @property
    def silent_seconds(self) -> float:
        """A running job reports every second, even in the middle of a long step."""
        return clock.now() - self._heard

    def poll(self) -> list[tuple[int, Report]]:
        """The reports that have come, by ticket, after a short wait for the first."""
        reports = []
        with suppress(queue.Empty):
            message = self._inbox.get(timeout=_POLL_SECONDS)
            while message is not None:  # None follows the child's last.
                reports += self._hear(message)
                message = self._inbox.get_nowait()
            self._note_failed_start(not self.has_begun)
            return reports + self._restart(dict.fromkeys(self.running, self._death()))
        return reports + self._watch_clocks()

    def _hear(self, message: object) -> list[tuple[int, Report]]:
        self._heard = clock.now()
        match message:
            case CasError():
                raise message
            case Pool():
                self._pool = message
            case (ticket, Report(state="waiting", lost=str(cause)) as report):
                self._note({*report.notes, (logging.WARNING, f"A worker {cause}. It is replaced.")})
                self._fatal_paths |= report.fatal_paths
                # A follower's report has no ticket, since the group has only one job.
                return self._restart({n: cause for n in self.running if ticket in (n, None)})
            case (int(ticket), Report() as report) if ticket in self.running:
                job = self.running[ticket]
                if report.lost:
                    self._note_failed_start(not job.has_begun)
                    return [self._finish(ticket, Report(state="waiting", lost=self._death()))]
                if not job.has_begun:
                    self._failed_starts = 0
                    self._family |= self._descendants()
                if report.state != "running":
                    return [self._finish(ticket, report)]
                if report.beats != job.beats:
                    job.beats, job.due = report.beats, self._heard + job.patience_seconds
                return [(ticket, report)]
        return []

    def _finish(self, ticket: int, report: Report) -> tuple[int, Report]:
        del self.running[ticket]
        self._note(set(report.notes))
        return ticket, report

    def _note(self, notes: set[tuple[int, str]]) -> None:
        for level, note in notes - self._noted:
            logging.getLogger("cas").log(level, "%s", note)
        self._noted |= notes

    def _death(self) -> str:
        """An error in a destructor aborts the process, and is left only in its log."""
        logs = [self._scratch / "errors", *self._scratch.glob("session_latest/logs/worker-*.err")]
        recent = (log for log in logs if log.stat().st_mtime > time.time() - _LAST_WORDS_SECONDS)
        said = DEVICE_ERROR.findall("\n".join(log.read_text(errors="replace") for log in recent))
        return f"died of {said[-1]}" if said else "died, perhaps for lack of memory"

    def _note_failed_start(self, has_failed: bool) -> None:
        self._failed_starts += has_failed
        if self._failed_starts >= POLICY.attempts * (self._pool.workers if self._pool else 1):
            said = (self._scratch / "errors").read_text(errors="replace").strip().splitlines()
            raise CasError(f"The workers cannot start. {' '.join(said[-1:])}")

    def _watch_clocks(self) -> list[tuple[int, Report]]:
        """A hung worker cannot be ended alone, so the others go on from their snapshots too."""
        overdue = {ticket for ticket, job in self.running.items() if clock.now() > job.due}
        hung = {ticket for ticket in overdue if self.running[ticket].has_begun}
        if hung:
            return self._restart(dict.fromkeys(hung, "hung"))
        if overdue and overdue == self.running.keys():
            raise CasError(
                "No worker has been free for five minutes. Check that the cluster has its nodes "
                "and that nothing else holds them, then `cas resume`."
            )
        return []

    def _restart(self, causes: Mapping[int, str]) -> list[tuple[int, Report]]:
        self._end()
        self._start()
        lost = list(self.running)
        return [self._finish(n, Report(state="waiting", lost=causes.get(n))) for n in lost]

    def _start(self) -> None:
        self._heard, self._inbox = clock.now(), queue.SimpleQueue[object]()
        self._orders, answers = self._spawn()
        receive(answers, self._inbox.put, partial(self._inbox.put, None))
        self._setup = Setup(self._hardware, self._runner, self._scratch, self._pool is not None)
        send(self._orders, self._setup)

    def _spawn(self) -> tuple[IO[bytes], IO[bytes]]:
        """Ctrl-C and a service manager signal every process, but only the driver may act on it."""
        environment = dict(each for each in os.environ.items() if each != FEW_KERNELS)
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        if self._exact and "OMP_WAIT_POLICY" not in environment:
            environment = _SHORT_SPINS | environment
        with _signals_blocked(), (self._scratch / "errors").open("wb") as errors:
            self._child = child = subprocess.Popen(
                [sys.executable, "-P", "-m", f"cas_workers.executors.{self.kind}"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=environment,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        assert child.stdin and child.stdout
        return child.stdin, child.stdout

    def _descendants(self) -> set[psutil.Process]:
        """Remembered, since they could not be found once the child had died."""
        with suppress(psutil.Error):
            if self._child.returncode is None:  # Or its id may be another's by now.
                child = psutil.Process(self._child.pid)
                return {child, *child.children(recursive=True)}
        return set()

    def _end(self) -> None:
        kill(self._family | self._descendants())
        self._family.clear()
        self._child.wait()
        with suppress(OSError):
            self._orders.close()


@contextmanager
def _signals_blocked() -> Iterator[None]:
    """A child inherits this. Windows has no such mask, but a group of its own does the same."""
    with ExitStack() as stack:
        if mask := getattr(signal, "pthread_sigmask", None):
            before = mask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
            stack.callback(mask, signal.SIG_SETMASK, before)
        yield


def scratch_folder(shared: bool) -> Path:
    """A cluster's nodes must all see it. Otherwise it holds sockets, so its path must be short."""
    is_short = len(tempfile.gettempdir()) < 16 or sys.platform == "win32"
    root = Path(tempfile.gettempdir() if is_short else "/tmp")
    root = cache_folder(f"scratch/{socket.gethostname()}") if shared else root
    for old in root.glob("cas-ray-*"):
        with suppress(ValueError):
            if not psutil.pid_exists(int(old.name.split("-")[2])):
                shutil.rmtree(old, ignore_errors=True)
    return Path(tempfile.mkdtemp(prefix=f"cas-ray-{os.getpid()}-", dir=root))
