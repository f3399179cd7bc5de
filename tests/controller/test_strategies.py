"""What every strategy promises, in searches that are played out against a made-up curve."""

from dataclasses import replace
from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cas.controller.search.strategies import STRATEGIES
from cas.records.trials import Schedule
from cas_spaces.coordinates.rnn import RnnSpace
from cas_spaces.space import Space
from tests.controller.world import World, workload

every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)
LARGE_TEXT = workload(train_tokens=50_000_000)


def finals(trials):
    return [trial for trial in trials if trial.proposal.stage == "final"]


@every_strategy
@settings(max_examples=12)
@given(
    seconds=st.integers(30, 20_000),
    workers=st.integers(1, 4),
    depth=st.integers(1, 12),
    by_device=st.booleans(),
)
@pytest.mark.quick_for("coordinate", "paper", "start")
def test_a_search_ends_in_time_with_a_model_and_one_winner_a_round(
    strategy, seconds, workers, depth, by_device
):
    world = World(strategy, seconds, [workload(depth=depth)], workers, by_device=by_device)
    trials = world.play()
    assert world.best is not None
    assert world.seconds_left > 0.8 * world.evaluation_seconds
    assert len(finals(trials)) <= 1
    for _, group in groupby(trials, lambda trial: trial.proposal.round):
        assert sum(trial.is_kept for trial in group) <= 1


@every_strategy
@pytest.mark.parametrize(("seconds", "steps"), [(3000, None), (10**5, None), (10**6, 20)])
@pytest.mark.quick_for("coordinate", "paper")
def test_a_move_starts_from_the_base_and_is_as_long_as_its_control(strategy, seconds, steps):
    world = World(strategy, seconds, [workload(train_tokens=300_000)], steps=steps)
    for trial in (trials := world.play()):
        assert not trial.proposal.inherits
        if trial.proposal.coordinate:
            assert trial.progress.steps == trials[trial.proposal.control].progress.steps


@every_strategy
def test_with_steps_the_winner_trains_as_long_as_the_controls(strategy):
    (control,) = World("start", 10**6, steps=20).play()
    world = World(strategy, 10**6, steps=20)
    world.play()
    assert world.best.tokens_trained == control.tokens_trained
    assert world.best.proposal.schedule == control.proposal.schedule


@every_strategy
def test_with_steps_the_seed_fixes_the_search_whatever_the_speed(strategy):
    def proposals(speed, seed):
        world = World(strategy, 10**6, [workload(speed=speed)], steps=20, seed=seed)
        return [trial.proposal for trial in world.play()]

    assert proposals(4e10, 1) == proposals(1e9, 1)
    assert (proposals(4e10, 1) == proposals(4e10, 2)) == (strategy in ("none", "start"))


@every_strategy
@pytest.mark.parametrize("steps", [None, 20])
def test_a_search_in_which_all_fails_gives_up_early(strategy, steps):
    world = World(strategy, 3600, steps=steps)
    world.penalty = lambda architecture: None
    assert len({trial.proposal.round for trial in world.play()}) == 3
    assert world.best is None


@every_strategy
def test_a_start_that_diverges_is_tried_again_at_a_lower_rate(strategy):
    world = World(strategy, 600)
    planned = world.plan.bases[0].start.learning_rate
    world.penalty = lambda architecture: None if architecture.learning_rate >= planned else 0
    world.play()
    assert world.best.architecture.learning_rate < planned


def test_a_smaller_model_that_diverges_does_not_take_the_final_run():
    world, (smaller,) = World("start", 600), World("start", 60, [workload("less")]).plan.bases
    world.plan = replace(world.plan, smaller=(replace(smaller, schedule=Schedule(steps=8)),))
    world.penalty = lambda architecture: None if architecture.base == "less" else 0
    front, final = world.play()
    assert (front.proposal.stage, front.ending) == ("front", "divergence")
    assert final.architecture == world.plan.bases[0].start


def test_a_start_that_diverges_moves_to_a_lower_rate_of_the_spaces():
    world = World("none", 600, space=Space(learning_rates=(1e-6, 2e-3)))
    world.penalty = lambda architecture: None if architecture.learning_rate > 1e-3 else 0
    assert [trial.architecture.learning_rate for trial in world.play()] == [2e-3, 1e-6]


@every_strategy
@pytest.mark.parametrize("seed", range(3))
def test_the_final_run_never_takes_the_rate_of_a_candidate_that_diverged(strategy, seed):
    world = World(strategy, 10**6, space=Space(learning_rates=(0.001, 3.0)), seed=seed, steps=20)
    world.penalty = lambda architecture: None if architecture.learning_rate > 1 else 0
    (final,) = finals(world.play())
    assert (final.state, final.architecture.learning_rate) == ("complete", 0.001)


@pytest.mark.parametrize("strategy", ["coordinate", "paper", "random"])
def test_after_three_failed_rounds_the_incumbent_gets_its_final_run(strategy):
    world = World(strategy, 3600, steps=50)
    world.penalty = lambda architecture: None if 1 <= len(world.trials) <= 3 else 0
    first, *_, final = world.play()
    assert (final.state, final.number, final.architecture) == ("complete", 4, first.architecture)


@pytest.mark.parametrize("strategy", ["coordinate", "start"])
def test_a_final_run_that_diverges_late_goes_on_at_a_lower_rate(strategy):
    world = World(strategy, 60, [LARGE_TEXT])
    last = world.play()[-1]
    world.trials[-1] = replace(last, ending="divergence", error="In any words")
    world.seconds_left = 600
    (again,) = world.propose()
    assert (again.stage, again.parent, again.inherits) == ("final", last.number, True)
    assert again.architecture.learning_rate < last.architecture.learning_rate


@every_strategy
def test_bases_race_for_equal_time_and_the_better_goes_on(strategy):
    world = World(strategy, 1200, [workload("one"), workload("other", depth=8)])
    world.penalty = lambda architecture: 0.5 * (architecture.base == "one")
    one, other, *later = world.play()
    assert one.progress.train_seconds == pytest.approx(other.progress.train_seconds, rel=0.05)
    assert {trial.architecture.base for trial in later} == {"other"}


@pytest.mark.parametrize("strategy", ["coordinate", "paper", "random", "tpe"])
def test_no_candidate_is_tried_twice(strategy):
    one = {"heads": ("pretrained",), "readouts": ("shift",), "rnn": RnnSpace(most=0)}
    space = Space(**one, dropouts=(0,), learning_rates=(1e-3,), l2sp_scales=(1,))
    trials = World(strategy, 10**6, [workload(depth=2)], space=space, steps=20).play()
    tried = [trial.architecture for trial in trials if trial.proposal.is_short]
    assert 4 <= len(tried) == len(set(tried))


@pytest.mark.parametrize("strategy", ["coordinate", "random", "tpe"])
def test_the_space_bounds_every_trial(strategy):
    space = Space(
        heads=("mixture",), readouts=("query",), learning_rates=(1e-3, 10), dropouts=(0.2,)
    )
    for trial in World(strategy, 10**6, space=space, steps=20).play():
        a = trial.architecture
        assert (a.head, a.readout, a.dropout) == ("mixture", "query", 0.2)
        assert a.learning_rate in (1e-3, 10)


@every_strategy
def test_no_strategy_chooses_on_a_few_validation_words(strategy):
    world = World(strategy, 3600, [replace(workload(train_tokens=800), valid_words=89)])
    assert len({trial.architecture for trial in world.play()}) == 1


def test_the_paper_strategy_uses_plain_lstms():
    rnns = (rnn for trial in World("paper", 1800).play() for rnn in trial.architecture.rnns)
    assert {(rnn.kind, rnn.residual) for rnn in rnns} == {("lstm", False)}


def test_no_search_is_one_plain_trial():
    (trial,) = World("none", 3600, [workload(depth=12, width=768)]).play()
    architecture = trial.architecture
    assert (architecture.readout, architecture.frozen, architecture.rnns) == ("shift", set(), ())


@pytest.mark.parametrize("strategy", ["coordinate", "start"])
def test_a_base_too_large_to_train_in_full_gets_an_adapter_and_keeps_it(strategy):
    large = workload(depth=32, width=2048, train_tokens=50_000, speed=5e13)
    trials = World(strategy, 3600, [replace(large, device_memory_bytes=16 * 10**9)]).play()
    assert all(trial.architecture.adapter for trial in trials)


def test_added_budget_goes_on_from_the_best_weights_at_a_rate_that_suits_it():
    world = World("coordinate", 80, [LARGE_TEXT])
    (first,) = world.play()
    (more,) = world.add_budget(2000)
    assert (more.proposal.parent, more.proposal.inherits) == (0, True)
    assert more.architecture.learning_rate > first.architecture.learning_rate
    assert world.best == more


def test_a_failed_study_that_is_resumed_gets_its_final_run():
    world = World("coordinate", 3600, [LARGE_TEXT], workers=4)
    world.penalty = lambda architecture: None
    world.play()
    world.penalty = lambda architecture: 0
    assert world.add_budget(3600)[-1].proposal.stage == "final"


def test_start_does_not_repeat_its_run_on_a_text_that_is_used_up():
    world = World("start", 600, [workload(train_tokens=30_000)])
    world.play()
    assert world.add_budget(600) == []
