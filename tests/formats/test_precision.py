import logging

import pytest
import torch
import torch.nn.functional as F

import cas
from cas.exporting.folder import export_bytes, load_export
from cas.model import matrix
from cas.model.matrix import Matrix
from cas.model.precision import mimic_precision, set_precision
from tests import tiny
from tests.model.models import pin, predictions, shaken, tunable

QUANTISED = ["int8", "bfloat16"]


def with_outliers():
    """As in GPT-2: a huge mean, a first token that is unlike the rest, and a loud channel."""
    torch.manual_seed(0)
    rows = torch.randn(200, 192) + 100 * torch.randn(192)
    rows[::50] += 500 * torch.randn(192)
    rows[:, 7] *= 30
    return rows, torch.randn(300, 192) + 5 * torch.randn(192)


@pytest.mark.parametrize("precision", QUANTISED)
def test_outliers_do_not_drown_the_rest(precision):
    rows, weight = with_outliers()
    quantised, bias = Matrix.of(weight, rows[:100], precision), torch.randn(300)
    error = F.linear(rows[100:], quantised, bias) - F.linear(rows[100:], weight, bias)
    assert error.std() < 0.03 * 192**0.5
    assert (F.embedding(torch.arange(300), quantised) - weight).std() < 0.02


def test_a_processor_without_the_instructions_gets_the_same_numbers(monkeypatch):
    rows, weight = with_outliers()
    quantised, found = Matrix.of(weight, rows, "int8"), []
    for kernel in (None, "plain", "packed" if matrix.int8_kernel() else None):
        monkeypatch.setattr(matrix, "int8_kernel", lambda kernel=kernel: kernel)
        found.append(F.linear(rows, quantised))
    assert all(torch.equal(found[0], each) for each in found)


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
