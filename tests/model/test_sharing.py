"""Texts with a common start, against the same texts scored one at a time."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cas.model.windows import token_nats
from tests.model.blends import with_random_blend
from tests.model.models import READERS, pin, random_ids, shaken, tunable, untuned


def assert_as_if_alone(model, sequences):
    for ids, nats in zip(sequences, token_nats(model, sequences), strict=True):
        np.testing.assert_allclose(nats, token_nats(model, [ids])[0], atol=1e-4)


@pytest.mark.parametrize(("family", "readout"), READERS)
def test_every_reader_shares_without_changing_a_score(tiny_base, family, readout):
    model = shaken(tunable(pin(tiny_base(family)), readout=readout, rnns=["gru:8@1", "lstm:8@3"]))
    stem, other = random_ids(model, 2, 20).numpy().astype(np.int32)
    assert_as_if_alone(
        model,
        [
            np.r_[stem[:n], other[n:m]]
            for n, m in ((20, 0), (9, 0), (9, 14), (3, 20), (0, 5), (20, 0))
        ],
    )


@pytest.fixture(scope="module")
def blended(tiny_base):
    return with_random_blend(shaken(tunable(pin(tiny_base()), readout="query", window=4)))


@settings(max_examples=25)
@given(st.lists(st.lists(st.sampled_from([0, 11]), min_size=2, max_size=9), min_size=1, max_size=6))
def test_any_texts_score_as_they_do_alone(blended, texts):
    assert_as_if_alone(blended, [np.array(ids, np.int32) for ids in texts])


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox"])
def test_a_common_start_is_worked_out_once(tiny_base, family):
    model, rows = untuned(pin(tiny_base(family))), []
    last = [m for m in model.backbone.blocks[0].modules() if isinstance(m, torch.nn.Linear)][-1]
    last.register_forward_hook(lambda _, args, __: rows.append(args[0].shape[:-1].numel()))
    token_nats(model, [np.array([1, 2, 3, 4, 5, 6, n, 9], np.int32) for n in range(10, 20)])
    assert rows == [6 + 10]


@pytest.mark.parametrize("make", [tunable, untuned])
def test_scoring_in_tiles_gives_the_plain_softmaxs_nats(tiny_base, make, monkeypatch):
    monkeypatch.setattr("cas.model.softmax._TILE_LOGITS", 0)
    monkeypatch.setattr("cas.model.softmax._TILE_COLUMNS", 50)
    model = make(pin(tiny_base("gpt2")))
    features, targets = 30 * torch.randn(600, 32), random_ids(model, 600)
    plain = -model.softmax.log_probs(features).gather(1, targets[:, None])[:, 0]
    with torch.no_grad():
        tiled = model.softmax.nats(features, targets)
    torch.testing.assert_close(tiled, plain, atol=1e-4, rtol=1e-5)
