"""A tokenizer wrapped for word perplexity: each word is spelled in tokens, or costs its bytes."""

import json
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tokenizers import Encoding, Tokenizer, models

from cas.data.text import Unit
from cas.errors import InputError

Loss = Literal["case", "accents", "spacing"]

UNKNOWN_WORD = "<unk>"
NATS_PER_BYTE = math.log(256)

_MAX_REMEMBERED = 200_000
_MAX_REMEMBERED_LENGTH = 40
_WORD_WITH_ITS_SPACE = re.compile(r"\s*\S+|\s+")
_PUNCTUATION = re.compile(r"([^\w\s]|_)")
_WIKITEXT_MARK = re.compile(r"((?<=\d)[,.](?=\d)|(?<=\w)-(?=\w))|((?<=\w)'(?=\w))|[^\w\s]")
_LAYOUT = re.compile(r"\n|\t|^  |   ")
_PROBES: dict[Loss, tuple[str, str]] = {
    "case": ("The", "the"),
    "accents": ("thé", "the"),
    "spacing": ("the,the", "the , the"),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Conventions:
    """How text becomes tokens, beyond what the tokenizer's own file says."""

    end_id: int
    """The end-of-text token, which is also the context of a text's first token."""
    unknown_id: int
    """One past the tokenizer's last id if it has no such token."""
    unit: Unit = "word"
    leading_space: bool = True
    """Spell a line's first word like any other. Untuned decoders expect it bare."""
    verbatim: bool = False
    """Spell white space too. Otherwise any run of it counts as one space."""
    drop: tuple[Loss, ...] = ()
    """Removed before tokenising, so that bases that lose different things see the same text."""
    begin_id: int | None = None
    """A token that the base expects first. It is read in the place of each window's first."""
    splits_punctuation: bool = False
    """Whether a word that a word list lacks is taken apart as in WikiText."""
    trained_unit: Unit | None = None
    """Given where a text is counted in another `unit`, but has to be spelled as the model does."""

    @property
    def own_unit(self) -> Unit:
        return self.trained_unit or self.unit

    @property
    def first_id(self) -> int:
        """The first token that the network reads in a text."""
        return self.end_id if self.begin_id is None else self.begin_id


class Spelling(NamedTuple):
    ids: tuple[int, ...]
    unspelled_bytes: int = 0
    """Bytes that no piece covers, and one more to close each such run."""


@dataclass(frozen=True, slots=True)
class Spelled:
    """Some words of one line, without the end token."""

    words: Sequence[str]
    spellings: Sequence[Spelling]
    ids: list[int]

    @property
    def unspelled_bytes(self) -> int:
        return sum(spelling[1] for spelling in self.spellings)


class Lexicon:
    """Spells text word by word, so that every token belongs to exactly one word."""

    def __init__(self, tokenizer_file: Path, conventions: Conventions) -> None:
        self.file, self.conventions = tokenizer_file, conventions
        self.tokenizer = read_tokenizer(tokenizer_file)
        if conventions.verbatim:
            self.tokenizer = _without_opening_space(self.tokenizer)
        model = self.tokenizer.model
        if isinstance(model, models.BPE) and model.unk_token is None:
            # Otherwise it skips, free of charge, any character that it has no piece for.
            model.unk_token = model.id_to_token(conventions.end_id)
        added = self.tokenizer.get_added_tokens_decoder()
        self.reserved_ids = frozenset(
            {conventions.end_id, conventions.unknown_id}
            | {index for index, token in added.items() if token.special}
        )
        # Some tokenizers add a word's opening space themselves, and would spell ours as well.
        adds_space = self._encode("the the").ids == 2 * self._encode("the").ids
        self._space = "" if adds_space or conventions.verbatim else " "
        self._remembered: dict[str, Spelling] = {}

    @property
    def size(self) -> int:
        return max(self.tokenizer.get_vocab_size(), self.conventions.unknown_id + 1)

    @property
    def opening_space(self) -> str:
        """What is put before a line's first word."""
        return self._space * self.conventions.leading_space

    @cached_property
    def losses(self) -> tuple[Loss, ...]:
        """The distinctions that it drops, so that different texts get the same tokens."""
        return tuple(
            loss
            for loss, (one, other) in _PROBES.items()
            if loss in self.conventions.drop or self._confuses(one, other)
        )

    def keeping_whitespace(self, base: str) -> "Lexicon":
        """A copy that tokenises white space too. Refuses a tokenizer that cannot."""
        kept = Lexicon(self.file, replace(self.conventions, verbatim=True))
        spelled = {kept._spell_run(f"a{gap}a") for gap in (" ", "  ", "\t", "\n")}
        is_lossy = len(spelled) < 4 or any(each.unspelled_bytes for each in spelled)
        if is_lossy or "spacing" in kept.losses:
            raise InputError(
                f"{base} cannot spell line breaks and indentation. Leave out --keep-whitespace, "
                "or choose a base that can, such as distilgpt2 or modernbert-base."
            )
        return kept

    def loses_layout(self, text: str) -> bool:
        """Whether `text` has line breaks or indentation that would count as one space."""
        return not self.conventions.verbatim and bool(_LAYOUT.search(text))

    def split(self, text: str) -> list[str]:
        return _WORD_WITH_ITS_SPACE.findall(text) if self.conventions.verbatim else text.split()

    def spell(
        self, words: Sequence[str], opens_line: bool = True, remembering: int | None = None
    ) -> Spelled:
        if len(self._remembered) > (remembering or _MAX_REMEMBERED):
            self._remembered = {}
        known = self._remembered
        spellings = [known.get(word) or self._learn(word) for word in words]
        if words and opens_line and not self.conventions.leading_space:
            spellings[0] = self._spell_word(words[0], space="")
        return Spelled(words, spellings, [token for each in spellings for token in each.ids])

    def count(self, words: Sequence[str]) -> int:
        """The length of `words` in the unit that perplexity is given in."""
        if self.conventions.unit == "character":
            return sum(len(word.strip()) for word in words)
        if self.conventions.unit == "byte":
            return self.byte_count(words)
        return len(words) - bool(words and words[-1].isspace())

    def byte_count(self, words: Sequence[str]) -> int:
        space = "" if self.conventions.verbatim else " "
        return len(space.join(words).encode(errors="replace"))

    def _encode(self, text: str) -> Encoding:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _confuses(self, one: str, other: str) -> bool:
        spelling = self._spell_word(one, "")
        return spelling == self._spell_word(other, "") and not spelling.unspelled_bytes

    def _learn(self, word: str) -> Spelling:
        spelling = self._spell_word(word, self._space)
        if len(word) <= _MAX_REMEMBERED_LENGTH:
            self._remembered[word] = spelling
        return spelling

    def _spell_word(self, word: str, space: str) -> Spelling:
        unknown = self.conventions.unknown_id
        if word == UNKNOWN_WORD and not self.conventions.verbatim:
            return Spelling((unknown,))
        # A lone surrogate cannot be encoded; it stands for a byte that was not text.
        word = word.encode(errors="replace").decode()
        spelling = self._spell_run(space + without(word, self.conventions.drop))
        if spelling.unspelled_bytes and self.conventions.splits_punctuation:
            spelling = self._spell_run(_WIKITEXT_MARK.sub(_set_apart, word))
        if not spelling.ids:
            return Spelling((unknown,), len(word.encode()) + 1)
        if spelling.unspelled_bytes and self.conventions.own_unit == "character" and len(word) > 1:
            # Without spaces a "word" is a whole clause: one rare character must not lose it all.
            parts = [self._spell_word(character, space="") for character in word]
            ids = tuple(token for part in parts for token in part.ids)
            return Spelling(ids, sum(part.unspelled_bytes for part in parts))
        return spelling

    def _spell_run(self, text: str) -> Spelling:
        encoding = self._encode(text)
        ids, unspelled = encoding.ids, 0
        for index, (start, stop) in enumerate(encoding.offsets):
            if ids[index] in self.reserved_ids:
                ids[index] = self.conventions.unknown_id
                unspelled += len(text[start:stop].encode()) + 1
        return Spelling(tuple(ids), unspelled)


def read_tokenizer(path: Path) -> Tokenizer:
    """A `tokenizer.json` that neither pads nor truncates, and reads `[SEP]` as plain text."""
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing more specific.
        raise InputError(f"Cannot read the tokenizer {path}: {error}. Fetch it again.") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True
    return tokenizer


def _without_opening_space(tokenizer: Tokenizer) -> Tokenizer:
    """Some put a space before whatever they are given, which here is each word."""

    def edited(part: dict[str, Any]) -> dict[str, Any]:
        if part.get("type") == "Prepend":
            return {"type": "Sequence", "normalizers": []}
        never = {"add_prefix_space": False, "prepend_scheme": "never"}
        return part | {key: never[key] for key in never.keys() & part.keys()}

    data = json.loads(tokenizer.to_str())
    for key in ("normalizer", "pre_tokenizer"):
        data[key] = json.loads(json.dumps(data[key]), object_hook=edited)
    edited_tokenizer = Tokenizer.from_str(json.dumps(data))
    edited_tokenizer.encode_special_tokens = True
    return edited_tokenizer


def _set_apart(mark: re.Match[str]) -> str:
    return f" @{mark[1]}@ " if mark[1] else " '" if mark[2] else f" {mark[0]} "


def without(word: str, losses: tuple[Loss, ...]) -> str:
    """`word` as a tokenizer with these losses sees it."""
    if "case" in losses:
        word = word.lower()
    if "accents" in losses:
        letters = unicodedata.normalize("NFD", word)
        word = "".join(letter for letter in letters if unicodedata.category(letter) != "Mn")
    if "spacing" in losses:
        word = " ".join(_PUNCTUATION.sub(r" \1 ", word).split())
    return word
