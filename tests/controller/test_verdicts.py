from dataclasses import replace
from random import Random

import pytest

from benchmarks.simulation import point, progress
from cas.controller.search.verdicts import interval, judge
from cas.records.trials import Proposal, Schedule, Trial
from cas_spaces.coordinates.rnn import parse_rnn
from tests.controller.world import World

PLAN = World("none", 300).plan
START = PLAN.bases[0].start


def trial(number, nats, stage="round", coordinate="dropout", **changes):
    proposal = Proposal(
        stage=stage,
        round=1,
        coordinate=coordinate if number else "",
        move="move",
        architecture=replace(START, **changes),
        control=0 if number else None,
        schedule=Schedule(steps=100),
    )
    done = progress([point(100_000, nats)], 100_000, 10)
    return Trial(number=number, state="complete", proposal=proposal, seed=0, progress=done)


CONTROL = trial(0, 5.1)


def verdict(candidate, control=CONTROL):
    return judge([control, candidate], [control, candidate], PLAN)[1].verdict


def test_the_interval_covers_the_truth_about_95_times_in_100():
    rng = Random(0)
    found = (interval([rng.gauss(0.1, 0.2) for _ in range(24)]) for _ in range(2000))
    assert sum(gain.low < 0.1 < gain.high for gain in found) / 2000 == pytest.approx(
        0.95, abs=0.015
    )


def test_pairing_sees_a_gain_far_smaller_than_the_spread_of_the_text():
    found = verdict(trial(1, 5.08))
    assert (found.kept, found.measured.mean) == (True, pytest.approx(0.02))


def test_a_tie_keeps_the_control():
    twin = trial(1, 5.099)
    assert [t.is_kept for t in judge([CONTROL, twin], [CONTROL, twin], PLAN)] == [True, False]


def test_a_slower_move_must_pay_for_its_steps_after_a_short_run_only():
    slower = {"coordinate": "rnn", "rnns": (parse_rnn("lstm:512@4"),)}
    assert not verdict(trial(1, 5.09, **slower)).kept
    assert verdict(trial(1, 5.0, **slower)).kept
    assert verdict(trial(1, 5.09, "rerun", **slower)).kept


def test_a_failed_control_leaves_the_round_to_the_others():
    assert verdict(trial(1, 6), replace(CONTROL, state="failed")).kept


def test_a_move_that_fails_or_a_lucky_repeat_is_never_kept():
    lucky = trial(1, 5, "rerun", "")
    repeat = replace(lucky, proposal=replace(lucky.proposal, shuffle=1))
    for each in (repeat, replace(lucky, state="failed")):
        assert not judge([each], [CONTROL, each], PLAN)[0].is_kept


def test_the_more_moves_have_been_tried_the_more_one_must_gain():
    def kept(tried):
        run = trial(1, 5.096, "rerun")
        return judge([run], [CONTROL, *[run] * tried], PLAN)[0].is_kept

    assert (kept(1), kept(100)) == (True, False)


@pytest.mark.parametrize(
    ("nats", "measure", "is_kept"),
    [(5.5, 0.0, True), (4.5, 0.3, False), (4.5, 0.2, True), (5.5, 0.2, False)],
)
def test_a_measure_overrules_perplexity_which_breaks_its_ties(nats, measure, is_kept):
    candidate, control = replace(trial(1, nats), measure=measure), replace(CONTROL, measure=0.2)
    assert verdict(candidate, control).kept == is_kept
