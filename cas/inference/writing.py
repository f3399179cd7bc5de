"""From tokens back to text: which pieces open a word, and sampled continuations."""

import math
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from cas.data.lexicon import UNKNOWN_WORD, Lexicon, without
from cas.data.text import UNSPACED
from cas.errors import InputError
from cas.model.cursor import Cursor, read_prompt
from cas.model.model import Loaded

PART_OF_A_CHARACTER = "\ufffd"
_APOSTROPHES = ("'", "’")
_SPACED_APOSTROPHE = re.compile(r"(?<=\w) (['’]) (?=\w)")
_SPACE_IN_UNSPACED = re.compile(f"(?<={UNSPACED.pattern}) | (?={UNSPACED.pattern})")


class Pieces:
    """Which tokens open a word, and which carry one on.

    Each mask is [vocabulary]. Tokens are judged by their decoded text, whatever the scheme.
    """

    def __init__(self, lexicon: Lexicon, vocabulary_size: int) -> None:
        self._tokenizer = lexicon.tokenizer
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
        self.continues = self.writable & (self.joins | _mask(map(_is_inside_a_word, texts)))
        self.opens = self.writable & ~self.joins & _mask(text[:1].isspace() for text in texts)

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
        (texts, ids), (whole, part) = (
            self._by_text,
            torch.zeros(2, len(self._texts), dtype=torch.bool),
        )
        whole[ids[bisect_left(texts, wanted) : bisect_left(texts, wanted + "\U0010ffff")]] = True
        for start in (wanted[:length] for length in range(1, len(wanted))):
            part[ids[bisect_left(texts, start) : bisect_right(texts, start)]] = True
        return whole, part

    def name(self, token: int) -> str:
        """Its text, or for a special token, what the tokenizer calls it."""
        return self._texts[token] or self._tokenizer.id_to_token(token) or UNKNOWN_WORD

    def text(self, ids: Sequence[int]) -> str:
        """What `ids` add to a text, with the space that leads them, if any."""
        text = self._tokenizer.decode([self._anchor, *ids])
        if self._loses_spacing:
            text = _SPACED_APOSTROPHE.sub(r"\1", text)
        if self._loses_spacing and self._by_character:
            text = _SPACE_IN_UNSPACED.sub("", text)
        return text[self._anchor_length :]


def _plain_token(lexicon: Lexicon) -> int:
    """Any token that is letters or digits alone."""
    tokens = (index for index in range(lexicon.size) if index not in lexicon.reserved_ids)
    first = next(tokens)
    return next((each for each in tokens if lexicon.tokenizer.decode([each]).isalnum()), first)


def _is_inside_a_word(text: str) -> bool:
    if text.startswith((*_APOSTROPHES, PART_OF_A_CHARACTER)):
        return True
    return bool(text) and unicodedata.category(text[0])[0] in "LMN"


def _mask(flags: Iterable[bool]) -> Tensor:
    return torch.tensor(list(flags), dtype=torch.bool)


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    max_tokens: int
    temperature: float
    """0 always takes the likeliest token."""
    top_p: float
    """Only the likeliest tokens that together have this much probability are drawn from."""
    seed: int

    def __post_init__(self) -> None:
        for fits, name, wanted in (
            (self.max_tokens >= 1, "max_tokens", "1 or more"),
            (0 <= self.temperature < math.inf, "temperature", "0 or more"),
            (0 < self.top_p <= 1, "top_p", "above 0 and at most 1"),
            (0 <= self.seed < 1 << 63, "seed", "from 0 to 2**63 - 1"),
        ):
            if not fits:
                flag = name.replace("_", "-")
                raise InputError(f"--{flag} must be {wanted}, not {getattr(self, name)}.")


def continuation(loaded: Loaded, pieces: Pieces, text: str, sampling: Sampling) -> str:
    """What follows the clean `text`, up to an end mark. The text's last word is taken as whole."""
    conventions = loaded.lexicon.conventions
    after_word = bool(text) and conventions.unit != "character"
    drawn = sampled(pieces, *read_prompt(loaded, text), sampling, after_word)
    return pieces.text([token for token, _ in drawn if token != conventions.end_id])


def sampled(
    pieces: Pieces, log_probs: Tensor, cursor: Cursor, sampling: Sampling, after_word: bool
) -> Iterator[tuple[int, Tensor]]:
    """Each next token, with the model's log-probabilities there. An end mark is the last."""
    generator, end = (
        torch.Generator().manual_seed(sampling.seed),
        cursor.model.spec.conventions.end_id,
    )
    allowed = pieces.writable.clone()
    allowed[end] = True
    now = allowed & ~pieces.continues if after_word else allowed
    for left in reversed(range(sampling.max_tokens)):
        token = draw(log_probs[0].masked_fill(~now, -math.inf), sampling, generator)
        yield token, log_probs[0]
        if token == end or not left:
            return
        (log_probs, cursor), now = cursor.predict(torch.tensor([[token]])), allowed


def draw(log_probs: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    """One id. `log_probs` is [vocabulary], and need not be normalised."""
    if not sampling.temperature:
        return int(log_probs.argmax())
    scaled = (log_probs - log_probs.max()).double() / sampling.temperature
    shares, ids = scaled.softmax(0).sort(descending=True, stable=True)
    totals = shares.cumsum(0)
    last = torch.searchsorted(totals, sampling.top_p * totals[-1])
    point = torch.rand((), generator=generator, dtype=totals.dtype) * totals[last]
    return int(ids[torch.searchsorted(totals, point)])
