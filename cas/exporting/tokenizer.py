"""A `tokenizer.json` that tokenises a line as CAS does, with no code of CAS's around it."""

import json
from functools import partial
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers, processors

from cas.data.lexicon import UNKNOWN_WORD, Lexicon


def transformers_tokenizer(lexicon: Lexicon) -> Tokenizer:
    """Special tokens work as transformers' users expect, and only the base's own opens a text."""
    tokenizer = _standalone(lexicon, _layout(lexicon))
    if lexicon.conventions.begin_id is not None:
        _open_texts_with(tokenizer, lexicon.conventions.begin_id)
    return tokenizer


def onnx_tokenizer(lexicon: Lexicon) -> Tokenizer:
    """It opens each text as the model expects, and reads a special token's name as plain text.

    The library's switch for that, `encode_special_tokens`, is not saved in the file. So the special
    tokens become ordinary entries of the vocabulary, which no text is split into.
    """
    layout = _layout(lexicon)
    added, vocabulary = layout["added_tokens"], layout["model"]["vocab"]
    # The library renumbers any added token that the vocabulary lacks, so all of them are entered.
    if isinstance(vocabulary, dict):
        vocabulary |= {each["content"]: each["id"] for each in added}
    else:
        vocabulary += [[each["content"], 0.0] for each in added if each["id"] >= len(vocabulary)]
    layout["added_tokens"] = [each for each in added if not each["special"]]
    # A Unigram model or a word list finds such an entry by itself. CAS then takes it as unknown.
    encode = partial(lexicon.tokenizer.encode, add_special_tokens=False)
    found = [
        normalizers.Replace(each["content"], UNKNOWN_WORD)
        for each in added
        if each["special"] and each["id"] in encode(each["content"]).ids
    ]
    tokenizer = _standalone(lexicon, layout, *found)
    _open_texts_with(tokenizer, lexicon.conventions.first_id)
    return tokenizer


def _layout(lexicon: Lexicon) -> dict[str, Any]:
    """The tokenizer's JSON, in which the word `<unk>` is the unknown token."""
    layout, index = json.loads(lexicon.tokenizer.to_str()), lexicon.conventions.unknown_id
    model, name = layout["model"], lexicon.tokenizer.id_to_token(index)
    added = [each for each in layout["added_tokens"] if each["id"] != index]
    for token in added:
        # Else the normalizer, which adds a space, renames GPT-2's end mark to " <|endoftext|>".
        token["normalized"] &= not token["special"]
    if model.get("unk_token") == lexicon.tokenizer.id_to_token(lexicon.conventions.end_id):
        model["unk_token"] = None  # The lexicon's own doing.
    if (
        name not in (None, UNKNOWN_WORD)
        and isinstance(model["vocab"], dict)
        and name in model["vocab"]
    ):
        model["vocab"][UNKNOWN_WORD] = model["vocab"].pop(name)
        model["unk_token"] = model["unk_token"] and UNKNOWN_WORD
    if not lexicon.conventions.verbatim or name is not None:
        # Where white space is kept, CAS reads `<unk>` as text, as it does other special tokens.
        # Elsewhere the text after it gets a space of its own, as every word does.
        is_special = lexicon.conventions.verbatim
        strips = {"lstrip": True, "rstrip": lexicon.conventions.leading_space and not is_special}
        token = AddedToken(
            UNKNOWN_WORD, single_word=True, normalized=False, special=is_special, **strips
        )
        added.append(token.__getstate__() | {"id": index})
    return layout | {"added_tokens": sorted(added, key=lambda each: each["id"])}


def _standalone(lexicon: Lexicon, layout: dict[str, Any], *last_steps: Any) -> Tokenizer:
    """With what the lexicon does to a text, as steps of the normalizer."""
    conventions, tokenizer = lexicon.conventions, Tokenizer.from_str(json.dumps(layout))
    steps: list[Any] = []
    if "case" in conventions.drop:
        steps.append(normalizers.Lowercase())
    if "accents" in conventions.drop:
        steps += [normalizers.NFD(), normalizers.Replace(Regex(r"\p{Mn}"), "")]
    if "spacing" in conventions.drop:
        mark = r"(?:[^\w\s]|_)"
        steps.append(normalizers.Replace(Regex(rf"(?<={mark})(?=\S)|(?<=\S)(?={mark})"), " "))
    if lexicon.opening_space:
        # Not before white space, so that llama.cpp still knows the tokenizer by its test text.
        steps += [normalizers.Prepend(" "), normalizers.Replace(Regex(r"\A (?=\s)"), "")]
    if steps or last_steps:
        own = filter(None, [tokenizer.normalizer])
        tokenizer.normalizer = normalizers.Sequence([*own, *steps, *last_steps])
    is_word_list = layout["model"]["type"] == "WordLevel"
    if is_word_list and tokenizer.pre_tokenizer is None and not conventions.verbatim:
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


def _open_texts_with(tokenizer: Tokenizer, index: int) -> None:
    name = tokenizer.id_to_token(index)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[name, "$A"], pair=[name, "$A", "$B"], special_tokens=[(name, index)]
    )
