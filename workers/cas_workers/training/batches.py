"""Training batches as a function of the seed and the step, so that any step can be resumed."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from cas.data.tokens import Tokens

Indices = NDArray[np.int64]

_RUN_WINDOWS = 8
_SORTING_POOL = 4096


@dataclass(frozen=True, slots=True)
class Batch:
    ids: Indices
    """[rows, inputs + 1]: the targets are the inputs moved along by one."""
    lengths: Indices
    """How many of each row's targets are real, the rest being padding."""
    fresh: bool
    """Whether the rows start without state, or go on from the last batch of their stream."""
    stream: int = 0
    is_ragged: bool = False
    """Whether the next batch may have another shape."""

    def part(self, rows: slice) -> "Batch":
        return replace(self, ids=self.ids[rows], lengths=self.lengths[rows])

    def padded(self, window: int) -> "Batch":
        """To one of a few shapes, each size by less than a quarter."""
        rows, inputs = len(self.ids), self.ids.shape[1] - 1
        more = (0, _rounded(rows) - rows), (0, min(window, _rounded(inputs)) - inputs)
        ids, lengths = np.pad(self.ids, more, "edge"), np.pad(self.lengths, more[0])
        return replace(self, ids=ids, lengths=lengths)


def _rounded(size: int) -> int:
    unit = 1 << max(0, size.bit_length() - 3)
    return -(-size // unit) * unit


class StreamBatches:
    """Runs of consecutive windows. Each run is a fresh start, at the beginning of a line.

    Several streams of runs are interleaved: steps in a row on the same passages would chase them.
    """

    def __init__(
        self, tokens: Tokens, window: int, batch_tokens: int, seed: int, streams: int = 1
    ) -> None:
        self._tokens, self._seed = tokens, seed
        self._window = min(window, len(tokens))
        self._rows = max(1, batch_tokens // self._window)
        self._run_windows = max(1, min(_RUN_WINDOWS, len(tokens) // (self._rows * self._window)))
        self._run_tokens = self._run_windows * self._window
        self._runs = -(-len(tokens) // self._run_tokens)
        self._streams = max(1, min(streams, self._runs // self._rows))
        self._starts = lru_cache(maxsize=2)(self._epoch_starts)

    def _epoch_starts(self, epoch: int) -> Indices:
        rng = np.random.default_rng([self._seed, epoch])
        wanted = rng.permutation(self._runs) * self._run_tokens + rng.integers(self._run_tokens)
        wanted %= len(self._tokens)
        marks = self._tokens.marks
        line = marks[np.searchsorted(marks, wanted, side="right") - 1]
        return np.where(wanted - line <= self._window, line, wanted)

    def __getitem__(self, step: int) -> Batch:
        own_step, stream = divmod(step, self._streams)
        turn, window = divmod(own_step, self._run_windows)
        first = (turn * self._streams + stream) * self._rows
        runs = (divmod(first + row, self._runs) for row in range(self._rows))
        starts = np.array([self._starts(epoch)[run] for epoch, run in runs])
        # The text ends as it opens, with an end mark, so it can be read as a ring.
        places = starts[:, None] + window * self._window + np.arange(self._window + 1)
        ids = self._tokens.ids[places % len(self._tokens)].astype(np.int64)
        return Batch(ids, np.full(self._rows, self._window), window == 0, stream)


class DocumentBatches:
    """Short documents, each alone in its row, with others of about the same length."""

    def __init__(self, tokens: Tokens, window: int, batch_tokens: int, seed: int) -> None:
        self._tokens, self._seed = tokens, seed
        self._starts, self._lengths = _cut(tokens.marks, window)
        rng = np.random.default_rng(seed)
        order = rng.permutation(len(self._starts))
        pools = np.array_split(order, -(-len(order) // _SORTING_POOL))
        self._order = np.concatenate([pool[np.argsort(self._lengths[pool])] for pool in pools])
        # Every batch has about as many targets, so that each token weighs the same.
        totals = np.cumsum(self._lengths[self._order])
        count = max(1, round(len(tokens) / batch_tokens))
        cuts = np.searchsorted(totals, np.arange(count) * totals[-1] / count, side="right")
        self._bounds = np.unique([*cuts, len(order)])
        self._epoch = lru_cache(maxsize=2)(self._shuffle)

    def _shuffle(self, epoch: int) -> tuple[Indices, Indices]:
        """The batches' order, and the pieces with those of equal length exchanged."""
        rng = np.random.default_rng([self._seed, epoch])
        lengths, pieces = self._lengths[self._order], np.empty_like(self._order)
        shuffled = np.lexsort((rng.random(len(lengths)), lengths))
        pieces[np.argsort(lengths, kind="stable")] = self._order[shuffled]
        return rng.permutation(len(self._bounds) - 1), pieces

    def __getitem__(self, step: int) -> Batch:
        epoch, turn = divmod(step, len(self._bounds) - 1)
        batches, pieces = self._epoch(epoch)
        chosen = pieces[self._bounds[batches[turn]] : self._bounds[batches[turn] + 1]]
        lengths = self._lengths[chosen]
        offsets = np.minimum(np.arange(lengths.max() + 1), lengths[:, None])
        ids = self._tokens.ids[self._starts[chosen, None] + offsets].astype(np.int64)
        return Batch(ids, lengths, fresh=True, is_ragged=True)


def _cut(marks: Indices, window: int) -> tuple[Indices, Indices]:
    """The starts and lengths of the documents, with any that pass a window cut in pieces."""
    counts = -(-np.diff(marks) // window)
    within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    starts = np.repeat(marks[:-1], counts) + within * window
    return starts, np.diff(starts, append=marks[-1])


def training_batches(
    tokens: Tokens, window: int, batch_tokens: int, seed: int, streams: int = 1
) -> StreamBatches | DocumentBatches:
    """Documents longer than a window are read as a stream, which trains the carried state."""
    if tokens.layout == "documents" and len(tokens) <= window * (len(tokens.marks) - 1):
        return DocumentBatches(tokens, window, batch_tokens, seed)
    return StreamBatches(tokens, window, batch_tokens, seed, streams)
