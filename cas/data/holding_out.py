"""Choosing the rows of a text to hold out, so that none has a near-copy in what is left.

A sample of the rows are candidates. One pass joins every other row to the candidates that it is a
near-copy of, which gives groups. Whole groups then go to each split until it has its share.
Memory holds only the candidates. docs/splits.md describes the method.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

import numpy as np

from cas.data.overlap import LONG_ROW_WORDS, Matcher, Rule
from cas.data.seen import SeenText
from cas.data.shingles import Hashes, Indices, Mask, Rows, mixed
from cas.data.spool import (
    BLANK,
    DROPPED,
    MAX_SHARE,
    MIN_ROWS,
    NEW,
    TEST,
    TRAIN,
    VALID,
    ArrayFile,
    Places,
    Spool,
)
from cas.data.text import SPLITS, Layout

_GROUP_SIZE_QUANTILE = 0.95
"""Larger groups stay in training, because holding one out would cost all its rows."""
_TEMPLATE_ROWS = 100
"""A group this large, as in a log, recurs in fresh text too, so its held-out repeats are kept."""
_SAMPLE_ROWS, _SAMPLE_BYTES = 300, 4_000_000
"""To tell whether a text is formulaic, this many rows are compared with this much of it."""
_MIN_UNIQUE_BIGRAMS = 0.08
"""In such a sample, the share of bigrams that only one group has is 46% for bank queries, and
under 6% for sentences from a grammar of 30 words."""


@dataclass(frozen=True, slots=True)
class _Candidates:
    """In the order of the text."""

    rows: Rows
    numbers: Indices
    splits: Places
    ranks: Indices
    """The lowest is held out first. It is -1 for a row that an ancestor held out."""


@dataclass(frozen=True, slots=True)
class _Groups:
    labels: Indices
    """For each candidate, the first candidate of its group."""
    sizes: Indices
    """For each label, how many rows of the whole text its group has."""
    is_trained: Mask
    """For each label, whether an ancestor was trained on one of those rows."""
    is_repeat: Mask
    """For each candidate, whether it is a near-copy of an earlier one."""
    owners: ArrayFile
    """For each row of the text, a candidate of its group, or -1."""


def hold_out(
    text: Spool, wanted: Sequence[int], rules: Sequence[Rule], seen: SeenText, layout: Layout
) -> tuple[Rule, Iterator[Places]] | None:
    """The first of `rules` that leaves some text for each split, and each batch's places."""
    is_stream, share = layout == "stream", text.held_out_share
    origins = _origins(text, wanted, rules[0], seen, is_stream)
    new = sum(int(np.sum(batch == NEW)) for batch in origins)
    written = sum(int(np.sum(batch != BLANK)) for batch in origins)
    # A stream can repeat itself so much that its blocks hold no line of their own.
    attempts = [(rule, is_stream) for rule in rules] + [(Rule.EXACT, False)] * is_stream
    for rule, in_blocks in attempts:
        if in_blocks and new >= MIN_ROWS:
            ordinals, splits = _in_blocks(text, new, wanted)
        else:
            count = max(round(share * new), 1) * len(wanted)
            ordinals = _by_keys(text, origins, count)[: count if new >= MIN_ROWS else 0]
            splits = np.resize(np.array(wanted, np.int8), len(ordinals))
        candidates = _candidates(text.batches(), origins, ordinals, splits)
        matcher = Matcher(candidates.rows, rule, is_stream)
        groups = _grouped(text, origins, candidates, matcher)
        if rule is not Rule.EXACT and _are_mostly_large(groups.sizes, written):
            continue
        sides = _sides(candidates, groups, share, new, written)
        places = partial(_places, origins, groups, candidates, sides)
        # A model's cache would predict a line of a stream from its held-out copy.
        is_repeat = groups.is_repeat & (groups.sizes[groups.labels] < _TEMPLATE_ROWS) & is_stream
        own = np.where((sides != TRAIN) & is_repeat, DROPPED, sides)
        placed = zip(text.batches(), places(own), strict=True)
        training = (rows.select(each == TRAIN) for rows, each in placed)
        own[(own != TRAIN) & matcher.passages_in(training)] = DROPPED
        if set(wanted) <= set(own.tolist()):
            return rule, places(own)
    return None


def usable_rules(text: Spool, is_stream: bool) -> list[Rule]:
    """The rules from wide to narrow, less those under which most rows would count as copies."""
    origins = _origins(text, (), Rule.EXACT, SeenText(), is_stream)
    heads = (rows.heads(LONG_ROW_WORDS) for rows in text.batches())
    ordinals = _by_keys(text, origins, _SAMPLE_ROWS)
    sample = _candidates(heads, origins, ordinals, np.full(len(ordinals), VALID, np.int8)).rows
    rules, step = list(Rule), text.size_bytes // _SAMPLE_BYTES + 1
    while rules[1:] and len(sample) >= MIN_ROWS:
        matcher, labels = Matcher(sample, rules[0], is_stream), np.arange(len(sample))
        for rows in chain([sample], islice(text.batches(), 0, None, step)):
            theirs, ours = matcher.pairs(rows.heads(LONG_ROW_WORDS))
            labels = _merged(labels, _owners(theirs, ours, len(rows))[theirs], ours)
        is_one_template = _are_mostly_large(np.bincount(labels), len(sample))
        if not (is_one_template or _is_recombined(sample, labels)):
            break
        del rules[0]
    return rules


def _is_recombined(sample: Rows, labels: Indices) -> bool:
    """Whether rows are made of a few set phrases, as commands are, and so are alike by chance."""
    pairs, places = sample.shingles(2)
    by_group = np.unique(np.stack([pairs, labels[sample.row_of[places]].astype(np.uint64)]), axis=1)
    _, groups = np.unique(by_group[0], return_counts=True)
    have_copies = np.mean(np.bincount(labels)[labels] > 1) > 0.1
    return bool(have_copies and np.sum(groups == 1) < _MIN_UNIQUE_BIGRAMS * groups.sum())


def trained_on(rows: Rows, rule: Rule, seen: SeenText, is_stream: bool) -> Mask:
    """Which rows an ancestor was trained on. Passages count only if the text has no template."""
    found = seen.had(rows, "train")
    if rule is Rule.NEAR:
        found |= seen.had_passages(rows, is_stream)
    return found & (rows.keys > 0)


def lowest_keys(batches: Iterable[Hashes], count: int) -> Indices:
    """Where each of the `count` lowest distinct keys first occurs, in order of key."""
    lowest, positions, passed = np.zeros(0, np.uint64), np.zeros(0, np.intp), 0
    for keys in batches:
        low = np.flatnonzero(keys < lowest[-1]) if len(lowest) == count else np.arange(len(keys))
        lowest, firsts = np.unique(np.concatenate([lowest, keys[low]]), return_index=True)
        lowest = lowest[:count]
        positions = np.concatenate([positions, passed + low])[firsts[:count]]
        passed += len(keys)
    return positions


def _origins(
    text: Spool, wanted: Sequence[int], rule: Rule, seen: SeenText, is_stream: bool
) -> ArrayFile:
    """For each row, the split in which an ancestor had it, or `NEW`."""
    origins = ArrayFile(text.path.with_suffix(".origins"))
    for rows in text.batches():
        places = np.full(len(rows), NEW, np.int8)
        for split in wanted:
            places[seen.had(rows, SPLITS[split])] = split
        places[trained_on(rows, rule, seen, is_stream)] = TRAIN
        places[rows.keys == 0] = BLANK
        origins.append(places)
    return origins


def _by_keys(text: Spool, origins: ArrayFile, count: int) -> Indices:
    """The new rows with the lowest keys, so that the order of the rows does not matter."""
    batches = zip(text.batches(), origins, strict=True)
    return lowest_keys((rows.keys[places == NEW] for rows, places in batches), count)


def _in_blocks(text: Spool, new: int, wanted: Sequence[int]) -> tuple[Indices, Places]:
    """A block for each split from every stretch of the new rows, so that sorting does no harm."""
    stretches, per_stretch = text.block_grid(new)
    count = stretches * per_stretch
    hashes = mixed(np.arange(1, count + 1, dtype=np.uint64)).reshape(stretches, per_stretch)
    chosen = hashes.argsort()[:, : len(wanted)]
    blocks = (chosen + np.arange(0, count, per_stretch)[:, None]).ravel()
    starts, stops = blocks * new // count, (blocks + 1) * new // count
    # Every block's first row comes first: if not all are held out, each block is shorter.
    ordinals = starts + np.arange((stops - starts).max())[:, None]
    splits = np.resize(np.array(wanted, np.int8), ordinals.shape)
    return ordinals[ordinals < stops], splits[ordinals < stops]


def _candidates(
    text: Iterable[Rows], origins: ArrayFile, ordinals: Indices, splits: Places
) -> _Candidates:
    """The rows that an ancestor held out, and those at `ordinals` among the new ones."""
    order = np.argsort(ordinals)
    ascending = ordinals[order]
    parts, numbers, sides, ranks = [], [], [], []
    passed = new_passed = 0
    for rows, places in zip(text, origins, strict=True):
        new, rank = np.flatnonzero(places == NEW), np.full(len(rows), -1)
        here = order[slice(*np.searchsorted(ascending, [new_passed, new_passed + len(new)]))]
        drawn = new[ordinals[here] - new_passed]
        places[drawn], rank[drawn] = splits[here], here
        is_chosen = (places == VALID) | (places == TEST)
        parts.append(rows.select(is_chosen))
        numbers.append(passed + np.flatnonzero(is_chosen))
        sides.append(places[is_chosen])
        ranks.append(rank[is_chosen])
        passed, new_passed = passed + len(rows), new_passed + len(new)
    return _Candidates(Rows.joined(parts), *map(np.concatenate, (numbers, sides, ranks)))


def _grouped(text: Spool, origins: ArrayFile, candidates: _Candidates, matcher: Matcher) -> _Groups:
    count, owners, passed = len(candidates.rows), ArrayFile(text.path.with_suffix(".owners")), 0
    labels, sizes = np.arange(count), np.zeros(count, np.intp)
    trained, is_repeat = np.zeros(count, bool), np.zeros(count, bool)
    for rows, places in zip(text.batches(), origins, strict=True):
        theirs, ours = matcher.pairs(rows)
        here = np.arange(*np.searchsorted(candidates.numbers, [passed, passed + len(rows)]))
        drawn = candidates.numbers[here] - passed
        theirs, ours = np.concatenate([theirs, drawn]), np.concatenate([ours, here])
        owner = _owners(theirs, ours, len(rows))
        labels = _merged(labels, owner[theirs], ours)
        is_repeat[here] = owner[drawn] < here
        np.add.at(sizes, owner[owner >= 0], 1)
        trained[owner[(owner >= 0) & (places == TRAIN)]] = True
        owners.append(owner)
        passed += len(rows)
    totals = np.bincount(labels, sizes, count).astype(np.intp)
    return _Groups(labels, totals, np.bincount(labels, trained, count) > 0, is_repeat, owners)


def _merged(labels: Indices, ones: Indices, others: Indices) -> Indices:
    """Union-find on arrays: each pair ends with one label, the lowest of its group."""
    while (apart := labels[ones] != labels[others]).any():
        ones, others = labels[ones[apart]], labels[others[apart]]
        np.minimum.at(labels, np.maximum(ones, others), np.minimum(ones, others))
        while (labels != (shorter := labels[labels])).any():
            labels = shorter
    return labels


def _owners(theirs: Indices, ours: Indices, rows: int) -> Indices:
    """For each row, the first candidate that it is paired with, or -1."""
    owners = np.full(rows, -1)
    np.minimum.at(owners.view(np.uintp), theirs, ours.view(np.uintp))  # Unsigned, -1 is largest.
    return owners


def _is_large(sizes: Indices, rows: int) -> Mask:
    """Too large for any held-out split."""
    return sizes > max(MAX_SHARE * rows, 1)


def _are_mostly_large(sizes: Indices, rows: int) -> bool:
    return bool(2 * sizes[_is_large(sizes, rows)].sum() > rows)


def _sides(candidates: _Candidates, groups: _Groups, share: float, new: int, rows: int) -> Places:
    """For each candidate, the split of its group."""
    order = np.argsort(candidates.ranks, kind="stable")
    leaders = order[np.sort(np.unique(groups.labels[order], return_index=True)[1])]
    labels, is_inherited = groups.labels[leaders], candidates.ranks[leaders] < 0
    sizes, splits = groups.sizes[labels], candidates.splits[leaders]
    may_go = ~groups.is_trained[labels] & ~_is_large(sizes, rows)
    goes = may_go & is_inherited
    if (may_go := may_go & ~is_inherited).any():
        may_go &= sizes <= np.quantile(sizes[may_go], _GROUP_SIZE_QUANTILE, method="higher")
    room = max(round(share * (new - sizes[~may_go & ~is_inherited].sum())), 1)
    for split in (VALID, TEST):
        taken = np.where(may_go & (splits == split), sizes, 0)
        goes |= (taken > 0) & (np.cumsum(taken) - taken < room)
    sides = np.full(len(groups.labels), TRAIN, np.int8)
    sides[labels[goes]] = splits[goes]
    return sides[groups.labels]


def _places(
    origins: ArrayFile, groups: _Groups, candidates: _Candidates, sides: Places, own: Places
) -> Iterator[Places]:
    """A candidate has its `own` place. Other rows of a held-out group are dropped."""
    by_owner, passed = np.append(np.where(sides == TRAIN, TRAIN, DROPPED), TRAIN), 0
    for origin, owner in zip(origins, groups.owners, strict=True):
        places = np.where(origin == BLANK, BLANK, by_owner[owner]).astype(np.int8)
        here = slice(*np.searchsorted(candidates.numbers, [passed, passed + len(places)]))
        places[candidates.numbers[here] - passed] = own[here]
        passed += len(places)
        yield places
