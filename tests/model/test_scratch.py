"""The bases that start from random weights."""

import pytest

from cas.model.evaluation import probe_for_leaks
from cas.pretrained.hub import SCRATCH
from cas.pretrained.pinning import pin_scratch
from tests import tiny
from tests.model.models import corpus_of, lexicon_of, predictions, untuned

LINES = tiny.sentences(100)


@pytest.mark.parametrize("name", SCRATCH)
def test_the_seed_fixes_the_weights(name, fresh_home, monkeypatch):
    corpus = corpus_of(train=LINES)
    first, other = pin_scratch(name, corpus, 0), pin_scratch(name, corpus, 1)
    monkeypatch.setenv("CAS_HOME", str(fresh_home / "elsewhere"))
    again = pin_scratch(name, corpus, 0)
    scores = predictions(untuned(first))
    assert scores.equal(predictions(untuned(again)))
    assert not scores.equal(predictions(untuned(other)))
    probe_for_leaks(untuned(first))


def test_words_are_learned_from_the_training_split_alone():
    base = pin_scratch("transfo-xl-small", corpus_of(train=["b a b <unk>"], valid=["c"]), 0)
    assert lexicon_of(base).spell(["<unk>", "b", "a", "c"]).spellings == [
        ((1,), 0),
        ((2,), 0),
        ((3,), 0),
        ((1,), 2),
    ]


@pytest.mark.parametrize(("name", "unit"), [("transfo-xl-small", "byte"), ("xlnet-small", "word")])
def test_bytes_and_pieces_spell_any_text(name, unit):
    lexicon = lexicon_of(pin_scratch(name, corpus_of(unit=unit, train=LINES), 0))
    spelled = lexicon.spell(["the", "Köln", "猫", "<eos>"])
    assert lexicon.tokenizer.decode(spelled.ids) == " the Köln 猫 <eos>"
    assert len(spelled.spellings[0].ids) == (4 if unit == "byte" else 1)
