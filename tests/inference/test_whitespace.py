"""`--keep-whitespace`."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

import cas as library
from cas.data.lexicon import Conventions, Lexicon
from cas.errors import InputError
from tests import tiny

LAYOUTS = ["if a: b", "if a:\n    b", "if a:\n\tb", "    if a: b"]


def logprobs(model):
    return [score["logprob"] for score in model.score(LAYOUTS)]


def test_layouts_score_apart_with_it_and_without_it_the_loss_is_stated(tiny_base, caplog):
    assert len(set(logprobs(library.load(tiny_base("gpt2"), keep_whitespace=True)))) == 4
    assert not caplog.text
    plain = logprobs(library.load(tiny_base("gpt2")))
    assert plain == pytest.approx(plain[:1] * 4)
    assert caplog.text.count("--keep-whitespace") == 1
    figures = library.evaluate(tiny_base("gpt2"), library.texts(LAYOUTS))
    assert figures["protocol"]["lossy"] == ["whitespace"]


def test_a_base_that_cannot_spell_it_is_refused(tiny_base, corpus_folder, without_ray):
    with pytest.raises(InputError, match="cannot spell line breaks"):
        library.load(tiny_base(), keep_whitespace=True)
    with pytest.raises(InputError, match="cannot spell line breaks"):
        library.search(tiny_base(), "1min", data=corpus_folder, keep_whitespace=True, dry_run=True)


@pytest.mark.slow
def test_a_model_trained_with_it_keeps_it(cas, tiny_base, tmp_path, without_ray):
    rows = ["  " + text.replace(" ", "\n    ", 1) for text in tiny.sentences(600)]
    folder, few = tmp_path / "model", library.texts(rows[:20])
    options = {"data": library.texts(rows), "keep_whitespace": True, "learning_rate": 0.02}
    library.train(tiny_base("gpt2"), "10min", folder, steps=30, **options)
    scores = [json.loads(line) for line in cas("score", folder, few).stdout.splitlines()]
    figures = library.evaluate(folder, few)
    assert figures["bytes"] == sum(len(row) + 1 for row in rows[:20])
    assert figures["words"] == sum(len(row.split()) + 1 for row in rows[:20])
    assert figures["nats"] == pytest.approx(-sum(score["logprob"] for score in scores), rel=1e-5)
    again = library.train(folder, "10min", tmp_path / "again", data=options["data"], steps=1)
    scored = library.evaluate(tmp_path / "again", options["data"], split="test")
    assert again["test"]["nats"] == pytest.approx(scored["nats"], rel=1e-5)
    assert "--keep-whitespace --data" in (tmp_path / "again" / "README.md").read_text()
    assert "\n    " in library.load(folder).generate("  my", temperature=0)


@pytest.fixture(scope="module", params=["Prepend", "Metaspace"])
def lexicon(request, tmp_path_factory):
    """As Llama's tokenizers are, old and new."""
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate("$?▁\n\tab")}, []))
    if request.param == "Prepend":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.save(str(file := tmp_path_factory.mktemp("pieces") / "tokenizer.json"))
    return Lexicon(file, Conventions(end_id=0, unknown_id=1)).keeping_whitespace("it")


@given(st.text(" \n\tab"))
def test_no_space_is_added_or_lost(lexicon, text):
    pieces = map(lexicon.tokenizer.id_to_token, lexicon.spell(lexicon.split(text)).ids)
    assert "".join(pieces).replace("▁", " ") == text
