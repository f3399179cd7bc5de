"""A prompt and its continuation with each token's log-probability, as evaluation tools ask."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from cas.errors import InputError
from cas.inference.writing import Pieces, clean_prompt, sampled, spell_prompt
from cas.model.cursor import Cursor, read_prompt
from cas.model.model import Loaded
from cas.schemas.requests import Sampling


class Token(NamedTuple):
    text: str
    logprob: float | None
    """None for an end mark that opens a prompt, which is only context."""
    likeliest: dict[str, float] | None


@dataclass
class Continued:
    prompt: str
    prompt_length: int
    echoed: list[Token]
    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] = "length"


class TokenByToken:
    def __init__(self, loaded: Loaded, pieces: Pieces) -> None:
        self._loaded, self._pieces = loaded, pieces
        self._end = loaded.lexicon.conventions.end_id
        self.end_mark = pieces.name(self._end)

    def encode(self, text: str) -> list[int]:
        """The ids that scoring gives `text`. The end mark's name stands for it only when alone."""
        if text == self.end_mark:
            return [self._end]
        return self._loaded.lexicon.spell(self._loaded.lexicon.split(clean_prompt(text))).ids

    def decode(self, ids: Sequence[int]) -> str:
        size = self._loaded.model.spec.vocabulary_size
        if not all(0 <= each < size for each in ids):
            raise InputError(f"The token ids of a prompt must be from 0 to {size - 1} here.")
        return self._pieces.text(ids)

    def continue_prompt(
        self,
        prompt: str | Sequence[int],
        sampling: Sampling | None,
        stops: Sequence[str],
        likeliest: int,
        echo: bool,
    ) -> Continued:
        """From a fresh start. A prompt's tokens are scored only for an `echo`."""
        if isinstance(prompt, str):
            ids, owes_space = spell_prompt(self._loaded.lexicon, clean_prompt(prompt))
        else:
            ids, owes_space, prompt = list(prompt), False, self.decode(prompt)
        is_marked = ids[:1] == [self._end]
        done = Continued(prompt, len(ids), [Token(self.end_mark, None, None)] * is_marked)
        if echo:
            targets, read = iter(ids[is_marked:]), torch.tensor([[self._end, *ids[is_marked:]]])
            for features, cursor in Cursor.fresh(self._loaded.model).read_in_parts(read):
                log_probs = cursor.log_probs(features)[0].cpu()
                pairs = zip(log_probs, targets, strict=False)
                done.echoed += (self._token(index, row, likeliest) for row, index in pairs)
        else:
            log_probs, cursor = read_prompt(self._loaded, ids[is_marked:])
        if sampling is None:
            return done
        new: list[int] = []
        space = " " * owes_space  # The prompt holds it already, but its echoed tokens do not.
        for index, row in sampled(self._pieces, log_probs[-1:], cursor, sampling, owes_space):
            done.tokens.append(self._token(index, row, likeliest, "" if new or echo else space))
            new += [index] * (index != self._end)
            done.text = self._pieces.text(new, prompt).removeprefix(space)
            found = [done.text.index(each) for each in stops if each and each in done.text]
            if found or index == self._end:
                done.text, done.finish_reason = done.text[: min(found, default=None)], "stop"
                break
        return done

    def _token(self, index: int, log_probs: Tensor, likeliest: int, skip: str = "") -> Token:
        """With the `likeliest` others in its place, best first. Each is named without `skip`."""
        top, named = log_probs.topk(min(likeliest, len(log_probs))), dict[str, float]()
        for each in [*top.indices[top.values > -math.inf].tolist(), index]:
            # Of two tokens that read alike, the likelier stands.
            named.setdefault(self._pieces.name(each).removeprefix(skip), float(log_probs[each]))
        return Token(self._pieces.name(index).removeprefix(skip), float(log_probs[index]), named)
