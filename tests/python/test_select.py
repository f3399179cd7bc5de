"""Choosing by the user's own measure."""

import json
import random
import shutil

import numpy as np
import optuna
import pytest

import cas
from cas.files import home
from cas.schemas.requests import NewStudy
from cas_api.data_root import DataRoot
from tests import tiny
from tests.without_ray import stopping_after


def in_optuna():
    return optuna.load_study(study_name="s", storage=f"sqlite:///{home() / 'cas.db'}")


def contrary(model):
    """It likes what perplexity does not."""
    return np.float32(sum(each["logprob"] for each in model.score(tiny.sentences(8))))


def test_a_function_chooses_and_steers_and_a_fault_in_it_costs_no_training(search, tmp_path):
    answers, heard = [None], []

    def measure(model):
        return answers.pop() if answers else contrary(model)

    def listen(study, trial):
        heard.append(trial.values)

    with pytest.raises(cas.InputError, match="measure must give a finite number, not None"):
        search(select=measure, keep_trials=True, callbacks=[listen])
    (first,) = cas.status("s")["trials"]
    assert first["state"] == "complete" and not heard
    for wrong in ({}, {"select": contrary}):
        with pytest.raises(cas.InputError, match="function measure, which is not stored"):
            cas.resume("s", **wrong)
    study = cas.resume("s", select=measure, callbacks=[listen])
    trials, best = study["trials"], study["best"]
    assert (study["state"], study["select"], trials[0]["curve"]) == (
        "finished", "measure", first["curve"],
    )  # fmt: skip
    lowest = min(trials, key=lambda each: each["measure"])
    assert (lowest["stage"], trials[best["trial"]]["stage"]) == ("round", "final")
    assert best["architecture"] == lowest["architecture"]
    assert best["measure"] == pytest.approx(contrary(cas.load("s")))
    for trial in (each for each in trials if each["control"] is not None):
        assert trial["verdict"]["kept"] == (trial["measure"] < trials[trial["control"]]["measure"])
    assert any(each["verdict"]["kept"] and each["control"] is not None for each in trials)
    values = [[each["word_perplexity"], each["measure"]] for each in trials]
    assert [each.values for each in in_optuna().trials] == heard == values
    assert in_optuna().metric_names == ["word_perplexity", "measure"]
    exported = cas.export("s", tmp_path / "second", trial=1)
    assert exported["measure"] == trials[1]["measure"]
    assert contrary(cas.load(tmp_path / "second")) == pytest.approx(trials[1]["measure"])


def test_the_error_rate_is_that_of_cas_rescore_and_its_lists_are_kept(search, tmp_path):
    rng, truths = random.Random(0), tiny.sentences(30)
    lists = [
        {"id": f"u{n}", "hyps": [{"text": text, "score": rng.random()} for text in (truth, wrong)]}
        for n, truth in enumerate(truths)
        for wrong in [" ".join(rng.sample(truth.split(), len(truth.split())))]
    ]
    (file := tmp_path / "lists.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in lists))
    (refs := tmp_path / "text").write_text("".join(f"u{n} {t}\n" for n, t in enumerate(truths)))
    with stopping_after(1):
        search(select="wer", tune_on=file, tune_refs=refs, strategy="tpe", blend="auto")
    file.unlink()
    shutil.rmtree(home() / "cache")
    with pytest.raises(cas.InputError, match="leave out select"):
        cas.resume("s", select=contrary)
    study = cas.resume("s")
    assert all(0 <= each["measure"] < 1 for each in study["trials"])
    known = [each | {"ref": truth} for each, truth in zip(lists, truths, strict=True)]
    assert cas.load("s").rescore(known, tune_on=known)["wer_after"] == study["best"]["measure"]


@pytest.mark.parametrize("sign", [1, -1])
def test_the_blend_stays_only_if_the_measure_is_no_worse_with_it(search, corpus_folder, sign):
    def measure(model):
        return sign * cas.evaluate(model, corpus_folder)["nats"]

    best = search(select=measure, strategy="start", blend="auto")["best"]
    assert bool(best["blend"]) == (sign > 0)
    assert sign * best["measure"] == pytest.approx(best["valid"]["nats"], rel=1e-4)
    assert best["measure"] == measure(cas.load("s"))


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_home", "without_ray")
def test_under_a_limit_the_measure_chooses_among_the_front(corpus_folder, tmp_path):
    def weights(model):
        return sum(each.numel() for each in model._loaded.model.parameters())

    tiny.MAKERS["gpt2"](tmp_path / "base", n_inner=4096)
    given = {"data": corpus_folder, "steps": 4, "max_size": "800kB", "strategy": "start"}
    study = cas.search(tmp_path / "base", "10min", select=weights, study="s", **given)
    smallest = min(study["trials"], key=lambda each: each["measure"])
    assert (smallest["stage"], smallest["number"]) == ("front", study["best"]["trial"])
    assert study["best"]["test"] and study["best"]["trial"] in study["front"]
    assert study["best"]["measure"] == weights(cas.load("s"))
    assert in_optuna().metric_names == ["word_perplexity", "weights", "size_bytes"]


@pytest.mark.parametrize("key", ["tune_on", "tune_refs"])
def test_the_service_takes_lists_only_from_its_root(key, tmp_path):
    (root := tmp_path / "root").mkdir()
    for file in (root / "a.jsonl", tmp_path / "b.jsonl"):
        file.touch()
    body = {"budget": "1h", "select": "wer", "tune_on": "a.jsonl"}
    confined = DataRoot.at(root).confine(NewStudy(**body | {key: "a.jsonl"}))
    assert getattr(confined, key) == str(root / "a.jsonl")
    for path in ("../b.jsonl", str(tmp_path / "b.jsonl"), ".", "*.jsonl"):
        with pytest.raises(cas.InputError) as refusal:
            DataRoot.at(root).confine(NewStudy(**body | {key: path}))
        assert refusal.value.key == key
