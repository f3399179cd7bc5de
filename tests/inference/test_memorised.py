"""Filtering a model's own corpus ranks rows by their quality, not by their side of the split."""

import random
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest

from cas.data.seen import SeenText
from cas.data.text import Corpus, Segment
from cas.inference.memorised import levelled, were_trained_on
from cas.inference.model import Model
from tests import tiny
from tests.model.blends import with_random_blend
from tests.model.models import tokens_of

_rng = random.Random(0)
ROWS = [
    f"{sentence} {' '.join(_rng.choices(tiny.WORDS, k=3))}" for sentence in tiny.sentences(220, 5)
]
"""Each ends in three random words, which a network can only learn by heart."""
JUNK = [" ".join(_rng.sample(row.split(), len(row.split()))) for row in ROWS[:8]]
TRAINED, HELD_OUT = [*ROWS[:150], *JUNK], ROWS[150:]


@pytest.fixture(params=["a record of its text", "every phrase of its text"])
def loaded(request, learned, pinned):
    """As `--public-text` makes a model today, and as every model was made at first."""
    own = learned(lines=tuple(TRAINED))
    model = with_random_blend(deepcopy(own.model), train=tokens_of(pinned("bert"), TRAINED).ids)
    splits = {"train": lambda: map(Segment, TRAINED)}
    corpus = Corpus(name="rows", layout="documents", unit="word", fingerprint="", splits=splits)
    seen = SeenText().adding(corpus) if "record" in request.param else None
    return replace(own, model=model, seen=seen)


def share(rows, kept):
    return len({*rows} & {*kept}) / len(rows)


def test_training_rows_are_recognised(loaded):
    assert all(were_trained_on(loaded, TRAINED))
    assert sum(were_trained_on(loaded, ["", *HELD_OUT])) < 0.1 * len(HELD_OUT)


def test_half_of_the_held_out_rows_are_kept_and_no_junk(loaded):
    kept = Model(loaded).filter([*TRAINED, "", *HELD_OUT], "50%")
    assert 0.4 < share(HELD_OUT, kept) < 0.6
    assert share(JUNK, kept) == 0
    network = Model(replace(loaded, model=loaded.model.without_blend(), seen=None))
    assert share(HELD_OUT, network.filter([*TRAINED, *HELD_OUT], "50%")) < 0.35
    assert loaded.model.blend is not None


def test_the_training_rows_of_the_model_that_it_is_set_against_are_levelled_too(loaded, learned):
    kept = Model(learned()).filter([*TRAINED, *HELD_OUT], "50%", against=Model(loaded))
    assert 0.35 < share(HELD_OUT, kept) < 0.65


@pytest.mark.parametrize(("foreign_rows", "foreign_cost"), [(0, 0), (200, 8), (9000, 8), (9000, 5)])
def test_foreign_text_in_the_mix_hardly_moves_the_factor(foreign_rows, foreign_cost):
    kinds = [(2.5, 1400), (3.1, 600), (foreign_cost, foreign_rows)]
    rng = np.random.default_rng(0)
    costs = np.concatenate([usual * rng.lognormal(0, 0.15, count) for usual, count in kinds])
    result = levelled(costs, np.arange(len(costs)) < 1400)
    assert result[:1400] / costs[:1400] == pytest.approx(3.1 / 2.5, rel=0.04)
    assert (result[1400:] == costs[1400:]).all()


def test_with_no_held_out_rows_nothing_changes():
    costs = np.array([*[2.5] * 50, *[8] * 50, np.nan, np.inf, -np.inf])
    np.testing.assert_array_equal(levelled(costs, costs != 8), costs)
