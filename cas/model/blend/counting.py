"""Estimating interpolated modified Kneser-Ney (Chen and Goodman 1998) in bounded memory.

Every line stands alone: an end mark may open an n-gram or close one, but is never inside it.
N-grams are counted a range of first tokens at a time, which gives whole branches of the trie, so
that no sort is large and rare n-grams can be dropped as the count goes on.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from cas.data.text import Layout
from cas.data.tokens import Ids
from cas.model.blend.ngrams import ORDER, Ngrams
from cas.model.blend.privacy import Sharing

MOST_NGRAMS = 8_000_000
NGRAM_BYTES = 18
"""At most."""
MOST_TOKENS = 1 << 25
"""Of a longer text only this many are counted."""

_BRANCH_TOKENS = 1 << 19
_EXCERPTS = 64
_FALLBACK_DISCOUNTS = (0.0, 0.5, 1.0, 1.5)

Array = NDArray[Any]


class _Level(NamedTuple):
    """The n-grams of one order in one branch, sorted. Each field is [n-grams]."""

    contexts: Array
    """Indexes the level below; for bigrams it is the first token."""
    tokens: Array
    occurrences: Array
    """Zero for one that a private model may not hold, so that any pruning drops it."""
    counts: Array
    """Kneser-Ney's: how many different tokens came before, unless none can be in a context."""
    totals: Array
    """The sum of `counts` over the same context, before any pruning."""


def count_ngrams(
    ids: Ids,
    vocabulary_size: int,
    end_id: int,
    most_tokens: int = MOST_TOKENS,
    most_ngrams: int = MOST_NGRAMS,
    beat: Callable[[], None] = lambda: None,
    *,
    public_text: bool = False,
    layout: Layout = "stream",
) -> Ngrams:
    """The model of `ids`, which open with an end mark, or of excerpts of about `most_tokens`.

    Unless the text is public, n-grams that are not shared (see `Sharing`) are dropped.
    So are the rarest, longest first, to keep to `most_ngrams`. The probability of what is dropped
    goes to the lower orders.
    """
    ids = _excerpts(ids, min(most_tokens, MOST_TOKENS), end_id, whole_lines=not public_text)
    sharing = None if public_text else Sharing(ids, vocabulary_size, end_id, layout)
    branches: list[list[_Level]] = []
    unigrams = np.zeros(vocabulary_size, np.int64)
    spectra = np.zeros((ORDER - 1, 6), np.int64)
    severity = 0
    for starts in _branch_starts(ids, vocabulary_size):
        branch = []
        for level in _count_branch(ids, starts, vocabulary_size, end_id, sharing):
            branch.append(level)
            beat()
        unigrams += np.bincount(branch[0].tokens, minlength=vocabulary_size)
        spectra += [_spectrum(level.counts) for level in branch]
        branches.append(_pruned(branch, severity))
        while sum(len(level.tokens) for each in branches for level in each) > most_ngrams:
            severity += 1 + severity // 16
            for index, each in enumerate(branches):
                branches[index] = _pruned(each, severity)
            beat()
    return Ngrams(_estimate(unigrams, branches, spectra, beat), private=not public_text)


def _excerpts(ids: Ids, most: int, end_id: int, whole_lines: bool) -> Ids:
    """Evenly spread, since a corpus is often sorted by subject.

    A private model needs `whole_lines`, or two parts of one line would pass for two lines.
    """
    if len(ids) - 1 <= most:
        return ids
    mark, length = np.array([end_id], np.int32), max(1, most // _EXCERPTS - 1)
    starts = np.linspace(1, len(ids) - length, _EXCERPTS).astype(np.int64)
    parts = [ids[at : at + length] for at in starts]
    if not whole_lines:
        return np.concatenate([piece for part in parts for piece in (mark, part)])
    ends = [np.flatnonzero(part == end_id) for part in parts]
    lines = [part[own[0] : own[-1]] for part, own in zip(parts, ends, strict=True) if len(own)]
    return np.concatenate([*lines, mark, mark])


def _branch_starts(ids: Ids, vocabulary_size: int) -> Iterator[Array]:
    """The places of the tokens in each range of ids. No id is split between two ranges."""
    firsts = ids[:-1]
    counts = np.zeros(vocabulary_size, np.int64)
    for start in range(0, len(firsts), 1 << 22):
        counts += np.bincount(firsts[start : start + (1 << 22)], minlength=vocabulary_size)
    bounds = np.flatnonzero(np.diff(counts.cumsum() // _BRANCH_TOKENS)) + 1
    for low, high in pairwise(np.unique([0, *bounds, vocabulary_size]).tolist()):
        yield np.flatnonzero((firsts >= low) & (firsts < high))


def _count_branch(
    ids: Ids, starts: Array, size: int, end_id: int, sharing: Sharing | None
) -> Iterator[_Level]:
    """The n-grams that begin at `starts`, from bigrams up."""
    contexts = ids[starts].astype(np.int64)
    for order in range(2, ORDER + 1):
        # With the token before as the lowest digit, one sort gives both kinds of count.
        keys = (contexts * size + ids[starts + order - 1]) * size + ids[starts - 1]
        ranks = keys.argsort()
        keys, starts = keys[ranks], starts[ranks]
        grams = keys // size
        is_new = np.diff(grams, prepend=-1) > 0
        firsts, nodes = np.flatnonzero(is_new), is_new.cumsum() - 1
        counts = occurrences = np.diff(firsts, append=len(keys))
        if order < ORDER:
            different = np.bincount(nodes[np.diff(keys, prepend=-1) > 0])
            counts = np.where(ids[starts[firsts]] == end_id, occurrences, different)
        if sharing:
            occurrences = occurrences * sharing.are_shared(starts, firsts)
        parents, tokens = np.divmod(grams[firsts], size)
        totals = np.bincount(parents, counts)[parents]
        yield _Level(*(x.astype(np.int32) for x in (parents, tokens, occurrences, counts, totals)))
        goes_on = (tokens != end_id)[nodes] & (starts + order < len(ids))
        starts, contexts = starts[goes_on], nodes[goes_on]


def _pruned(branch: list[_Level], severity: int) -> list[_Level]:
    """Each degree of severity raises one order's cut-off by one, from the highest order down.

    No context is rarer than what extends it, or has a higher cut-off, so none is orphaned.
    """
    levels, renumbered = [], None
    for index, level in enumerate(branch):
        kept = level.occurrences > (severity + index) // (ORDER - 1)
        level = _Level(*(field[kept] for field in level))
        if renumbered is not None:
            level = level._replace(contexts=renumbered[level.contexts])
        levels.append(level)
        renumbered = kept.cumsum(dtype=np.int32) - 1
    return levels


def _spectrum(counts: Array) -> Array:
    """How many of `counts` are 0, 1, 2, 3, 4, and more."""
    return np.bincount(counts.clip(max=5), minlength=6)


def _discounted(counts: Array, spectrum: Array) -> Array:
    """Less the discounts for counts of 1, 2, and 3 or more; usual ones if the text is too odd."""
    discounts, seen = np.array(_FALLBACK_DISCOUNTS), spectrum[1:5]
    if seen.all():
        ranks = np.arange(1, 4)
        estimated = ranks - (ranks + 1) * seen[0] / (seen[0] + 2 * seen[1]) * seen[1:] / seen[:-1]
        if (estimated > 0).all():
            discounts[1:] = estimated
    return counts - discounts[counts.clip(max=3)]


def _estimate(
    unigrams: Array, branches: list[list[_Level]], spectra: Array, beat: Callable[[], None]
) -> dict[str, torch.Tensor]:
    size = len(unigrams)
    lengths = np.array([[len(level.tokens) for level in branch] for branch in branches]).T
    offsets = size + lengths.cumsum().reshape(lengths.shape) - lengths
    nodes, inner = size + lengths.sum() + 1, offsets[-1, 0] + 1
    keys, shares = np.full(nodes, np.iinfo(np.int64).max), np.zeros(nodes, np.float32)
    backoffs, log_counts = np.ones(inner, np.float32), np.zeros(inner, np.float16)
    own = _discounted(unigrams, _spectrum(unigrams)) / max(1, unigrams.sum())
    keys[:size], shares[:size] = np.arange(-size, 0), own + (1 - own.sum()) / size
    for (index, number), start in np.ndenumerate(offsets):
        level = branches[number][index]
        contexts = level.contexts.astype(np.int64) + (offsets[index - 1, number] if index else 0)
        own = _discounted(level.counts, spectra[index]) / level.totals
        keys[start : start + len(own)] = contexts * size + level.tokens
        shares[start : start + len(own)] = own
        firsts = np.flatnonzero(np.diff(contexts, prepend=-1))
        backoffs[contexts[firsts]] = 1 - np.add.reduceat(own, firsts)
        log_counts[contexts[firsts]] = np.log1p(level.totals[firsts])
        beat()
    tables = {"keys": keys, "shares": shares, "backoffs": backoffs, "log_counts": log_counts}
    return {name: torch.from_numpy(table) for name, table in tables.items()}
