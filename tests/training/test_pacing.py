"""A trial's deadline, on a machine whose speed changes."""

from types import SimpleNamespace

import numpy as np
import pytest

from cas import clock
from cas.controller.costs import Reserve
from cas.data.tokens import Tokens
from cas_workers.jobs import Pace
from cas_workers.training import pacing
from tests.controller.world import World, workload


@pytest.mark.parametrize(("slowdowns", "check_seconds"), [((30, 1), 0.5), ((5, 5), 1.5)])
def test_a_stall_in_one_timing_is_not_taken_for_a_slow_machine(
    monkeypatch, slowdowns, check_seconds
):
    plan = World("start", 60, [workload()]).plan
    reserve = Reserve(plan=plan, architectures=(plan.bases[0].start,), budget_seconds=60)
    pace, timings = Pace(token_seconds=1e-4, reserve=reserve), iter(slowdowns)
    monkeypatch.setattr(pacing, "token_seconds", lambda *_: 1e-4 * next(timings))
    job = SimpleNamespace(limit_seconds=30, check_seconds=0.5, pace=pace)
    deadline = pacing.Deadline(job, began=clock.now() - 5)
    deadline.follow(None, Tokens(np.zeros(11), np.array([(10,)], [("words", int)]), "stream"))
    assert deadline.check_seconds == pytest.approx(check_seconds)
