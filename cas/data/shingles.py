"""Rows of text as arrays of word hashes, and the runs of words (shingles) that compare them.

Case, punctuation, spacing and numbers are left out. Stored splits and `seen.safetensors` depend on
every value computed here, so a change needs a new edition of `DataSpec` and a new format there.
"""

import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from cas.data.text import take

Hashes = NDArray[np.uint64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

_BATCH_CHARACTERS = 1 << 18
"""The arrays of a batch stay in the processor's cache."""
_BASE = 0x9E3779B97F4A7C15
"""Of the polynomial hashes, which are modulo 2**64. It is odd, and so has an inverse."""
_MARK, _SPACE, _UNSPACED, _OPENING, _LETTER, _DIGIT = range(6)
_UNSPACED_SCRIPTS = (
    (0x0E00, 0x10A0, 4),  # Thai, Lao, Tibetan, Burmese
    (0x1780, 0x1800, 4),  # Khmer
    (0x3040, 0x3100, 3),  # kana
    (0x3400, 0xA000, 2),  # Han
    (0x20000, 0x40000, 2),
)
"""Ranges of code points, each with the usual length n of a word. Every nth letter of the alphabet
is taken to open a word, so that equal passages are segmented alike wherever they stand."""


@dataclass(frozen=True)
class Rows:
    """Consecutive lines or documents."""

    words: Hashes
    has_digit: Mask
    """For each word."""
    lengths: Indices
    """How many of the words are in each row."""
    keys: Hashes
    """For each row. Exact copies share one: it counts numbers too. That of a blank row is 0."""

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def row_of(self) -> Indices:
        """For each word."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @cached_property
    def starts(self) -> Indices:
        """The position of each row's first word."""
        return np.cumsum(self.lengths) - self.lengths

    def shingles(self, size: int, across_rows: bool = False) -> tuple[Hashes, Indices]:
        """The hash of each run of `size` words, and the position of its middle word."""
        count = max(len(self.words) - size + 1, 0)
        hashes = self.words[:count].copy()
        for offset in range(1, size):
            hashes *= np.uint64(_BASE)
            hashes += self.words[offset : offset + count]
        if across_rows:
            return mixed(hashes), np.arange(count) + size // 2
        starts = np.flatnonzero(self.row_of[:count] == self.row_of[size - 1 :])
        return mixed(hashes[starts]), starts + size // 2

    def count(self, positions: Indices) -> Indices:
        """How many of these words each row has."""
        return np.bincount(self.row_of[positions], minlength=len(self))

    def select(self, rows: Mask) -> "Rows":
        words = rows[self.row_of]
        return Rows(self.words[words], self.has_digit[words], self.lengths[rows], self.keys[rows])

    def without(self, words: Mask) -> "Rows":
        kept = np.flatnonzero(~words)
        return Rows(self.words[kept], self.has_digit[kept], self.count(kept), self.keys)

    def heads(self, words: int) -> "Rows":
        return self.without(np.arange(len(self.words)) - self.starts[self.row_of] >= words)

    @property
    def arrays(self) -> tuple[Hashes, Mask, Indices, Hashes]:
        return self.words, self.has_digit, self.lengths, self.keys

    @staticmethod
    def joined(parts: Iterable["Rows"]) -> "Rows":
        columns = zip(*(part.arrays for part in (hash_rows([]), *parts)), strict=True)
        return Rows(*map(np.concatenate, columns))


def in_batches(texts: Iterable[str]) -> Iterator[list[str]]:
    texts = iter(texts)
    while batch := take(texts, lambda text: len(text) + 1, _BATCH_CHARACTERS):
        yield batch


def hash_rows(texts: Sequence[str]) -> Rows:
    folded = [text.casefold() for text in texts]
    row_ends = np.cumsum([len(text) + 1 for text in folded], dtype=np.intp)
    codes = np.frombuffer(" ".join(["", *folded]).encode("utf-32-le", "replace"), "<u4")
    kinds = _kinds().take(codes)

    unmarked = np.flatnonzero(kinds != _MARK)
    kinds = kinds[unmarked]
    is_spaced = kinds >= _LETTER
    opens = kinds == _OPENING
    opens[1:] |= is_spaced[1:] & ~is_spaced[:-1]
    letters = np.flatnonzero(kinds != _SPACE)
    places, kinds, opens = unmarked[letters], kinds[letters], opens[letters]
    opens[1:] |= np.diff(kinds >= _LETTER)  # Between spaced and unspaced scripts.
    row_borders = np.concatenate([[0], np.searchsorted(places, row_ends)])
    opens[row_borders[row_borders < len(opens)]] = True
    borders = np.append(np.flatnonzero(opens), len(opens))
    starts, stops = borders[:-1], borders[1:]
    # A line break can cut an unspaced word. Its first two letters are most often left together.
    stops = np.where(kinds[starts] == _OPENING, np.minimum(stops, starts + 2), stops)

    spans = SpanHasher(codes[places])
    keys = spans(row_borders[:-1], row_borders[1:])
    for row in np.flatnonzero(np.diff(row_borders) == 0):
        marks = "".join(folded[row].split())
        keys[row] = zlib.crc32(marks.encode(errors="replace")) * _BASE % (1 << 64)
    digits = np.diff(np.searchsorted(np.flatnonzero(kinds == _DIGIT), borders))
    lengths = np.diff(np.searchsorted(borders, row_borders))
    rows = Rows(spans(starts, stops), digits > 0, lengths, keys)
    return rows.without((digits == stops - starts) | (kinds[starts] == _UNSPACED))


class SpanHasher:
    """Hashes any span of an array in constant time, from sums of its prefixes."""

    def __init__(self, values: NDArray[np.unsignedinteger]) -> None:
        powers, self._inverses = _powers(len(values).bit_length())
        self._sums = np.zeros(len(values) + 1, np.uint64)
        np.cumsum(values * powers[: len(values)], out=self._sums[1:])

    def __call__(self, starts: Indices, stops: Indices) -> Hashes:
        return mixed((self._sums[stops] - self._sums[starts]) * self._inverses[starts])


def mixed(hashes: Hashes) -> Hashes:
    """With every bit depending on every other: the finaliser of SplitMix64."""
    hashes = (hashes ^ (hashes >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    hashes = (hashes ^ (hashes >> 27)) * np.uint64(0x94D049BB133111EB)
    hashes ^= hashes >> 31
    return hashes


@lru_cache(maxsize=4)
def _powers(bits: int) -> tuple[Hashes, Hashes]:
    """The first 2**bits powers of the base, and of its inverse."""
    up, down = (np.full(1 << bits, base, np.uint64) for base in (_BASE, pow(_BASE, -1, 1 << 64)))
    return up.cumprod(dtype=np.uint64), down.cumprod(dtype=np.uint64)


@cache
def _kinds() -> NDArray[np.uint8]:
    """Of each code point. Those past the first plane are letters, emoji among them."""
    by_category = {"L": _LETTER, "M": _LETTER, "N": _DIGIT}
    kinds = np.full(0x110000, _LETTER, np.uint8)
    kinds[:0x10000] = [
        _SPACE if each.isspace() else by_category.get(unicodedata.category(each)[0], _MARK)
        for each in map(chr, range(0x10000))
    ]
    for start, stop, letters in _UNSPACED_SCRIPTS:
        script = kinds[start:stop]
        own = np.where(np.arange(stop - start) % letters, _UNSPACED, _OPENING)
        script[script == _LETTER] = own[script == _LETTER]
    return kinds
