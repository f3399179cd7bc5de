"""Prompts and their continuations a token at a time, with each token's log-probability."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from cas.errors import InputError
from cas.inference.writing import PART_OF_A_CHARACTER, Pieces, clean_prompt, spell_prompt
from cas.model.cursor import Cursor, Reader
from cas.model.sampling import Draft, sample

_UNSETTLED = re.compile(rf"({PART_OF_A_CHARACTER}+| ['’]?)\Z")
"""The next token may finish that character, or join that apostrophe to the word before it."""


class Token(NamedTuple):
    text: str
    logprob: float | None
    """None for an end mark that opens a prompt, which is only context."""
    likeliest: dict[str, float] | None


class Part(NamedTuple):
    """What is new of a continuation. Only its last part has a `finish_reason`."""

    text: str
    tokens: list[Token]
    finish_reason: Literal["stop", "length"] | None = None


@dataclass(eq=False, kw_only=True)
class Continuation(Draft):
    prompt_text: str
    is_marked: bool
    """Whether its ids were given with an opening end mark, which `prompt` leaves out."""
    stops: Sequence[str] = ()
    likeliest: int | None = None
    """How many tokens to list in each place. With None, its parts have no tokens."""
    echo: bool = False
    """Whether its first part is the prompt."""
    sent: int = -1
    """How many characters its parts have given after any echo, or -1 before that."""

    def whole(self, parts: Iterable[Part]) -> str:
        """The prompt and the text of its `parts`. A text does not open with a space."""
        rest = "".join(part.text for part in parts)
        return self.prompt_text + rest.removeprefix(" " * (not self.prompt and self.first is None))


class TokenByToken:
    def __init__(self, reader: Reader, pieces: Pieces) -> None:
        self._reader, self._pieces, self._lexicon = reader, pieces, pieces.lexicon
        self._end = pieces.lexicon.conventions.end_id
        self.end_mark = pieces.name(self._end)

    def encode(self, text: str) -> list[int]:
        """The ids that scoring gives `text`. The end mark's name stands for it only when alone."""
        if text == self.end_mark:
            return [self._end]
        return self._lexicon.spell(self._lexicon.split(clean_prompt(text))).ids

    def decode(self, ids: Sequence[int]) -> str:
        size = self._reader.model.spec.vocabulary_size
        if not all(0 <= each < size for each in ids):
            raise InputError(f"The token ids of a prompt must be from 0 to {size - 1} here.")
        return self._pieces.text(ids)

    def begin(self, prompt: str | Sequence[int], seed: int | None, **options: Any) -> Continuation:
        """For `write`. With no `seed`, each call's is another."""
        if isinstance(prompt, str):
            ids, owes_space = spell_prompt(self._lexicon, clean_prompt(prompt))
        else:
            ids, owes_space, prompt = list(prompt), False, self.decode(prompt)
        is_marked = ids[:1] == [self._end]
        return Continuation(
            prompt=tuple(ids[is_marked:]),
            prompt_text=prompt,
            is_marked=is_marked,
            first=self._pieces.opens if owes_space else None,
            random=Random(seed),
            **options,
        )

    def write(self, begun: Sequence[Continuation]) -> Iterator[tuple[Continuation, Part]]:
        """A part for each token, as it is drawn. After a failure, another call goes on from it."""
        for each in (each for each in begun if each.sent < 0 and not each.is_done):
            tokens = self._echoed(each) if each.echo and each.likeliest is not None else []
            each.sent, each.is_done = 0, each.is_done or not each.max_tokens
            if each.echo or each.is_done:
                reason: Any = "length" if each.is_done else None
                yield each, Part(each.prompt_text * each.echo, tokens, reason)
            if tokens:  # Now, while the reader remembers this prompt.
                yield from self.write([each])
        for each, log_probs in sample(self._reader, begun, self._pieces.writable):
            yield each, self._part(each, log_probs)

    def _echoed(self, each: Continuation) -> list[Token]:
        tokens, read = (
            [Token(self.end_mark, None, None)] * each.is_marked,
            (self._end, *each.prompt),
        )
        targets, fresh = iter(each.prompt), Cursor.fresh(self._reader.model)
        for features, cursor in fresh.read_in_parts(torch.tensor([read])):
            log_probs = cursor.log_probs(features)[0].cpu()
            pairs = zip(log_probs, targets, strict=False)
            tokens += (self._token(index, row, each.likeliest or 0) for row, index in pairs)
        self._reader.keep(read, log_probs[-1:].clone(), cursor)
        return tokens

    def _part(self, each: Continuation, log_probs: Tensor) -> Part:
        """Text is held back for as long as a later token may change it, or make it a stop."""
        # The prompt holds this space already, but its echoed tokens do not.
        space, has_ended = " " * (each.first is not None), each.ids[-1] == self._end
        text = self._pieces.text(each.ids[: -1 if has_ended else None], each.prompt_text)
        text, tokens = text.removeprefix(space), []
        found = [text.index(stop) for stop in each.stops if stop and stop in text]
        each.is_done |= bool(found)
        if not each.is_done:
            text = _UNSETTLED.sub("", text)
            starts = (stop[:length] for stop in each.stops for length in range(len(stop)))
            found = [len(text) - len(start) for start in starts if text.endswith(start)]
        if each.likeliest is not None:
            skip = "" if each.ids[1:] or each.echo else space
            tokens = [self._token(each.ids[-1], log_probs, each.likeliest, skip)]
        new = text[each.sent : min(found, default=None)]
        each.sent += len(new)
        reason: Any = ("stop" if found or has_ended else "length") if each.is_done else None
        return Part(new, tokens, reason)

    def _token(self, index: int, log_probs: Tensor, likeliest: int, skip: str = "") -> Token:
        """With the `likeliest` others in its place, best first. Each is named without `skip`."""
        top, named = log_probs.topk(min(likeliest, len(log_probs))), dict[str, float]()
        for each in [*top.indices[top.values > -math.inf].tolist(), index]:
            # Of two tokens that read alike, the likelier stands.
            named.setdefault(self._pieces.name(each).removeprefix(skip), float(log_probs[each]))
        return Token(self._pieces.name(index).removeprefix(skip), float(log_probs[index]), named)
