import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import cas
from cas.exporting.folder import load_export
from tests import tiny

SENTENCE = "a sentence to score"
DECODERS = ["gpt2", "llama", "mistral", "qwen2", "qwen3", *tiny.GENERIC]


def test_every_decoder_scores_as_in_cas_where_cas_cannot_be_imported(saved, run_cards, tmp_path):
    expected = []
    for family in DECODERS:
        folder = saved(family, window=32, target="transformers")
        exported = cas.export(folder, tmp_path / family)
        assert exported["change"] is None and bool(exported["warnings"]) == (family == "qwen2")
        expected.append(cas.load(folder).score(SENTENCE)[0]["logprob"])
    found = run_cards([tmp_path / family for family in DECODERS])
    assert found == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("form", ["tokenizer.model", "tokenizer.json"])
@pytest.mark.parametrize("vocabulary", ["whole", "corpus"])
def test_llamas_sentencepiece_tokenizer(corpus_folder, without_ray, tmp_path, form, vocabulary):
    (base := tmp_path / "base").mkdir()
    tiny.write_llama_sentencepiece(base, form)
    given = {"data": corpus_folder, "steps": 2, "vocabulary": vocabulary, "target": "transformers"}
    made = cas.train(base, "10min", tmp_path / "m", **given)
    assert not [each for each in made["warnings"] if "AutoTokenizer" in each]
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "m")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "m")
    for text in (SENTENCE, "The café (猫) costs 3.50", "a </s> b<s>c", "the <unk> cat"):
        ids = tokenizer(text, split_special_tokens=True).input_ids
        assert ids[0] == tokenizer.bos_token_id != tokenizer.eos_token_id
        ids = torch.tensor([[*ids, tokenizer.eos_token_id]])
        logprob = -model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)
        (score,) = cas.load(made["study"]).score(text)
        assert logprob == pytest.approx(score["logprob"], abs=1e-3), text
    assert tokenizer.decode(tokenizer("a café").input_ids, skip_special_tokens=True) == "a café"


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.quick_for("llama")
def test_a_head_is_folded_and_a_blend_left_out_and_the_card_has_the_exports_own_perplexity(
    family, tiny_base, corpus_folder, without_ray, tmp_path
):
    cas.train(tiny_base(family), "10min", tmp_path / "own", data=corpus_folder, steps=60)
    exported = cas.export(tmp_path / "own", tmp_path / "stock", format="transformers")
    perplexity = cas.evaluate(tmp_path / "stock", corpus_folder)["word_perplexity"]
    assert exported["valid"]["word_perplexity"] == pytest.approx(perplexity, rel=0.01)
    alone = cas.status(exported["study"])["best"]["network"]["valid"]["word_perplexity"]
    assert perplexity == pytest.approx(alone, rel=0.05)
    card = (tmp_path / "stock" / "README.md").read_text()
    assert "folded" in card and "blend is left out" in card
    assert f"{exported['valid']['word_perplexity']:.2f}" in card and not exported["blend"]


def test_a_conversion_without_its_study_keeps_the_data_the_metrics_and_the_warnings(
    tiny_base, corpus_folder, without_ray, tmp_path
):
    given = {"data": corpus_folder, "steps": 5, "target": "transformers"}
    made = cas.train(tiny_base("gpt2"), "10min", tmp_path / "first", **given)
    cas.export(made["study"], tmp_path / "own", format="cas")
    with (tmp_path / "own" / "README.md").open("a") as file:
        file.write("\n**A warning.**\n")
    row = f"{made['test']['word_perplexity']:.2f} | {made['test']['token_perplexity']:.2f} |"
    for precision, keeps_metrics in (("float32", True), ("bfloat16", False)):
        out = tmp_path / precision
        cas.export(tmp_path / "own", out, format="transformers", precision=precision)
        card = (out / "README.md").read_text()
        assert "**A warning.**" in card and f"| Data | `{corpus_folder.name}` |" in card
        assert (row in card) == keeps_metrics and "not scored" not in card


def test_a_model_made_for_it_keeps_its_tied_table_and_trains_on_there(
    tiny_base, corpus_folder, without_ray, tmp_path
):
    given = {"data": corpus_folder, "steps": 5, "vocabulary": "corpus", "keep_blocks": "0,2"}
    made = cas.train(tiny_base("llama"), "10min", tmp_path / "m", target="transformers", **given)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "m")
    assert model.config.tie_word_embeddings and model.config.num_hidden_layers == 2
    ids = AutoTokenizer.from_pretrained(tmp_path / "m")(
        "the cat was", return_tensors="pt"
    ).input_ids
    optimiser, losses = torch.optim.SGD(model.parameters(), 0.01), []
    for _ in range(2):
        losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimiser.step()
    assert losses[1] < losses[0]
    perplexity = cas.evaluate(tmp_path / "m", corpus_folder)["nats"]
    assert perplexity == pytest.approx(made["valid"]["nats"], rel=0.01)


@pytest.mark.parametrize(
    ("family", "choices", "precision", "named"),
    [
        ("gpt2", {"rnns": ["lstm:8@3"]}, None, "RNN lstm:8@3.*onnx.*--target transformers"),
        ("gpt2", {"head": "mixture"}, None, "mixture head"),
        ("gpt2", {}, "int8", "int8.*--precision float32"),
        ("bert", {}, None, "cannot read.*onnx"),
    ],
)
def test_a_refusal_names_the_part_and_the_way_out(
    saved, tmp_path, family, choices, precision, named
):
    with pytest.raises(cas.InputError, match=named):
        cas.export(
            saved(family, **choices), tmp_path / "out", format="transformers", precision=precision
        )
    assert not (tmp_path / "out").exists()


def test_bfloat16_halves_the_file(saved, tmp_path):
    folder, sizes = saved("llama", target="transformers"), []
    for precision in ("float32", "bfloat16"):
        cas.export(folder, tmp_path / precision, precision=precision)
        sizes.append((tmp_path / precision / "model.safetensors").stat().st_size)
    assert sizes[1] < 0.55 * sizes[0] and load_export(folder).model.is_whole
