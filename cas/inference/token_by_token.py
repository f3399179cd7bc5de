"""A prompt and its continuation with each token's log-probability, as evaluation tools ask."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from cas.data.text import clean_row
from cas.errors import InputError
from cas.inference.writing import Pieces, Sampling, sampled
from cas.model.cursor import Cursor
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
    lexicon, end = loaded.lexicon, loaded.lexicon.conventions.end_id
    if isinstance(prompt, str):
        ids, shown = lexicon.spell(lexicon.split(clean_row(prompt, indented=True))).ids, prompt
    elif all(0 <= each < (size := loaded.model.spec.vocabulary_size) for each in prompt):
        ids, shown = list(prompt), pieces.text(prompt)
    else:
        raise InputError(f"prompt: this model's tokens are from 0 to {size - 1}.")

    def token(index: int, log_probs: Tensor) -> Token:
        top = log_probs.topk(min(likeliest, len(log_probs)))
        pairs = [*zip(top.indices.tolist(), top.values.tolist(), strict=True)]
        own = float(log_probs[index])
        # Of two tokens that read alike, the likelier stands.
        named = {pieces.name(each): value for each, value in reversed([*pairs, (index, own)])}
        return Token(pieces.name(index), own, named)

    is_marked = ids[:1] == [end]
    read = torch.tensor([ids if is_marked else [end, *ids]], device=loaded.model.device)
    echoed, cursor = [Token(pieces.name(end), None, None)] * is_marked, Cursor.fresh(loaded.model)
    for start in range(0, read.shape[1], window := loaded.model.spec.window):
        features, cursor = cursor.read(read[:, start : start + window])
        log_probs = cursor.log_probs(features if echo else features[:, -1:])[0].cpu()
        targets = read[0, start + 1 : start + window + 1].tolist() if echo else []
        echoed += map(token, targets, log_probs)
    after_word = isinstance(prompt, str) and bool(ids) and lexicon.conventions.unit != "character"
    drawn: Iterator[tuple[int, Tensor]] = iter(())
    if sampling:
        drawn = sampled(pieces, log_probs[-1:], cursor, sampling, after_word)
    new, tokens, text = list[int](), list[Token](), ""
    for index, row in drawn:
        tokens.append(token(index, row))
        new += [index] * (index != end)
        text = pieces.text(new)
        if (cuts := [text.index(each) for each in stops if each and each in text]) or index == end:
            return Continued(
                shown, len(ids), echoed, text[: min(cuts, default=None)], tokens, "stop"
            )
    return Continued(shown, len(ids), echoed, text, tokens, "length")
