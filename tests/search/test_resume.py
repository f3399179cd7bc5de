"""Resuming under changed circumstances."""

import errno
import os
import shutil
import signal
from functools import partial

import pytest
import torch

import cas
from cas.controller.planning import plan
from cas.data.seen import read_seen
from cas.errors import InputError
from cas.model import tensor_files
from cas.records.plans import BasePlan
from cas.run import manage, preparation
from cas.run.driver import Driver
from cas.store.folder import folder_of
from cas.store.studies import open_studies
from cas_workers.training.trial import TrialRun
from tests import tiny
from tests.without_ray import stopping_after

pytestmark = pytest.mark.usefixtures("fresh_home", "without_ray")


@pytest.fixture
def text(tmp_path):
    return tiny.write_corpus(tmp_path / "text", lines=1500)


@pytest.fixture
def search(tiny_base, text):
    def run(base=None, budget="10min", **options):
        return cas.search(
            base or tiny_base(), budget, data=text, study="s", **{"steps": 2} | options
        )

    return run


@pytest.fixture
def stopped(search, small_space):
    with stopping_after(3):
        study = search(workers=2, space=small_space)
    assert study["state"] == "stopped"
    return study


def folder():
    with open_studies() as studies:
        return folder_of(studies.get("s"))


@pytest.mark.slow
def test_fewer_workers_are_honoured(stopped):
    assert cas.resume("s", workers=1)["state"] == "finished"
    with open_studies() as studies:
        assert studies.get("s").settings.hardware.workers == 1


@pytest.mark.slow
def test_changed_data_is_refused_until_it_is_restored(stopped, text):
    original = (text / "train.txt").read_text()
    (text / "train.txt").write_text(original + "one more line\n")
    with pytest.raises(InputError, match="has changed"):
        cas.resume("s")
    (text / "train.txt").write_text(original)
    assert cas.resume("s")["state"] == "finished"


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_missing_gpu_is_refused_before_anything_is_spent(stopped):
    with pytest.raises(InputError, match="--device cpu"):
        cas.resume("s", device="cuda")
    with open_studies() as studies:
        assert studies.get("s").spent_seconds == stopped["budget"]["spent_seconds"]


@pytest.mark.slow
def test_a_moved_home_resumes_without_its_cache_or_the_bases_folder(
    search, tiny_base, fresh_home, tmp_path, monkeypatch
):
    base = shutil.copytree(tiny_base(), tmp_path / "base")
    with stopping_after(3):
        search(base)
    for gone in (base, fresh_home / "cache"):
        shutil.rmtree(gone)
    monkeypatch.setenv("CAS_HOME", str(fresh_home.rename(tmp_path / "moved")))
    assert cas.resume("s")["best"]["test"]["complete"]


def test_a_damaged_record_of_the_training_text_is_built_again(stopped):
    (whole,), path = read_seen(folder().path).generations, folder().path / "seen.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    assert cas.resume("s")["state"] == "finished"
    assert (read_seen(folder().path).generations[0].bits == whole.bits).all()


def test_truncated_checkpoints_do_not_end_the_search(stopped):
    for number in folder().checkpoints():
        path = folder().checkpoint(number)
        path.write_bytes(path.read_bytes()[:-100])
    assert cas.resume("s")["best"]["test"]["complete"]


def test_when_the_disk_fills_the_best_survives_and_resume_works(stopped, monkeypatch):
    def half_written(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patched:
        patched.setattr(tensor_files, "save_file", half_written)
        full = cas.resume("s")
    assert (full["state"], full["best"]) == ("stopped", stopped["best"])
    assert "No space left" in full["error"]
    assert cas.load("s").score(["the cat"])[0]["logprob"] < 0
    resumed = cas.resume("s")
    assert (resumed["state"], resumed["error"]) == ("finished", None)
    assert all(trial["state"] != "failed" for trial in resumed["trials"])


@pytest.mark.slow
def test_added_budget_continues_a_finished_study_and_checkpoints_stay_few(search, monkeypatch):
    counts, take = [], Driver._start
    monkeypatch.setattr(
        Driver, "_start", lambda *a: counts.append(len(folder().checkpoints())) or take(*a)
    )
    first = search()
    assert cas.resume("s") == first
    more = cas.resume("s", add_budget="5min")
    assert (more["state"], more["budget"]["total_seconds"]) == ("finished", 900)
    assert more["trials"][: len(first["trials"])] == first["trials"]
    assert more["best"]["valid"]["nats"] < first["best"]["valid"]["nats"]
    for _ in range(3):
        more = cas.resume("s", add_budget="5min")
    assert max(counts) <= 5


def test_with_the_budget_gone_resume_finishes_with_the_best_so_far(stopped):
    with open_studies() as studies:
        studies.update(studies.get("s"), spent_seconds=600)
    resumed = cas.resume("s")
    assert (resumed["state"], resumed["waiting"]) == ("finished", [])
    assert resumed["best"]["trial"] == stopped["best"]["trial"]


def test_a_search_in_which_every_trial_fails_says_why(search, tmp_path):
    (tmp_path / "space.toml").write_text("learning_rates = [50]")
    study = search(space=tmp_path / "space.toml", steps=12)
    assert (study["state"], study["best"]) == ("failed", None)
    assert "diverged" in study["error"]


def test_bases_with_different_tokenizers_race_on_the_same_text(search, tiny_base, caplog):
    study = search([tiny_base("bert"), tiny_base("gpt2")], strategy="none")
    assert [trial["stage"] for trial in study["trials"]] == ["opening", "opening", "final"]
    assert study["protocol"]["dropped"] == ["case", "accents", "spacing"]
    assert "same text" in caplog.text


def test_added_budget_lets_a_race_finish(search, tiny_base, monkeypatch):
    monkeypatch.setattr(BasePlan, "is_text_limited", False)
    monkeypatch.setattr(plan, "useful_tokens", lambda *_: 4000)
    with stopping_after(1):
        search([tiny_base("bert"), tiny_base("gpt2")], strategy="none", steps=None)
    first, second = cas.resume("s", add_budget="5min")["trials"][:2]
    assert (first["state"], second["state"], second["stage"]) == ("complete", "complete", "opening")


@pytest.mark.parametrize("strategy", ["paper", "random", "tpe"])
@pytest.mark.slow
def test_every_strategy_runs_on_a_real_model(search, strategy):
    study = search(strategy=strategy)
    assert {trial["state"] for trial in study["trials"]} == {"complete"}
    assert study["best"]["test"]["complete"]


@pytest.mark.parametrize("base", ["transfo-xl-small", "xlnet-small"])
@pytest.mark.slow
def test_a_base_from_scratch_is_searched_stopped_and_resumed(search, base, tmp_path):
    narrow = 'heads = ["pretrained"]\ndropouts = [0]\nlearning_rates = [1e-3]\n[rnn]\nmost = 0'
    (tmp_path / "space.toml").write_text(narrow)
    with stopping_after(2):
        search(base, space=tmp_path / "space.toml", steps=1)
    study = cas.resume("s")
    assert "memory" in {trial["coordinate"] for trial in study["trials"]}
    assert {trial["state"] for trial in study["trials"]} == {"complete"}


def test_delete_removes_the_study_and_frees_its_name(search):
    search(strategy="none")
    path = folder().path
    with pytest.raises(InputError, match="exists already"):
        search()
    with open_studies() as studies:
        manage.delete(studies, "s")
    assert not path.exists()
    assert len(search(strategy="none")["trials"]) == 1


def fail_in_final_training(monkeypatch, error, from_step=0):
    step = TrialRun._step

    def failing(run):
        if run._job.schedule.checks > 1 and run.progress.steps >= from_step:
            raise error
        step(run)

    monkeypatch.setattr(TrialRun, "_step", failing)


def stop_final_training_at(monkeypatch, steps):
    step = TrialRun._step

    def stopping(run):
        step(run)
        if run._job.schedule.checks > 1 and run.progress.steps == steps:
            os.kill(os.getpid(), signal.SIGTERM)
            run._stop.wait()

    monkeypatch.setattr(TrialRun, "_step", stopping)


def test_a_resumed_trial_that_runs_out_of_memory_at_once_keeps_its_weights(search, monkeypatch):
    with monkeypatch.context() as patched:
        stop_final_training_at(patched, 3)
        best = search(strategy="none")["best"]
    scores = cas.load("s").score(["the cat"])
    fail_in_final_training(monkeypatch, torch.OutOfMemoryError())
    again = cas.resume("s")
    assert (again["state"], again["best"]) == ("stopped", best)
    assert "Out of memory" in again["error"]
    assert folder().snapshot(0).exists()
    last = cas.resume("s")
    assert (last["state"], last["trials"][0]["state"]) == ("failed", "complete")
    assert "Out of memory" in last["error"] and "still that of trial 0" in last["error"]
    assert cas.load("s").score(["the cat"]) == scores


def test_a_trial_that_fails_late_counts_with_the_weights_that_it_saved(search, monkeypatch):
    fail_in_final_training(monkeypatch, RuntimeError("broken"), from_step=5)
    first, second = search(strategy="none")["trials"]
    assert (first["state"], len(first["curve"]), "broken" in first["error"]) == (
        "complete",
        2,
        True,
    )
    assert (second["parent"], second["ending"]) == (0, "length")


def test_if_final_training_keeps_failing_the_study_fails_with_its_best_model(
    search, monkeypatch, small_space
):
    fail_in_final_training(monkeypatch, RuntimeError("broken"))
    study = search(space=small_space)
    assert (study["state"], "broken" in study["error"]) == ("failed", True)
    assert study["best"]["test"]["complete"]


def test_a_missing_winner_is_named_with_what_is_left(search, tmp_path):
    search(strategy="none")
    folder().checkpoint(0).unlink()
    for use in (partial(cas.resume, "s"), partial(cas.export, "s", tmp_path / "model")):
        with pytest.raises(InputError, match=r"trial-0.safetensors is missing.*train --like s"):
            use()
    assert cas.resume("s", add_budget="5min")["best"]["trial"] == 1


def test_a_refused_resume_leaves_the_study_as_it_was(search, text):
    before = search(strategy="none")
    (text / "train.txt").write_text("other text\n")
    with pytest.raises(InputError, match="has changed"):
        cas.resume("s", add_budget="1h")
    assert cas.status("s") == before


def test_a_study_that_is_stopped_while_it_starts_can_be_resumed(search, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(preparation, "tokenise", lambda *_: signal.raise_signal(signal.SIGTERM))
        study = search(strategy="none")
    assert (study["state"], study["protocol"]) == ("stopped", None)
    assert cas.resume("s")["state"] == "finished"


def test_texts_in_memory_are_searched_and_outlive_the_cache(tiny_base, fresh_home, small_space):
    data = cas.texts(iter(tiny.sentences(300)))
    with stopping_after(1):
        cas.search(tiny_base(), "10min", data=data, study="s", steps=2, space=small_space)
    shutil.rmtree(fresh_home / "cache")
    best = cas.resume("s")["best"]
    figures = cas.evaluate("s", cas.texts(tiny.sentences(300)), split="test")
    assert figures["nats"] == pytest.approx(best["test"]["nats"])
    assert figures["protocol"]["layout"] == "documents"
