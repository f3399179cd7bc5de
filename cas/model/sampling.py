"""Sampling many texts at once, each from its own prompt and with its own seed."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import chain, groupby
from random import Random
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cas.model.cursor import Cursor, Reader
from cas.model.devices import memory_bytes
from cas.model.model import Loaded

D = TypeVar("D", bound="Draft")
_MOST_ROWS = 256
"""In a batch. By then a CPU's matrix products run at their full speed."""
_IDLE_SHARE = 1 / 8
"""Of a batch's rows may have ended before they are dropped, which copies all keys and values."""
_BLOCK, _MOST_LOGITS = 256, 1 << 22


@dataclass(eq=False, kw_only=True)
class Draft:
    """A text that is being sampled. Its reader may end it early, by setting `is_done`."""

    prompt: tuple[int, ...] = ()
    """The ids after a fresh start."""
    max_tokens: int
    temperature: float = 1
    top_p: float = 1
    random: Random
    first: Tensor | None = None
    """[vocabulary]: which tokens may come first, if fewer than may come later."""
    ids: list[int] = field(default_factory=list)
    """Drawn so far. An end mark is the last."""
    is_done: bool = False

    @property
    def so_far(self) -> tuple[int, ...]:
        return *self.prompt, *self.ids


def sample_texts(
    loaded: Loaded,
    count: int,
    max_tokens: int,
    seed: int,
    beat: Callable[[], object] = lambda: None,
) -> Iterator[tuple[str, bool]]:
    """`count` texts from the model's own distribution, each with whether it reached an end mark.

    They come as they end, the short ones first: to stop early would favour those.
    """
    lexicon, seeds, model = loaded.lexicon, Random(seed), copy(loaded.model)
    model.is_invariant = False  # The same call has the same batches.
    allowed = torch.arange(loaded.model.spec.vocabulary_size) < lexicon.size
    allowed[list(lexicon.reserved_ids)] = False
    drafts = [Draft(max_tokens=max_tokens, random=Random(seeds.random())) for _ in range(count)]
    for draft, _ in sample(Reader(model), drafts, allowed):
        beat()
        if draft.is_done:
            has_ended = draft.ids[-1] == lexicon.conventions.end_id
            text = lexicon.tokenizer.decode(draft.ids[: -1 if has_ended else None])
            yield text.removeprefix(lexicon.opening_space), has_ended


def sample(reader: Reader, drafts: Sequence[D], allowed: Tensor) -> Iterator[tuple[D, Tensor]]:
    """A draft each time that it has grown, and the log-probabilities that its token was drawn by.

    They are the model's own, but minus infinity for all but the end mark and the `allowed` tokens.
    A batch's rows share one position, so a draft joins when the batch is as long as its prompt.
    """
    model, end = reader.model, reader.model.spec.conventions.end_id
    barred = torch.where(allowed, 0, -math.inf).index_fill_(0, torch.tensor(end), 0)
    ordered = [each for each in drafts if not each.is_done]
    ordered.sort(key=lambda each: (len(each.so_far), each.so_far))
    longest = max((len(each.prompt) + each.max_tokens for each in ordered), default=1)
    size = min(max(reader.fitting(memory_bytes(model.device.type) // 4, longest), 1), _MOST_ROWS)
    for start in range(0, len(ordered), size):
        waiting, rows = deque(ordered[start : start + size]), list[D]()
        cursors, log_probs, length = list[Cursor](), list[Iterable[Tensor]](), 0
        while waiting or rows:
            length = length + 1 if rows else len(waiting[0].so_far)
            joining = [waiting.popleft() for each in [*waiting] if len(each.so_far) == length]
            for prompt, copies in groupby(joining, lambda each: each.so_far):
                (first,), cursor = reader.read(prompt)
                rows += (alike := [*copies])
                cursors.append(cursor.select(torch.zeros(len(alike), dtype=torch.long)))
                log_probs.append([first] * len(alike))
            for draft, row in zip(rows, chain(*log_probs), strict=True):
                if not draft.is_done:
                    yield draft, _extend(draft, row + barred, end)
            going = [index for index, each in enumerate(rows) if not each.is_done]
            cursor, cursors, log_probs = Cursor.joined(cursors), [], []
            if len(going) <= (1 - _IDLE_SHARE) * len(rows):
                rows, cursor = [rows[i] for i in going], cursor.select(torch.tensor(going).long())
            if rows:
                last = torch.tensor([each.ids[-1:] or [end] for each in rows], device=model.device)
                features, cursor = cursor.read(last)
                cursors, log_probs = [cursor], [_log_probs(cursor, features)]


@torch.no_grad()
def _log_probs(cursor: Cursor, features: Tensor) -> Iterator[Tensor]:
    """Each row's, on the CPU. A whole batch's would be too large for the allocator to reuse."""
    step = max(1, _MOST_LOGITS // cursor.model.spec.vocabulary_size)
    for rows in torch.arange(len(features), device=features.device).split(step):
        text = None if cursor.text is None else cursor.text.select(rows)
        yield from cursor.model.log_probs(features[rows], text)[:, 0].cpu()


def _extend(draft: Draft, log_probs: Tensor, end: int) -> Tensor:
    if draft.first is not None and not draft.ids:
        log_probs = log_probs.masked_fill(~draft.first, -math.inf)
    draft.ids.append(draw(log_probs.numpy(), draft.temperature, draft.top_p, draft.random))
    draft.is_done |= draft.ids[-1] == end or len(draft.ids) == draft.max_tokens
    return log_probs


def draw(log_probs: NDArray[np.float32], temperature: float, top_p: float, random: Random) -> int:
    """One id. `log_probs` is [vocabulary], and need not be normalised.

    Nothing is sorted: a token outside the nucleus is drawn again from among those likelier than it.
    """
    if not (temperature and top_p):
        return int(log_probs.argmax())
    weights = np.exp((log_probs - log_probs.max()) / min(max(temperature, 1e-6), 1e6))
    nucleus, starts = top_p * float(weights.sum()), np.arange(0, len(weights), _BLOCK)
    while True:
        # A block and then one of its tokens, since a running sum of the whole vocabulary is slow.
        (start,) = random.choices(starts.tolist(), np.add.reduceat(weights, starts).tolist())
        block = weights[start : start + _BLOCK].tolist()
        token = start + random.choices(range(len(block)), block)[0]
        if top_p == 1 or float((weights := weights * (weights > weights[token])).sum()) < nucleus:
            return token
