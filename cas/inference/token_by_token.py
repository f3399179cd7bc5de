"""A prompt and its continuation with each token's log-probability, as evaluation tools ask."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from cas.errors import InputError, about
from cas.inference.writing import Pieces, Sampling, clean_prompt, sampled, spell_prompt
from cas.model.cursor import Cursor, read_prompt
from cas.model.model import Loaded


class Token(NamedTuple):
    text: str
    logprob: float | None
    """None for an end mark that opens a prompt, which is only context."""
    likeliest: dict[str, float] | None


class Continued(NamedTuple):
    prompt: str
    prompt_length: int
    echoed: list[Token]
    text: str
    tokens: list[Token]
    finish: Literal["stop", "length"]


def encode(loaded: Loaded, pieces: Pieces, text: str) -> list[int]:
    """The ids that scoring gives `text`. The end mark's name stands for it only when alone."""
    lexicon, end = loaded.lexicon, loaded.lexicon.conventions.end_id
    return (
        [end] if text == pieces.name(end) else lexicon.spell(lexicon.split(clean_prompt(text))).ids
    )


def decode(loaded: Loaded, pieces: Pieces, ids: Sequence[int]) -> str:
    size = loaded.model.spec.vocabulary_size
    if not all(0 <= each < size for each in ids):
        raise InputError(f"The token ids of a prompt must be from 0 to {size - 1} for this model.")
    return pieces.text(ids)


def continue_prompt(
    loaded: Loaded,
    pieces: Pieces,
    prompt: str | Sequence[int],
    sampling: Sampling | None,
    *,
    stops: Sequence[str] = (),
    likeliest: int = 0,
    echo: bool = False,
) -> Continued:
    """From a fresh start. A prompt's tokens are scored only for an `echo`."""
    end = loaded.lexicon.conventions.end_id
    if isinstance(prompt, str):
        shown, (ids, owes_space) = prompt, spell_prompt(loaded.lexicon, clean_prompt(prompt))
    else:
        with about("prompt"):
            shown, ids, owes_space = decode(loaded, pieces, prompt), list(prompt), False
    is_marked = ids[:1] == [end]
    read, echoed = ids[is_marked:], [Token(pieces.name(end), None, None)] * is_marked
    if echo:
        targets = iter(read)
        for features, cursor in Cursor.fresh(loaded.model).read_in_parts(
            torch.tensor([[end, *read]])
        ):
            log_probs = cursor.log_probs(features)[0].cpu()
            pairs = zip(log_probs, targets, strict=False)
            echoed += (_token(pieces, likeliest, index, row) for row, index in pairs)
    else:
        log_probs, cursor = read_prompt(loaded, read)
    new, tokens, text = list[int](), list[Token](), ""
    drawn = sampled(pieces, log_probs[-1:], cursor, sampling, owes_space) if sampling else ()
    space = " " if owes_space else ""  # The prompt holds it already, but its echoed tokens do not.
    for index, row in drawn:
        tokens.append(_token(pieces, likeliest, index, row, "" if tokens or echo else space))
        new += [index] * (index != end)
        text = pieces.text(new, shown).removeprefix(space)
        if (cuts := [text.index(each) for each in stops if each and each in text]) or index == end:
            return Continued(
                shown, len(ids), echoed, text[: min(cuts, default=None)], tokens, "stop"
            )
    return Continued(shown, len(ids), echoed, text, tokens, "length")


def _token(pieces: Pieces, likeliest: int, index: int, log_probs: Tensor, skip: str = "") -> Token:
    """With the `likeliest` others in its place, best first. Each is named without `skip`."""
    top, named = log_probs.topk(min(likeliest, len(log_probs))), dict[str, float]()
    for each in [*top.indices[top.values > -math.inf].tolist(), index]:
        # Of two tokens that read alike, the likelier stands.
        named.setdefault(pieces.name(each).removeprefix(skip), float(log_probs[each]))
    return Token(pieces.name(index).removeprefix(skip), float(log_probs[index]), named)
