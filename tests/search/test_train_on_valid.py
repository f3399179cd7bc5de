"""`--train-on-valid`: the finished model learns that text, and nothing is measured on it."""

import json

import pytest

import cas
from cas.controller.planning.plan import final_evaluation
from cas.exporting.arpa import export as arpa
from cas.exporting.folder import load_export
from cas.store.folder import folder_of
from cas.store.studies import open_studies
from tests import tiny
from tests.model.blends import phrases_of

pytestmark = pytest.mark.usefixtures("fresh_home", "without_ray")


def write_splits(folder, suffix="jsonl"):
    """Only the held-out text has the verb `lost`."""
    rows = list(dict.fromkeys(tiny.sentences(3000)))
    known, new = ([row for row in rows if ("lost" in row) == has] for has in (False, True))
    folder.mkdir()
    for split, own in {"train": known[:150], "valid": new[:60], "test": new[60:120]}.items():
        lines = (json.dumps({"text": row}) for row in own) if suffix == "jsonl" else own
        (folder / f"{split}.{suffix}").write_text("\n".join(lines) + "\n")
    return folder


def stored(name):
    with open_studies() as studies:
        return studies.get(name)


def test_the_tested_and_exported_model_is_the_one_that_learnt_it(tiny_base, tmp_path, monkeypatch):
    data = write_splits(tmp_path / "text")
    given = {"data": data, "steps": 10, "strategy": "start"}
    control = cas.search(tiny_base("gpt2"), "10min", study="control", **given)["best"]
    study = cas.search(tiny_base("gpt2"), "10min", study="s", train_on_valid=True, **given)
    best = study["best"]
    assert best["valid"]["nats"] == pytest.approx(control["valid"]["nats"], rel=1e-6)
    assert best["network"]["test"]["nats"] < control["network"]["test"]["nats"]
    assert best["tokens_trained"] > control["tokens_trained"]
    plans = (stored(name).plan for name in ("control", "s"))
    less, more = (final_evaluation(each.bases[0], 600, 3000).seconds for each in plans)
    assert more > less

    cas.export("s", out := tmp_path / "model")
    assert "before --train-on-valid" in (out / "README.md").read_text()
    for model in ("s", out):
        tested = cas.evaluate(model, data, split="test")
        assert tested["nats"] == pytest.approx(best["test"]["nats"], rel=1e-4)
        with pytest.raises(cas.InputError, match="Give --split test"):
            cas.evaluate(model, data)
    change = cas.export("s", tmp_path / "int8", precision="int8")["change"]
    assert (change["text"], change["before"]["words"]) == ("the test text", best["test"]["words"])
    with pytest.raises(cas.InputError, match="trained on now or was before"):
        cas.train(out, "10min", tmp_path / "next", data=data, steps=1)
    monkeypatch.setattr(arpa, "sampled_lines", lambda *_: pytest.fail("It could quote valid."))
    assert cas.export("s", tmp_path / "arpa", format="arpa")["written"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suffix", "is_public", "is_counted"),
    [("jsonl", False, True), ("txt", True, True), ("txt", False, False)],
)
def test_it_is_counted_wherever_that_keeps_the_rule_of_privacy(
    tiny_base, tmp_path, suffix, is_public, is_counted
):
    given = {"data": write_splits(tmp_path / "text", suffix), "public_text": is_public}
    cas.train(tiny_base(), "10min", tmp_path / "model", steps=2, train_on_valid=True, **given)
    loaded = load_export(tmp_path / "model")
    (verb,) = loaded.lexicon.spell(["lost"]).ids
    phrases = (each for each in phrases_of(loaded.model.blend.ngrams) if len(each) > 1)
    assert any(verb in each for each in phrases) == is_counted


@pytest.mark.slow
def test_its_weights_are_made_again_if_lost_and_only_the_latest_are_kept(tiny_base, tmp_path):
    data = write_splits(tmp_path / "text")
    given = {"data": data, "steps": 2, "strategy": "start", "train_on_valid": True}
    cas.search(tiny_base(), "10min", study="s", **given)
    (first,) = (folder := folder_of(stored("s")).path).glob("final-*")
    first.write_bytes(first.read_bytes()[:-9])
    best = cas.resume("s", add_budget="1min")["best"]
    (second,) = folder.glob("final-*")
    tested = cas.evaluate("s", data, split="test")
    assert second != first and tested["nats"] == pytest.approx(best["test"]["nats"], rel=1e-4)
