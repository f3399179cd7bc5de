"""Real searches whose plans meet the clock: full runs, a machine that slows, and more budget."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

import cas
from cas.controller.planning import plan
from cas.controller.policy import POLICY
from cas.controller.search import coordinate
from cas_workers.training import blending
from cas_workers.training.trainer import Trainer
from cas_workers.training.trial import TrialRun
from tests import tiny
from tests.search.test_resume import stop_final_training_at
from tests.without_ray import stopping_after

pytestmark = pytest.mark.usefixtures("fresh_home", "without_ray")


@pytest.fixture
def search(tiny_base, corpus_folder):
    return lambda budget, **more: cas.search(
        tiny_base(), budget, **{"data": corpus_folder, "study": "s"} | more
    )


@pytest.fixture
def short_runs(monkeypatch):
    monkeypatch.setattr(plan, "useful_tokens", lambda traits, corpus_tokens: corpus_tokens // 2)
    monkeypatch.setattr(
        coordinate, "POLICY", replace(POLICY, moves_per_coordinate=0, most_repeats=2)
    )


def test_full_runs_are_averaged_through_a_stop_and_the_figures_are_the_exports(
    search, short_runs, corpus_folder, tmp_path
):
    with stopping_after(2):
        assert [trial["stage"] for trial in search("1h")["waiting"]] == ["average"]
    study = cas.resume("s")
    first, second, mean, *_ = study["trials"]
    assert len({trial["word_perplexity"] for trial in (first, second, mean)}) == 3
    assert (mean["state"], mean["move"]) == ("complete", "average of 2 runs")
    assert "stopped gaining" in study["warnings"][0]
    cas.export("s", tmp_path / "model")
    figures = cas.evaluate(tmp_path / "model", corpus_folder, split="test")
    assert figures["nats"] == pytest.approx(study["best"]["test"]["nats"], rel=1e-6)
    assert figures["nats"] < study["best"]["network"]["test"]["nats"]


@pytest.mark.slow
def test_on_a_machine_that_slows_only_training_is_shorter(search, monkeypatch, tmp_path):
    step, fit = Trainer.train_step, blending.fit_blend

    def loaded(trainer, share):
        time.sleep(0.5 if share else 0)  # The plan's own steps have a rate of zero.
        return step(trainer, share)

    monkeypatch.setattr(Trainer, "train_step", loaded)
    monkeypatch.setattr(blending, "fit_blend", lambda *given: time.sleep(8) or fit(*given))
    study = search("20s", strategy="start")
    best, (trial,) = study["best"], study["trials"]
    assert (trial["ending"], best["valid"]["complete"], best["test"]["complete"]) == (
        "deadline",
        True,
        True,
    )
    assert best["blend"]
    assert "the time ran out" in study["warnings"][0]
    assert "over its budget" in study["warnings"][1]
    cas.export("s", tmp_path / "model")
    card = (tmp_path / "model" / "README.md").read_text()
    assert study["warnings"][0] in card
    assert f"| Tokens trained on | {study['best']['tokens_trained']:,} |" in card


def test_much_more_budget_gets_a_plan_of_its_own_that_keeps_the_work(search, monkeypatch):
    jobs, start = [], TrialRun.__init__
    monkeypatch.setattr(
        TrialRun, "__init__", lambda run, job, *more: jobs.append(job) or start(run, job, *more)
    )
    monkeypatch.setattr(plan, "useful_tokens", lambda *_: 10**10)
    monkeypatch.setattr(plan, "POLICY", replace(POLICY, checking_share=0.5))
    with monkeypatch.context() as patched:
        stop_final_training_at(patched, 3)
        (paused,) = search("60s", strategy="start")["waiting"]
    stop_final_training_at(monkeypatch, 2)
    study = cas.resume("s", add_budget="2h")
    _, old, new = jobs
    assert study["trials"][0]["tokens"] > paused["tokens"]
    assert new.parent == old.checkpoint
    assert new.recipe.batch_tokens >= old.recipe.batch_tokens
    assert new.seconds > 7000


@pytest.mark.parametrize("steps", [2, None])
def test_kept_trials_count_towards_the_disk(search, monkeypatch, steps):
    usual = search("1h", steps=steps, dry_run=True)["disk_bytes"]
    assert search("1h", steps=steps, dry_run=True, keep_trials=True)["disk_bytes"] > 1.5 * usual
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1.5 * usual))
    with pytest.raises(cas.InputError, match="leave out --keep-trials"):
        search("1h", steps=steps, keep_trials=True)


def test_a_few_lines_get_a_warning_and_no_moves(search, short_runs, tmp_path):
    study = search("1h", data=tiny.write_corpus(tmp_path / "text", lines=100))
    assert "validation text has only" in study["warnings"][0]
    assert not any(trial["coordinate"] for trial in study["trials"])


@pytest.mark.parametrize(
    "options", [{"blend": "none"}, {"strategy": "none"}, {"strategy": "paper"}]
)
@pytest.mark.quick_for("options2")
def test_these_give_the_network_alone(search, options):
    best = search("10min", **{"steps": 1, "strategy": "start"} | options)["best"]
    assert (best["blend"], best["network"]) == ([], {key: best[key] for key in ("valid", "test")})


@pytest.mark.slow
def test_an_average_whose_member_is_gone_fails_and_an_unchanged_winner_is_not_scored_again(
    search, short_runs, fresh_home, monkeypatch
):
    with stopping_after(2):
        search("1h")
    next(fresh_home.glob("studies/*/trial-1.*")).unlink()
    study = cas.resume("s")
    assert (study["state"], study["trials"][2]["state"]) == ("finished", "failed")
    blends = [*fresh_home.glob("studies/*/blend-*")]
    monkeypatch.setattr(coordinate.Coordinate, "after_final_run", lambda *_: [])
    assert cas.resume("s", add_budget="1h")["best"] == study["best"]
    assert [*fresh_home.glob("studies/*/blend-*")] == blends
