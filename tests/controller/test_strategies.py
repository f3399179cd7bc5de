from dataclasses import replace
from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.simulation import point, progress
from cas.controller.costs import cost
from cas.controller.plan import check_affordable, is_extended, is_outgrown, next_leg, retimed
from cas.controller.priors import Belief, Priors
from cas.controller.strategies import STRATEGIES
from cas.controller.verdicts import judge
from cas.errors import InputError
from cas.records import OFF_PACE
from cas_spaces.coordinates.rnn import RnnSpace
from cas_spaces.space import Space
from tests.controller.world import World, workload

pytestmark = pytest.mark.usefixtures("table")
every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)
LARGE_TEXT = workload(train_tokens=50_000_000)


@pytest.fixture
def promising(monkeypatch):
    """Priors so unsure of every move that it is worth a round."""
    monkeypatch.setattr(Priors, "gain", lambda self, kind: Belief(-0.01, 0.5))


def rounds(trials, stage):
    chosen = (trial for trial in trials if trial.proposal.stage == stage)
    return [list(group) for _, group in groupby(chosen, lambda trial: trial.proposal.round)]


@every_strategy
@settings(max_examples=12)
@given(seconds=st.integers(30, 20_000), workers=st.integers(1, 4), depth=st.integers(1, 12))
@pytest.mark.quick_for("coordinate", "paper", "start")
def test_a_search_ends_with_a_model_and_one_winner_a_round(strategy, seconds, workers, depth):
    world = World(strategy, seconds, [workload(depth=depth)], workers)
    trials = world.play()
    assert world.best is not None
    assert [t.proposal.stage for t in trials].count("final") == 1
    for _, group in groupby(trials, lambda trial: trial.proposal.round):
        assert sum(trial.verdict.kept for trial in group) <= 1


@every_strategy
def test_with_steps_the_seed_fixes_the_search_whatever_the_speed(strategy):
    def proposals(speed, seed):
        world = World(strategy, 10**6, [workload(speed=speed)], steps=20, seed=seed)
        return [trial.proposal for trial in world.play()]

    assert proposals(4e10, 1) == proposals(1e9, 1)
    assert (proposals(4e10, 1) == proposals(4e10, 2)) == (strategy in ("none", "start"))


@every_strategy
def test_a_search_in_which_all_fails_gives_up_early(strategy):
    world = World(strategy, 3600)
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


@every_strategy
def test_bases_race_and_the_better_goes_on(strategy):
    world = World(strategy, 1200, [workload("one"), workload("other")])
    world.penalty = lambda architecture: 0.3 * (architecture.base == "one")
    bases = [trial.architecture.base for trial in world.play()]
    assert bases[:2] == ["one", "other"]
    assert set(bases[2:]) == {"other"}


def test_each_round_has_a_control_and_all_inherit_the_same_weights_and_steps(promising):
    found = rounds(World("coordinate", 1800, [LARGE_TEXT]).play(), "round")
    assert len({group[0].proposal.coordinate for group in found}) == len(found) > 1
    for control, *others in found:
        assert control.proposal.move == "control"
        for trial in others:
            assert (trial.proposal.control, trial.proposal.inherits) == (control.number, True)
            assert trial.proposal.parent == control.proposal.parent
            assert trial.proposal.schedule == control.proposal.schedule
            assert trial.progress.tokens == control.progress.tokens


@pytest.mark.parametrize("seconds", range(200, 500, 20))
def test_a_slow_base_is_promised_only_the_rounds_that_it_gets(seconds, promising):
    world = World("coordinate", seconds, [workload(depth=6, width=768, train_tokens=250_000)])
    base = world.plan.bases[0]
    trials, promised = world.play(), base.rounds.later
    assert len(rounds(trials, "round")) == len(promised)
    assert bool(rounds(trials, "warm-up")) == bool(promised)


def test_readout_and_head_are_decided_first_from_pretrained_weights():
    world = World("coordinate", 10**6, steps=20)
    world.penalty = lambda a: -0.2 * (a.head == "mixture") - 0.2 * (a.readout == "shift")
    trials = world.play()
    openings = [trial for group in rounds(trials, "opening") for trial in group]
    assert openings == trials[: len(openings)]
    assert not any(trial.proposal.inherits for trial in openings)
    assert (world.best.architecture.head, world.best.architecture.readout) == ("mixture", "shift")


def test_a_helpful_move_is_kept_and_noise_seldom_is():
    lucky = []
    for seed in range(10):
        world = World("coordinate", 10**6, steps=20, seed=seed)
        world.penalty = lambda architecture: -0.05 * architecture.frozen_embeddings
        moves = [trial for trial in world.play() if trial.proposal.control is not None]
        assert world.best.architecture.frozen_embeddings
        lucky += (trial.verdict.kept for trial in moves if trial.proposal.coordinate != "freeze")
    assert sum(lucky) < 0.05 * len(lucky)


@pytest.mark.parametrize("workers", [1, 4, 8])
def test_losers_take_their_planned_share_of_gpu_hours(promising, workers):
    large = workload(depth=12, width=768, train_tokens=10**10, speed=5e13, gpu=True)
    world = World("coordinate", 4 * 3600, [large], workers, by_device=True)
    lost = sum(world.spending[t.number] for t in world.play() if not t.verdict.kept)
    assert 0 < lost < 0.15 * 4 * 3600


@pytest.mark.parametrize("strategy", ["paper", "random", "tpe"])
def test_no_candidate_is_tried_twice(strategy):
    one = {"heads": ("pretrained",), "readouts": ("shift",), "rnn": RnnSpace(most=0)}
    space = Space(**one, dropouts=(0,), learning_rates=(1e-3,), l2sp_scales=(1,))
    trials = World(strategy, 600, [workload(depth=2)], space=space).play()
    tried = [trial.architecture for trial in trials if trial.proposal.stage == "round"]
    assert 4 <= len(tried) == len(set(tried))


def test_a_plan_is_outgrown_by_much_more_budget_and_not_by_a_little():
    world = World("coordinate", 80)
    grown = (replace(world.left(), alone_seconds=seconds) for seconds in (100, 7200))
    assert [is_outgrown(world.plan, left) for left in grown] == [False, True]


def test_rounds_fill_all_workers(promising):
    found = rounds(World("coordinate", 1800, [LARGE_TEXT], workers=4).play(), "round")
    assert found
    assert all(len(group) % 4 == 0 for group in found)


def test_the_paper_strategy_never_inherits_and_uses_plain_lstms():
    candidates = [t for group in rounds(World("paper", 1800).play(), "round") for t in group]
    assert not any(trial.proposal.inherits for trial in candidates)
    assert {(r.kind, r.residual) for t in candidates for r in t.architecture.rnns} == {
        ("lstm", False)
    }


def test_no_search_is_one_plain_trial():
    (trial,) = World("none", 3600, [workload(depth=12, width=768)]).play()
    architecture = trial.architecture
    assert (architecture.readout, architecture.frozen, architecture.rnns) == ("shift", set(), ())


@pytest.mark.parametrize("strategy", ["coordinate", "random", "tpe"])
def test_the_space_bounds_every_trial(strategy):
    space = Space(
        heads=("mixture",), readouts=("query",), learning_rates=(1e-3, 10), dropouts=(0.2,)
    )
    for trial in World(strategy, 3600, space=space).play():
        a = trial.architecture
        assert (a.head, a.readout, a.dropout) == ("mixture", "query", 0.2)
        assert a.learning_rate in (1e-3, 10)


def test_added_budget_goes_on_from_the_best_weights():
    world = World("coordinate", 300)
    count, best = len(world.play()), world.best
    world.seconds_left = 300
    world.plan = next_leg(world.plan, best, count, world.strategy, world.space, world.left())
    first = world.play()[count].proposal
    assert (first.parent, first.inherits) == (best.number, True)
    assert world.best.word_perplexity < best.word_perplexity


def test_a_budget_that_is_too_small_says_what_is_needed():
    large = workload("large", depth=24, width=1024, speed=1e11)
    with pytest.raises(InputError, match=r"too small .* Give at least [\d.]+(s|min)"):
        check_affordable(World("coordinate", 20, [large]).plan, 20)
    check_affordable(World("coordinate", 900, [large]).plan, 900)


@pytest.mark.parametrize("seconds", [40, 600])
def test_start_gives_the_whole_budget_to_what_coordinate_starts_from(seconds):
    (trial,) = World("start", seconds).play()
    assert trial.architecture == World("coordinate", seconds).plan.bases[0].start


@every_strategy
@pytest.mark.parametrize("seed", range(6))
def test_final_training_never_takes_the_rate_of_a_candidate_that_diverged(strategy, seed):
    world = World(strategy, 600, space=Space(learning_rates=(0.001, 3.0)), seed=seed)
    world.penalty = lambda architecture: None if architecture.learning_rate > 1 else 0
    (final,) = (trial for trial in world.play() if trial.proposal.stage == "final")
    assert (final.state, final.architecture.learning_rate) == ("complete", 0.001)


def test_a_start_that_diverges_moves_to_a_lower_rate_of_the_spaces():
    world = World("none", 600, space=Space(learning_rates=(1e-6, 2e-3)))
    world.penalty = lambda architecture: None if architecture.learning_rate > 1e-3 else 0
    assert [trial.architecture.learning_rate for trial in world.play()] == [2e-3, 1e-6]


@pytest.mark.parametrize("strategy", ["coordinate", "paper", "random"])
def test_after_three_failed_rounds_the_best_trains_on(strategy):
    world = World(strategy, 3600, steps=50)

    def penalty(architecture):
        judged = {trial.proposal.round for trial in world.trials if trial.verdict}
        return None if len(judged) in (1, 2, 3) else 0

    world.penalty = penalty
    (final,) = (trial for trial in world.play() if trial.proposal.stage == "final")
    assert (final.state, final.proposal.round) == ("complete", 4)
    assert final.proposal.inherits


@pytest.mark.parametrize("strategy", ["coordinate", "start"])
@pytest.mark.quick_for("start")
def test_a_base_too_large_to_train_in_full_gets_an_adapter_and_keeps_it(strategy):
    large = workload(depth=32, width=2048, train_tokens=50_000, speed=5e13)
    trials = World(strategy, 3600, [replace(large, device_memory_bytes=16 * 10**9)]).play()
    assert all(trial.architecture.adapter for trial in trials)


def more_budget(world, seconds):
    """The trials that it buys."""
    count, world.seconds_left = len(world.trials), seconds
    world.plan = next_leg(world.plan, world.best, count, world.strategy, world.space, world.left())
    return world.play()[count:]


def test_a_slight_rise_at_the_last_check_is_not_overfitting():
    world = World("coordinate", 80, [LARGE_TEXT])
    last = world.play()[-1]
    risen = replace(
        last.progress.curve[-1], nats_per_word=last.progress.curve[-1].nats_per_word + 1e-4
    )
    world.trials[-1] = replace(
        last, progress=replace(last.progress, curve=(*last.progress.curve, risen))
    )
    first = more_budget(world, 2000)[0]
    assert first.proposal.inherits
    assert first.architecture.learning_rate > last.architecture.learning_rate


def test_a_failed_study_that_is_resumed_gets_final_training(promising):
    world = World("coordinate", 3600, [LARGE_TEXT], workers=4)
    world.penalty = lambda architecture: None
    world.play()
    world.penalty = lambda architecture: 0
    assert more_budget(world, 3600)[-1].proposal.stage == "final"


@pytest.mark.parametrize("strategy", ["coordinate", "start"])
def test_final_training_that_diverges_late_goes_on_at_a_lower_rate(strategy):
    world = World(strategy, 60, [LARGE_TEXT])
    last = world.play()[-1]
    world.trials[-1], world.seconds_left = replace(last, error="Training diverged"), 600
    (again,) = world.propose()
    assert (again.stage, again.parent, again.inherits) == ("final", last.number, True)
    assert again.architecture.learning_rate < last.architecture.learning_rate


def test_a_trial_that_is_off_pace_retimes_the_plan_and_still_counts_as_a_control():
    world = World("start", 70)
    (trial,) = world.play()
    slow = replace(trial.progress, steps=1, tokens=256, train_seconds=4)
    paused = replace(trial, state="pruned", error=OFF_PACE, progress=slow)
    assert cost(retimed(world.plan, paused).bases[0]).training_seconds(256) == pytest.approx(4)
    worse = progress([point(100, 9)], 100, 1)
    move = replace(trial, number=1, proposal=replace(trial.proposal, control=0), progress=worse)
    assert not judge([move], [paused, move], world.plan)[0].verdict.kept


@pytest.mark.parametrize(
    ("fraction", "left", "extended"), [(0.9, 4800, True), (0.9, 400, False), (0.3, 4800, False)]
)
def test_budget_added_late_in_final_training_gets_a_new_plan(fraction, left, extended):
    world = World("start", 3600, [LARGE_TEXT])
    (trial,) = world.play()
    paused, world.seconds_left = (
        replace(trial, progress=replace(trial.progress, fraction=fraction)),
        left,
    )
    assert is_extended(world.plan, paused, world.left()) == extended


@every_strategy
def test_no_strategy_chooses_on_a_few_validation_words(strategy):
    world = World(strategy, 3600, [replace(workload(train_tokens=800), valid_words=89)])
    assert len({trial.architecture for trial in world.play()}) == 1


def test_start_does_not_repeat_its_run_on_a_text_that_is_used_up():
    world = World("start", 600, [workload(train_tokens=30_000)])
    world.play()
    assert more_budget(world, 600) == []
