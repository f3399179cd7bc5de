import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, pipeline

import cas.hf
from cas.errors import InputError
from tests import tiny
from tests.model.models import assert_close

LONG = " ".join(tiny.sentences(6))


def opened(folder):
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("family", tiny.SAMPLED)
def test_the_loss_is_what_scoring_gives(exported, family):
    model, tokenizer = opened(exported(family))
    text = f"{LONG}  <unk>\nagain"
    ids = torch.tensor([[*tokenizer(text).input_ids, tokenizer.eos_token_id]])
    (score,) = cas.load(exported(family)).score([text])
    loss = model(ids, labels=ids).loss
    assert -float(loss) * score["tokens"] == pytest.approx(score["logprob"], rel=1e-5)


@pytest.mark.parametrize("family", tiny.SAMPLED)
def test_the_pipeline_continues_a_text(exported, family):
    generator = pipeline("text-generation", model=str(exported(family)))
    (result,) = generator("my card", do_sample=False, max_new_tokens=12)
    expected = cas.load(exported(family)).generate("my card", temperature=0, max_tokens=12)
    assert result["generated_text"] == expected != "my card"


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("family", ["bert", "gpt2", "transfo-xl"])
def test_neither_padding_nor_the_cache_changes_what_is_generated(exported, family, beams):
    model, tokenizer = opened(exported(family))
    options = {"num_beams": beams, "min_new_tokens": 20, "max_new_tokens": 20}
    texts = ["my card", "the bank lost a"]
    together = model.generate(**tokenizer(texts, padding=True, return_tensors="pt"), **options)
    for text, row in zip(texts, together, strict=True):
        for use_cache in (True, False):
            inputs = tokenizer(text, return_tensors="pt")
            alone = model.generate(**inputs, use_cache=use_cache, **options)[0]
            assert row[-len(alone) :].tolist() == alone.tolist()


def test_padding_on_the_right_changes_no_logit(exported):
    model, tokenizer = opened(exported())
    batch = tokenizer(["my card", LONG], padding=True, padding_side="right", return_tensors="pt")
    alone = model(**tokenizer("my card", return_tensors="pt")).logits[0]
    assert_close(model(**batch).logits[0, : len(alone)], alone)


@pytest.mark.parametrize("family", ["bert", "gpt2", "transfo-xl"])
def test_the_tokenizer_reads_the_end_marks_name_and_decodes_what_it_spelled(exported, family):
    tokenizer = AutoTokenizer.from_pretrained(exported(family))
    ids = tokenizer("my card was working").input_ids
    assert tokenizer.decode(ids, skip_special_tokens=True) == "my card was working"
    assert tokenizer.decode(ids) == f"{tokenizer.bos_token}my card was working"
    text = f"my card was working{tokenizer.eos_token}"
    assert tokenizer(2 * text).input_ids == [*ids, *ids, tokenizer.eos_token_id]
    assert tokenizer.eos_token_id not in tokenizer(text, split_special_tokens=True).input_ids[1:]


def test_a_second_opening_mark_costs_nothing(exported):
    """lm-eval puts one before what the tokenizer gives."""
    model, tokenizer = opened(exported())
    ids = tokenizer(LONG, return_tensors="pt").input_ids
    once, twice = (
        model(each, labels=each).loss * (each.shape[1] - 1)
        for each in (ids, torch.cat([ids[:, :1], ids], 1))
    )
    assert_close(twice, once)


def test_the_usual_arguments_are_honoured_or_refused_by_name(exported):
    model, tokenizer = opened(exported())
    ids = tokenizer(LONG, return_tensors="pt").input_ids
    _, cache = model(ids[:, :5], return_dict=False)
    assert_close(model(ids[:, 5:], past_key_values=cache).logits, model(ids).logits[:, 5:])
    for name in ("output_hidden_states", "output_attentions"):
        with pytest.raises(InputError, match=name):
            model(ids, **{name: True})


def test_what_transformers_saves_is_an_export(exported, tmp_path):
    model, tokenizer = opened(exported())
    for part in (model, tokenizer, model.config, AutoConfig.from_pretrained(exported())):
        part.save_pretrained(save_directory=tmp_path)
        if part is not model:
            assert cas.load(tmp_path).score([LONG]) == cas.load(exported()).score([LONG])
        if part is model or part is model.config:
            assert str(tmp_path.parent) not in (tmp_path / "config.json").read_text()


def test_options_that_cannot_be_honoured_are_refused(exported):
    with pytest.raises(InputError, match="float32"):
        AutoModelForCausalLM.from_pretrained(exported(), dtype=torch.float16)
