"""Seeds, comparisons, and the account of what each step bought."""

import math
from dataclasses import replace

import pytest
from typer.testing import CliRunner

import cas
from cas import clock
from cas.cli.main import app
from cas.controller.reporting.gains import reason
from cas.run import manage
from cas.run.__main__ import drive
from cas.schemas.requests import StudyRequest
from cas.store.studies import open_studies
from tests.service.records import add_study, make_trial

pytestmark = pytest.mark.usefixtures("fresh_home", "without_ray")


def test_seeds_are_run_and_compared_as_one(tiny_base, corpus_folder):
    same = {"data": str(corpus_folder), "steps": 1, "strategy": "start", "budget": "10min"}
    (group,) = cas.search(tiny_base(), study="a", seeds=[0, 1], **same)["groups"]
    seeds = [each["best"]["test"]["word_perplexity"] for each in group["studies"]]
    assert (group["name"], group["test"]["mean"]) == ("a", pytest.approx(sum(seeds) / 2))
    assert group["test"]["low"] == min(seeds) < max(seeds)
    with pytest.raises(cas.InputError, match="'a-seed1' exists"):
        cas.search(tiny_base(), study="a", seeds=[2, 1], **same)
    request = StudyRequest.of(base=str(tiny_base()), blend="none", seed=5, **same)
    with open_studies() as studies:  # As the service does it.
        with studies.driving(launch := "key-launch"):
            budget, settings = manage.parse_budget("10min"), manage.settings_for(request)
            manage.create(studies, "b-seed5", budget, settings, launch.removesuffix("-launch"))
            drive(studies, "b-seed5", [6], clock.now())
        assert studies.get("b-seed6").state == "finished"
    plain, blended = cas.compare("b", "a")["groups"]
    nats = [
        sum(math.log(s["best"]["valid"]["word_perplexity"]) for s in each["studies"]) / 2
        for each in (plain, blended)
    ]
    gain = blended["valid"]["gain"]
    assert gain["low"] < gain["mean"] == pytest.approx(nats[0] - nats[1], abs=1e-3)
    assert "fall in perplexity from b" in CliRunner().invoke(app, ["compare", "b", "a"]).stdout

    found = cas.status("a-seed0")
    steps = {each["cause"]: each["word_perplexity"] for each in found["gains"]}
    untuned = cas.evaluate(tiny_base(), corpus_folder)["word_perplexity"]
    assert steps["base"] == pytest.approx(untuned, rel=0.01)
    assert steps["training"] == found["best"]["network"]["valid"]["word_perplexity"]
    assert steps["blend"] == found["best"]["valid"]["word_perplexity"]


def test_figures_that_measure_different_things_are_marked():
    changes = {"first": {}, "cased": {"losses": ("case",)}, "other": {"fingerprint": "x"}}
    with open_studies() as studies:
        for name, own in changes.items():
            made = add_study(studies, name, [make_trial(0)])
            settings = replace(made.settings, **{"losses": ()} | own)
            studies.update(made, best=replace(made.best, test=made.best.valid), settings=settings)
        add_study(studies, "unfinished", [make_trial(0)], "stopped")
    marks = [each["incomparable"] for each in cas.compare(*changes, "unfinished")["groups"]]
    assert marks[0] is None
    for mark, words in zip(marks[1:], ("for case", "another text", "no finished"), strict=True):
        assert words in mark


@pytest.mark.parametrize(
    ("gain", "words"),
    [
        (-0.1, "10.5% higher than trial 0's."),
        (0.005, "could be chance"),
        (0.1, "another did better"),
    ],
)
def test_a_move_that_was_not_kept_says_why(gain, words):
    assert words in reason(make_trial(1, gain=gain))


@pytest.mark.parametrize(("space", "never"), [("paper-freeze", "rnns"), ("paper-lstm", "frozen")])
@pytest.mark.slow
def test_the_ablation_presets_leave_one_move_out(tiny_base, corpus_folder, space, never):
    given = {"data": corpus_folder, "steps": 1, "strategy": "paper", "space": space}
    tried = [each["architecture"] for each in cas.search(tiny_base(), "10min", **given)["trials"]]
    assert [key for key in ("rnns", "frozen") if not any(each[key] for each in tried)] == [never]
