"""The coordinate strategy: short runs where time is the limit, and full runs where the text is."""

from dataclasses import replace

import pytest

from benchmarks.simulation import point, progress
from cas.controller.policy import POLICY
from cas.controller.reporting.gains import reason, steps_to
from cas.records.studies import Best
from cas.records.trials import Verdict
from tests.controller.world import World, workload

SMALL, LARGE = [workload(depth=2, train_tokens=30_000)], [workload(train_tokens=10**9)]


@pytest.mark.parametrize("seconds", [60, 300])
def test_a_short_budget_goes_to_one_run_of_the_start(seconds):
    assert World("coordinate", seconds).play() == World("start", seconds).play()


@pytest.mark.parametrize("workers", [1, 4, 8])
@pytest.mark.parametrize("by_device", [False, True])
def test_short_runs_keep_to_their_share_and_choose_the_final_architecture(workers, by_device):
    world = World("coordinate", 10**5, LARGE, workers, by_device=by_device)
    world.penalty = lambda architecture: -0.2 * (architecture.l2sp < 1)
    *short, final = world.play()
    assert len(short) >= POLICY.least_short_runs
    assert min(trial.progress.steps for trial in short) >= POLICY.least_short_steps
    assert sum(world.spending[trial.number] for trial in short) < 0.14 * 10**5
    assert (final, final.architecture.l2sp < 1) == (world.best, True)


def test_with_steps_every_coordinate_gets_its_moves():
    tried = {trial.proposal.coordinate for trial in World("coordinate", 10**6, steps=20).play()}
    assert tried >= {"freeze", "rnn", "readout", "head", "adapter", "dropout", "learning rate"}


@pytest.mark.parametrize("more", [{"steps": 20}, {"workloads": SMALL}], ids=["short", "full"])
def test_a_helpful_move_is_kept_and_noise_seldom_is(more):
    lucky = []
    for seed in range(10):
        world = World("coordinate", 10**5, seed=seed, **more)
        world.penalty = lambda architecture: -0.05 * architecture.frozen_embeddings
        world.block_noise = 0.03
        moves = [trial for trial in world.play() if trial.proposal.coordinate]
        assert world.best.architecture.frozen_embeddings
        lucky += (trial.is_kept for trial in moves if trial.proposal.coordinate != "freeze")
    assert sum(lucky) < 0.08 * len(lucky)


@pytest.mark.parametrize("workers", [1, 4])
def test_moves_are_judged_on_full_runs_and_the_winner_is_their_average(workers):
    world = World("coordinate", 10_000, SMALL, workers)
    ideal = world.plan.bases[0].start.dropout + 0.2
    world.penalty = lambda architecture: 0.5 * abs(architecture.dropout - ideal)
    trials = world.play()
    assert {trial.proposal.stage for trial in trials} == {"final", "rerun", "average"}
    assert world.best.architecture.dropout == pytest.approx(ideal)
    assert world.best.proposal.runs >= 4


def test_only_runs_with_the_same_layers_are_averaged():
    world = World("coordinate", 3600, SMALL, 2)
    world.penalty = lambda architecture: -0.1 * architecture.frozen_embeddings
    for trial in (trials := world.play()):
        members = (trials[number].architecture for number, _ in trial.proposal.averages)
        assert len({(a.head, a.readout, a.rnns, a.frozen_embeddings) for a in members}) <= 1
    assert (world.best.architecture.frozen_embeddings, world.best.proposal.runs > 1) == (True, True)


def test_added_budget_goes_straight_on_with_full_runs():
    world = World("coordinate", 60, SMALL)
    world.play()
    before = world.truth[world.best.number]
    assert {trial.proposal.stage for trial in world.add_budget(2000)} == {"rerun", "average"}
    assert world.truth[world.best.number] < before


def test_moves_that_keep_failing_do_not_end_the_search():
    world = World("coordinate", 3600, SMALL)
    world.penalty = lambda architecture: 0 if architecture == world.plan.bases[0].start else None
    assert sum(trial.state == "failed" for trial in world.play()) > 3
    assert world.best.proposal.runs >= 4


def test_every_step_of_the_account_is_the_perplexity_of_a_trial():
    world = World("coordinate", 3600, SMALL)
    world.penalty = lambda architecture: -0.1 * architecture.frozen_embeddings
    trials, winner = world.play(), world.best
    best = Best(
        trial=winner.number, architecture=winner.architecture, valid=winner.progress.metrics
    )
    _, training, moves, averaging = steps_to(best, trials)
    (moved,) = (t for t in trials if t.is_kept and t.proposal.coordinate)
    found = [step.word_perplexity for step in (training, moves, averaging)]
    assert found == [trial.word_perplexity for trial in (trials[0], moved, winner)]
    assert f"was {moves.gain:.1%} lower than trial 0's" in reason(moved)


def test_a_final_run_has_the_layers_of_the_weights_that_it_goes_on_from():
    """Formats 1 to 4 kept a move by its projected gain, so its control could still be the best."""
    world = World("start", 60)
    (run,) = world.play()
    proposal = replace(run.proposal, stage="round", inherits=True)
    control = replace(run, proposal=proposal, verdict=Verdict(kept=False))
    move = replace(proposal, architecture=replace(run.architecture, head="linear"), control=0)
    behind = progress([point(1000, 9)], 1000, 1)
    world.trials = [control, replace(run, number=1, proposal=move, progress=behind)]
    world.checkpoints, world.seconds_left = frozenset({0, 1}), 60
    (final,) = world.propose()
    assert (final.parent, final.inherits, final.architecture) == (0, True, run.architecture)
