from dataclasses import replace
from random import Random
from statistics import fmean

import pytest

from benchmarks import replay
from cas.controller.bases import CANDIDATES, Text, finalists, forecast, shortlist
from cas.controller.priors import Belief, Priors
from cas.controller.recipe import useful_tokens, usual_dropout
from cas.records import Machine
from cas_spaces.architecture import Architecture, move_kind
from cas_spaces.coordinates.rnn import parse_rnn
from tests.controller.world import PLAIN, World, record, workload

LAPTOP, GPU = Machine(1e11, 1e11, 16 * 10**9, False), Machine(3e14, 2.5e13, 80 * 10**9, True)
NEWS, GERMAN = (
    Text(english=True, cased=False, words=10**6),
    Text(english=False, cased=True, words=10**5),
)


def test_a_move_has_the_same_kind_on_any_base():
    deep = Architecture(base="other", depth=24, dropout=0.3)
    for at in (PLAIN, deep):
        assert move_kind(at, replace(at, dropout=0)) == "dropout down"
        assert move_kind(at, replace(at, frozen=frozenset(range(at.depth // 4)))) == "freeze up"
        assert move_kind(at, replace(at, rnns=(parse_rnn(f"gru:8@{at.depth}"),))) == "rnns up"


def test_the_nearest_record_counts_most_and_a_far_one_leaves_more_doubt(table):
    table(record(10**6, rnn=0.05), record(10**8, rnn=-0.05))
    small, large, huge = (Priors(n, 10**6, 10**6).gain("rnns up") for n in (10**6, 10**8, 10**10))
    assert (small.mean, large.mean) == pytest.approx((0.05, -0.05), abs=1e-3)
    assert huge.spread > 2 * large.spread
    assert Priors(10**6, 10**6, 10**6).gain("rnns down").mean == pytest.approx(-0.05, abs=1e-3)


def test_moves_on_a_language_that_the_base_does_not_know_go_by_records_of_one(table):
    table(record(10**6, rnn=0.01), replace(record(10**6, rnn=0.2), english=False))
    known, foreign = (Priors(10**6, 10**6, 10**6, each).gain("rnns up") for each in (1.2, 2.3))
    assert (known.mean, foreign.mean) == pytest.approx((0.01, 0.2), abs=1e-3)


@pytest.mark.parametrize("speed", range(2000, 12_000, 1000))
def test_no_timing_freezes_a_small_base_on_a_language_that_it_does_not_know(speed):
    german = replace(replay.bert("bert-tiny", 2, 128, 51_000, speed, speed), tokens_per_word=2.3)
    start = World("start", 290, [german]).plan.bases[0].start
    assert not (start.frozen or start.frozen_embeddings)


def test_the_start_takes_a_move_only_if_its_gain_repays_its_speed(table):
    for gain, expected in ((0.03, ("shift", 1)), (0.3, ("query", 0))):
        table(record(10**6, rnn=0.1, query=gain))
        start = World("start", 100, [workload()]).plan.bases[0].start
        assert (start.readout, len(start.rnns)) == expected


@pytest.mark.parametrize("belief", [Belief(0, 0.02), Belief(-0.03, 0.02), Belief(0.1, 0.01)])
def test_the_upside_is_the_mean_of_the_gains_that_would_be_kept(belief):
    rng = Random(0)
    drawn = fmean(max(0, rng.gauss(*belief)) for _ in range(50_000))
    assert belief.upside == pytest.approx(drawn, abs=2e-4)


@pytest.mark.parametrize("text", [NEWS, GERMAN])
def test_more_time_is_never_foretold_to_do_worse(text):
    for base in CANDIDATES:
        if base.english or not text.english:
            foretold = [forecast(base, text, LAPTOP, 4.0**power) for power in range(2, 10)]
            assert foretold == sorted(foretold, reverse=True)


def test_the_shortlist_follows_the_budget_the_machine_and_the_text():
    def names(text, machine, seconds):
        return [each.name for each in shortlist(CANDIDATES, text, machine, seconds)]

    assert names(NEWS, LAPTOP, 10) == names(GERMAN, LAPTOP, 10) == ["bert-tiny"]
    assert "SmolLM2-360M" in names(NEWS, GPU, 3600)[0]
    assert names(NEWS, LAPTOP._replace(memory_bytes=2 * 10**9), 3600) == ["bert-tiny"]
    assert "bert-tiny" not in names(replace(NEWS, cased=True), LAPTOP, 120)
    assert not any("xlm" in name for name in names(NEWS, GPU, 3600))


def test_bases_race_only_if_they_are_close_and_there_is_time():
    a, b, c = CANDIDATES[1:4]
    assert finalists({a: 4.3, b: 4.0, c: 4.2}, LAPTOP, 3600) == [b]
    assert finalists({a: 4.02, b: 4.0, c: 4.03}, LAPTOP, 3600) == [b, a]
    assert finalists({a: 4.02, b: 4.0, c: 4.03}, LAPTOP, 100) == [b]


def test_a_base_does_not_fit_if_scoring_it_would_take_the_time():
    two_cores = LAPTOP._replace(training_speed=4.5e10, scoring_speed=4.5e10)
    smaller, larger = CANDIDATES[2:4]
    assert (smaller.fits(two_cores, 300), larger.fits(two_cores, 300)) == (True, False)


@pytest.mark.parametrize("seconds", [60, 300])
def test_where_no_round_would_repay_its_time_the_search_is_its_start(seconds):
    tiny = [replay.bert("bert-tiny", 2, 128, 10**6, 25_000, 25_000)]
    played = (World(name, seconds, tiny).play() for name in ("coordinate", "start"))
    assert next(played) == next(played)


@pytest.mark.slow
def test_the_replay_benchmark_runs(capsys):
    replay.compare(seeds=1, noise=0.2)
    replay.mission(noise=0.2)
    printed = capsys.readouterr().out
    assert printed.count("%") > 2 * len(replay.CASES) * len(replay.STRATEGIES)
    assert "8 GPU" in printed


@pytest.mark.parametrize("seconds", [300, 5400])
def test_a_large_encoder_that_gets_few_tokens_starts_with_the_query_readout(seconds):
    base = replay.bert("bert-base", 12, 768, 10**6, 260, 520)
    assert World("start", seconds, [base]).plan.bases[0].start.readout == "query"


@pytest.mark.parametrize(("seconds", "adapter"), [(180, 16), (5400, 0)])
@pytest.mark.parametrize("speed", [130, 400])
def test_a_large_encoder_starts_with_an_adapter_only_in_a_short_run(speed, seconds, adapter):
    base = replay.bert("bert-base", 12, 768, 10**6, speed, 2 * speed)
    assert World("start", seconds, [base]).plan.bases[0].start.adapter == adapter


def test_dropout_waits_until_the_model_could_overfit():
    tiny = workload(depth=2).traits
    assert usual_dropout(tiny, 10**6, 5 * 10**6) == 0
    assert usual_dropout(tiny, 20_000, 5 * 20_000) == 0.04
    assert usual_dropout(tiny, 20_000, useful_tokens(tiny, 20_000)) == 0.14
