"""A text's score does not depend on the texts that are scored with it."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cas
from cas.model.devices import training_precision
from cas.model.invariance import activate, batch_invariant
from cas.model.precision import set_precision, synthetic_ids
from cas.model.windows import token_nats
from cas.pretrained.weights import base_traits
from tests import tiny
from tests.model.models import pin, shaken, tunable


def sequences(model):
    """Of every length up to three windows, with n-best lists that share prefixes."""
    rng, rows = random.Random(0), synthetic_ids(model, 12, 3 * model.spec.window).int().numpy()
    found = [row[: rng.randrange(2, len(row))] for row in rows] + [rows[0, :2], rows[1, :3]]
    for row in rows[:4]:
        for place in range(5, 9):
            found.append(changed := row[: place + 4].copy())
            changed[place] = rows[-1, place]
    return found


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
@pytest.mark.parametrize("family", tiny.MAKERS)
@pytest.mark.quick_for("bert", "gpt2", "llama", "xlnet", "mixtral")
def test_quantised_features_are_the_same_bits_in_any_batch(tiny_base, family, precision):
    """One changed bit is enough to move a real model's score, so closeness would prove nothing."""
    if precision == "bfloat16" and training_precision(torch.device("cpu")) != torch.bfloat16:
        pytest.skip("This processor multiplies in float32, and rounds no activation.")
    base = pin(tiny_base(family))
    readout = base_traits(base).readouts[-1]
    model = shaken(tunable(base, rnns=["gru:8@1", "lstm:8@2"], readout=readout))
    set_precision(model, precision)
    ids = synthetic_ids(model, 9, model.spec.window)
    with torch.no_grad():
        together = model(ids)[0]
        for row, length in enumerate([1, 2, 3, 5, 7, model.spec.window]):
            assert model(ids[row, None, :length])[0][0].equal(together[row, :length])


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
@pytest.mark.parametrize("family", ["bert", "gpt2", "llama"])
def test_lists_and_long_texts_score_as_they_do_alone(published, family, precision):
    model = shaken(tunable(pin(published(family)), window=16))
    set_precision(model, precision)
    texts = sequences(model)
    for text, nats in zip(texts, token_nats(model, texts), strict=True):
        assert nats == pytest.approx(token_nats(model, [text])[0], abs=1e-4)


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("function", [F.gelu, F.silu, torch.sigmoid])
@torch.no_grad()
def test_an_activation_gives_the_same_bits_wherever_its_loop_ends(function, threads):
    rows = 3 * torch.randn(1000, 111, generator=torch.Generator().manual_seed(0))
    whole, usual = activate(function, rows), torch.get_num_threads()
    torch.testing.assert_close(whole, function(rows))
    torch.set_num_threads(threads)
    try:
        for count in (1, 2, 7, 295, 296, 591, 999):
            assert activate(function, rows[-count:]).equal(whole[-count:])
    finally:
        torch.set_num_threads(usual)


def test_a_softmax_that_asks_for_float32_is_still_summed_in_float64():
    """Eager attention does. Whether that shows in a tiny model depends on the CPU's vectors."""
    scores = 3 * torch.randn(50, 111, generator=torch.Generator().manual_seed(0))
    with batch_invariant(True):
        found = F.softmax(scores, dim=-1, dtype=torch.float32)
    assert found.equal(scores.double().softmax(-1).float())


@pytest.mark.slow
def test_an_int8_onnx_graph_gives_the_same_bits_in_any_batch(saved, tmp_path):
    import onnxruntime

    cas.export(saved("gpt2"), tmp_path / "onnx", format="onnx", precision="int8")
    session = onnxruntime.InferenceSession(tmp_path / "onnx" / "model.onnx")
    ids = np.random.default_rng(0).integers(100, size=(6, 20))
    (together,) = session.run(None, {"input_ids": ids})
    for row, length in enumerate([2, 3, 5, 8, 13, 20]):
        (alone,) = session.run(None, {"input_ids": ids[row, None, :length]})
        assert np.array_equal(alone[0], together[row, :length])
