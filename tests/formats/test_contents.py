"""An export holds the model's own files, and all that is said of it is true of those files."""

import json
import os
import re
import shutil
from unittest.mock import patch

import pytest

import cas
from cas.exporting.folder import export_seen
from cas.store.folder import StudyFolder
from tests import tiny
from tests.without_ray import in_this_process

STORED = tiny.ORACLES.parent / "stored"


def train_study(base, out, **given):
    """One that keeps its own weights, in float32, as a search does."""
    with patch.object(StudyFolder, "delete"):
        trained = cas.train(base, "10min", out, **given)
    shutil.rmtree(out)
    return trained


@pytest.fixture(scope="module")
def made(tiny_base, tmp_path_factory):
    """A study `done` with a blend, of a local base whose configuration holds paths."""
    root = tmp_path_factory.mktemp("private-place")
    base, text = shutil.copytree(tiny_base("gpt2"), root / "base"), tiny.write_corpus(root / "text")
    tiny.edit_config(base, _name_or_path="../private-place/base", init_from=str(root / "first"))
    with patch.dict(os.environ, CAS_HOME=str(root / "home")), in_this_process():
        train_study(base, root / "out", data=text, study="done", steps=16)
        assert "ngrams" in cas.export("done", root / "blended")["blend"]
    return root


@pytest.fixture(autouse=True)
def _its_home(made, monkeypatch):
    monkeypatch.setenv("CAS_HOME", str(made / "home"))


def card_of(folder):
    return (folder / "README.md").read_text()


def table_of(folder):
    """The card's perplexity for each split."""
    rows = re.findall(r"^\| ([^|]+) \| \d[^|\n]* \| ([\d.]+)", card_of(folder), re.M)
    return {split: float(value) for split, value in rows}


def measured(folder, made, split="valid"):
    value = cas.evaluate(folder, made / "text", split=split)["word_perplexity"]
    return pytest.approx(value, rel=2e-3)


def check_has_no_blend(folder):
    assert not (folder / "blend.safetensors").exists()
    assert "| Blend | none |" in card_of(folder) and "This model holds" not in card_of(folder)


@pytest.mark.parametrize("source", ["study", "folder"])
def test_blend_none_reports_the_networks_own_perplexity(made, tmp_path, source):
    model, out = "done" if source == "study" else made / "blended", tmp_path / "plain"
    result = cas.export(model, out, blend="none")
    check_has_no_blend(out)
    own = {"Validation": measured(out, made), "Test": measured(out, made, "test")}
    assert table_of(out) == own != table_of(made / "blended")
    if source == "study":
        assert result["blend"] == [] and result["test"]["word_perplexity"] == own["Test"]
        assert result["valid"] == result["change"]["after"] == result["network"]["valid"]


def test_a_copy_has_only_the_models_files_and_keeps_what_its_card_said(made, tmp_path):
    edited = shutil.copytree(made / "blended", tmp_path / "edited")
    (edited / "notes.txt").write_text("mine")
    (edited / "drafts").mkdir()
    cas.export(edited, copy := tmp_path / "copy")
    assert {f.name for f in copy.iterdir()} == {f.name for f in (made / "blended").iterdir()}
    cards = [re.sub(r"\| Latency .*", "", card_of(each)) for each in (copy, edited)]
    assert cards[0] == cards[1] and "This model holds phrases" in cards[0]
    assert table_of(copy)["Validation"] == measured(copy, made)


def test_the_card_says_which_phrases_the_blend_holds(made, tiny_base, without_ray, tmp_path):
    given = {"data": made / "text", "steps": 16, "public_text": True}
    cas.train(tiny_base("gpt2"), "10min", tmp_path / "public", **given)
    for folder, is_public in ((tmp_path / "public", True), (made / "blended", False)):
        assert ("even those that occur once" in card_of(folder)) == is_public
        assert ("no phrase that only one document" in card_of(folder)) != is_public


def test_the_record_of_the_training_text_is_carried_from_export_to_export(made, tmp_path):
    cas.export(made / "blended", tmp_path / "again", blend="none", precision="int8")
    first, again = (export_seen(each) for each in (made / "blended", tmp_path / "again"))
    assert first.is_complete and again.is_complete
    assert again.generations[0].bits.tobytes() == first.generations[0].bits.tobytes()


def test_a_blend_that_was_removed_by_hand_is_gone_from_the_copy_and_its_card(made, tmp_path):
    edited = shutil.copytree(made / "blended", tmp_path / "edited")
    tiny.edit_config(edited, drop=["blend"])
    cas.export(edited, copy := tmp_path / "copy")
    check_has_no_blend(copy)
    assert table_of(copy) == {
        "Validation": measured(copy, made),
        "Test": measured(copy, made, "test"),
    }


def test_quantising_measures_the_network_alone_again(made, tmp_path):
    result = cas.export("done", tmp_path / "int8", precision="int8")
    assert result["valid"]["word_perplexity"] == measured(tmp_path / "int8", made)
    cas.export(tmp_path / "int8", tmp_path / "alone", blend="none")
    alone = cas.evaluate(tmp_path / "alone", made / "text")
    assert result["network"]["valid"]["nats"] == pytest.approx(alone["nats"], rel=1e-6)
    assert result["test"] is None and result["network"]["test"] is None


def test_a_quantised_study_exported_in_float32_is_measured(tiny_base, made, without_ray, tmp_path):
    given = {"data": made / "text", "steps": 2, "blend": "none", "precision": "int8"}
    study = train_study(tiny_base("gpt2"), tmp_path / "m", **given)
    result = cas.export(study["study"], tmp_path / "whole", precision="float32")
    assert result["change"]["before"]["nats"] == pytest.approx(study["valid"]["nats"], rel=2e-5)
    assert result["change"]["before"] != result["change"]["after"]
    nats = cas.evaluate(tmp_path / "whole", made / "text")["nats"]
    assert result["valid"]["nats"] == pytest.approx(nats, rel=1e-6) != study["valid"]["nats"]


@pytest.mark.parametrize("text", ["the study's", "given", "gone"])
def test_the_transformers_format_never_reports_the_blend(made, tmp_path, text):
    out, data = tmp_path / "stock", [made / "text"] if text == "given" else []
    hidden = (made / "text").rename(made / "moved") if text == "gone" else None
    try:
        result = cas.export("done", out, format="transformers", data=data)
    finally:
        if hidden:
            hidden.rename(made / "text")
    check_has_no_blend(out)
    after = result["change"]["after"]
    assert not result.get("blend") and not result.get("test")
    assert list(table_of(out).values()) == [round(after["word_perplexity"], 2)]
    if text == "gone":
        assert not result.get("valid") and "sampled from the model" in next(iter(table_of(out)))
    else:
        assert result["valid"] == after
        assert after["word_perplexity"] == pytest.approx(measured(out, made).expected, rel=0.01)


@pytest.mark.parametrize("form", ["cas", "transformers", "onnx"])
@pytest.mark.quick_for("cas", "transformers")
def test_no_file_holds_a_path_of_this_machine(made, tmp_path, form):
    cas.export("done", tmp_path / "model", format=form)
    paths = ["private-place", str(tmp_path), "site-packages", cas.__path__[0]]
    for file in (tmp_path / "model").iterdir():
        assert not [path for path in paths if os.fsencode(path) in file.read_bytes()], file.name
    assert "cas train --base base " in card_of(tmp_path / "model")


@pytest.mark.parametrize("name", ["format-1/export", "format-4/rounded"])
def test_a_copy_of_an_old_export_loses_its_paths_and_keeps_its_own_perplexity(name, tmp_path):
    old, new = STORED / name, tmp_path / "model"
    warnings = cas.export(old, new)["warnings"]
    base = json.loads((old / "config.json").read_text())["spec"]["architecture"]["base"]
    assert base.startswith("/") and base not in card_of(new) + (new / "config.json").read_text()
    own = {split: value for split, value in table_of(old).items() if "made from" not in split}
    assert own and table_of(new) == own
    for said in (card_of(new), " ".join(warnings)):
        assert ("even those that occur once" in said) == (old / "blend.safetensors").exists()
    assert cas.load(new).score("my card was lost") == cas.load(old).score("my card was lost")
