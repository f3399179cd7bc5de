import json
import os
import shutil
import subprocess
from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest

import cas as library
from cas import export as cas_export
from cas.errors import InputError
from cas.exporting import study as leader
from cas.exporting.card import model_card, study_history
from cas.exporting.folder import save_export
from cas.exporting.names import resolve_base, resolve_model
from cas.inference.model import Model
from cas.model.checkpoint import read_checkpoint, write_checkpoint
from cas.records.metrics import Metrics
from cas.records.studies import Best
from cas.store.folder import folder_of
from cas.store.studies import open_studies
from cas.values import to_json
from tests.model.blends import with_random_blend
from tests.without_ray import in_this_process


@pytest.fixture(scope="module")
def searched(tiny_base, corpus_folder, tmp_path_factory):
    """A home with one finished study."""
    home = tmp_path_factory.mktemp("searched")
    plan = {"steps": 4, "strategy": "none"}
    with patch.dict(os.environ, CAS_HOME=str(home)), in_this_process():
        library.search(tiny_base(), "10min", data=corpus_folder, study="done", **plan)
    return home


@pytest.fixture
def studies(searched, fresh_home):
    shutil.copytree(searched, fresh_home)
    with open_studies(None) as opened:
        yield opened


def test_an_export_stands_alone_and_scores_what_the_study_says(
    cas, studies, corpus_folder, fresh_home, tmp_path
):
    metrics = cas.json("export", "done", tmp_path / "model")
    by_name = library.load("done").score(["my card was lost"])
    best = studies.get("done").best
    assert metrics["test"] == library.status("done")["best"]["test"]
    moved = (tmp_path / "model").rename(tmp_path / "moved")
    shutil.rmtree(fresh_home / "studies")
    empty = {"CAS_HOME": str(tmp_path / "empty"), "HF_HOME": str(tmp_path / "empty")}
    data = ("--data", corpus_folder, "--split", "test")
    again = cas.json("eval", moved, *data, env=os.environ | empty)
    assert again["nats"] == pytest.approx(best.test.nats, rel=1e-6)
    assert library.load(moved).score(["my card was lost"]) == by_name
    assert f"{best.test.word_perplexity:.2f}" in (moved / "README.md").read_text()


def test_the_command_leaves_out_the_blend(cas, learned, tmp_path):
    loaded = learned()
    (tmp_path / "blended").mkdir()
    save_export(
        tmp_path / "blended", replace(loaded, model=with_random_blend(deepcopy(loaded.model)))
    )
    said = cas("export", tmp_path / "blended", tmp_path / "plain", "--blend", "none").stdout
    assert "Change" in said and not (tmp_path / "plain" / "blend.safetensors").exists()
    assert library.load(tmp_path / "plain").score("my card") == Model(loaded).score("my card")


def test_nothing_is_replaced(studies, tmp_path):
    cas_export("done", tmp_path / "model")
    with pytest.raises(InputError, match="holds a model already"):
        cas_export("done", tmp_path / "model")
    with pytest.raises(InputError, match="Did you mean 'done'"):
        cas_export("dome", tmp_path / "other")
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize("change", ["replaced", "removed"])
@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_checkpoint_that_changes_while_it_is_read(studies, tmp_path, monkeypatch, change, moment):
    study = studies.get("done")
    best, path = replace(study.best, test=None), folder_of(study).checkpoint(study.best.trial)
    studies.update(study, best=to_json(best))
    old = read_checkpoint(path)
    newer = replace(
        old,
        weights=old.weights | {"head.bias": old.weights["head.bias"] + 1},
        progress=old.progress | {"metrics": to_json(replace(best.valid, nats=123.0))},
    )

    def move_on():
        monkeypatch.setattr(leader, "read_checkpoint", read_checkpoint)
        if change == "replaced":
            write_checkpoint(path, newer)
        else:
            write_checkpoint(folder_of(study).checkpoint(7), newer)
            studies.update(study, best=to_json(replace(best, trial=7)))
            path.unlink()

    def disturbed(path):
        early = read_checkpoint(path) if moment == "after" else None
        move_on()
        return early or read_checkpoint(path)

    monkeypatch.setattr(leader, "read_checkpoint", disturbed)
    assert cas_export("done", tmp_path / "model")["valid"]["nats"] == 123
    head = library.load(tmp_path / "model")._loaded.model.head
    assert head.bias.equal(newer.weights["head.bias"])


@pytest.mark.slow
def test_a_running_study_is_exported(cas, tiny_base, corpus_folder, fresh_home, tmp_path):
    what = ("--base", tiny_base(), "--data", corpus_folder, "--study", "live", "--workers", 1)
    command = cas.command("search", *what, "--budget", "1h", "--steps", 60, ray=False)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as search:
        try:
            with open_studies(None) as studies:
                next(_ for _ in search.stderr if (study := studies.find("live")) and study.best)
                metrics = library.export("live", tmp_path / "model")
                assert studies.get("live").state == "running"
        finally:
            search.terminate()
            search.communicate()
    assert metrics["test"] is None
    again = cas.json("eval", tmp_path / "model", "--data", corpus_folder)
    assert again["words"] == metrics["valid"]["words"]
    assert again["nats"] == pytest.approx(metrics["valid"]["nats"], rel=2e-3)


def test_training_writes_a_card(cas, tiny_base, corpus_folder, tmp_path):
    what = ("--base", tiny_base("gpt2"), "--data", corpus_folder, "--rnn", "gru:8@1")
    result = cas.json("train", *what, "--budget", "5min", "--steps", 2, "--out", tmp_path / "model")
    card = (tmp_path / "model" / "README.md").read_text()
    assert "| RNNs | `gru:8@1` |" in card
    assert f"| {result['test']['word_perplexity']:.2f} |" in card


def test_a_files_name_stays_text_in_the_card(learned, pinned):
    loaded, metrics = learned(), Metrics(nats=9, words=3, tokens=3, bytes=9, complete=False)
    best = Best(trial=0, architecture=loaded.model.spec.architecture, valid=metrics)
    study = SimpleNamespace(settings=SimpleNamespace(corpus="`<script>|{x}\n# y"))
    study.warnings = ("It ended early: /home/ann/data/a.txt is gone, and/or https://a.org/b/c.",)
    card = model_card(loaded, "cas", study_history(study, best, pinned("bert"), loaded), 0.01)
    assert "**It ended early: a.txt is gone, and/or https://a.org/b/c.**" in card
    assert r"| Data | `` `<script>\|{x} # y `` |" in card
    assert "3 words (a part of the split) | 20.09" in card


@pytest.mark.parametrize("damage", ["format", "model.safetensors", "tokenizer.json"])
def test_a_newer_or_damaged_export_is_refused(exported, tmp_path, damage):
    folder = shutil.copytree(exported(), tmp_path / "model")
    if damage == "format":
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"format": 99}))
    else:
        (folder / damage).write_bytes((folder / damage).read_bytes()[:-100])
    with pytest.raises(InputError, match=damage):
        library.load(folder)


@pytest.mark.parametrize("file", ["trial-0.safetensors", "base-0/weights-0.safetensors"])
@pytest.mark.parametrize("fill", [b"\xff" * 4096, b"\x01"], ids=["4 KB", "one byte"])
def test_a_file_damaged_within_is_refused_by_name(studies, tmp_path, file, fill):
    overwrite(folder_of(studies.get("done")).path / file, fill)
    with pytest.raises(InputError, match=f"{file} is .*damaged"):
        library.export("done", tmp_path / "model")
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json"])
def test_an_export_damaged_within_is_refused_by_name(exported, tmp_path, file):
    overwrite(shutil.copytree(exported(), tmp_path / "model") / file, b"\x01")
    with pytest.raises(InputError, match=f"{file} is .*damaged"):
        library.load(tmp_path / "model")


def overwrite(path, fill):
    with path.open("rb+") as file:
        file.seek(path.stat().st_size // 2 // 4 * 4)
        file.write(fill)


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def scores(model):
    return library.load(model).score("my card was lost")


def test_a_models_folder_comes_before_a_study_in_every_command(studies, exported, here):
    of_study = scores("done")
    (here / "done").mkdir()
    (here / "done" / "train.txt").write_text("Data hides nothing.")
    assert resolve_base("done", studies.find) == studies.get("done")
    assert cas_export("done", "first")["study"] == "done" and scores("done") == of_study
    shutil.copytree(exported("gpt2"), here / "done", dirs_exist_ok=True)
    assert resolve_base("done", studies.find) == here / "done"
    cas_export("done", "second")
    assert scores("second") == scores("done") == scores(exported("gpt2")) != of_study
    assert cas_export("done", "third", trial=studies.get("done").best.trial)["study"] == "done"


def test_a_folder_comes_before_an_alias_except_as_a_base(tiny_base, here):
    shutil.copytree(tiny_base("gpt2"), here / "gpt2")
    assert scores("gpt2") == scores(tiny_base("gpt2"))
    study = object()
    for name in ("gpt2", "bert-tiny", "owner/name"):
        assert resolve_base(name, lambda _: study) is None
    assert resolve_model("bert-tiny", lambda _: study) is study


def test_a_folder_of_another_format_is_named_as_that(
    studies, tiny_base, corpus_folder, without_ray, here
):
    given = {"data": corpus_folder, "steps": 1, "target": "transformers", "study": "my study"}
    library.train(tiny_base("gpt2"), "10min", "stock", **given)
    with pytest.raises(InputError, match=r"transformers format.*cas export 'my study' DIR"):
        cas_export("stock", "out")
    library.train(tiny_base("gpt2"), "10min", "both", **given | {"study": "both"})
    assert cas_export("both", "again")["study"] == "both"
    shutil.copytree("stock", "done")
    with pytest.raises(InputError, match=r"transformers format.*hides the study"):
        cas_export("done", "out")
    (here / "graph").mkdir()
    (here / "graph" / "model.onnx").touch()
    for use in (library.load, lambda name: cas_export(name, "out")):
        with pytest.raises(InputError, match="onnx format"):
            use("graph")
    with pytest.raises(InputError, match="untuned base"):
        cas_export("gpt2", "out")
    assert not (here / "out").exists()
