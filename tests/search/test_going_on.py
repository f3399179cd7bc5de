"""`--base MODEL`: going on from an export or a study, on new text."""

import random

import pytest
import torch

import cas
from cas.data.tokens import open_tokens
from cas.errors import InputError
from cas.export.folder import load_export
from cas.model.model import LanguageModel
from cas.pretrained.weights import load_weights
from cas_workers.training.trainer import first_checkpoint
from tests import tiny
from tests.model.models import assert_close, predictions
from tests.training.prepared import job_inputs

pytestmark = pytest.mark.usefixtures("without_ray")


@pytest.fixture(scope="module")
def new_text(tmp_path_factory):
    """Like the old, with words that it lacks."""
    rng, path = random.Random(0), tmp_path_factory.mktemp("new") / "new.txt"
    lines = (f"{line} {rng.choice(['xq', 'zj', 'q7'])}" for line in tiny.sentences(900, seed=5))
    path.write_text("\n".join(lines))
    return path


@pytest.mark.parametrize(
    ("family", "layers"),
    [
        ("bert", {"rnn": "gru:8@1", "readout": "query", "head": "mixture"}),
        ("gpt_neox", {"adapter": "lora:4"}),
        ("transfo-xl", {"freeze": "embeddings"}),
    ],
)
@pytest.mark.quick_for("gpt_neox")
def test_it_starts_as_the_model_ended(tiny_base, corpus_folder, new_text, tmp_path, family, layers):
    folder = tmp_path / "old"
    cas.train(
        tiny_base(family), "10min", folder, data=corpus_folder, steps=4, blend="none", **layers
    )
    old, inputs = load_export(folder).model, job_inputs(folder, new_text)
    base = load_weights(inputs.base)
    start = first_checkpoint(old.spec, open_tokens(inputs.tokens_folder, "train"), base)
    assert set(start.weights["kept"].tolist()) > set(old.kept.tolist()) or family == "transfo-xl"
    same = LanguageModel(old.spec, base, {"kept": old.kept})
    assert_close(predictions(same), predictions(old), 1e-5)
    if family == "gpt_neox":  # Among the ids that it had, the odds are as they were.
        wider = LanguageModel(old.spec, base, start.weights)
        odds = (torch.log_softmax(predictions(each)[..., old.kept], -1) for each in (wider, old))
        assert_close(*odds)


@pytest.mark.slow
def test_a_study_is_brought_up_to_date_and_reports_on_both_texts(
    tiny_base, corpus_folder, new_text, tmp_path, fresh_home
):
    quick = {"strategy": "start", "steps": 3}
    first = cas.search(tiny_base(), "10min", data=corpus_folder, study="old", **quick)
    cas.export("old", tmp_path / "old")
    options = {"data": new_text, "old_data": corpus_folder, "steps": 12}
    updated = cas.train("old", "10min", tmp_path / "new", **options)
    fresh = cas.train(tiny_base(), "10min", tmp_path / "fresh", data=new_text, steps=12)
    assert updated["layers"] == first["best"]["layers"]
    assert updated["network"]["test"]["nats"] < fresh["network"]["test"]["nats"]
    for when, model in (("before", "old"), ("after", "new")):
        scored = cas.evaluate(tmp_path / model, corpus_folder)["nats"]
        assert updated["old_text"][when]["nats"] == pytest.approx(scored, rel=1e-5)
    counts = [load_export(tmp_path / m).model.blend.ngram_count for m in ("old", "fresh", "new")]
    assert max(counts[:2]) < counts[2] < sum(counts[:2])
    assert "| Old text, now |" in (tmp_path / "new" / "README.md").read_text()
    again = cas.search(tmp_path / "new", "10min", data=corpus_folder, steps=1)
    assert again["state"] == "finished"


def test_old_text_needs_a_model_that_cas_made(tiny_base, corpus_folder):
    with pytest.raises(InputError, match="--old-data needs"):
        cas.search(tiny_base(), "1min", data=corpus_folder, old_data=corpus_folder, dry_run=True)


@pytest.mark.slow
def test_a_deep_model_with_frozen_blocks_changes_its_adapters_rank(corpus_folder, tmp_path):
    tiny.MAKERS["llama"](tmp_path / "base", num_hidden_layers=5)
    (tmp_path / "space.toml").write_text(
        'adapter_ranks = [2, 4]\nheads = ["pretrained"]\ndropouts = [0]\nl2sp_scales = [1]\n'
        "learning_rates = [1e-3]\n[rnn]\nmost = 0"
    )
    quick = {"data": corpus_folder, "steps": 2, "blend": "none"}
    cas.train(tmp_path / "base", "10min", tmp_path / "old", freeze="3", **quick)
    study = cas.search(tmp_path / "old", "10min", space=tmp_path / "space.toml", **quick)
    assert "adapter lora:4" in {trial["move"] for trial in study["trials"]}
    assert not any(trial["error"] for trial in study["trials"])
