"""Every way of using an export uses its blend, except filtering."""

import json
import math
import shutil
from copy import deepcopy

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import cas.hf
from cas.errors import InputError
from cas.exporting.folder import BLEND_FILE, load_export, save_export
from cas.model.blend.blend import write_blend
from cas.model.blend.ngrams import ORDER
from cas.model.model import Loaded
from tests import tiny
from tests.model.blends import with_random_blend
from tests.model.models import assert_close, tokens_of

LONG = " ".join(tiny.sentences(6))
PHRASE = "my card likes city lunch apples"
"""Which the network has never seen, and the n-gram model has."""


@pytest.fixture(scope="module")
def blended(learned, pinned, tmp_path_factory):
    loaded, folder = learned(), tmp_path_factory.mktemp("blended")
    train = tokens_of(pinned("bert"), [PHRASE] * 300 + tiny.sentences(100)).ids
    model = with_random_blend(deepcopy(loaded.model), train=train)
    model.blend.gate.outer_bias[:, ORDER] += 4  # The highest order has most of the weight.
    save_export(folder, Loaded(model, loaded.lexicon))
    return folder


def test_scoring_predicting_and_generating_agree_on_the_blend(blended, exported):
    model, network = cas.load(blended), cas.load(exported())
    (score,) = model.score([PHRASE], per_word=True)
    assert score["logprob"] > network.score([PHRASE])[0]["logprob"] + 5
    (best,) = model.predict("my card likes city", 1)
    assert best["word"] == "lunch"
    assert best["probability"] == pytest.approx(math.exp(score["per_word"][4]["logprob"]), rel=0.02)
    assert model.generate("my card", temperature=0) == PHRASE
    assert model.filter([PHRASE, "the cat was declined"], 0.5) == ["the cat was declined"]


def test_transformers_gets_the_blend_and_saves_it(blended, tmp_path):
    model, tokenizer = (a.from_pretrained(blended) for a in (AutoModelForCausalLM, AutoTokenizer))
    ids = torch.tensor([[*tokenizer(LONG).input_ids, tokenizer.eos_token_id]])
    (score,) = cas.load(blended).score([LONG])
    loss = model(ids, labels=ids).loss
    assert -float(loss) * score["tokens"] == pytest.approx(score["logprob"], rel=1e-5)
    alone = model(**tokenizer("my card", return_tensors="pt")).logits[0]
    batch = tokenizer(["my card", LONG], padding=True, return_tensors="pt")
    assert_close(model(**batch).logits[0, -len(alone) :], alone)
    options = {"num_beams": 3, "min_new_tokens": 12, "max_new_tokens": 12}
    cached, plain = (model.generate(**batch, use_cache=use, **options) for use in (True, False))
    assert cached.equal(plain)
    model.save_pretrained(tmp_path)
    assert cas.load(tmp_path).score([LONG]) == [score]


@pytest.mark.parametrize("fault", ["missing", "cut", "flipped", "another"])
def test_a_missing_or_damaged_blend_is_refused_by_name(blended, tmp_path, fault):
    folder = shutil.copytree(blended, tmp_path / "model")
    path = folder / BLEND_FILE
    data = path.read_bytes()
    path.unlink()
    if fault == "another":
        write_blend(path, with_random_blend(load_export(blended).model, ["cache"]).blend)
    elif fault != "missing":
        path.write_bytes(data[:-1] + (b"" if fault == "cut" else bytes([data[-1] ^ 1])))
    with pytest.raises(InputError, match=BLEND_FILE):
        cas.load(folder)


def test_the_configuration_names_the_parts_and_no_old_blend_is_left(blended, learned, tmp_path):
    folder = shutil.copytree(blended, tmp_path / "model")
    assert json.loads((folder / "config.json").read_text())["blend"] == ["ngrams", "cache"]
    save_export(folder, learned())
    assert not (folder / BLEND_FILE).exists()
    assert load_export(folder).model.blend is None
