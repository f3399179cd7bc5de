"""`cas train`, which is a study of one trial."""

import errno
import json
import os
import shutil
import signal
import time
from dataclasses import replace

import pytest
import sqlalchemy as sa

import cas as library
from cas.controller.budget import parse_budget
from cas.errors import CasError, InputError
from cas.exporting import writing
from cas.files import stamp
from cas.run import manage
from cas.schemas.plans import Plan
from cas.schemas.requests import StudyRequest
from cas.store.folder import is_exported
from cas.store.studies import Studies, open_studies
from tests.search.test_resume import fail_in_final_training, stop_final_training_at

pytestmark = pytest.mark.usefixtures("fresh_home")


@pytest.fixture
def train(tiny_base, corpus_folder, tmp_path, without_ray):
    def run(out="model", **options):
        options = {"data": corpus_folder, "steps": 8} | options
        return library.train(tiny_base(), "10min", tmp_path / out, **options)

    return run


def nats(model, corpus_folder):
    return pytest.approx(library.evaluate(model, corpus_folder)["nats"], rel=1e-5)


@pytest.mark.slow
def test_it_is_listed_runs_again_unnamed_and_leaves_no_weights(
    train, fresh_home, tmp_path, corpus_folder
):
    first, second = train(freeze="0", rnn="gru:8@1"), train("other")
    assert (first["architecture"]["frozen"], first["state"]) == ([0], "finished")
    assert [study["study"] for study in library.status()] == [second["study"], first["study"]]
    (trial,) = library.status(first["study"])["trials"]
    assert trial["architecture"] == first["architecture"]
    assert not [*(fresh_home / "studies").iterdir()]
    library.export(first["study"], tmp_path / "copy")
    for model in (tmp_path / "model", tmp_path / "copy", first["study"]):
        assert first["valid"]["nats"] == nats(model, corpus_folder)
    (tmp_path / "model").rename(tmp_path / "moved")
    with pytest.raises(InputError, match=r"only in .*model, which has been moved"):
        library.load(first["study"])


def test_the_plan_is_for_the_steps_that_it_takes(train):
    name = train(steps=5)["study"]
    with open_studies() as studies:
        plan = studies.get(name).plan
        view = Plan.of(plan)
    assert plan.bases[0].tokens == view.tokens == 5 * view.bases[0].batch_tokens
    assert library.status(name)["trials"][0]["tokens"] == view.tokens


def test_stopped_it_exports_and_resumed_it_ends_as_in_one_go(
    train, monkeypatch, tmp_path, corpus_folder
):
    with monkeypatch.context() as patched:
        stop_final_training_at(patched, 1)
        early = train(study="s")
    assert (early["state"], early["test"]) == ("stopped", None)
    assert early["valid"]["nats"] == nats(tmp_path / "model", corpus_folder)
    best = library.resume("s")["best"]
    assert best["valid"] == train("whole")["valid"]
    assert best["valid"]["nats"] == nats(tmp_path / "model", corpus_folder)


def test_stopped_in_int8_it_reports_the_quantised_file(train, monkeypatch, tmp_path, corpus_folder):
    with monkeypatch.context() as patched:
        stop_final_training_at(patched, 1)
        early = train(study="s", precision="int8")
    assert early["state"] == "stopped" and early["change"]["before"] != early["valid"]
    for result, out in ((early, "model"), (library.export("s", tmp_path / "copy"), "copy")):
        assert (result["precision"], result["valid"]) == ("int8", result["change"]["after"])
        assert result["valid"]["nats"] == nats(tmp_path / out, corpus_folder)
        assert result["size_bytes"] == sum(f.stat().st_size for f in (tmp_path / out).iterdir())


def test_a_resume_replaces_only_its_own_unchanged_files(train, monkeypatch, tmp_path):
    with monkeypatch.context() as patched:
        stop_final_training_at(patched, 1)
        train(study="s")
    notes, card = (tmp_path / "model" / name for name in ("notes.txt", "README.md"))
    for file in (notes, card):
        file.write_text("mine")
    with pytest.raises(CasError, match=r"README\.md has been added or changed.*cas export s DIR"):
        library.resume("s")
    assert card.read_text() == "mine"
    card.unlink()
    assert library.resume("s")["state"] == "finished"
    assert notes.read_text() == "mine"


def test_its_name_works_for_as_long_as_the_models_own_files_are_the_same(train, tmp_path):
    (folder := tmp_path / "model").mkdir(mode=0o700)
    train(study="s")
    assert folder.stat().st_mode & 0o777 == 0o700
    expected = library.load("s").score("the cat")
    shutil.copytree(folder.rename(tmp_path / "backup"), folder, copy_function=shutil.copy)
    for name in (".DS_Store", "README.md"):
        (folder / name).write_text("mine")
    assert library.load("s").score("the cat") == expected
    train("other", seed=1)
    shutil.copy(tmp_path / "other" / "model.safetensors", folder)
    with pytest.raises(InputError, match="moved or changed"):
        library.load("s")


def test_a_study_that_holds_the_older_stamp_of_its_folder_works_too(train, tmp_path):
    train(study="s")
    (tmp_path / "model" / "seen.safetensors").unlink(missing_ok=True)
    with open_studies() as studies:
        settings = (study := studies.get("s")).settings
        older = replace(settings.training, exported=stamp(*sorted((tmp_path / "model").glob("*"))))
        studies.update(study, settings=replace(settings, training=older))
        (tmp_path / "model" / ".DS_Store").write_text("mine")
        assert is_exported(studies.get("s"))
        os.utime(tmp_path / "model" / "model.safetensors", (0, 0))
        assert not is_exported(studies.get("s"))


def test_two_trainings_cannot_aim_at_one_folder(train, tiny_base, tmp_path):
    request = StudyRequest.of(base=str(tiny_base()), budget="1min", out=tmp_path / "model")
    with open_studies() as studies, studies.driving("key"):
        manage.create(studies, "first", parse_budget("1min"), manage.settings_for(request), "key")
        with pytest.raises(InputError, match="'first' is training into"):
            train()


def test_a_run_whose_export_fails_is_kept(train, monkeypatch, tmp_path, corpus_folder):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patched:
        patched.setattr(writing, "save_export", full)
        with pytest.raises(CasError, match=r"No space left.*cas resume s.*cas export s DIR"):
            train(study="s")
    assert not (tmp_path / "model").exists()
    figures = library.export("s", tmp_path / "elsewhere")["valid"]
    assert library.resume("s")["state"] == "finished"
    assert figures["nats"] == nats(tmp_path / "model", corpus_folder)


def test_an_export_that_cannot_be_recorded_does_not_hinder_the_next(
    train, monkeypatch, tmp_path, corpus_folder
):
    update = Studies.update

    def full_after_the_export(*args, **changes):
        if (tmp_path / "model" / "config.json").exists():
            raise sa.exc.OperationalError("", (), OSError("database or disk is full"))
        return update(*args, **changes)

    with monkeypatch.context() as patched:
        patched.setattr(Studies, "update", full_after_the_export)
        with pytest.raises(CasError, match=r"disk is full\. .*cas resume s"):
            train(study="s")
    assert library.resume("s")["best"]["valid"]["nats"] == nats(tmp_path / "model", corpus_folder)


def test_a_late_failure_exports_the_best_and_an_early_one_is_an_error(train, monkeypatch, caplog):
    with pytest.raises(CasError, match="diverged"):
        train(learning_rate=50, steps=40)
    fail_in_final_training(monkeypatch, RuntimeError("broken"), from_step=5)
    assert train()["test"]["complete"]
    assert "broken" in caplog.text


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"frieze": "0"}, "unexpected keyword argument 'frieze'"),
        ({"readout": 3}, "readout"),
        ({"out": "/"}, "new or empty"),
    ],
)
def test_a_bad_keyword_is_refused(train, options, says):
    with pytest.raises(InputError, match=says):
        train(**options)


@pytest.mark.slow
def test_two_run_side_by_side_and_each_exports_on_a_signal(background, flags, tmp_path):
    """One is first held up for a while, which costs it nothing."""
    long = [*flags, "--budget", "1h", "--steps", 10**6]
    runs = {
        number: background(
            "train",
            *long,
            "--study",
            number.name,
            "--out",
            tmp_path / number.name,
            study=number.name,
        )
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    for run in runs.values():
        run.wait_until(lambda view: view["trials"] and view["trials"][0]["tokens"])
    held = runs[signal.SIGTERM]
    os.killpg(held.process.pid, signal.SIGSTOP)
    began, before = time.monotonic(), library.status(held.study)["budget"]["spent_seconds"]
    os.killpg(runs[signal.SIGINT].process.pid, signal.SIGINT)
    time.sleep(8)
    os.killpg(held.process.pid, signal.SIGCONT)
    held.process.terminate()
    for number, run in runs.items():
        output, errors = run.process.communicate()
        assert (run.process.returncode, json.loads(output)["state"]) == (0, "stopped"), errors
        assert f"cas resume {number.name}" in errors
        assert library.load(tmp_path / number.name).score(["the cat"])[0]["logprob"] < 0
    charged = library.status(held.study)["budget"]["spent_seconds"] - before
    assert charged < time.monotonic() - began - 5
