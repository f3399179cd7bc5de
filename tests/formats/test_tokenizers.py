"""An export's tokenizer, read back from its file, gives the ids that CAS gives."""

import pytest
from tokenizers import Tokenizer

from cas.exporting.tokenizer import onnx_tokenizer, transformers_tokenizer
from tests import tiny
from tests.model.models import lexicon_of, pin

ODD = "The café, it's (new)."
LINES = ["the cat was working", "<unk> was <unk> <unk> today"]


def from_file(tokenizer):
    return Tokenizer.from_str(tokenizer.to_str())


def with_special_names(lexicon):
    added = lexicon.tokenizer.get_added_tokens_decoder().values()
    names = [token.content for token in added if token.special and token.content != "<unk>"]
    assert names
    return [line.format(name) for name in names for line in ("{}", "a {} cat", "a{}cat")]


def check(lexicon, lines):
    onnx, stock = from_file(onnx_tokenizer(lexicon)), from_file(transformers_tokenizer(lexicon))
    for line in lines:
        ids = lexicon.spell(lexicon.split(line)).ids
        assert onnx.encode(line).ids == [lexicon.conventions.first_id, *ids], line
    end = lexicon.conventions.end_id
    assert onnx.id_to_token(end) == stock.id_to_token(end) == lexicon.tokenizer.id_to_token(end)


@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert", "gpt2", "xlnet"])
@pytest.mark.parametrize("drop", [(), ("case", "accents", "spacing")])
def test_made_up_tokenizers(tiny_base, family, drop):
    lexicon = lexicon_of(pin(tiny_base(family)), drop=drop)
    check(lexicon, [*LINES, ODD])
    if not drop:
        check(lexicon, with_special_names(lexicon))


@pytest.mark.parametrize("form", ["tokenizer.model", "tokenizer.json"])
def test_llamas_sentencepiece_tokenizer(tmp_path, form):
    tiny.write_llama_sentencepiece(tmp_path, form)
    lexicon = lexicon_of(pin(tmp_path))
    check(lexicon, [*LINES, ODD, *with_special_names(lexicon)])


def test_in_a_word_list_the_end_marks_name_is_an_unknown_word(tiny_base):
    lexicon = lexicon_of(pin(tiny_base("transfo-xl")))
    check(lexicon, LINES)
    tokenizer = from_file(onnx_tokenizer(lexicon))
    assert tokenizer.encode("a <eos> cat").ids == tokenizer.encode("a <unk> cat").ids


@pytest.mark.parametrize("family", ["bert", "gpt2", "llama", "xlm-roberta"])
@pytest.mark.quick_for("bert", "gpt2")
def test_published_tokenizers_read_special_names_as_text(published, family):
    lexicon = lexicon_of(pin(published(family)))
    check(lexicon, [*LINES, ODD, *with_special_names(lexicon)])


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.quick_for("gpt2")
def test_kept_white_space(published, family):
    lexicon = lexicon_of(pin(published(family)), verbatim=True)
    check(lexicon, [ODD, "if a:\n    return", *with_special_names(lexicon)])
