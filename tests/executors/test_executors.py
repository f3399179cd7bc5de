"""What every executor promises the driver."""

import os
import signal
import subprocess
import sys
from typing import get_args

import psutil
import pytest

from cas.errors import CasError, InputError
from cas.records.studies import Hardware
from cas_workers.executors.interface import Executor, Kind
from tests.executors.scripted import RUNNER, Scripted
from tests.faults.scene import is_alive
from tests.service.servers import until

CPU = Hardware(device="cpu")


@pytest.fixture(scope="module", params=get_args(Kind))
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def executor(kind):
    with Executor(kind, CPU, RUNNER) as started:
        yield started


def next_report(executor):
    return until(executor.poll)[-1][1]


def begin(executor, job):
    """Returns once the job is at work."""
    executor.submit(7, job)
    until(lambda: next_report(executor).beats > 0)


def last_report(executor):
    return until(lambda: (report := next_report(executor)).state != "running" and report)


def test_one_worker_runs_job_after_job_in_a_process_of_its_own(executor, caplog):
    reports = [executor.run(Scripted()) for _ in range(3)]
    (worker,) = {report.progress.steps for report in reports}
    assert worker != os.getpid()
    assert {report.state for report in reports} == {"complete"}
    assert (executor.pool.workers, executor.pool.gpus) == (1, False)
    assert caplog.messages == ["A note."]


@pytest.mark.quick_for("local", "tune")
@pytest.mark.slow
def test_a_job_that_shows_progress_may_outlast_its_patience(executor):
    begin(executor, Scripted(seconds=5, patience_seconds=3.5))
    assert executor.running
    assert last_report(executor).state == "complete"


@pytest.mark.quick_for("local", "tune")
def test_signals_for_the_driver_leave_a_job_alone(executor):
    begin(executor, Scripted(seconds=2.5))
    for process in executor._descendants():
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGTERM)
    assert last_report(executor).state == "complete"


@pytest.mark.parametrize(("fate", "cause"), [("die", "died"), ("hang", "hung")])
@pytest.mark.quick_for("local", "tune")
def test_a_lost_worker_is_reported_and_replaced(executor, fate, cause):
    executor.submit(
        7, Scripted(then=fate, seconds=1.5, patience_seconds=2 if fate == "hang" else 100)
    )
    report = last_report(executor)
    assert (report.state, cause in report.lost) == ("waiting", True)
    assert executor.run(Scripted()).state == "complete"


@pytest.mark.parametrize(
    ("fate", "words"), [("raise", "no shared memory"), ("abort", "CUDA error: misaligned address")]
)
@pytest.mark.quick_for("local")
def test_a_broken_worker_is_replaced_and_its_own_words_are_kept(executor, fate, words):
    worker = executor.run(Scripted()).progress.steps
    executor.submit(7, Scripted(then=fate, seconds=1.5))
    report = last_report(executor)
    assert (report.state, words in report.lost) == ("waiting", True)
    assert executor.run(Scripted()).progress.steps not in (0, worker)


@pytest.mark.quick_for("local")
def test_a_frozen_executor_is_replaced(executor):
    begin(executor, Scripted(seconds=1000, patience_seconds=2))
    frozen = executor._descendants()
    for process in frozen:
        process.suspend()
    assert last_report(executor).lost == "hung"
    assert not any(map(is_alive, frozen))
    assert executor.run(Scripted()).state == "complete"


def test_a_job_is_stopped_and_then_nothing_is_left(executor):
    begin(executor, Scripted(seconds=1000))
    executor.stop_jobs()
    report, family = last_report(executor), executor._descendants()
    assert (report.state, report.lost) == ("waiting", None)
    executor.close()
    assert family and not any(map(is_alive, family))
    assert not executor._scratch.exists()


KILLED_DRIVER = f"""
import sys, time
from cas.records.studies import Hardware
from cas_workers.executors.interface import Executor
from tests.executors.scripted import Scripted
with Executor(sys.argv[1], Hardware(device="cpu"), {RUNNER!r}) as executor:
    print(executor.run(Scripted()).state, executor._scratch, flush=True)
    time.sleep(1000)
"""


@pytest.mark.quick_for("local", "tune")
def test_it_needs_no_home_and_ends_with_a_killed_driver(kind):
    command, homeless = [sys.executable, "-c", KILLED_DRIVER, kind], {"HOME": "/dev/null/home"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | homeless
    ) as driver:
        said = driver.stdout.readline().split()
        family = psutil.Process(driver.pid).children(recursive=True)
        driver.kill()
    assert said[0] == "complete"
    until(lambda: not any(map(is_alive, family)), 30)
    assert not os.path.exists(said[1])  # noqa: PTH110


def test_bad_hardware_is_refused_as_input(kind):
    hardware = Hardware(device="cuda", workers=1000)
    with Executor(kind, hardware, RUNNER) as executor, pytest.raises(InputError, match="use --"):
        executor.run(Scripted())


@pytest.mark.parametrize("kind", ["local", "tune"])
@pytest.mark.quick_for("local")
def test_workers_that_cannot_start_say_why(kind):
    with (
        Executor(kind, CPU, "no_such_module:run") as executor,
        pytest.raises(CasError, match="no_such_module"),
    ):
        executor.run(Scripted())
