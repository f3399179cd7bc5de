"""Keeping the texts that a model finds most like its own."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import tee

import numpy as np
from numpy.typing import NDArray

from cas.data.lexicon import UNKNOWN_WORD
from cas.data.text import UNSPACED
from cas.inference.memorised import levelled, were_trained_on
from cas.inference.scoring import score_texts
from cas.model.model import Loaded
from cas.schemas.requests import FilterOptions

Costs = NDArray[np.float64]
"""Each row's nats per word, token or byte, less the other model's. Or one of these three."""
BLANK, DEGENERATE, BAD = math.nan, math.inf, -math.inf
Scores = NDArray[np.float64]
"""[rows, models, 2]: a model's own cost for a row, and 1 if it was trained on that row."""

_LONG_WORD = 12


def is_degenerate(text: str) -> bool:
    """Easy for a model, and of no use: repetition, mostly `<unk>`, or no word at all."""
    words = text.lower().split()
    unknown = sum(word in (UNKNOWN_WORD, "[unk]") for word in words)
    if 2 * unknown > len(words) or not any(map(str.isalnum, text)):
        return True
    if len(words) < 4 and (UNSPACED.search(text) or max(map(len, words)) >= _LONG_WORD):
        return _repeats(list(text), 4)
    return _repeats(words, 2 if len(words) < 50 else 4)


def _repeats(units: list[str], order: int) -> bool:
    grams = list(zip(*(units[start:] for start in range(order)), strict=False))
    return len(set(grams)) < len(grams) / 2


@dataclass(frozen=True)
class Ranker:
    models: Sequence[Loaded]
    """The one that ranks, and any that it is set against."""
    options: FilterOptions

    def scores(self, texts: Iterable[str | None]) -> Scores:
        """None stands for a broken row."""
        marks, *streams = tee(((text, self._mark(text)) for text in texts), 1 + len(self.models))
        # What is not ranked is scored as empty, so that no long run of such rows is held.
        columns = [
            self._scores(model, (text if text and mark is None else "" for text, mark in stream))
            for model, stream in zip(self.models, streams, strict=True)
        ]
        rows = (
            [own, *others] if mark is None else [(mark, False), *[(0, False) for _ in others]]
            for (_, mark), own, *others in zip(marks, *columns, strict=True)
        )
        return np.fromiter(rows, np.dtype((np.float64, (len(self.models), 2))))

    def _scores(self, loaded: Loaded, texts: Iterable[str]) -> Iterator[tuple[float, bool]]:
        """By the network alone: the n-grams recite their own text, and the cache likes repeats."""
        scored, looked_up = tee(texts)
        scores = score_texts(replace(loaded, model=loaded.model.without_blend()), scored)
        costs = (-each.logprob / getattr(each, f"{self.options.by}s") for each in scores)
        return zip(costs, were_trained_on(loaded, looked_up), strict=True)

    def _mark(self, text: str | None) -> float | None:
        if text is None or not text.strip():
            return BAD if text is None else BLANK
        return DEGENERATE if not self.options.keep_degenerate and is_degenerate(text) else None


def costs_of(scores: Scores) -> Costs:
    """Of all the rows that are ranked together."""
    own, *others = (levelled(each[:, 0], each[:, 1] > 0) for each in scores.swapaxes(0, 1))
    return own - sum(others)


def select(costs: Costs, options: FilterOptions) -> NDArray[np.bool_]:
    """Shares are of the rows that have text, with the degenerate last. Ties go to the earlier."""
    if options.band is None:
        return np.isfinite(costs) & (costs <= math.log(options.threshold or 1))
    bad, sound = np.count_nonzero(costs == BAD), np.count_nonzero(costs > BAD)
    start, stop = (bad + math.floor(share * sound + 0.5) for share in options.band)
    kept = np.zeros(len(costs), np.bool_)
    kept[costs.argsort(kind="stable")[start:stop]] = True
    return kept & np.isfinite(costs)
