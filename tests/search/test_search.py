"""One real search on Ray, through the command line, looked at from every side."""

import json
import subprocess
import sys

import optuna
import pytest

from cas.files import home
from cas.store.folder import folder_of
from cas.store.studies import open_studies

NAME = "<b>../x [red] =1+1"


@pytest.fixture(scope="module")
def done(cas, tiny_base, corpus_folder, tmp_path_factory):
    space = tmp_path_factory.mktemp("space") / "space.toml"
    space.write_text('learning_rates = [3e-3, 10]\nheads = ["pretrained"]')
    flags = ["--base", tiny_base(), "--data", corpus_folder, "--space", space, "--study", NAME]
    return cas("search", *flags, "--budget", "10min", "--steps", 12, "--json")


@pytest.fixture(scope="module")
def study(done):
    return json.loads(done.stdout)


def test_it_finishes_with_full_figures_and_both_kinds_of_move(study, corpus_folder):
    assert study["state"] == "finished"
    moves = " ".join(trial["move"] for trial in study["trials"] if trial["state"] == "complete")
    assert "freeze" in moves
    assert "add rnn" in moves
    for split in ("valid", "test"):
        text = (corpus_folder / f"{split}.txt").read_text()
        figures = study["best"][split]
        assert figures["complete"]
        assert (figures["words"], figures["bytes"]) == (
            len(text.split()) + text.count("\n"),
            len(text),
        )


def test_progress_shows_the_plan_and_strips_and_nothing_from_libraries(done):
    assert done.stderr.index("Machine") < done.stderr.index("E■■■")
    assert NAME in done.stderr
    assert not any(noise in done.stderr for noise in ("INFO", "WARN", "pid=", ".cc:", "Warning"))


def test_learning_rate_10_fails_and_the_search_goes_on(study):
    (failed,) = (trial for trial in study["trials"] if trial["state"] == "failed")
    assert failed["architecture"]["learning_rate"] == 10
    assert "diverged" in failed["error"]
    assert study["trials"][-1]["state"] == "complete"


def test_the_winner_scores_again_what_the_study_says(cas, study, corpus_folder):
    figures = cas.json("eval", NAME, "--data", corpus_folder, "--split", "test")
    assert figures["nats"] == pytest.approx(study["best"]["test"]["nats"], rel=1e-6)
    assert figures["protocol"]["window"] == study["protocol"]["window"]


def test_optuna_holds_the_same_trials(study):
    copy = optuna.load_study(study_name=NAME, storage=f"sqlite:///{home() / 'cas.db'}")
    assert [t.value for t in copy.trials] == [t["word_perplexity"] for t in study["trials"]]
    assert copy.best_trial.number == study["best"]["trial"]
    assert copy.user_attrs["best"]["test"] == study["best"]["test"]


def test_only_the_winners_checkpoint_and_blend_are_left(study):
    with open_studies() as studies:
        folder = folder_of(studies.get(NAME)).path
    kept = {"base-0", "seen.safetensors", f"trial-{study['best']['trial']}.safetensors"}
    blends = {file.name for file in folder.glob("blend-*")}
    assert len(blends) == bool(study["best"]["blend"])  # So plain a text may need none.
    assert folder.parent == home() / "studies"
    assert {file.name for file in folder.iterdir()} == kept | blends


@pytest.mark.parametrize("arguments", [["--help"], ["status"], ["status", NAME]])
def test_help_and_status_import_neither_torch_nor_ray(study, arguments):
    command = [sys.executable, "-X", "importtime", "-m", "cas", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"torch", "ray", "transformers"}
    assert ("search" if "--help" in arguments else "finished") in done.stdout


def test_status_repeats_the_result(cas, study):
    assert cas.json("status", NAME) == study


@pytest.mark.slow
def test_train_like_reuses_the_architecture(cas, study, flags, tmp_path):
    common = [*flags[2:], "--budget", "2min", "--steps", 2, "--out", tmp_path / "model"]
    trained = cas.json("train", "--like", NAME, *common)
    shape = ("base", "frozen", "frozen_embeddings", "rnns", "readout", "head")
    assert all(trained["architecture"][key] == study["best"]["architecture"][key] for key in shape)
    figures = cas.json("eval", tmp_path / "model", *flags[2:])
    assert figures["nats"] == pytest.approx(trained["valid"]["nats"], rel=1e-6)
