"""When the plan takes a teacher, and the course of a search that has one."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cas.controller.costs import cost
from cas.controller.planning.bases import CANDIDATES
from cas.controller.planning.teaching import with_teacher
from cas.controller.policy import POLICY
from cas.controller.reporting.gains import steps_to
from cas.controller.reporting.outline import outline
from cas.errors import InputError
from cas.records.plans import Machine
from cas.records.studies import Best
from cas.records.trials import Trial
from cas.schemas.plans import Plan
from tests.controller.world import World, workload

CPU = Machine(training_speed=4e11, scoring_speed=1e11, memory_bytes=2 * 10**10, gpu=False)
SMALL_TEXT = workload(train_tokens=20_000)


class Taught(World):
    teacher_gain = 0.2

    def __init__(self, seconds, text=SMALL_TEXT, strategy="coordinate", machine=CPU, **more):
        super().__init__(strategy, seconds, [text], machine=machine, **more)

    def nats(self, proposal, tokens, number):
        return super().nats(proposal, tokens, number) - self.teacher_gain * proposal.taught

    def account(self):
        best = self.best
        record = Best(
            trial=best.number, architecture=best.architecture, valid=best.progress.metrics
        )
        return {step.cause: step for step in steps_to(record, self.trials)[::-1]}


@pytest.mark.parametrize(
    "world",
    [
        pytest.param(lambda: Taught(100), id="a short budget"),
        pytest.param(lambda: Taught(1200, workload()), id="more text than time"),
        pytest.param(lambda: Taught(1200, steps=10), id="steps"),
        pytest.param(lambda: Taught(1200, workload(train_tokens=3000)), id="no way to judge"),
        pytest.param(lambda: Taught(10**5, workload(width=32, train_tokens=20_000)), id="a toy"),
        pytest.param(lambda: Taught(1200, machine=CPU._replace(training_speed=1e10)), id="slow"),
        pytest.param(lambda: Taught(1200, machine=CPU._replace(memory_bytes=10**8)), id="no room"),
    ],
)
def test_auto_takes_none_where_more_runs_are_the_better_use(world):
    assert world().plan.teaching is None


def test_a_larger_budget_buys_a_larger_teacher_and_the_plan_names_its_download():
    small, large = Taught(900).plan, Taught(20_000).plan
    assert small.teaching.name == "HuggingFaceTB/SmolLM2-135M"
    assert large.teaching.teacher.traits.parameters > 2 * small.teaching.teacher.traits.parameters
    assert "SmolLM2-135M, a download of 272 MB," in outline(small, small.bases[0])


def test_the_teacher_has_no_dropout_in_its_second_epoch():
    teacher = Taught(20_000).plan.teaching.teacher
    assert teacher.tokens > 1.5 * SMALL_TEXT.train_tokens
    assert teacher.start.dropout == 0


def test_the_disk_estimate_has_room_for_the_teachers_weights():
    plan = Taught(900).plan
    added = Plan.of(plan).disk_bytes - Plan.of(replace(plan, teaching=None)).disk_bytes
    assert added > 4 * cost(plan.teaching.teacher).trainable_parameters > 0


@settings(max_examples=15)
@given(st.integers(400, 30_000), st.sampled_from([1, 3]), st.sampled_from([0.2, -0.2]))
def test_the_budget_holds_and_runs_with_and_without_its_text_stay_apart(seconds, workers, gain):
    world = Taught(seconds, workers=workers)
    world.teacher_gain = gain
    trials = world.play()
    (first,) = [trial for trial in trials if trial.proposal.coordinate == "teacher"]
    assert world.seconds_left >= 0 and first.is_kept == world.best.proposal.taught == (gain > 0)
    assert not trials[first.proposal.control].proposal.taught
    for trial in trials[first.number + 1 :]:
        members = [trials[number] for number, _ in trial.proposal.averages]
        assert all(each.proposal.taught == (gain > 0) for each in (trial, *members))
    assert ("teacher" in world.account()) == (gain > 0)


def test_the_account_credits_moves_and_the_teacher_apart():
    world = Taught(3000)
    world.penalty = lambda architecture: -0.1 * (architecture.l2sp != 1)
    trials, account = world.play(), world.account()
    (first,) = [trial for trial in trials if trial.proposal.coordinate == "teacher"]
    control = trials[first.proposal.control]
    assert control.architecture == first.architecture and control.number > 0
    assert account["moves"].word_perplexity == control.word_perplexity
    assert account["teacher"].gain == 1 - first.word_perplexity / control.word_perplexity


def test_where_time_is_the_limit_a_named_teacher_gets_a_control_of_equal_length():
    world, named = Taught(1200, workload(), "start"), next(c for c in CANDIDATES if c.decoder)
    world.plan = with_teacher(world.plan, named.traits, CPU, world.left)
    with pytest.raises(InputError, match="too small for"):
        with_teacher(
            world.plan, CANDIDATES[-1].traits, CPU._replace(training_speed=1e9), world.left
        )
    control, taught = world.play()
    assert taught.proposal.schedule == control.proposal.schedule
    assert taught.progress.steps == pytest.approx(control.progress.steps, rel=0.02)
    assert control.progress.train_seconds <= POLICY.control_share * 1200


def test_added_budget_buys_the_taught_run_that_there_was_no_time_for():
    world = Taught(900, strategy="start")
    _, taught = world.play()
    world.trials[1] = Trial(number=1, state="pruned", proposal=taught.proposal, seed=0)
    world.checkpoints = frozenset({0})
    assert world.propose() == []
    (again,) = world.add_budget(900)
    assert again.proposal.taught and world.best == again


def test_training_that_goes_on_from_the_taught_run_does_not_take_the_teachers_credit():
    world, named = Taught(1200, workload(), "start"), next(c for c in CANDIDATES if c.decoder)
    world.plan = with_teacher(world.plan, named.traits, CPU, world.left)
    control, taught = world.play()
    assert world.add_budget(1200) == [world.best]
    gain = world.account()["teacher"].gain
    assert gain == 1 - taught.word_perplexity / control.word_perplexity
