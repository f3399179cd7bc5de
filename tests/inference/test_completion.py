import json
import math
from random import Random

import pytest
from typer.testing import CliRunner

import cas
from cas.cli.main import app
from cas.inference.model import Model
from tests import tiny
from tests.data.reading import saved


def texts(offers):
    return [each["text"] for each in offers]


@pytest.mark.parametrize("family", tiny.SAMPLED)
def test_the_word_being_typed_is_finished(learned, family):
    model = Model(learned(family))
    for typed, word in (("the cat was wo", "working"), ("my ca", "card"), ("h", "her")):
        offers = model.complete(typed)
        assert texts(offers)[0] == word and all(
            t.startswith(typed.split()[-1]) for t in texts(offers)
        )
        assert 0.5 < sum(each["probability"] for each in offers) <= 1 + 1e-5
    assert texts(model.complete("the cat ", 3)) == [
        each["word"] for each in model.predict("the cat", 3)
    ]


def test_odds_between_completions_are_those_of_the_whole_words(learned):
    model = Model(learned("gpt2"))
    given = {each["text"]: each["probability"] for each in model.complete("the cat l")}
    plain = {each["word"]: each["probability"] for each in model.predict("the cat", 10)}
    assert given["likes"] / given["lost"] == pytest.approx(plain["likes"] / plain["lost"], rel=1e-3)


def test_typed_capitals_stay_and_a_phrase_ends_where_the_model_is_unsure(learned):
    model = Model(learned())
    assert texts(model.complete("My Ca", 1)) == ["Card"]
    assert texts(model.complete("our te", 1, max_words=3)) == ["team"]  # Any verb may follow.
    assert all(t.startswith("é") for t in texts(Model(learned("gpt2")).complete("the é")))


def test_unlikely_offers_are_left_out(learned):
    model = Model(learned("gpt2"))
    every = model.complete("the cat ", 12, min_probability=0)
    assert len(every) == 12 > len(usual := model.complete("the cat ", 12))
    assert texts(usual) == [each["text"] for each in every if each["probability"] >= 0.01]
    assert model.complete("the cat ", min_probability=usual[1]["probability"] - 1e-4) == usual[:2]
    with pytest.raises(cas.InputError, match="min-probability"):
        model.complete("the", min_probability=2)


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_typing_and_deleting_give_what_a_fresh_model_does(learned, family):
    model, random = Model(learned(family)), Random(0)
    whole, length = " ".join(tiny.sentences(30)), 400
    for _ in range(12):
        length += random.choice([1, 1, 1, 7, -1, -30])
        fresh = Model(learned(family)).complete(whole[:length], max_words=3)
        offers = model.complete(whole[:length], max_words=3)
        assert offers == [pytest.approx(each, abs=1e-4) for each in fresh]


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_a_context_is_read_and_not_charged_for(learned, family):
    model = Model(learned(family))
    (whole,) = model.score("the cat was declined today", per_word=True)
    (rest,) = model.score("declined today", context="the cat was")
    assert rest["logprob"] == pytest.approx(
        sum(w["logprob"] for w in whole["per_word"][3:]), abs=1e-4
    )
    assert (rest["words"], rest["perplexity"]) == (3, pytest.approx(math.exp(-rest["logprob"] / 3)))


def test_rows_carry_their_ids_and_an_empty_one_is_marked(exported, tmp_path):
    rows = [{"n": 7, "q": "my card", "a": "was lost"}, {"n": "x", "q": "the"}]
    path = saved(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows)))
    flags = ["--field", "a", "--id-field", "n", "--context-field", "q"]
    printed = CliRunner().invoke(app, ["score", str(exported()), str(path), *flags]).stdout
    first, second = map(json.loads, printed.splitlines())
    expected = cas.load(exported()).score("was lost", context="my card")[0]
    assert first == pytest.approx({"id": 7} | expected, rel=1e-5) and not first["empty"]
    assert (second["id"], second["empty"], second["perplexity"]) == ("x", True, None)


def test_text_without_spaces_totals_the_same_in_eval_and_score(exported, tmp_path):
    rows = ["我的卡丢了", "บัตรของฉันหาย", "ไม่"]
    total = -sum(each["logprob"] for each in cas.load(exported()).score(rows))
    assert cas.evaluate(exported(), cas.texts(rows))["nats"] == pytest.approx(total, rel=1e-5)
