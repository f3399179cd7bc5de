"""`--base MODEL`: going on from an export or a study, on new text."""

import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import cas
from cas.data.seen import SEEN_FILE, SeenText, read_seen
from cas.data.sources import open_as_trained
from cas.data.tokens import open_tokens
from cas.errors import InputError
from cas.exporting.folder import load_export
from cas.files import cache_folder
from cas.model.model import LanguageModel
from cas.pretrained.weights import load_weights
from cas.run.ancestry import seen_by
from cas.store.studies import open_studies
from cas_workers.training.trainer import first_checkpoint
from tests import tiny
from tests.data.prose import prose
from tests.data.reading import as_lines, corpus_of, saved, spec, split_texts
from tests.model.models import assert_close, predictions
from tests.training.prepared import job_inputs

pytestmark = pytest.mark.usefixtures("without_ray")


@pytest.fixture(scope="module")
def new_text(tmp_path_factory):
    """Like the old, with words that it lacks."""
    rng, path = random.Random(0), tmp_path_factory.mktemp("new") / "new.txt"
    lines = (f"{line} {rng.choice(['xq', 'zj', 'q7'])}" for line in tiny.sentences(900, seed=5))
    path.write_text("\n".join(lines))
    return path


@pytest.mark.parametrize(
    ("family", "layers"),
    [
        ("bert", {"rnn": "gru:8@1", "readout": "query", "head": "mixture"}),
        ("gpt_neox", {"adapter": "lora:4"}),
        ("transfo-xl", {"freeze": "embeddings"}),
    ],
)
@pytest.mark.quick_for("gpt_neox")
def test_it_starts_as_the_model_ended(tiny_base, corpus_folder, new_text, tmp_path, family, layers):
    folder = tmp_path / "old"
    cas.train(
        tiny_base(family), "10min", folder, data=corpus_folder, steps=4, blend="none", **layers
    )
    old, inputs = load_export(folder).model, job_inputs(folder, new_text)
    base = load_weights(inputs.base)
    start = first_checkpoint(old.spec, open_tokens(inputs.tokens_folder, "train"), base)
    assert set(start.weights["kept"].tolist()) > set(old.kept.tolist()) or family == "transfo-xl"
    same = LanguageModel(old.spec, base, {"kept": old.kept})
    assert_close(predictions(same), predictions(old), 1e-5)
    if family == "gpt_neox":  # Among the ids that it had, the odds are as they were.
        wider = LanguageModel(old.spec, base, start.weights)
        odds = (torch.log_softmax(predictions(each)[..., old.kept], -1) for each in (wider, old))
        assert_close(*odds)


@pytest.mark.slow
def test_a_study_is_brought_up_to_date_and_reports_on_both_texts(
    tiny_base, corpus_folder, new_text, tmp_path, fresh_home
):
    quick = {"strategy": "start", "steps": 3}
    first = cas.search(tiny_base(), "10min", data=corpus_folder, study="old", **quick)
    cas.export("old", tmp_path / "old")
    options = {"data": new_text, "old_data": corpus_folder, "steps": 12}
    updated = cas.train("old", "10min", tmp_path / "new", **options)
    fresh = cas.train(tiny_base(), "10min", tmp_path / "fresh", data=new_text, steps=12)
    assert updated["layers"] == first["best"]["layers"]
    assert updated["network"]["test"]["nats"] < fresh["network"]["test"]["nats"]
    for when, model in (("before", "old"), ("after", "new")):
        scored = cas.evaluate(tmp_path / model, corpus_folder)["nats"]
        assert updated["old_text"][when]["nats"] == pytest.approx(scored, rel=1e-5)
    counts = [load_export(tmp_path / m).model.blend.ngrams.count for m in ("old", "fresh", "new")]
    assert max(counts[:2]) < counts[2] < sum(counts[:2])
    assert "| Old text, now |" in (tmp_path / "new" / "README.md").read_text()
    again = cas.search(tmp_path / "new", "10min", data=corpus_folder, steps=1)
    assert again["state"] == "finished"


def test_old_text_needs_a_model_that_cas_made(tiny_base, corpus_folder):
    with pytest.raises(InputError, match="--old-data needs"):
        cas.search(tiny_base(), "1min", data=corpus_folder, old_data=corpus_folder, dry_run=True)


@pytest.mark.slow
def test_a_deep_model_with_frozen_blocks_changes_its_adapters_rank(corpus_folder, tmp_path):
    tiny.MAKERS["llama"](tmp_path / "base", num_hidden_layers=5)
    (tmp_path / "space.toml").write_text(
        'adapter_ranks = [2, 4]\nheads = ["pretrained"]\ndropouts = [0]\nl2sp_scales = [1]\n'
        "learning_rates = [1e-3]\n[rnn]\nmost = 0"
    )
    quick = {"data": corpus_folder, "steps": 2, "blend": "none"}
    cas.train(tmp_path / "base", "10min", tmp_path / "old", freeze="3", **quick)
    study = cas.search(tmp_path / "old", "10min", space=tmp_path / "space.toml", **quick)
    assert "adapter lora:4" in {trial["move"] for trial in study["trials"]}
    assert not any(trial["error"] for trial in study["trials"])


QUICK = {"steps": 1, "blend": "none"}


@pytest.fixture
def files(tmp_path, fresh_home):
    return [saved(tmp_path / f"{name}.txt", as_lines(prose(120, name, (7, 9)))) for name in "abc"]


def splits_of(folder, *paths):
    return split_texts(open_as_trained(spec(*paths), read_seen(folder)))


def test_a_grandchild_holds_out_nothing_that_was_trained_on(tiny_base, files, tmp_path):
    a, b, c = files
    cas.train(tiny_base(), "10min", tmp_path / "first", data=a, **QUICK)
    trained = set(splits_of(tmp_path / "first", a)["train"])
    cas.search(tmp_path / "first", "10min", data=b, study="second", strategy="start", **QUICK)
    cas.export("second", tmp_path / "second-export")
    trained |= set(splits_of(tmp_path / "second-export", b)["train"])
    shutil.rmtree(tmp_path / "first")
    third = cas.train("second", "10min", tmp_path / "third", data=[c, b, a], **QUICK)
    splits = splits_of(tmp_path / "third", c, b, a)
    assert not trained & {*splits["valid"], *splits["test"]}
    assert third["test"]["words"] == sum(len(line.split()) + 1 for line in splits["test"])
    assert trained & set(split_texts(corpus_of(c, b, a))["test"])
    scored = cas.evaluate(tmp_path / "third", [c, b, a], split="test")
    assert scored["nats"] == pytest.approx(third["test"]["nats"], rel=1e-4)


def test_a_child_resumes_on_its_own_splits_without_its_parent(tiny_base, files, tmp_path):
    cas.train(tiny_base(), "10min", tmp_path / "first", data=files[0], **QUICK)
    options = {"data": files, "study": "child", "strategy": "start", **QUICK}
    before = cas.search(tmp_path / "first", "10min", **options)["best"]["test"]
    shutil.rmtree(tmp_path / "first")
    shutil.rmtree(cache_folder("text"))
    after = cas.resume("child", add_budget="1min")["best"]["test"]
    assert (after["words"], after["bytes"]) == (before["words"], before["bytes"])


def test_a_parent_of_an_earlier_format_is_known_from_its_study_or_old_data(
    tmp_path, monkeypatch, caplog
):
    stored = shutil.copytree(Path(__file__).parents[1] / "stored/format-4", tmp_path / "stored")
    monkeypatch.setenv("CAS_HOME", str(stored / "home"))
    lines, export = (stored / "text/train.txt").read_text().splitlines(), str(stored / "export")
    assert seen_by("finished", None, open_studies) == SeenText(is_complete=False)
    assert seen_by(export, spec(stored / "text"), open_studies).overlaps(lines).all()
    with open_studies() as studies:
        study = studies.get("finished")
        data = replace(study.settings.data, paths=(str(stored / "text"),))
        studies.update(study, settings=replace(study.settings, data=data))
    seen = seen_by("finished", None, open_studies)
    assert seen.is_complete and seen.overlaps(lines).all()
    cas.train(export, "10min", tmp_path / "child", data=stored / "text", **QUICK)
    assert "no record of its training text" in caplog.text
    assert not seen_by(str(tmp_path / "child"), None, open_studies).is_complete


def test_an_export_whose_record_is_removed_still_runs(tiny_base, files, tmp_path):
    cas.train(tiny_base(), "10min", tmp_path / "first", data=files[0], **QUICK)
    (copy := shutil.copytree(tmp_path / "first", tmp_path / "copy") / SEEN_FILE).unlink()
    assert cas.load(copy.parent).score(["a"]) == cas.load(tmp_path / "first").score(["a"])
    assert not seen_by(str(copy.parent), None, open_studies).is_complete


def test_published_splits_that_were_trained_on_are_refused(tiny_base, files, tmp_path, monkeypatch):
    a, b, c = files
    for split, file in (("train", b), ("valid", c), ("test", a)):
        saved(tmp_path / "named/ptb" / f"ptb.{split}.txt", file.read_text())
    monkeypatch.setenv("CAS_DATA_DIR", str(tmp_path / "named"))
    cas.train(tiny_base(), "10min", tmp_path / "first", data=a, **QUICK)
    with pytest.raises(InputError, match=r"trained on \d+% of the test split of ptb"):
        cas.train(tmp_path / "first", "10min", tmp_path / "second", data="ptb", **QUICK)
