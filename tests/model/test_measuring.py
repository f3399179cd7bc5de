"""SplitMetrics that can be trusted: every token scored once, however the work is cut up."""

import math
import random
from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from cas.model import latency, windows
from cas.model.backbones import layers
from cas.model.evaluation import evaluate
from cas.model.windows import token_nats
from cas.pretrained.weights import base_traits
from cas.records.metrics import Protocol
from cas.records.plans import Recipe
from cas_workers.training.trainer import Trainer, first_checkpoint
from tests import tiny
from tests.model.models import (
    SAMPLED_READERS,
    pin,
    random_ids,
    read,
    shaken,
    spec_for,
    tokens_of,
    tunable,
    untuned,
    weights,
)
from tests.training.prepared import job_inputs

W = 8
RNNS = ("lstm:8@0", "gru:8@1", "lstm:8@2", "gru:8@3")
CHOICES = tiny.WORDS[:8]


def plain_nats(model, ids, window, stride):
    """Each token alone, from the start of the window that is the first to reach it."""
    nats = []
    for place in range(1, len(ids)):
        start = max(0, -(-(place - window) // stride) * stride)
        nats.append(-read(model, ids[None, start:place])[0][0, -1, ids[place]])
    return torch.stack(nats).numpy()


@pytest.mark.parametrize(("family", "readout"), [("bert", "query"), ("gpt2", "shift")])
@pytest.mark.parametrize("stride", [1, 3, W // 2, W])
def test_each_token_is_scored_once_in_its_own_window(pinned, monkeypatch, family, readout, stride):
    monkeypatch.setattr(windows, "_CHUNK_TOKENS", 10)  # The longer texts are cut into chunks.
    model = untuned(pinned(family), readout=readout, window=W)
    texts = [random_ids(model, 1 + n, seed=n) for n in (1, W - 1, W, W + 1, 2 * W + 1, 4 * W + 3)]
    scores = token_nats(model, [t.int().numpy() for t in texts], Protocol(window=W, stride=stride))
    for text, nats in zip(texts, scores, strict=True):
        np.testing.assert_allclose(nats, plain_nats(model, text, W, stride), atol=1e-4)


@pytest.mark.parametrize("position", range(4))
@pytest.mark.parametrize("readout", ["shift", "query"])
@pytest.mark.parametrize("stride", [3, W])
def test_an_rnn_reads_each_token_once_across_windows(pinned, readout, position, stride):
    """With attention and positions silenced, only the RNN links one token to another."""
    rnns = (f"lstm:8:plain@{position}",)
    model = shaken(tunable(pinned("bert"), readout=readout, rnns=rnns, window=32))
    model.backbone.embeddings.positions.data.zero_()
    for block in model.backbone.blocks:
        block.attention.out.weight.data.zero_()
    text = [random_ids(model, 30).int().numpy()]
    cut = token_nats(model, text, Protocol(window=W, stride=stride))
    np.testing.assert_allclose(cut, token_nats(model, text), atol=1e-4)


@pytest.mark.parametrize("family", ["transfo-xl", "xlnet"])
def test_a_memory_longer_than_the_text_equals_one_long_window(pinned, family):
    model = shaken(
        tunable(pinned(family), readout=base_traits(pinned(family)).readouts[-1], rnns=RNNS)
    )
    text = [random_ids(model, 30).int().numpy()]
    one, cut = (token_nats(model, text, Protocol(window=w, stride=w, memory=40)) for w in (32, 4))
    np.testing.assert_allclose(cut, one, atol=1e-3)


def test_a_chunk_starts_with_its_memory_full(pinned, monkeypatch):
    model = untuned(pinned("xlnet"), window=4, memory=8)
    for block in model.backbone.blocks[1:]:  # Then a token reaches back just one memory's length.
        block.attention.out.weight.data = torch.zeros_like(block.attention.out.weight)
    text = [random_ids(model, 300).int().numpy()]
    whole = token_nats(model, text)
    monkeypatch.setattr(windows, "_CHUNK_TOKENS", 1)
    np.testing.assert_allclose(token_nats(model, text), whole, atol=1e-4)


@pytest.mark.parametrize(("family", "readout"), [("bert", "query"), ("transfo-xl", "shift")])
def test_shuffled_lines_score_the_same_at_any_batch_size(pinned, monkeypatch, family, readout):
    model, rng = shaken(tunable(pinned(family), readout=readout, rnns=RNNS[1::2])), random.Random(0)
    lines = [random_ids(model, rng.randint(2, 20), seed=n).int().numpy() for n in range(200)]
    monkeypatch.setitem(windows.BATCH_TOKENS, "cpu", 1)
    alone = token_nats(model, lines)
    for batch in (7, 64):
        order = rng.sample(range(200), 200)
        monkeypatch.setitem(windows.BATCH_TOKENS, "cpu", batch * W)
        together = token_nats(model, [lines[n] for n in order])
        for number, nats in zip(order, together, strict=True):
            np.testing.assert_allclose(nats, alone[number], atol=1e-4)


@pytest.mark.parametrize("layout", ["stream", "documents"])
def test_the_total_is_a_sum_over_tokens_and_unspelled_bytes(pinned, layout):
    base, lines = pinned("bert"), ["the cat was working", "", "a 猫 dog", "the bank " * 100]
    model, tokens = untuned(base, readout="query"), tokens_of(base, lines, layout)
    marks = tokens.marks if layout == "documents" else tokens.marks[[0, -1]]
    texts = [tokens.ids[start : stop + 1] for start, stop in pairwise(marks)]
    own = sum(float(nats.sum()) for nats in token_nats(model, texts))
    result = evaluate(model, tokens)
    metrics = result.metrics
    assert (metrics.words, metrics.tokens, metrics.complete) == (211, 212, True)
    assert metrics.nats == pytest.approx(own + 4 * math.log(256))
    assert np.mean(result.blocks) == pytest.approx(metrics.nats_per_word, abs=1e-4)
    assert evaluate(model, tokens) == result


@pytest.mark.parametrize("layout", ["stream", "documents"])
def test_a_sample_is_the_same_text_for_every_tokenizer(pinned, layout):
    lines, bases = tiny.sentences(1000), (pinned("bert"), pinned("gpt2"))
    one, other = (evaluate(untuned(b, window=32), tokens_of(b, lines, layout), 3000) for b in bases)
    assert 3000 <= one.metrics.words == other.metrics.words < 3100
    assert one.metrics.bytes == other.metrics.bytes
    assert one.metrics.tokens != other.metrics.tokens
    assert len(one.blocks) == len(other.blocks) > 20
    assert not one.metrics.complete


@given(lines=st.lists(st.text(max_size=12), min_size=1, max_size=4))
def test_any_text_gets_a_finite_score(pinned, lines):
    for base in (pinned("bert"), pinned("gpt2")):
        metrics = evaluate(untuned(base), tokens_of(base, lines, "documents")).metrics
        assert metrics.words == sum(len(line.split()) + 1 for line in lines)
        assert 0 < metrics.nats < math.inf


def trainer_on(base, tokens, **choices):
    spec = spec_for(base, window=16, learning_rate=0.01, **choices)
    recipe = Recipe(window=16, stride=spec.stride, batch_tokens=128)
    start = first_checkpoint(spec, tokens)
    return Trainer(spec, weights(base), start, tokens, recipe, seed=0, precision=torch.float32)


def after_training_on_random_words(base, **choices):
    """Perplexities on fresh text: of the last training steps, and of a held-out split."""
    rng = random.Random(0)
    train, valid = (tokens_of(base, [" ".join(rng.choices(CHOICES, k=n))]) for n in (8000, 1000))
    trainer = trainer_on(base, train, **choices)
    nats = [float(trainer.train_step(min(1, 2 - step / 20))) for step in range(40)]
    seen = math.exp(np.mean(nats[-10:]) * len(train) / train.words)
    return seen, evaluate(trainer.model, valid).metrics.word_perplexity


@pytest.mark.parametrize(
    ("family", "readout", "objective"),
    [*((*reader, "causal") for reader in SAMPLED_READERS), ("xlnet", "query", "permutation")],
)
@pytest.mark.quick_for("bert", "permutation")
def test_random_words_cannot_be_predicted(pinned, family, readout, objective):
    choices = {"readout": readout, "objective": objective, "rnns": RNNS}
    for perplexity in after_training_on_random_words(pinned(family), **choices):
        assert 0.98 * len(CHOICES) < perplexity < 3 * len(CHOICES)


def test_random_words_would_be_predicted_by_a_model_that_leaks(pinned, monkeypatch):
    attend = layers.attend
    monkeypatch.setattr(layers, "attend", lambda q, k, v, mask, _: attend(q, k, v, mask.roll(1, 1)))
    assert max(after_training_on_random_words(pinned("gpt2"), rnns=RNNS)) < 0.98 * len(CHOICES)


def test_unspellable_text_never_ranks_as_fluent(pinned):
    """Not even for a model that has learned to expect `<unk>`."""
    base = pinned("bert")
    trainer = trainer_on(base, tokens_of(base, [f"<unk> <unk> {s}" for s in tiny.sentences(300)]))
    for _ in range(20):
        trainer.train_step(1.0)

    def nats_per_word(line):
        return evaluate(trainer.model, tokens_of(base, [line])).metrics.nats_per_word

    for garbage in ("\u200b", "🙂 🙂", "ภาษาไทย ง่าย", "\x01 \x02"):
        assert nats_per_word(garbage) > nats_per_word("my card was declined")
        assert nats_per_word(garbage) > nats_per_word("<unk> <unk>") + 4


def test_untuned_gpt2_through_cas_eval_equals_a_transformers_loop(cas, tiny_base, tmp_path):
    folder, lines = tiny_base("gpt2"), [*tiny.sentences(12), "Köln, 3.5%"]
    (tmp_path / "text.txt").write_text("\n".join(lines) + "\n")
    found = cas.json("eval", folder, "--data", tmp_path / "text.txt", "--window", 16, "--stride", 6)

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = torch.tensor([0, *(i for line in lines for i in [*tokenizer.encode(line), 0])])
    nats, done = 0.0, 0
    for start in range(0, len(ids) - 1, 6):
        window = ids[start : start + 17]
        scores = model(window[None, :-1]).logits[0].detach().log_softmax(-1)
        nats -= float(scores[range(len(scores)), window[1:]][done - start :].sum())
        done = start + len(scores)
    words = sum(len(line.split()) + 1 for line in lines)
    assert (found["tokens"], found["words"]) == (len(ids) - 1, words)
    assert found["nats"] == pytest.approx(nats, rel=1e-5)


@pytest.mark.parametrize(("family", "warned"), [("bert", True), ("gpt2", False)])
def test_german_on_an_uncased_base_is_warned_of(tiny_base, tmp_path, caplog, family, warned):
    text = "\n".join(f"Über {number} Brücken gehen die Bären" for number in range(400))
    (tmp_path / "de.txt").write_text(text)
    job_inputs(tiny_base(family), tmp_path / "de.txt")
    assert ("case and accents will be lost" in caplog.text) == warned


@pytest.mark.parametrize(
    ("line", "last", "dropped"),
    [
        ("WE SAW <unk> BEARS", "THE END", ("case",)),
        ("WE SAW SOME BEARS", "The end", ()),
        ("我们 看到 了 几只 熊 GDP", "完", ()),
    ],
)
def test_only_a_text_all_in_capitals_is_lower_cased(tiny_base, tmp_path, line, last, dropped):
    lines = [f"{line} {number}" for number in range(400)]
    texts = {"train": [*lines, last], "valid": ["A"], "test": ["B"]}
    for split, own in texts.items():
        (tmp_path / f"{split}.txt").write_text("\n".join(own), encoding="utf-8")
    assert job_inputs(tiny_base("gpt2"), tmp_path).conventions.drop == dropped


def test_a_slow_moment_of_the_machine_does_not_change_a_shapes_latency(tiny_base, monkeypatch):
    model, timer, found = untuned(pin(tiny_base())), latency.SteadyTimer(), []
    monkeypatch.setattr(latency, "median_seconds", lambda turn: [turn() for _ in range(3)])
    for slowness in (1, 1, 1.5):
        times = iter([10 * slowness, slowness] * 3)
        monkeypatch.setattr(latency, "_seconds", lambda _, times=times: next(times))
        found.append(timer.latency_seconds(model))
    assert found == [10, 10, 10]
