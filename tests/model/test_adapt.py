"""Dynamic evaluation learns from the text, but never from a token that it has yet to score."""

import random

import pytest

from cas.model import adapt, windows
from cas.model.adapt import evaluate_adapting
from cas.model.evaluation import Sample, evaluate
from cas.model.windows import collect_nats
from tests import tiny
from tests.model.blends import with_random_blend
from tests.model.models import shaken, tokens_of, tunable, untuned


@pytest.mark.parametrize(
    ("family", "readout"),
    [("bert", "query"), ("llama", "shift"), ("transfo-xl", "shift"), ("xlnet", "query")],
)
def test_it_starts_from_the_static_perplexity_and_leaves_the_model_alone(
    pinned, monkeypatch, family, readout
):
    monkeypatch.setattr(windows, "_CHUNK_TOKENS", 32)
    monkeypatch.setattr(windows, "_CHUNK_MEMORIES", 1)
    base = pinned(family)
    model = shaken(tunable(base, readout=readout, rnns=["gru:8@1"], window=16))
    tokens = tokens_of(base, tiny.sentences(2) * 5)
    assert evaluate_adapting(model, tokens).nats < evaluate(model, tokens).metrics.nats
    static = evaluate(with_random_blend(model), tokens).metrics
    assert evaluate_adapting(model, tokens).nats != pytest.approx(static.nats, rel=1e-5)
    monkeypatch.setattr(adapt, "_RATE_TIMES_WIDTH", 0)
    assert evaluate_adapting(model, tokens).nats == pytest.approx(static.nats, rel=1e-5)
    assert evaluate(model, tokens).metrics == static
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("layout", ["stream", "documents"])
def test_an_untuned_base_learns_a_text_that_repeats(pinned, layout):
    model, tokens = (
        untuned(pinned("gpt2"), window=32),
        tokens_of(pinned("gpt2"), tiny.sentences(2) * 25, layout),
    )
    static, adapted = evaluate(model, tokens).metrics, evaluate_adapting(model, tokens)
    assert adapted.nats < 0.97 * static.nats
    assert (adapted.words, adapted.tokens) == (static.words, static.tokens)


def test_no_score_depends_on_a_later_token(pinned, monkeypatch):
    monkeypatch.setattr(adapt, "_RATE_TIMES_WIDTH", 0.01 * tiny.WIDTH)
    base, rng = pinned("bert"), random.Random(0)
    model = shaken(tunable(base, window=16))

    def nats(words):
        sample = Sample(tokens_of(base, [" ".join(words)]))
        runs = adapt._adapting_runs(model, sample, model.spec.protocol, None)
        return collect_nats(runs, None, sample.targets)

    words = rng.choices(tiny.WORDS[:8], k=100)
    whole = nats(words)
    for cut in (30, 67):
        assert nats(words[:cut] + [tiny.WORDS[9]] * (100 - cut))[:cut] == pytest.approx(whole[:cut])
