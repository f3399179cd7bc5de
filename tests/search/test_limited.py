import re

import optuna
import pytest

import cas
from cas.exporting.folder import load_export
from cas.store.studies import open_studies

pytestmark = pytest.mark.usefixtures("without_ray", "fresh_home")


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def test_a_search_keeps_to_a_size_and_any_point_on_its_front_can_be_exported(
    tiny_base, corpus_folder, tmp_path
):
    given = {"data": corpus_folder, "steps": 6, "study": "small", "max_size": "130kB"}
    study = cas.search(tiny_base("gpt2"), "10min", strategy="start", **given)
    best, trials = study["best"], study["trials"]
    assert len({trial["size_bytes"] for trial in trials}) > 1 and best["trial"] in study["front"]
    assert best["size_bytes"] <= study["limits"]["size_bytes"] == 130_000
    exported = cas.export("small", tmp_path / "best")
    assert 0 <= best["size_bytes"] - bytes_in(tmp_path / "best") < 5000 and not exported["warnings"]
    again = cas.evaluate(tmp_path / "best", corpus_folder, split="test")
    assert again["nats"] == pytest.approx(best["test"]["nats"], rel=1e-4)
    with open_studies(None) as studies:
        stored = optuna.load_study(study_name="small", storage=str(studies.database.url))
    assert sorted(trial.number for trial in stored.best_trials) == sorted(study["front"])
    for number in study["front"]:
        point = cas.export("small", tmp_path / str(number), trial=number)
        assert point["architecture"] == trials[number]["architecture"]
        assert point["size_bytes"] <= 130_000
    with pytest.raises(cas.InputError, match="Only the best and the front"):
        cas.export("small", tmp_path / "gone", trial=99)
    assert cas.resume("small", add_budget="1min")["best"]["size_bytes"] <= 130_000


@pytest.mark.slow
def test_no_move_outgrows_a_limit(tiny_base, corpus_folder):
    study = cas.search(tiny_base(), "10min", data=corpus_folder, steps=2, max_latency="5s")
    layers = {
        str(
            [trial["architecture"][key] for key in ("rnns", "readout", "head", "frozen_embeddings")]
        )
        for trial in study["trials"]
        if trial["architecture"]["depth"] == study["best"]["architecture"]["depth"]
    }
    assert len(layers) == 1 and len(study["trials"]) > 4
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
