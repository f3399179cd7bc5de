import logging
import os
import subprocess
import sys
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F

import cas
from cas.exporting.folder import export_bytes, load_export
from cas.model import matrix, softmax
from cas.model.matrix import Matrix
from cas.model.precision import mimic_precision, set_precision
from tests import tiny
from tests.model.models import pin, predictions, shaken, tunable

QUANTISED = ["int8", "bfloat16"]


def with_outliers():
    """A huge mean, a first token with two massive channels, and a loud channel."""
    torch.manual_seed(0)
    rows = torch.randn(200, 192) + 100 * torch.randn(192)
    rows[::50, 20:22] += torch.tensor([5000, -2000])
    rows[:, 7] *= 30
    return rows, torch.randn(300, 192) + 5 * torch.randn(192)


@pytest.mark.parametrize("precision", QUANTISED)
def test_outliers_do_not_drown_the_rest(precision):
    rows, weight = with_outliers()
    quantised, bias = Matrix.of(weight, rows[:100], precision), torch.randn(300)
    rows = rows[100:] if precision == "int8" else rows[101:150]  # 16 bits keep 3 digits of each.
    error = F.linear(rows, quantised, bias) - F.linear(rows, weight, bias)
    assert error.std() < 0.03 * 192**0.5
    assert (F.embedding(torch.arange(300), quantised) - weight).std() < 0.02


@pytest.mark.parametrize("inputs", [1, 7, 190, 192])
def test_a_processor_without_the_instructions_gets_the_same_numbers(monkeypatch, inputs):
    rows, weight = (each[:, :inputs] for each in with_outliers())
    monkeypatch.setattr(matrix, "TILE", 128)
    quantised = Matrix.of(weight, rows, "int8")
    own, found = matrix.int8_instructions(), []
    for instructions in (None, own and "avx2", own):
        monkeypatch.setattr(matrix, "int8_instructions", lambda kind=instructions: kind)
        parts = rows.split([1, 2, 197])
        found.append(torch.cat([F.linear(part, deepcopy(quantised)) for part in parts]))
    assert all(each.equal(found[0]) for each in found)


@torch.no_grad()
def test_scoring_a_table_in_tiles_gives_its_plain_softmaxs_nats(monkeypatch):
    for module in (matrix, softmax):
        monkeypatch.setattr(module, "TILE", 128)
    (rows, weight), bias, targets = with_outliers(), torch.randn(300), torch.randint(300, (200,))
    table = Matrix.of(weight / 5000, rows, "int8")
    plain = softmax.cross_entropy(F.linear(rows, table, bias), targets)
    torch.testing.assert_close(softmax.linear_nats(rows, table, bias, targets), plain)


def test_avx2_does_not_overflow():
    """It adds two neighbours' products in 16 bits. Here all bytes and all weights are large."""
    script = """if True:
        import torch
        from cas.model.matrix import Matrix
        weight, rows = torch.ones(64, 64), torch.ones(600, 64)
        rows[:, 0] = 0
        assert (Matrix.of(weight, None, "int8", False).linear(rows) - 63).abs().max() < 0.6
    """
    limits = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
    subprocess.run([sys.executable, "-c", script], env=os.environ | limits, check=True)


@pytest.mark.parametrize("family", tiny.MAKERS)
def test_every_family_quantises_and_widens_again(tiny_base, family):
    model = shaken(tunable(pin(tiny_base(family)), rnns=["gru:8@1"]))
    exact = predictions(model)
    for precision in (*QUANTISED, "float32"):
        set_precision(model, precision)
        assert model.precision == precision
        assert 0 < (exact.exp() * (exact - predictions(model)).abs()).sum(-1).mean() < 0.08


@pytest.mark.parametrize("precision", QUANTISED)
@pytest.mark.quick_for("int8")
def test_an_export_is_smaller_and_scores_as_quantising_does(
    saved, tmp_path, corpus_folder, precision
):
    folder, lines = saved("gpt2", blend=True, rnns=["lstm:8@3"]), tiny.sentences(5)
    exported = cas.export(folder, tmp_path / "small", precision=precision, data=corpus_folder)
    stored, quantised = (
        [each["logprob"] for each in model.score(lines)]
        for model in (cas.load(tmp_path / "small"), cas.load(folder, precision=precision))
    )
    assert stored == pytest.approx(quantised, abs=1e-4)  # Sums depend on where in memory they lie.
    for name, model in (("before", folder), ("after", tmp_path / "small")):
        figure = cas.evaluate(model, corpus_folder)["nats"]
        assert exported["change"][name]["nats"] == pytest.approx(figure, rel=1e-5)
    assert 0 <= export_bytes(load_export(tmp_path / "small")) - exported["size_bytes"] < 5000
    assert exported["size_bytes"] < export_bytes(load_export(folder)) - 50_000


def test_a_stand_in_is_as_large_as_the_real_thing(saved):
    real, blank = (load_export(saved("llama", precision="int8")) for _ in range(2))
    set_precision(real.model)
    mimic_precision(blank.model)
    assert export_bytes(real) == export_bytes(blank)


def test_scoring_shows_the_change_and_leaves_the_callers_model_alone(saved, corpus_folder, caplog):
    model = cas.load(saved("bert"))
    with caplog.at_level(logging.WARNING, "cas"):
        quantised = cas.evaluate(model, corpus_folder, precision="int8")
    assert "In int8, perplexity on the first" in caplog.text
    assert 0 < abs(quantised["nats"] / cas.evaluate(model, corpus_folder)["nats"] - 1) < 0.01
    with pytest.raises(cas.InputError, match="cannot learn"):
        cas.evaluate(model, corpus_folder, precision="int8", adapt=True)
    with pytest.raises(cas.InputError, match=r"precision.*'int8'"):
        cas.load("bert-tiny", precision="int4")


@pytest.mark.slow
def test_onnx_looks_up_and_multiplies_a_table_with_outliers():
    class Tied(torch.nn.Module):
        def forward(self, ids, rows):
            return F.embedding(ids, self.table), F.linear(rows, self.table)

    rows, weight = with_outliers()
    tied, ids = Tied().eval(), torch.randint(300, (3, 5))
    tied.table, any_size = Matrix.of(weight, rows, "int8"), torch.export.Dim.DYNAMIC
    shapes = {0: any_size, 1: any_size}, {0: any_size}
    graph = torch.onnx.export(tied, (ids[:2, :4], rows[:9]), dynamic_shapes=shapes, verbose=False)
    for theirs, ours in zip(graph(ids, rows[:50]), tied(ids, rows[:50]), strict=True):
        assert (theirs - ours).std() < 0.002 * (ours - ours.mean(0)).std()
