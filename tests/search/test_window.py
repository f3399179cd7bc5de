"""The window: `--window`, and a longer one for the finished model where that helps."""

from dataclasses import replace

import pytest

import cas as library
from cas.controller.planning.recipe import longer_window, make_recipe
from cas.errors import InputError
from cas_workers.training import winner
from tests.controller.world import workload

pytestmark = pytest.mark.usefixtures("fresh_home", "without_ray")


@pytest.mark.parametrize(
    ("text", "changes", "expected"),
    [
        (10_000, {}, 1024),
        (300, {}, 512),
        (200, {}, None),
        (0, {}, None),
        (10_000, {"max_window": 600}, 600),
        (10_000, {"window": 256}, None),
        (10_000, {"is_decoder": False}, None),
        (10_000, {"memory": 64}, None),
    ],
)
def test_a_longer_window_follows_the_documents_and_the_base(text, changes, expected):
    plain = workload()
    traits = replace(plain.traits, **{"is_decoder": True, "max_window": 8192} | changes)
    assert longer_window(replace(plain, traits=traits, longest_text_tokens=text), 256) == expected


@pytest.mark.parametrize("window", [8, 100, 512])
def test_a_batch_is_whole_windows(window):
    recipe = make_recipe(replace(workload().traits, window=window), 5000, 20_000, gpu=False)
    assert recipe.window == window and recipe.batch_tokens % window == 0 < recipe.batch_tokens


def test_a_given_window_is_trained_and_scored_with(tiny_base, corpus_folder, tmp_path):
    given = {"data": corpus_folder, "steps": 2, "blend": "none"}
    with pytest.raises(InputError, match="at most 96 tokens: lower --window"):
        library.train(tiny_base("gpt2"), "10min", tmp_path / "model", window=97, **given)
    made = library.train(tiny_base("gpt2"), "10min", tmp_path / "model", window=24, **given)
    scored = library.evaluate(tmp_path / "model", corpus_folder)
    assert (made["window"], scored["protocol"]["window"]) == (None, 24)
    assert made["valid"]["nats"] == pytest.approx(scored["nats"], rel=1e-5)


@pytest.mark.parametrize("helps", [True, False])
def test_the_reported_figures_are_those_of_the_window_that_the_model_gets(
    helps, tiny_base, corpus_folder, tmp_path, monkeypatch
):
    # So small a model gains nothing from more context, so the trial's result is tilted.
    collect, tilts = winner.collect_nats, iter([0, -1 if helps else 1])
    monkeypatch.setattr(winner, "collect_nats", lambda *given: collect(*given) + next(tilts))
    study = library.search(
        tiny_base("gpt2"), "10min", data=corpus_folder, steps=2, strategy="start", study="s"
    )
    library.export("s", tmp_path / "model")
    assert study["best"]["window"] == (96 if helps else None)
    assert any(step["cause"] == "window" for step in study["gains"]) == helps
    for model, split in (("s", "valid"), (tmp_path / "model", "test")):
        scored = library.evaluate(model, corpus_folder, split=split)
        assert scored["protocol"]["window"] == (96 if helps else 64)
        assert study["best"][split]["nats"] == pytest.approx(scored["nats"], rel=1e-5)
