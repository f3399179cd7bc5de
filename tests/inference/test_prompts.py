"""A prompt goes on from its last character, with real published tokenizers."""

import math

import pytest
import torch

import cas
from tests.inference.conftest import LINES

FAMILIES = ["gpt2", "llama", "bert", "xlm-roberta"]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("prompt", "word", "needs_space"),
    [
        ("he is a 62-year-", "old", False),
        ("he is a 62-year-o", "old", False),
        ("pressure 120/", "80", False),
        ("send an e-", "mail", False),
        ("send an e-ma", "mail", False),
        ("i don'", "don't", False),
        ("well,", "maybe", True),
        ("well, ", "maybe", False),
        ("she is\n", "unbelievable", False),
        ("she is unbel", "unbelievable", False),
        ("привет м", "мир", False),
        ("नमन करन", "करना", False),
        ("नमन करना", "करना", False),
        ("我的人", "生", False),
    ],
)
@pytest.mark.quick_for("gpt2", "bert")
def test_the_first_offer_is_how_the_line_goes_on(reciting, family, prompt, word, needs_space):
    best = reciting(family).complete(prompt)[0]
    assert (best["text"], best["needs_space"]) == (word, needs_space)
    assert best["probability"] > 0.5


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.quick_for("gpt2", "bert")
def test_generation_neither_adds_a_space_nor_loses_one(reciting, family):
    model = reciting(family)
    for prompt in ("he is a 62-year-", "pressure 120/", "send an e-", "well,", "well, "):
        (line,) = (each for each in LINES if each.startswith(prompt))
        assert model.generate(prompt, temperature=0) == line
    assert model.generate("i don", temperature=0) == "i don't know"
    assert model.complete("send an e-", 1, max_words=3)[0]["text"] == "mail now"


def test_an_apostrophe_and_chinese_take_no_space(reciting):
    for family in ("gpt2", "bert"):
        assert reciting(family).generate("我的人", temperature=0) == "我的人生"
    assert reciting("bert").generate("i don'", temperature=0) == "i don't know"
    assert reciting("bert").complete("i", max_words=2)[0]["text"] == "i don't"


def test_kept_white_space_is_read_up_to_the_last_character(reciting):
    lines = ("if a:\n    stop", "if a: go", "if a:\nend")
    model = reciting("llama", lines, verbatim=True)
    assert model.generate("if a:\n    ", temperature=0) == lines[0]
    assert model.generate("if a: ", temperature=0) == lines[1]
    for prompt, word in (("if a:\n    ", "stop"), ("if a:\n    s", "stop"), ("if a:\n", "end")):
        assert model.complete(prompt)[0]["text"] == word


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_phrases_hold_punctuation_and_line_breaks_and_do_not_loop(reciting, family):
    lines = ("Dear Ann,\n\nThanks, it works.", "Say no no no no no no", "Go left, go left, go on")
    model = reciting(family, lines, verbatim=True)
    for prompt, max_words, phrase in (
        ("Dear A", 1, "Ann"),
        ("Dear A", 2, "Ann,\n\nThanks,"),
        ("Dear A", 10, "Ann,\n\nThanks, it works."),
        ("Dear Ann,", 3, "\n\nThanks, it"),
        ("Dear Ann,\n\n", 2, "Thanks, it"),
        ("Sa", 10, "Say no"),
        ("Go l", 10, "left, go left"),
    ):
        best = model.complete(prompt, max_words=max_words)[0]
        assert (best["text"], best["needs_space"]) == (phrase, False)
    longest = model.complete("Dear A", max_words=10)[0]
    (shorter,) = model.complete(
        "Dear A", max_words=10, min_probability=longest["probability"] + 1e-3
    )
    assert longest["text"].startswith(shorter["text"]) and shorter != longest
    whole, stem = (
        sum(word["logprob"] for word in model.score(text, per_word=True)[0]["per_word"][:-1])
        for text in (lines[0], "Dear")
    )
    assert longest["probability"] == pytest.approx(math.exp(whole - stem), rel=0.02)


def test_a_mark_may_share_its_token_with_the_next_word(reciting):
    """GPT-2 has one token for `'s`, as Qwen has for `-mail`."""
    model = reciting("gpt2", ("the 我's end",))
    assert model.complete("the 我'")[0]["text"] == "s"


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("prompt", ["a 62-year-", "120/", "he is unbel", "I don'", "(", "我的"])
def test_greedy_generation_equals_that_of_transformers(published, family, prompt):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(published(family))
    ids = torch.tensor([[tokenizer.eos_token_id, *tokenizer(prompt).input_ids]])
    theirs = AutoModelForCausalLM.from_pretrained(published(family))
    written = theirs.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=4, do_sample=False
    )
    ours = cas.load(published(family)).generate(prompt, temperature=0, max_tokens=4)
    assert ours == tokenizer.decode(written[0, 1:])


def test_an_offer_after_a_mark_has_the_probability_that_scoring_gives(reciting):
    model = reciting("gpt2")
    whole, stem = (
        model.score(text, per_word=True)[0]["per_word"][-2]["logprob"]
        for text in ("send an e-mail", "send an e-")
    )
    ratio = model.complete("send an e-")[0]["probability"] / math.exp(whole - stem)
    assert 0.95 < ratio < 1.0001
