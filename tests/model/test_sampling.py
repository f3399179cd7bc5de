"""Sampling in batches, against one text at a time with no cache."""

from collections import Counter
from random import Random

import numpy as np
import pytest
import torch

from cas.model.blend.blend import stand_in_blend
from cas.model.cursor import Cursor, Reader
from cas.model.model import Loaded
from cas.model.precision import set_precision
from cas.model.sampling import Draft, draw, sample, sample_texts
from tests.model.models import assert_close, lexicon_of, random_ids, shaken, tunable


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1, 1, [0.1, 0.6, 0, 0.3]),
        (1, 0.8, [0, 2 / 3, 0, 1 / 3]),
        (0.5, 1, [0.02, 0.78, 0, 0.2]),
        (1, 1e-300, [0, 1, 0, 0]),
        (1e-300, 1, [0, 1, 0, 0]),
        (1e300, 1, [1 / 3, 1 / 3, 0, 1 / 3]),
    ],
)
def test_draws_follow_the_distribution(temperature, top_p, expected):
    log_probs, random, tokens = np.full(600, -np.inf, np.float32), Random(0), [0, 255, 256, 599]
    log_probs[[0, 255, 599]] = np.log([0.1, 0.6, 0.3])
    counts = Counter(draw(log_probs, temperature, top_p, random) for _ in range(2000))
    assert [counts[token] / 2000 for token in tokens] == pytest.approx(expected, abs=0.03)
    assert counts.keys() <= {0, 255, 599}


@pytest.mark.parametrize(
    ("family", "choices"),
    [
        ("llama", {}),
        ("bert", {"readout": "query", "rnns": ["lstm:8@1"]}),
        ("transfo-xl", {}),
    ],
)
def test_a_batch_of_unlike_prompts_draws_as_each_would_alone(pinned, family, choices):
    model, random = shaken(tunable(pinned(family), **choices)).eval(), Random(0)
    size, end = model.spec.vocabulary_size, model.spec.conventions.end_id
    model.blend = stand_in_blend(size, model.backbone.feature_width)
    texts = random_ids(model, 2, 12).tolist()
    prompts = [tuple(random.choice(texts)[: random.choice([0, 2, 3, 12])]) for _ in range(10)]
    drafts = [
        Draft(prompt=prompt, max_tokens=random.randint(1, 7), random=Random(seed))
        for seed, prompt in enumerate(prompts)
    ]
    for draft, log_probs in sample(Reader(model), drafts, torch.ones(size, dtype=torch.bool)):
        so_far = torch.tensor([[end, *draft.prompt, *draft.ids[:-1]]])
        assert_close(log_probs, Cursor.fresh(model).predict(so_far)[0][0])
    assert all(each.ids[-1] == end or len(each.ids) == each.max_tokens for each in drafts)


def test_a_seed_fixes_the_texts_of_a_call_and_each_says_whether_it_ended(pinned):
    model = shaken(tunable(pinned("llama"))).eval()
    model.head.bias.data[model.head.classes[model.spec.conventions.end_id]] += 4
    loaded, beats = Loaded(model, lexicon_of(pinned("llama"))), []
    texts = list(sample_texts(loaded, 300, 12, 0, lambda: beats.append(1)))
    assert texts == list(sample_texts(loaded, 300, 12, 0)) != list(sample_texts(loaded, 300, 12, 1))
    assert len(texts) == 300 < len(beats) < 300 * 12
    assert {has_ended for _, has_ended in texts} == {False, True}


def test_an_int8_text_is_the_same_in_any_batch(pinned):
    set_precision(model := shaken(tunable(pinned("llama"))).eval(), "int8")
    allowed = torch.ones(model.spec.vocabulary_size, dtype=torch.bool)
    alone, together = ([Draft(max_tokens=20, random=Random(n)) for n in range(5)] for _ in "ab")
    for drafts in (together, *([each] for each in alone)):
        list(sample(Reader(model), drafts, allowed))
    assert [each.ids for each in alone] == [each.ids for each in together]


def test_going_on_twice_from_one_cursor_changes_neither_result(pinned):
    model = shaken(tunable(pinned("llama"))).eval()
    ids = random_ids(model, 1, 6)
    _, fork = Cursor.fresh(model).predict(ids[:, :2])[1].predict(ids[:, 2:3])
    _, first = fork.predict(ids[:, 3:4])
    fork.predict(ids[:, 5:])
    assert_close(first.predict(ids[:, 4:5])[0], Cursor.fresh(model).predict(ids[:, :5])[0])
