"""The plan: the start, the final evaluation, the base, and what is said of them."""

import re
from dataclasses import replace

import pytest

from benchmarks import replay
from cas.controller.budget import parse_budget
from cas.controller.planning.bases import CANDIDATES, TextProfile, shortlist, suited_bases
from cas.controller.planning.plan import check_affordable, final_evaluation
from cas.controller.planning.recipe import useful_tokens, usual_dropout
from cas.controller.reporting.warnings import warnings_at_the_end
from cas.errors import InputError
from cas.records.metrics import ServingCost
from cas.records.plans import Machine
from cas.records.studies import Best
from cas.schemas.plans import Plan
from tests.controller.world import World, workload

LAPTOP, GPU = Machine(1e11, 1e11, 16 * 10**9, False), Machine(3e14, 2.5e13, 80 * 10**9, True)
NEWS, GERMAN = TextProfile(english=True, cased=False), TextProfile(english=False, cased=True)


def tiny(corpus_tokens=10**6, speed=25_000):
    return replay.bert("bert-tiny", 2, 128, corpus_tokens, speed, speed)


def start(seconds, workload):
    return World("start", seconds, [workload]).plan.bases[0].start


@pytest.mark.parametrize(
    ("corpus_tokens", "seconds", "expected"),
    [
        (10**6, 30, ("shift", 0, "pretrained")),
        (10**6, 300, ("shift", 1, "pretrained")),
        (20_000, 300, ("query", 1, "mixture")),
    ],
)
def test_a_small_base_takes_what_its_time_pays_for(corpus_tokens, seconds, expected):
    found = start(seconds, tiny(corpus_tokens))
    assert (found.readout, len(found.rnns), found.head) == expected


@pytest.mark.parametrize(("seconds", "adapter"), [(180, 16), (5400, 0)])
@pytest.mark.parametrize("speed", [130, 400])
def test_a_large_encoder_has_the_query_readout_and_in_a_short_run_an_adapter(
    speed, seconds, adapter
):
    found = start(seconds, replay.bert("bert-base", 12, 768, 10**6, speed, 2 * speed))
    assert (found.readout, found.adapter, found.rnns) == ("query", adapter, ())


def test_dropout_waits_until_the_model_could_overfit():
    traits = workload(depth=2).traits
    assert usual_dropout(traits, 10**6, 5 * 10**6) == 0
    assert usual_dropout(traits, 20_000, 5 * 20_000) == 0.04
    assert usual_dropout(traits, 20_000, useful_tokens(traits, 20_000)) == 0.14


def test_a_base_that_was_pretrained_without_dropout_starts_with_none_and_tries_none():
    text = workload(train_tokens=20_000)
    without = replace(text, traits=replace(text.traits, takes_dropout=False))
    usual, trials = (World("coordinate", 3600, [each]).play() for each in (text, without))
    assert usual[0].architecture.dropout > 0
    assert {trial.architecture.dropout for trial in trials} == {0}


@pytest.mark.parametrize("speed", [25_000, 8000, 3000])
def test_the_demo_scores_whole_splits_even_on_a_busy_machine(speed):
    (base,) = Plan.of(World("coordinate", 290, [tiny(speed=speed)]).plan).bases
    assert base.evaluation_words is None


@pytest.mark.parametrize("corpus_tokens", [1_000_000, 10_000_000])
def test_a_short_budget_scores_a_part_and_keeps_most_of_its_time_for_training(corpus_tokens):
    plan = World("start", 60, [tiny(corpus_tokens, 8000)]).plan
    evaluation = final_evaluation(plan.bases[0], plan.seconds, plan.sample_words)
    assert evaluation.words >= plan.sample_words
    assert evaluation.seconds < 22


def test_a_budget_that_is_too_small_names_one_that_is_enough():
    large = [workload("large", depth=24, width=1024, speed=1e11)]
    with pytest.raises(InputError, match="too small") as refusal:
        check_affordable(World("coordinate", 20, large).plan, 20)
    enough = parse_budget(re.search(r"at least (\S+),", str(refusal.value))[1]).seconds
    check_affordable(World("coordinate", enough, large).plan, enough)


def warnings(world, spent, limits=ServingCost(), **more):
    trial = world.best
    best = Best(trial=trial.number, architecture=trial.architecture, valid=None, **more)
    return " ".join(warnings_at_the_end(world.plan, world.trials, best, limits, spent))


@pytest.mark.parametrize("corpus_tokens", [30_000, 300_000, 10**6, 10**8])
@pytest.mark.parametrize("workers", [1, 4])
def test_a_search_of_one_trial_names_a_budget_that_tries_moves(corpus_tokens, workers):
    world = World("coordinate", 30, [tiny(corpus_tokens)], workers)
    assert len(world.play()) == 1
    enough = re.search(r"It ran one trial.* about (\S+) would try", warnings(world, 30))[1]
    longer = World("coordinate", parse_budget(enough).seconds, [tiny(corpus_tokens)], workers)
    assert any(trial.proposal.coordinate for trial in longer.play())


def test_a_study_says_by_how_much_it_ran_over_and_why_it_left_budget():
    world = World("start", 600, [tiny(30_000)])
    world.play()
    assert "ran 40s over its budget" in warnings(world, 640)
    assert "Only 10% of the budget was spent. More training would only" in warnings(world, 60)
    assert warnings(world, 600) == ""


def test_a_run_that_the_clock_cut_short_quotes_the_tokens_that_the_plan_printed():
    world = World("start", 30)
    (trial,) = world.play()
    short = replace(trial.progress, curve=(replace(trial.progress.curve[-1], tokens=9),))
    world.trials[0] = replace(trial, progress=short)
    printed = Plan.of(world.plan).tokens
    assert f"on 9 tokens, where {printed:,} were planned" in warnings(world, 30)


def test_a_sampler_whose_candidates_were_full_runs_is_not_said_to_have_run_out_of_time():
    world = World("random", 3600, [tiny(30_000)])
    assert {trial.proposal.stage for trial in world.play()} == {"round"}
    assert warnings(world, 3600) == ""


def test_only_a_latency_over_its_limit_is_put_down_to_the_machine():
    world, taken = World("start", 30), ServingCost(latency_seconds=1, size_bytes=10**6)
    world.play()
    assert "machine" in warnings(world, 30, ServingCost(latency_seconds=0.5), serving=taken)
    assert "machine" not in warnings(world, 30, ServingCost(size_bytes=10**5), serving=taken)


def chosen(text, machine, seconds):
    return shortlist(suited_bases(CANDIDATES, text, machine, seconds))[0]


@pytest.mark.parametrize("text", [NEWS, GERMAN, replace(GERMAN, cased=False)])
def test_the_base_grows_with_the_budget(text):
    places = [CANDIDATES.index(chosen(text, LAPTOP, 4.0**power)) for power in range(2, 10)]
    assert places == sorted(places)
    assert len(set(places)) >= 4
    assert chosen(text, GPU, 12 * 3600).parameters > 3e9


def test_the_base_suits_the_language_the_case_and_the_memory():
    assert chosen(NEWS, LAPTOP, 10).name == chosen(GERMAN, LAPTOP, 10).name == "bert-tiny"
    assert chosen(NEWS, LAPTOP, 300).name.endswith("SmolLM2-135M")
    assert chosen(GERMAN, LAPTOP, 300).name == "xlm-roberta-base"
    assert chosen(NEWS, LAPTOP._replace(memory_bytes=10**9), 10**5).name == "bert-tiny"


@pytest.mark.slow
def test_the_replay_benchmark_runs(capsys):
    replay.compare(seeds=1, noise=0.2)
    replay.mission(noise=0.2)
    printed = capsys.readouterr().out
    assert printed.count("%") > 2 * len(replay.CASES) * len(replay.STRATEGIES)
    assert "8 GPU" in printed
