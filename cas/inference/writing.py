"""From tokens back to text: which pieces open a word, and where a prompt ends."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from cas.data.lexicon import UNKNOWN_WORD, Lexicon, without
from cas.data.text import UNSPACED, clean_row

PART_OF_A_CHARACTER = "\ufffd"
_APOSTROPHES = ("'", "’")
_SPACED_APOSTROPHE = re.compile(r"(?<=\w) (['’]) (?=\w)")
_SPACE_IN_UNSPACED = re.compile(f"(?<={UNSPACED.pattern}) | (?={UNSPACED.pattern})")
_SPACE_BETWEEN_UNSPACED = re.compile(f"(?<={UNSPACED.pattern}) (?={UNSPACED.pattern})")
_UNSPACED_JUNCTION = re.compile(
    r"(\w[-/@_]|\w(?<!\ws)['’]|[(\[$#])\0 \w|\d[.,:]\0 \d|"
    + rf"{UNSPACED.pattern}\0 {UNSPACED.pattern}"
)
"""Where a prompt, which ends at the null, goes on with no space: `e-mail`, `don't`, `$5`, `3.5`."""


class Pieces:
    """Which tokens open a word, and which carry one on.

    Each mask is [vocabulary]. Tokens are judged by their decoded text, whatever the scheme.
    """

    def __init__(self, lexicon: Lexicon, vocabulary_size: int) -> None:
        self.lexicon, self._tokenizer = lexicon, lexicon.tokenizer
        self._loses_spacing = "spacing" in lexicon.losses
        self._by_character = lexicon.conventions.unit == "character"
        # A decoder treats the first token differently, so each is decoded after another.
        self._anchor = _plain_token(lexicon)
        self._anchor_length = len(self._tokenizer.decode([self._anchor]))
        pairs = [[self._anchor, index] for index in range(vocabulary_size)]
        texts = [text[self._anchor_length :] for text in self._tokenizer.decode_batch(pairs)]
        self._losses, self._texts = lexicon.losses, texts
        self.writable = _mask(map(bool, texts))
        """All but the end mark, `<unk>`, other special tokens and unused rows."""
        self.writable[list(lexicon.reserved_ids)] = False
        self.joins = _mask(self._loses_spacing and t.strip() in _APOSTROPHES for t in texts)
        """Apostrophes, where the tokenizer cannot tell `don't` from `don ' t`."""
        self.continues = self.writable & (self.joins | _mask(map(is_inside_a_word, texts)))
        self.opens = self.writable & ~self.joins & _mask(text[:1] == " " for text in texts)
        self.keeps_spacing = not self._loses_spacing and bool(self.continues.any())
        """Whether `e-mail` and `e- mail` both have tokens, and different ones."""
        self.marks = self.writable & _mask(
            text != " " and not is_inside_a_word(text.lstrip(" ")) for text in texts
        )
        """Punctuation, line breaks and indentation."""

    def ending(self, log_probs: Tensor) -> Tensor:
        """From `log_probs` [..., vocabulary], that of nothing carrying the last word on."""
        return (log_probs.exp() @ (~self.continues).float()).log()

    def folded(self, text: str) -> str:
        """Without what the tokenizer cannot tell apart."""
        return without(text, tuple(loss for loss in self._losses if loss != "spacing"))

    @cached_property
    def _by_text(self) -> tuple[list[str], Tensor]:
        folded = [self.folded(text.strip()) for text in self._texts]
        order = sorted(range(len(folded)), key=folded.__getitem__)
        return [folded[index] for index in order], torch.tensor(order)

    def spelling(self, wanted: str) -> tuple[Tensor, Tensor]:
        """Masks of the tokens that begin with the folded `wanted`, and that it begins with."""
        texts, ids = self._by_text
        whole, part = torch.zeros(2, len(texts), dtype=torch.bool)
        whole[ids[bisect_left(texts, wanted) : bisect_left(texts, wanted + "\U0010ffff")]] = True
        for start in (wanted[:length] for length in range(1, len(wanted))):
            part[ids[bisect_left(texts, start) : bisect_right(texts, start)]] = True
        return whole, part

    def name(self, token: int) -> str:
        """Its text, or for a special token, what the tokenizer calls it."""
        return self._texts[token] or self._tokenizer.id_to_token(token) or UNKNOWN_WORD

    def text(self, ids: Sequence[int], after: str = "") -> str:
        """What `ids` add to a text, with any space that leads them.

        Where the tokenizer loses spacing, that space is guessed from the text they come `after`.
        """
        text = self._tokenizer.decode([self._anchor, *ids])
        if not self._loses_spacing:
            return text[self._anchor_length :]
        spaces = _SPACE_IN_UNSPACED if self._by_character else _SPACE_BETWEEN_UNSPACED
        text = spaces.sub("", _SPACED_APOSTROPHE.sub(r"\1", text))[self._anchor_length :]
        return text[1:] if _UNSPACED_JUNCTION.search(f"{after[-3:]}\0{text[:2]}") else text


def _plain_token(lexicon: Lexicon) -> int:
    """Any token that is letters or digits alone."""
    tokens = (index for index in range(lexicon.size) if index not in lexicon.reserved_ids)
    first = next(tokens)
    return next((each for each in tokens if lexicon.tokenizer.decode([each]).isalnum()), first)


def is_inside_a_word(text: str) -> bool:
    """Whether it starts with a letter, an accent, a digit or an apostrophe."""
    if text.startswith((*_APOSTROPHES, PART_OF_A_CHARACTER)):
        return True
    return bool(text) and unicodedata.category(text[0])[0] in "LMN"


def _mask(flags: Iterable[bool]) -> Tensor:
    return torch.tensor(list(flags), dtype=torch.bool)


def clean_prompt(text: str) -> str:
    """As a row is cleaned, but with the white space that ends it."""
    return clean_row(f"{text}.", indented=True)[:-1]


def spell_prompt(lexicon: Lexicon, text: str) -> tuple[list[int], bool]:
    """The ids of a clean prompt, and whether they leave out a last space.

    A word's first token holds the space before it, so that space is left for the next token.
    """
    if lexicon.conventions.verbatim:
        if text.endswith("\n"):  # GPT-2 spells two line breaks in one way only if no word follows.
            *ids, last = lexicon.spell(lexicon.split(f"{text}a")).ids
            if lexicon.tokenizer.decode([last]) == "a":
                return ids, False
        return lexicon.spell(lexicon.split(text.removesuffix(" "))).ids, text.endswith(" ")
    ids = lexicon.spell(lexicon.split(text)).ids
    return ids, bool(ids) and text[-1].isspace()
