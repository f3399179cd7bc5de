"""PEFT adapters as bases, against transformers' own reading of them."""

import json
import shutil

import pytest
import torch

import cas
from cas.pretrained.hub import read_json

TEXT = "my card was declined"


def add_adapter(base, folder, family="gpt2", **settings):
    import peft
    import transformers

    kind = "AutoModelForMaskedLM" if family == "bert" else "AutoModelForCausalLM"
    torch.manual_seed(0)
    model = getattr(transformers, kind).from_pretrained(base)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=6, **settings))
    for weight in (each for each in adapted.parameters() if each.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return adapted


def logprob(folder):
    return cas.load(folder).score(TEXT)[0]["logprob"]


def edit(folder, **settings):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(read_json(file) | settings))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "beside", "settings"),
    [
        ("gpt2", True, {}),
        ("gpt2", False, {"target_modules": ["wte", "c_fc"], "use_rslora": True}),
        ("llama", False, {"target_modules": "all-linear", "use_dora": True}),
        ("llama", True, {"modules_to_save": ["lm_head"], "rank_pattern": {"v_proj": 4}}),
    ],
)
def test_a_decoder_scores_as_in_transformers(published, tmp_path, family, beside, settings):
    from transformers import AutoModelForCausalLM

    base, folder = published(family), tmp_path / "adapter"
    if beside:
        shutil.copytree(base, folder)
    plain = logprob(folder if beside else base)
    theirs = add_adapter(base, folder, **settings).eval()
    if "use_dora" not in settings:  # transformers leaves out DoRA's magnitudes, unlike PEFT.
        theirs = AutoModelForCausalLM.from_pretrained(folder)
    lexicon = cas.load(folder)._loaded.lexicon
    end = lexicon.conventions.end_id
    ids = torch.tensor([[end, *lexicon.spell(TEXT.split()).ids, end]])
    with torch.no_grad():
        loss = theirs(ids, labels=ids).loss
    assert logprob(folder) == pytest.approx(-float(loss) * (ids.shape[1] - 1), abs=2e-3)
    assert abs(logprob(folder) - plain) > 0.1


def test_an_encoder_scores_as_its_merged_weights_do(published, tmp_path):
    adapted = add_adapter(published("bert"), tmp_path / "adapter", "bert")
    merged = shutil.copytree(published("bert"), tmp_path / "merged")
    adapted.merge_and_unload().save_pretrained(merged)
    assert logprob(tmp_path / "adapter") == pytest.approx(logprob(merged), abs=1e-4)
    assert abs(logprob(merged) - logprob(published("bert"))) > 0.01


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "only LoRA"),
        ({"base_model_name_or_path": "/gone"}, "adapter for '/gone'"),
        ({"target_modules": ["c_fc"]}, "no place for"),
        ({"target_modules": ["c_attn", "c_fc"]}, "adapter lacks"),
        ({"r": 3}, "size mismatch"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tiny_base, tmp_path, settings, cause):
    add_adapter(tiny_base("gpt2"), tmp_path)
    edit(tmp_path, **settings)
    with pytest.raises(cas.InputError, match=cause):
        cas.load(tmp_path)
