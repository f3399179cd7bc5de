"""Tracing is slow, so each case tries several things."""

import os
import sys
from random import Random

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import cas
from cas.exporting.folder import load_export
from cas.model.blend.cache import CACHE_TOKENS
from cas.model.windows import token_nats
from tests import tiny
from tests.model.blends import repetitive

CASES = [
    ("bert", {"blend": True, "readout": "query", "rnns": ["gru:8x2@1", "lstm:8@3"]}, "float32"),
]
KIN = ("xlm-roberta", "mistral")
"""They run the same code as roberta and llama."""
MORE = [("gpt2", {}, "int8"), ("xlnet", {"memory": 12, "head": "mixture"}, "float32")]
MORE += [(family, {"rnns": ["lstm:8@1"]}, "float32") for family in tiny.MAKERS if family not in KIN]
MORE += [("llama", {"blend": True}, "bfloat16"), ("modernbert", {"readout": "query"}, "int8")]
MORE += [("bert", {"readout": "query", "rnns": ["lstm:8@1"], "stride": 3}, "float32")]
CASES += [pytest.param(*case, marks=pytest.mark.slow) for case in MORE]


def assert_steps_agree(step, ids, log_probs, tolerance):
    """Whether the text comes a token at a time, in pieces of any length, or all at once."""
    random, (batch, length) = Random(0), ids.shape
    for longest in (1, 11, 1000) if length < 100 else (length,):
        sizes = {each.name: each.shape[2:] for each in step.get_inputs()[2:]}
        state = {name: np.zeros((batch, 0, *size), np.float32) for name, size in sizes.items()}
        state = {"ids": ids[:, :0]} | state
        while (start := state["ids"].shape[1]) < length:
            stop = min(length, start + random.randint(1, longest))
            names = ["log_probs", *(f"next_{name}" for name in state)]
            found, *after = step.run(names, {"input_ids": ids[:, start:stop]} | state)
            np.testing.assert_allclose(found, log_probs[:, stop - 1], atol=tolerance)
            state = dict(zip(state, after, strict=True))


@pytest.mark.parametrize(("family", "choices", "precision"), CASES)
def test_onnx_runtime_alone_scores_as_cas_does(
    saved, run_cards, tmp_path, capfd, monkeypatch, family, choices, precision
):
    if family == "xlnet":  # As if its weights were over 2 GB.
        monkeypatch.setattr("cas.exporting.onnx.graph._MOST_INLINE_BYTES", 0)
    folder, out = saved(family, **choices), tmp_path / "onnx"
    cas.export(folder, tmp_path / "own", precision=precision)
    exported = cas.export(tmp_path / "own", out, format="onnx")
    assert exported["size_bytes"] == sum(file.stat().st_size for file in out.iterdir())
    tolerance, model = 1e-3 if precision == "float32" else 0.1, load_export(tmp_path / "own").model
    session, step = (onnxruntime.InferenceSession(out / f"{n}.onnx") for n in ("model", "step"))
    assert "onnxruntime" not in capfd.readouterr().err
    beyond_the_cache = [(1, CACHE_TOKENS + 30)] * ("blend" in choices and precision == "float32")
    for batch, length in ((1, 1), (3, 2), (2, 8), (1, 9), (2, 37), *beyond_the_cache):
        ids = repetitive(model, batch, length + 1)
        (log_probs,) = session.run(["log_probs"], {"input_ids": ids[:, :-1].astype(np.int64)})
        assert log_probs.shape == (batch, length, model.spec.vocabulary_size)
        assert torch.from_numpy(log_probs).logsumexp(-1).abs().max() < 1e-4
        found = -np.take_along_axis(log_probs, ids[:, 1:, None], -1)[..., 0]
        np.testing.assert_allclose(found, token_nats(model, list(ids)), atol=tolerance)
        assert_steps_agree(step, ids[:, :-1].astype(np.int64), log_probs, tolerance)
    (score,) = cas.load(tmp_path / "own").score("a sentence to score")
    if not score["unknown"]:
        assert run_cards([out], ["torch"]) == pytest.approx([score["logprob"]], abs=3 * tolerance)
    for file in out.glob("*.onnx"):
        assert os.fsencode(cas.__path__[0]) not in file.read_bytes()
    weights = onnx.load(out / "step.onnx", load_external_data=False).graph.initializer
    assert all(len(each.raw_data) <= 1024 for each in weights if each.name.startswith("model."))


def test_without_the_extra_the_message_names_it(saved, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(cas.InputError, match=r"cas-lm\[onnx\]"):
        cas.export(saved("gpt2"), tmp_path / "out", format="onnx")
    with pytest.raises(cas.InputError, match=r"cas-lm\[onnx\]"):
        cas.search("bert-tiny", "1min", target="onnx")
