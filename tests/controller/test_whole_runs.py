"""The search where the budget outlasts the text."""

import re
from dataclasses import replace

import pytest

from cas import schemas
from cas.controller.plan import next_leg
from cas.controller.warnings import warnings_of
from cas.records import Best
from tests.controller.world import World, workload

pytestmark = pytest.mark.usefixtures("table")
SMALL = [workload(depth=2, train_tokens=30_000)]


def moves_kept(trials):
    return [t.proposal.move for t in trials if t.verdict.kept and t.proposal.coordinate]


def warnings(world, spent):
    trial = world.best
    figures = {"valid": trial.progress.metrics, "test": trial.progress.metrics}
    best = Best(trial=trial.number, architecture=trial.architecture, **figures)
    return " ".join(warnings_of(world.plan, world.trials, best, spent))


@pytest.mark.parametrize("workers", [1, 4])
def test_moves_are_judged_on_whole_runs_and_the_winner_is_their_average(workers):
    world = World("coordinate", 3600, SMALL, workers)
    world.penalty = lambda architecture: 0.5 * abs(architecture.dropout - 0.4)
    trials = world.play()
    assert {trial.proposal.stage for trial in trials} == {"final", "rerun", "average"}
    assert not any(trial.proposal.inherits for trial in trials)
    assert world.best.architecture.dropout == pytest.approx(0.4, abs=0.051)
    assert world.best.proposal.runs >= 4


def test_only_runs_with_the_same_layers_are_averaged():
    world = World("coordinate", 3600, SMALL, 2)
    world.penalty = lambda architecture: -0.1 * (architecture.head == "mixture")
    for trial in (trials := world.play()):
        members = (trials[number].architecture for number, _ in trial.proposal.averages)
        assert len({(a.head, a.readout, a.rnns, a.frozen) for a in members}) <= 1
    assert (world.best.architecture.head, world.best.proposal.stage) == ("mixture", "average")


@pytest.mark.slow
def test_luck_seldom_passes_for_a_gain_however_many_moves_are_tried():
    tried = kept = 0
    for seed in range(8):
        world = World("coordinate", 3600, SMALL, seed=seed)
        world.block_noise = 0.03
        trials = world.play()
        tried += sum(bool(trial.proposal.coordinate) for trial in trials)
        kept += sum("steps" not in move for move in moves_kept(trials))
    assert tried > 150
    assert kept < 0.04 * tried


@pytest.mark.parametrize("seconds", range(100, 400, 37))
@pytest.mark.parametrize("noise", [0, 0.3])
def test_the_budget_is_spent_or_the_study_says_why_not(seconds, noise):
    world = World("coordinate", seconds, SMALL)
    world.timing_noise = noise
    world.play()
    spent = 1 - (world.seconds_left - world.finish_seconds) / seconds
    assert spent < 1.01
    assert spent >= 0.95 or re.search("no longer improve|another whole", warnings(world, spent))


def test_a_remainder_too_short_for_a_run_is_not_blamed_on_the_average():
    world = World("coordinate", 100, SMALL)
    last = [trial for trial in world.play() if trial.proposal.stage == "rerun"][-1]
    run = last.progress.train_seconds / world.plan.allowance.together_seconds
    assert "another whole run" in warnings(world, 1 - 0.9 * run)
    assert "no longer improve" in warnings(world, 1 - 1.1 * run)


def test_no_move_is_tried_on_a_few_validation_words():
    world = World("coordinate", 3600, [replace(workload(train_tokens=800), valid_words=89)])
    assert not any(trial.proposal.coordinate for trial in world.play())
    assert "only 89 words" in warnings(world, 0.1)


def test_added_budget_goes_straight_on_with_whole_runs():
    world = World("coordinate", 100, SMALL)
    count, before = len(world.play()), world.truth[world.best.number]
    world.seconds_left = 1000
    world.plan = next_leg(world.plan, world.best, count, world.strategy, world.space, world.left())
    assert {trial.proposal.stage for trial in world.play()[count:]} == {"rerun", "average"}
    assert world.truth[world.best.number] < before


def test_moves_that_keep_failing_do_not_end_the_search():
    world = World("coordinate", 3600, SMALL)
    world.penalty = lambda architecture: 0 if architecture == world.plan.bases[0].start else None
    assert sum(trial.state == "failed" for trial in world.play()) > 3
    assert world.best.proposal.runs >= 4


def test_a_warning_quotes_the_tokens_that_the_plan_printed():
    world = World("start", 30, [replace(workload(), scoring_speed=2e9)])
    printed = schemas.Plan.of(world.plan).tokens
    assert printed < world.plan.bases[0].tokens
    (trial,) = world.play()
    short = replace(trial.progress, tokens=9, curve=(replace(trial.progress.curve[-1], tokens=9),))
    world.trials[0] = replace(trial, progress=short)
    assert f"on 9 tokens, where {printed:,} were planned" in warnings(world, 0.99)
