from types import SimpleNamespace

import pytest
import torch

from cas_workers.training import threads


@pytest.fixture
def machine(monkeypatch):
    """Four cores of eight, on a clock that `run` moves. This process always keeps two busy."""
    state = SimpleNamespace(now=0.0, others=0.0, load=0.0)

    def run(seconds):
        state.now += seconds
        state.others += seconds * state.load

    def cpu_times(percpu):
        own = SimpleNamespace(user=(state.others + 2 * state.now) / 4, system=0)
        return 4 * [own] + 4 * [SimpleNamespace(user=state.now, system=0)]

    clock = SimpleNamespace(monotonic=lambda: state.now, process_time=lambda: 2 * state.now)
    monkeypatch.setattr(threads, "time", SimpleNamespace(**vars(clock), sleep=run))
    monkeypatch.setattr(threads.psutil, "cpu_times", cpu_times)
    monkeypatch.setattr(threads.os, "sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)
    state.run, before = run, torch.get_num_threads()
    yield state
    torch.set_num_threads(before)


@pytest.mark.parametrize(("is_fixed", "expected"), [(False, [2, 3, 3, 1, 3]), (True, [3] * 5)])
def test_threads_follow_the_cores_that_others_leave(machine, is_fixed, expected):
    machine.load = 2
    job, counts = threads.Threads(3, is_fixed), [torch.get_num_threads()]
    for machine.load in (0, 1.2, 4, 0.1):
        machine.run(1)
        job.adjust()
        counts.append(torch.get_num_threads())
    assert counts == expected
