"""Predicting the next word, and generating."""

import math

import pytest
import torch

import cas as library
from cas.errors import InputError
from cas.inference.model import Model
from cas.inference.writing import Pieces
from cas.model.windows import token_nats
from tests import tiny

OBJECTS = {text.split()[0] for text in tiny.OBJECTS}


def words(predictions):
    return [each["word"] for each in predictions]


@pytest.mark.parametrize("family", tiny.SAMPLED)
@pytest.mark.quick_for("bert", "gpt2", "xlnet")
def test_predictions_are_whole_words_whatever_the_trailing_space(learned, family):
    model = Model(learned(family))
    predictions = model.predict("my card was", 6)
    assert predictions == model.predict("my card was ", 6)
    assert set(words(predictions)) == OBJECTS
    shares = [each["probability"] for each in predictions]
    assert shares == sorted(shares, reverse=True)
    assert 0.5 < sum(shares) <= 1


@pytest.mark.parametrize("family", ["bert", "gpt2", "transfo-xl"])
def test_a_probability_is_what_scoring_gives_less_the_chance_of_going_on(learned, family):
    model, text = Model(learned(family)), " ".join([*tiny.sentences(3), "my card was"])
    for each in model.predict(text):
        (score,) = model.score([f"{text} {each['word']}"], per_word=True)
        ratio = each["probability"] / math.exp(score["per_word"][-2]["logprob"])
        assert 0.7 < ratio < 1.0001


def test_a_word_of_two_pieces_is_not_cut_short(learned):
    shares = {p["word"]: p["probability"] for p in Model(learned()).predict("my card was", 100)}
    assert shares["working"] > 10 * shares.get("work", 0)
    assert all(word.replace("'", "").isalnum() for word in shares)


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_an_apostrophe_stays_inside_its_word(learned, family):
    model = Model(learned(family, lines=("my card isn't working",)))
    assert words(model.predict("my card", 1)) == ["isn't"]
    assert model.generate("my card", temperature=0) == "my card isn't working"


def test_text_without_spaces_is_predicted_in_whole_characters(learned):
    model = Model(learned("gpt2", lines=("我的卡丢",), unit="character"))
    assert words(model.predict("我的", 1)) == ["卡"]
    assert model.generate("我", temperature=0) == "我的卡丢"


def test_a_model_of_exact_bytes_predicts_words(learned):
    model = Model(learned("gpt2", lines=("my zq was",), unit="byte", verbatim=True))
    assert words(model.predict("", 1) + model.predict("my ", 1)) == ["my", "zq"]


def test_an_untuned_base_can_be_used(tiny_base):
    model = library.load(tiny_base("gpt2"))
    assert len(model.predict("", 3)) == len(model.predict("my", 3)) == 3
    assert model.generate("my", max_tokens=80).startswith("my")


@pytest.mark.parametrize("family", tiny.SAMPLED)
def test_a_seed_fixes_the_text(learned, family):
    model = Model(learned(family))
    texts = [model.generate("my card ", top_p=0.7, seed=seed) for seed in range(4)]
    assert texts[1] == model.generate("my card ", top_p=0.7, seed=1)
    assert len(set(texts)) > 1
    assert model.generate("my card", temperature=0).split()[2] in tiny.VERBS
    assert model.generate(temperature=0).split()[0] in {each.split()[0] for each in tiny.SUBJECTS}


def test_greedy_generation_past_the_window_equals_scoring_every_choice(tiny_base):
    model = library.load(tiny_base("llama"))
    loaded, ids = model._loaded, []
    pieces = Pieces(loaded.lexicon, loaded.model.spec.vocabulary_size)
    prompt = " ".join(["my card"] * 31)
    opening = [0, *loaded.lexicon.spell(prompt.split()).ids]
    assert len(opening) <= loaded.model.spec.window < len(opening) + 3
    for _ in range(4):
        choices = pieces.writable.nonzero()[:, 0].tolist()
        texts = [torch.tensor([*opening, *ids, choice]).numpy() for choice in choices]
        nats = [each[-1] for each in token_nats(loaded.model, texts)]
        ids.append(choices[nats.index(min(nats))])
    assert model.generate(prompt, temperature=0, max_tokens=4) == prompt + pieces.text(ids)


@pytest.mark.parametrize(
    "option", [{"top_p": -0.1}, {"temperature": math.nan}, {"max_tokens": 0}, {"seed": -1}]
)
def test_bad_sampling_is_refused(learned, option):
    with pytest.raises(InputError, match=next(iter(option)).replace("_", "-")):
        Model(learned()).generate("a", **option)


def test_the_commands_give_what_python_does(cas, exported):
    model = library.load(exported())
    listed = cas.json("predict", exported(), "my card was ", "--count", 3)
    assert words(listed) == words(model.predict("my card was", 3))
    text = cas("generate", exported(), "[red] card", "--seed", 3).stdout
    assert text == model.generate("[red] card", seed=3) + "\n"
