"""Finding the near-copies of some held-out rows, in one pass over any amount of other text.

docs/splits.md gives the rules. benchmarks/splits.py measures what they do to real corpora.
"""

from collections.abc import Callable, Iterable
from enum import Enum

import numpy as np

from cas.data.shingles import Hashes, Indices, Mask, Rows

_RUN_WORDS = 3
"""Two rows share a word if it is in a run of this many that both have."""
_MARGIN_WORDS = 2
"""Near-copies share this many more words than they differ in."""
_SENTENCE_WORDS = range(9, 40)
"""If the shared words needed are in this range, half may be outside runs, as between the slots of
a template. Shorter and longer rows often share that many single words by chance."""
_RARE_RUNS = 2
"""A user's own held-out row is dropped only if this many of its shared runs are otherwise rare."""
_PASSAGE_WORDS = 8
"""Unrelated texts seldom share so long a run."""
LONG_ROW_WORDS = 1000
"""Longer rows share many short runs by chance, so they are compared by passages alone."""
_MAX_ROWS = 8
"""The index maps a shingle to at most this many rows, which keeps the time linear."""
_BOILERPLATE_SHARE = 0.1


class Rule(Enum):
    """What counts as a copy, from the widest rule to the narrowest. Each has its note."""

    NEAR = ""
    BEYOND_BOILERPLATE = (
        "Most of the text follows a template, so rows were compared by their other words. The "
        "perplexities hold only for text that follows that template."
    )
    EXACT = (
        "Most rows differ from others in a few words or numbers, so only exact copies were kept "
        "apart. The perplexities hold only for text that is as repetitive."
    )


class _Table:
    """From hashes to the first few rows that have each."""

    def __init__(self, hashes: Hashes, rows: Indices) -> None:
        order = np.argsort(hashes, kind="stable")
        hashes, rows = hashes[order], rows[order]
        is_new = np.ones(len(hashes), bool)
        is_new[1:] = (np.diff(hashes) > 0) | (np.diff(rows) > 0)
        self._rows = rows[is_new]
        self.hashes, self._starts, self.counts = np.unique(
            hashes[is_new], return_index=True, return_counts=True
        )
        # Most lookups fail, and a bitmap refuses nine in ten of those without a search.
        self._shift = 60 - len(self.hashes).bit_length()
        self._maybe = np.zeros(1 << 64 - self._shift, bool)
        self._maybe[self.hashes >> self._shift] = True

    def find(self, hashes: Hashes) -> tuple[Indices, Indices]:
        """Which of `hashes` it has, and where each is in `self.hashes`."""
        asked = np.flatnonzero(self._maybe[(hashes >> self._shift).view(np.int64)])
        asked = asked[np.argsort(hashes[asked])]  # A search is quicker in order.
        at = np.searchsorted(self.hashes, hashes[asked]).clip(max=len(self.hashes) - 1)
        is_there = self.hashes[at] == hashes[asked]
        return asked[is_there], at[is_there]

    def join(self, hashes: Hashes, common: bool = True) -> tuple[Indices, Indices]:
        """Pairs of an index into `hashes` and a row. Without `common`, none for a common hash."""
        asked, at = self.find(hashes)
        counts = self.counts[at]
        counts = np.where(counts > _MAX_ROWS, _MAX_ROWS * common, counts)
        return np.repeat(asked, counts), self._rows[_ranges(self._starts[at], counts)]


def _ranges(starts: Indices, counts: Indices) -> Indices:
    """`range(start, start + count)` for each, end to end."""
    return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


class Matcher:
    """An index of the held-out rows. It takes about 100 bytes for each of their words."""

    def __init__(self, held: Rows, rule: Rule, is_stream: bool) -> None:
        self._rule, self._is_stream = rule, is_stream
        self._boilerplate = _boilerplate(held) if rule is Rule.BEYOND_BOILERPLATE else None
        self._held = held = self._compared(held)
        written = np.flatnonzero(held.keys)
        self._keys = _Table(held.keys[written], written)
        self._words = _Table(held.words + held.row_of.astype(np.uint64), held.row_of)
        runs, places = held.shingles(_RUN_WORDS)
        self._runs = _Table(runs, held.row_of[places])
        self._shingles, self._places = held.shingles(_PASSAGE_WORDS, is_stream)
        self._passages = _Table(self._shingles, held.row_of[self._places])
        self._shingle_counts = held.count(self._places)

    def pairs(self, rows: Rows) -> tuple[Indices, Indices]:
        """Each of `rows` with each held-out row that must fall on the same side of a split."""
        rows = self._compared(rows)
        found = self._keys.join(rows.keys), self._edited(rows), self._sharing_passages(rows)
        theirs, ours = zip(*found, strict=True)
        return np.concatenate(theirs), np.concatenate(ours)

    def repeated_in(self, training: Callable[[], Iterable[Rows]]) -> Mask:
        """Which held-out rows `training` has: exactly, nearly by rare runs, or in passages."""
        held, has_key = self._held, np.zeros(len(self._keys.hashes), bool)
        copies, uses = np.zeros(len(held), np.intp), np.zeros(len(self._runs.hashes), np.intp)
        for rows in map(self._compared, training()):
            has_key[self._keys.find(rows.keys)[1]] = True
            np.add.at(copies, self._edited(rows)[1], 1)
            np.add.at(uses, self._runs.find(rows.shingles(_RUN_WORDS)[0])[1], 1)
        runs, places = held.shingles(_RUN_WORDS)
        asked, at = self._runs.find(runs)
        places = places[asked]
        # Rows that are alike by chance share only runs that many other rows have too.
        is_rare = (uses[at] > 0) & (uses[at] < 2 * copies[held.row_of[places]])
        found = held.count(places[is_rare]) >= _RARE_RUNS
        # The index holds only the first rows of a template, so their result is copied to the rest.
        crowded = 2 * held.count(places[self._runs.counts[at] > _MAX_ROWS]) > held.count(places)
        later, first = self._edited(held.select(crowded))
        found[np.flatnonzero(crowded)[later[found[first]]]] = True
        found |= np.isin(held.keys, self._keys.hashes[has_key])
        return found | self.passages_in(training())

    def passages_in(self, training: Iterable[Rows]) -> Mask:
        """Which held-out rows have half their passages in `training`, in any number of rows."""
        is_met = np.zeros(len(self._passages.hashes), bool)
        for rows in map(self._compared, training):
            is_met[self._passages.find(rows.shingles(_PASSAGE_WORDS, self._is_stream)[0])[1]] = True
        is_met &= self._passages.counts <= _MAX_ROWS
        asked, at = self._passages.find(self._shingles)
        met = self._held.count(self._places[asked[is_met[at]]])
        return (met > 0) & (2 * met >= self._shingle_counts)

    def _compared(self, rows: Rows) -> Rows:
        """Without the words that the rule ignores."""
        if self._rule is Rule.NEAR:
            return rows
        if self._boilerplate is None:
            return rows.without(np.ones(len(rows.words), bool))
        runs, middles = rows.shingles(_RUN_WORDS)
        middles = middles[self._boilerplate.find(runs)[0]]
        is_boilerplate = np.zeros(len(rows.words), bool)
        is_boilerplate[middles[:, None] + np.arange(_RUN_WORDS) - _RUN_WORDS // 2] = True
        return rows.without(is_boilerplate)

    def _edited(self, rows: Rows) -> tuple[Indices, Indices]:
        """The pairs that share more words than they differ in."""
        runs, places = rows.shingles(_RUN_WORDS)
        is_short = rows.lengths[rows.row_of[places]] <= LONG_ROW_WORDS
        runs, places = runs[is_short], places[is_short]
        asked, ours = self._runs.join(runs)
        # Sorted by held-out row and then by place, each run adds the words past the one before.
        ours, places = np.divmod(np.sort(ours * len(rows.words) + places[asked]), len(rows.words))
        theirs = rows.row_of[places]
        opens = (np.diff(ours, prepend=-1) != 0) | (np.diff(theirs, prepend=-1) != 0)
        added = np.where(opens, _RUN_WORDS, np.diff(places, prepend=0).clip(max=_RUN_WORDS))
        starts = np.flatnonzero(opens)
        theirs, ours = theirs[starts], ours[starts]
        shared = np.minimum(np.add.reduceat(added, starts), self._held.lengths[ours])
        words = rows.lengths[theirs] + self._held.lengths[ours]
        needed = (words + _MARGIN_WORDS + 2) // 3  # shared >= (words - 2 * shared) + margin
        is_sentence = (needed >= _SENTENCE_WORDS.start) & (needed < _SENTENCE_WORDS.stop)
        near = np.flatnonzero(is_sentence & (shared < needed) & (2 * shared >= needed))
        shared[near] = self._shared_words(rows, theirs[near], ours[near])
        return theirs[shared >= needed], ours[shared >= needed]

    def _shared_words(self, rows: Rows, theirs: Indices, ours: Indices) -> Indices:
        """For each pair, how many different words both have, in a run or not."""
        lengths = rows.lengths[theirs]
        pair = np.repeat(np.arange(len(theirs)), lengths)
        words = rows.words[_ranges(rows.starts[theirs], lengths)]
        asked, at = self._words.find(words + ours[pair].astype(np.uint64))
        _, firsts = np.unique(at * len(theirs) + pair[asked], return_index=True)
        return np.bincount(pair[asked[firsts]], minlength=len(theirs))

    def _sharing_passages(self, rows: Rows) -> tuple[Indices, Indices]:
        """The pairs in which a third of one's passages are in the other, as after rewrapping."""
        shingles, places = rows.shingles(_PASSAGE_WORDS, self._is_stream)
        asked, ours = self._passages.join(shingles, common=False)
        pairs, hits = np.unique(ours * len(rows) + rows.row_of[places[asked]], return_counts=True)
        ours, theirs = np.divmod(pairs, len(rows))
        is_copy = 3 * hits >= np.minimum(rows.count(places)[theirs], self._shingle_counts[ours])
        return theirs[is_copy], ours[is_copy]


def _boilerplate(rows: Rows) -> _Table:
    """The runs that many of the rows have."""
    runs, places = rows.shingles(_RUN_WORDS)
    table = _Table(runs, rows.row_of[places])
    common = table.hashes[table.counts > max(_BOILERPLATE_SHARE * len(rows), 2)]
    return _Table(common, np.zeros(len(common), np.intp))
