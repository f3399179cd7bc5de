"""What earlier versions wrote must open, resume and score, here in a moved `CAS_HOME`."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from safetensors.torch import save_file

import cas
from cas.data.seen import read_seen
from cas.data.sources import open_corpus
from cas.model.blend.blend import read_blend
from cas.model.tensor_files import read_tensors
from cas.store.queries import TrialQuery, matching
from cas.store.studies import open_studies
from tests.data.reading import spec, split_texts
from tests.stored.make import TEXTS

EXPLANATIONS = ("reason", "gains")
"""Worked out from what is stored, in words that may change."""
FIXTURES = sorted(path.parent for path in Path(__file__).parent.glob("*/expected.json"))


@pytest.fixture(params=FIXTURES, ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch, without_ray):
    copy = shutil.copytree(request.param, tmp_path / "stored")
    monkeypatch.setenv("CAS_HOME", str(copy / "home"))
    return copy


@pytest.fixture
def expected(stored):
    return json.loads((stored / "expected.json").read_text())


def holds(new, old):
    """Whether `new` has all that `old` had. Later versions may add keys."""
    if isinstance(old, dict):
        stored = {key: value for key, value in old.items() if key not in EXPLANATIONS}
        return all(key in new and holds(new[key], value) for key, value in stored.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == (pytest.approx(old, rel=1e-4) if isinstance(old, float) else old)


def test_studies_open_whole_and_their_models_score_the_same(stored, expected):
    with open_studies() as studies:
        for name, view in expected["studies"].items():
            assert holds(studies.view(name).plain(), view)
    for name, scores in expected["scores"].items():
        assert holds(cas.load(name).score(TEXTS), scores)


def test_the_old_export_and_a_new_one_score_the_same(stored, expected):
    cas.export("finished", stored / "again")
    for folder in ("export", "again"):
        assert holds(cas.load(stored / folder).score(TEXTS), expected["scores"]["finished"])


@pytest.mark.parametrize(("name", "more"), [("stopped", None), ("finished", "5min")])
@pytest.mark.quick_for("format-1", FIXTURES[-1].name)
def test_a_study_resumes(stored, expected, name, more):
    before = expected["studies"][name]["trials"]
    study = cas.resume(name, add_budget=more, data=stored / "text")
    assert (study["state"], study["best"]["test"]["complete"]) == ("finished", True)
    assert {trial["state"] for trial in study["trials"][len(before) :]} <= {"complete", "pruned"}
    assert holds(
        [trial["curve"] for trial in study["trials"][: len(before)]], [t["curve"] for t in before]
    )
    assert len(study["trials"]) > len(before)


def newer_json(pattern):
    def change(stored):
        for file in stored.glob(pattern):
            file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 99}))

    return change


def newer_rows(statement):
    def change(stored):
        with closing(sqlite3.connect(stored / "home" / "cas.db")) as database, database:
            database.execute(statement)

    return change


def newer_checkpoints(stored):
    for file in stored.glob("home/studies/*/trial-*"):
        tensors, note = read_tensors(file)
        file.unlink()
        save_file(tensors, file, {"cas": json.dumps(note | {"format": 99})})


@pytest.mark.parametrize(
    ("change", "model", "named"),
    [
        (newer_json("export/config.json"), "export", "export"),
        (newer_json("home/studies/*/base-0/base.json"), "finished", "base.json"),
        (newer_checkpoints, "finished", "trial-"),
        (newer_rows("UPDATE cas_studies SET format = 99"), "finished", "study 'finished'"),
        (newer_rows("UPDATE cas_schema_version SET version_num = '99'"), "finished", "cas.db"),
    ],
)
def test_a_newer_format_is_refused_by_name(stored, monkeypatch, change, model, named):
    change(stored)
    monkeypatch.chdir(stored)
    with pytest.raises(cas.InputError, match=f"{named}.* format 99.*Upgrade CAS"):
        cas.load(model)


def test_migrated_trials_can_be_filtered(stored, expected):
    trials = expected["studies"]["finished"]["trials"]
    tests = {
        "frozen": (1, lambda a: 1 in a["frozen"]),
        "rnn": ("lstm", lambda a: bool(a["rnns"])),
        "head": ("linear", lambda a: a["head"] == "linear"),
    }
    with open_studies() as studies:
        for key, (value, holds_for) in tests.items():
            found = matching(studies, studies.get("finished"), TrialQuery(**{key: value}))
            wanted = [trial["number"] for trial in trials if holds_for(trial["architecture"])]
            assert [trial.number for trial in found] == wanted != []


def test_a_checkpoint_of_any_format_that_is_overwritten_is_refused(stored):
    for path in stored.glob("home/studies/*/trial-*"):
        with path.open("rb+") as file:
            file.seek(path.stat().st_size // 2)
            file.write(b"\xff" * 4096)
    with pytest.raises(cas.InputError, match=r"trial-\d+.safetensors is damaged"):
        cas.export("finished", stored / "again")


@pytest.mark.parametrize(
    ("fixture", "export", "study"),
    [("format-4", "rounded", "limited"), ("format-6", "shaped", "shaped")],
)
def test_a_quantised_export_scores_nearly_as_its_study_did(fixture, export, study):
    folder = Path(__file__).parent / fixture
    expected = json.loads((folder / "expected.json").read_text())["scores"][study]
    found = [each["logprob"] for each in cas.load(folder / export).score(TEXTS)]
    assert found == pytest.approx([each["logprob"] for each in expected], rel=0.01)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_blend_with_a_cache_scores_as_it_did(version):
    file = Path(__file__).parent / "blends" / f"format-{version}.safetensors"
    model = cas.load(Path(__file__).parent / "format-4" / "export")
    model._loaded.model.blend = blend = read_blend(file)
    assert (blend.private, blend.ngrams.backoff_scale) == (
        (True, 0.25) if version > 2 else (False, 1)
    )
    ((text, logprob),) = json.loads(file.with_suffix(".json").read_text()).items()
    assert model.score([text])[0]["logprob"] == pytest.approx(logprob, abs=1e-3)


def test_a_record_of_training_text_gives_the_splits_that_it_did():
    folder = Path(__file__).parent / "exports"
    expected, seen = (
        json.loads((folder / "format-4.json").read_text()),
        read_seen(folder / "format-4"),
    )
    assert holds(cas.load(folder / "format-4").score(TEXTS), expected["scores"])
    splits = split_texts(open_corpus(spec(folder / "text"), seen=seen.ancestors))
    assert splits == expected["splits"] and len(seen.generations) == 2
    assert seen.overlaps(splits["train"]).all() and not seen.overlaps(splits["test"]).any()
