"""Fusion with Whisper's beam search, on a tiny Whisper with the published tokenizer."""

import math

import pytest
import torch
from transformers import AutoTokenizer, WhisperForConditionalGeneration

import cas
from cas import speech
from cas.inference.model import Model
from cas.speech import WhisperFusion
from tests import tiny

OPENING = "<|startoftranscript|><|en|><|transcribe|>"


@pytest.fixture(scope="module")
def tokenizer(published):
    return AutoTokenizer.from_pretrained(published("whisper"))


@pytest.fixture(scope="module")
def model(learned):
    return Model(learned("bert"))


def added(fusion, tokenizer, text, *candidates):
    """What is added to each of these tokens after `text`, when Whisper likes them all alike."""
    ids = tokenizer.encode(text, add_special_tokens=False)
    tokens = [tokenizer.encode(each, add_special_tokens=False) for each in candidates]
    scores = torch.full((1, len(tokenizer)), -30.0)
    scores[0, (tokens := [token for (token,) in tokens])] = -1
    return (fusion(torch.tensor([ids]), scores) - scores)[0, tokens].tolist()


def test_a_word_gets_the_models_own_score_whatever_its_case_and_marks(model, tokenizer):
    fusion = WhisperFusion(model, tokenizer, 0.5)
    (own,) = model.score("the cat lost a house", per_word=True)
    bonus = speech._BONUS * fusion._usual_nats
    *_, house, end = (0.5 * (each["logprob"] + bonus) for each in own["per_word"])
    text = f"{OPENING}<|notimestamps|> The cat, lost a"
    good, upper, comma, bad = added(fusion, tokenizer, text, " house", " House", ",", " zebra")
    assert good == pytest.approx(house, abs=1e-4) == upper
    assert comma == 0 and bad == -0.5 * speech._MOST_COST_NATS < good
    assert added(fusion, tokenizer, f"{text} house", ".") == pytest.approx([end], abs=1e-4)


def test_a_word_costs_the_same_however_whisper_spells_it(model, tokenizer):
    fusion, text = WhisperFusion(model, tokenizer, 1), f"{OPENING} my card was"
    parts = added(fusion, tokenizer, text, " work") + added(
        fusion, tokenizer, f"{text} work", "ing"
    )
    assert [sum(parts)] == pytest.approx(added(fusion, tokenizer, text, " working"), abs=1e-4)


def test_a_prompt_timestamps_and_earlier_sentences_are_no_context(model, tokenizer):
    fusion = WhisperFusion(model, tokenizer, 1)
    texts = [
        f"{OPENING}<|notimestamps|> my card",
        f"<|startofprev|> our team{OPENING}<|0.00|> my<|0.40|><|0.40|> card",
        f"{OPENING}<|notimestamps|> A dog is working! My card",
    ]
    first, *others = (added(fusion, tokenizer, text, " was", " river") for text in texts)
    assert others == [pytest.approx(first, abs=1e-4)] * 2 and first[0] > first[1]


def test_a_loop_is_not_rewarded(model, tokenizer):
    fusion = WhisperFusion(model, tokenizer, 1)
    (once,) = added(fusion, tokenizer, f"{OPENING} my", " card")
    (again,) = added(fusion, tokenizer, f"{OPENING} my card. My", " card")
    assert once > 0 > again


def test_a_model_with_case_and_punctuation_reads_them(learned, tokenizer):
    lines = tuple(f"{line.capitalize()}." for line in tiny.sentences(400))
    fusion = WhisperFusion(Model(learned("gpt2", lines)), tokenizer, 1)
    assert fusion._sentences(" Our team, again. My") == ["Our team, again. My"]
    capitals = Model(learned("gpt2", tuple(line.upper() for line in tiny.sentences(400))))
    assert WhisperFusion(capitals, tokenizer, 1)._sentences(" It's, so. My") == ["IT'S SO", "MY"]


def test_special_tokens_and_timestamps_pass_untouched(model, tokenizer):
    torch.manual_seed(0)
    ids, end = torch.randint(len(tokenizer), (4, 50)), tokenizer.eos_token_id
    scores = torch.randn(4, len(tokenizer)).log_softmax(1)
    scores[0, :end], scores[1, ::2], given = -math.inf, -math.inf, scores
    before, fused = scores.clone(), WhisperFusion(model, tokenizer, 0.3)(ids, given)
    assert fused[:, end:].equal(before[:, end:]) and given.equal(before)
    assert fused.isinf().equal(before.isinf()) and not fused.isnan().any()


@pytest.mark.parametrize("timestamps", [False, True])
def test_beam_search_follows_it_unless_its_weight_is_zero(
    published, exported, tokenizer, timestamps
):
    whisper = WhisperForConditionalGeneration.from_pretrained(published("whisper"))
    features = torch.randn(2, 80, 3000, generator=torch.Generator().manual_seed(0))
    liked = {
        (each,): 8.0 for each in tokenizer.encode(" my card zebra Q", add_special_tokens=False)
    }
    options = {"num_beams": 3, "max_new_tokens": 5, "language": "en", "sequence_bias": liked}
    options |= {"return_timestamps": timestamps, "force_unique_generate_call": True}
    plain, zero, fused = (
        whisper.generate(features, logits_processor=own, **options)
        for own in (None, *([WhisperFusion(exported(), tokenizer, each)] for each in (0, 2)))
    )
    assert zero.equal(plain) and not fused.equal(plain)
    assert all(
        "my card" in text for text in tokenizer.batch_decode(fused, skip_special_tokens=True)
    )


@pytest.mark.parametrize("weight", [-1, math.nan, "0.3"])
def test_mistakes_are_refused(model, tokenizer, weight):
    with pytest.raises(cas.InputError, match="from 0 up"):
        WhisperFusion(model, tokenizer, weight)
    with pytest.raises(cas.InputError, match="must be Whisper's, not a str"):
        WhisperFusion(model, "openai/whisper-tiny", 0.3)


def test_import_cas_is_enough_to_reach_it():
    assert cas.__getattr__("speech").WhisperFusion is WhisperFusion
