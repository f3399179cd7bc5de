import re
from dataclasses import replace

import optuna
import pytest

import cas
from cas.exporting.folder import load_export
from cas.pretrained.pruning import block_widths
from cas.run import planning
from cas.run.jobs import JobMaker
from cas.store.studies import open_studies
from tests import tiny
from tests.without_ray import stopping_after

pytestmark = pytest.mark.usefixtures("without_ray", "fresh_home")


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def test_a_search_keeps_to_a_size_and_any_point_on_its_front_can_be_exported(
    corpus_folder, tmp_path
):
    tiny.MAKERS["gpt2"](tmp_path / "base", n_inner=4096)
    given = {"data": corpus_folder, "steps": 6, "study": "small", "max_size": "800kB"}
    study = cas.search(tmp_path / "base", "10min", strategy="start", **given)
    best, trials = study["best"], study["trials"]
    assert len(study["front"]) > 1 and best["trial"] in study["front"]
    assert best["size_bytes"] <= study["limits"]["size_bytes"] == 800_000
    exported = cas.export("small", tmp_path / "best")
    assert 0 <= best["size_bytes"] - bytes_in(tmp_path / "best") < 5000 and not exported["warnings"]
    again = cas.evaluate(tmp_path / "best", corpus_folder, split="test")
    assert again["nats"] == pytest.approx(best["test"]["nats"], rel=1e-4)
    with open_studies(None) as studies:
        stored = optuna.load_study(study_name="small", storage=str(studies.database.url))
    assert {trial.number for trial in stored.best_trials} >= set(study["front"])
    for model in study["front_models"]:
        out = tmp_path / str(model["trial"])
        point = cas.export("small", out, trial=model["trial"])
        assert point["architecture"] == trials[model["trial"]]["architecture"]
        assert (point["blend"], point["tokens_trained"]) == (model["blend"], best["tokens_trained"])
        assert point["blend"] and point["size_bytes"] <= model["size_bytes"] <= 800_000
        again = cas.evaluate(out, corpus_folder, split="test")
        assert again["nats"] == pytest.approx(model["test"]["nats"], rel=1e-4)
    with pytest.raises(cas.InputError, match="Only the best and the front"):
        cas.export("small", tmp_path / "gone", trial=99)
    resumed = cas.resume("small", add_budget="1min")
    assert resumed["best"]["size_bytes"] <= 800_000
    assert resumed["front_models"][0] == study["front_models"][0]


@pytest.mark.slow
def test_a_smaller_model_that_cannot_be_scored_is_tried_once_and_named(
    corpus_folder, tmp_path, monkeypatch, caplog
):
    def lacking_weights(jobs, trial):
        asked.append(trial.number)
        return replace(score(jobs, trial), checkpoint=tmp_path / "gone")

    score, asked = JobMaker.score_smaller, []
    monkeypatch.setattr(JobMaker, "score_smaller", lacking_weights)
    tiny.MAKERS["gpt2"](tmp_path / "base", n_inner=4096)
    given = {"data": corpus_folder, "steps": 2, "max_size": "800kB", "strategy": "start"}
    assert cas.search(tmp_path / "base", "10min", **given)["state"] == "finished"
    assert len(asked) == len(set(asked)) == caplog.text.count("so it has no blend") > 0


@pytest.mark.slow
def test_on_other_hardware_the_fronts_models_are_timed_again(corpus_folder, tmp_path, monkeypatch):
    tiny.MAKERS["gpt2"](tmp_path / "base", n_inner=4096)
    given, measured = {"data": corpus_folder, "steps": 6, "max_size": "800kB"}, planning.measured
    with stopping_after(0):
        cas.search(tmp_path / "base", "10min", strategy="start", study="s", **given)
        monkeypatch.setattr(
            planning, "measured", lambda *job: replace(measured(*job), training_speed=1e9)
        )
        cas.resume("s", workers=1)
    with open_studies() as studies:
        assert {base.workload.training_speed for base in studies.get("s").plan.smaller} == {1e9}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_chosen_widths_are_stored_exported_and_trained_again(
    tiny_base, corpus_folder, tmp_path, family
):
    given = {"data": corpus_folder, "steps": 3}
    whole = cas.train(
        tiny_base(family),
        "10min",
        tmp_path / "whole",
        precision="int8",
        vocabulary="corpus",
        blend="none",
        **given,
    )
    limit = f"{whole['size_bytes'] * 0.8:.0f}b"
    asked = {"max_size": limit, "study": "s", "blend": "none", "space": {"rnn": {"widths": [4]}}}
    study = cas.search(tiny_base(family), "10min", **asked, **given)
    raced = [trial["architecture"] for trial in study["trials"] if trial["stage"] == "opening"]
    assert raced[0]["widths"] and not raced[1]["widths"]
    assert any(trial["architecture"]["rnns"] for trial in study["trials"])
    assert any(trial["coordinate"] == "freeze" for trial in study["trials"])
    assert study["best"]["size_bytes"] <= study["limits"]["size_bytes"]
    like = cas.train(None, "10min", tmp_path / "like", like="s", **given)
    for key in ("keep_blocks", "widths", "rnns", "precision"):
        assert like["architecture"][key] == study["best"]["architecture"][key]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "readout"), [("bert", "query"), ("llama", "shift")])
def test_a_block_may_lack_either_part(tiny_base, corpus_folder, tmp_path, family, readout):
    given = {"data": corpus_folder, "steps": 3, "readout": readout, "precision": "int8"}
    made = cas.train(tiny_base(family), "10min", tmp_path / "a", widths="2/0,0/8,2/16", **given)
    again = cas.evaluate(tmp_path / "a", corpus_folder)
    assert again["nats"] == pytest.approx(made["valid"]["nats"], rel=1e-4)
    model = cas.load(tmp_path / "a")
    assert model.complete("the ca") and isinstance(model.generate("the", max_tokens=40), str)
    assert not cas.export(tmp_path / "a", tmp_path / "onnx", format="onnx")["warnings"]
    cas.train(tmp_path / "a", "10min", tmp_path / "b", keep_blocks="0,1", **given)
    assert block_widths(load_export(tmp_path / "b").model.spec.config) == ((2, 0), (0, 8))
    with pytest.raises(cas.InputError, match="transformers"):
        cas.export(tmp_path / "b", tmp_path / "c", format="transformers", precision="float32")


@pytest.mark.slow
def test_a_family_whose_blocks_cannot_differ_says_so(tiny_base, corpus_folder, caplog):
    given = {"data": corpus_folder, "steps": 1, "blend": "none"}
    study = cas.search(tiny_base("xlnet"), "10min", max_size="100kB", **given)
    assert "whole blocks are dropped" in caplog.text
    assert not any(trial["architecture"]["widths"] for trial in study["trials"])


@pytest.mark.slow
def test_no_move_outgrows_a_limit(tiny_base, corpus_folder):
    study = cas.search(tiny_base(), "10min", data=corpus_folder, steps=2, max_latency="5s")
    layers = {
        str([trial["architecture"][key] for key in ("readout", "head", "frozen_embeddings")])
        for trial in study["trials"]
        if trial["stage"] != "front"
    }
    assert len(layers) == 1 and len(study["trials"]) > 4
    assert {"rnn", "freeze"} <= {trial["coordinate"] for trial in study["trials"]}
    assert 0 < study["best"]["latency_seconds"] < 5


@pytest.mark.slow
def test_a_limit_that_cannot_be_met_is_refused_with_the_least_that_can(tiny_base, corpus_folder):
    def search(size):
        return cas.search(
            tiny_base(), "10min", data=corpus_folder, steps=2, max_size=size, strategy="start"
        )

    with pytest.raises(cas.InputError, match="least that can be met") as refusal:
        search("1kB")
    assert cas.status() == []
    study = search(re.search(r"here is (\S+):", str(refusal.value))[1])
    assert study["best"]["size_bytes"] <= study["limits"]["size_bytes"]


@pytest.mark.slow
def test_a_trained_model_can_be_cut_and_trained_on(tiny_base, corpus_folder, tmp_path):
    given = {"data": corpus_folder, "steps": 20}
    cuts = {"keep_blocks": "0,2", "feed_forward": 0.5, "vocabulary": "corpus", "precision": "int8"}
    first = cas.train(tiny_base(), "10min", tmp_path / "a", rnn="lstm:8@2", **cuts, **given)
    model = load_export(tmp_path / "a").model
    assert (len(model.backbone.blocks), model.backbone.inner, model.precision) == (2, 24, "int8")
    again = cas.evaluate(tmp_path / "a", corpus_folder)
    assert again["nats"] == pytest.approx(first["valid"]["nats"], rel=1e-4)
    second = cas.train(tmp_path / "a", "10min", tmp_path / "b", keep_blocks="0", **given)
    assert second["architecture"]["rnns"][0]["position"] == 1
    assert second["network"]["valid"]["nats"] < 1.2 * first["network"]["valid"]["nats"]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"keep_blocks": "0,3"}, "has blocks 0 to 2"),
        ({"keep_blocks": "0,2", "freeze": "2"}, "only those that are kept"),
        ({"widths": "2/8,2/8"}, "lists 2 blocks, and the model has 3"),
        ({"widths": "2/8,2/8,99/8"}, "Block 2 .* cannot be 99/8"),
        ({"widths": "0/8,2/8,2/8"}, "at least one head"),
        ({"widths": "8"}, "give HEADS/UNITS"),
        ({"target": "transformers"}, "start from a decoder"),
    ],
)
def test_a_cut_that_cannot_be_made_is_refused(tiny_base, corpus_folder, tmp_path, flags, named):
    with pytest.raises(cas.InputError, match=named):
        cas.train(tiny_base(), "10min", tmp_path / "m", data=corpus_folder, steps=1, **flags)


def test_a_search_for_transformers_tries_nothing_that_it_cannot_hold(
    tiny_base, corpus_folder, tmp_path
):
    given = {"data": corpus_folder, "steps": 2, "target": "transformers", "strategy": "random"}
    study = cas.search(tiny_base("gpt2"), "10min", **given)
    assert not any(each["architecture"]["rnns"] for each in study["trials"])
    exported = cas.export(study["study"], tmp_path / "m")
    assert (exported["format"], exported["change"]) == ("transformers", None)
    assert exported["test"] == study["best"]["test"]
    assert 0 <= study["best"]["size_bytes"] - bytes_in(tmp_path / "m") < 12_000
