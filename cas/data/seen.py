"""A record of the text that a model was trained on, which holds none of that text.

It is a Bloom filter for each generation of the model. Every word is hashed to a few bits before
anything else is computed, so no more than those bits can be learned from the record, by any means
and however often the word occurs. docs/splits.md says what that does and does not reveal.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save

from cas.data.shingles import Hashes, Indices, Mask, Rows, SpanHasher, hash_rows, in_batches, mixed
from cas.data.spool import ArrayFile
from cas.data.text import SPLITS, Corpus, Split
from cas.errors import DamagedFileError
from cas.files import UNSEALED, atomic_file, read_note, seal, short_hash
from cas.values import check_format

FORMAT = 1
SEEN_FILE = "seen.safetensors"
INCOMPLETE = (
    "The base, or a model that it went on from, has no record of its training text. Any of that "
    "text in --data may be held out now, which makes the perplexities too good. To prevent that, "
    "give the text to --old-data when that model is the base."
)
_WORD_BITS, _DIGIT_WORD_BITS = 5, 2
_SHINGLE_WORDS = 6
"""Their 30 bits tell the shingles of 100 MB apart: about 2% match by chance."""
_BITS_PER_ENTRY, _PROBES = 10, 4
"""One lookup in 80 is then a false positive. A row has two entries, so one row in 7,000 is."""
_WHOLE_ENTRIES, _MAX_THINNING = 1 << 17, 4
"""Past this many shingles, one in 2, 3 or 4 is kept. A line of 12 words then still has some."""


@dataclass(frozen=True, slots=True, eq=False)
class _Generation:
    bits: NDArray[np.uint8]
    thinning: int
    """Only shingles whose hash is a multiple of this are in it."""
    with_valid: bool = False
    """Whether its validation rows were trained on, and so are recorded in both splits."""

    def add(self, hashes: Hashes) -> None:
        for byte, bit in self._places(hashes):
            np.bitwise_or.at(self.bits, byte, bit)

    def has(self, hashes: Hashes) -> Mask:
        found = np.ones(hashes.shape, bool)
        for byte, bit in self._places(hashes):
            found &= self.bits[byte] & bit > 0
        return found

    def _places(self, hashes: Hashes) -> Iterator[tuple[Indices, NDArray[np.uint8]]]:
        for probe in range(1, _PROBES + 1):
            place = mixed(hashes + np.uint64(probe)) % np.uint64(8 * len(self.bits))
            yield (place >> 3).astype(np.intp), np.uint8(1) << (place & 7).astype(np.uint8)


@dataclass(frozen=True, slots=True)
class SeenText:
    generations: tuple[_Generation, ...] = ()
    """The oldest first."""
    is_complete: bool = True
    """False if some ancestor's text is not in it."""

    @property
    def ancestors(self) -> "SeenText":
        """As it was before its own model was trained."""
        return replace(self, generations=self.generations[:-1])

    @property
    def digest(self) -> str:
        return short_hash([hashlib.sha256(each.bits.data).digest() for each in self.generations])

    def overlaps(self, texts: Sequence[str]) -> Mask:
        """For each text, whether it was trained on: as a row, or most of it in passages."""
        rows = hash_rows(texts)
        return self.had(rows, "train") | self.had_passages(rows, is_stream=False)

    def had(self, rows: Rows, split: Split) -> Mask:
        """Which of the rows some generation had in that split."""
        found = np.zeros(len(rows), bool)
        if self.generations:
            keys = _keys(_coarse(rows), split)
            for each in self.generations:
                found |= each.has(keys).all(axis=0)
        return found

    def had_passages(self, rows: Rows, is_stream: bool) -> Mask:
        """Which rows have half their shingles in one generation's training text."""
        found = np.zeros(len(rows), bool)
        if self.generations:
            shingles, places = _coarse(rows).shingles(_SHINGLE_WORDS, is_stream)
            for each in self.generations:
                kept = shingles % np.uint64(each.thinning) == 0
                hits = rows.count(places[kept][each.has(shingles[kept])])
                found |= (hits > 1) & (2 * hits >= rows.count(places[kept]))
        return found

    def has_held_out(self, corpus: Corpus) -> bool:
        """Whether all of its validation and test rows were held out before."""
        held_out = replace(corpus, splits={s: corpus.splits[s] for s in SPLITS[1:]})
        return not any(keys.size for keys, _ in self._entries(held_out))

    def trained_share(self, corpus: Corpus, split: Split) -> float:
        """Of that split's words, in rows that were trained on."""
        words = repeated = 0
        for rows in map(hash_rows, in_batches(each.text for each in corpus.splits[split]())):
            words += rows.lengths.sum()
            repeated += rows.lengths[self.had(rows, "train")].sum()
        return repeated / max(1, words)

    def has_learnt_valid(self, corpus: Corpus) -> bool:
        """Whether `--train-on-valid` has used up the validation split of this very text."""
        may_have = any(each.with_valid for each in self.generations)
        return may_have and self.trained_share(corpus, "valid") > 0.5

    def adding(self, corpus: Corpus, with_valid: bool = False) -> "SeenText":
        """With a generation for a model that is trained on `corpus`."""
        if with_valid:
            train, valid = corpus.splits["train"], corpus.splits["valid"]
            both = {**corpus.splits, "train": lambda: chain(train(), valid())}
            corpus = replace(corpus, splits=both)
        with TemporaryDirectory() as scratch:
            # The filter's size depends on the counts, so the entries wait on disk.
            entries, key_count, shingle_count = ArrayFile(Path(scratch, "entries")), 0, 0
            for keys, shingles in self._entries(corpus):
                entries.append(keys, shingles)
                key_count, shingle_count = key_count + keys.size, shingle_count + len(shingles)
            thinning = min(shingle_count // _WHOLE_ENTRIES + 1, _MAX_THINNING)
            size_bytes = (key_count + shingle_count // thinning) * _BITS_PER_ENTRY // 8 + 8
            own = _Generation(np.zeros(size_bytes, np.uint8), thinning, with_valid)
            arrays = iter(entries)
            for keys, shingles in zip(arrays, arrays, strict=True):
                own.add(keys.ravel())
                own.add(shingles[shingles % np.uint64(thinning) == 0])
        return replace(self, generations=(*self.generations, own))

    def _entries(self, corpus: Corpus) -> Iterator[tuple[Hashes, Hashes]]:
        """Keys of the rows that are new to their split, and shingles of those in train."""
        for split, read in corpus.splits.items():
            for batch in in_batches(segment.text for segment in read()):
                rows = hash_rows(batch)
                rows = _coarse(rows.select((rows.keys > 0) & ~self.had(rows, split)))
                shingles, _ = rows.shingles(_SHINGLE_WORDS, corpus.layout == "stream")
                yield _keys(rows, split), shingles if split == "train" else shingles[:0]

    @staticmethod
    def union(records: Sequence["SeenText"]) -> "SeenText":
        distinct = {each.bits.tobytes(): each for one in records for each in one.generations}
        return SeenText(tuple(distinct.values()), all(each.is_complete for each in records))

    def to_bytes(self) -> bytes:
        """Its file, but for the checksum."""
        thinning = [each.thinning for each in self.generations]
        note = {"format": FORMAT, "is_complete": self.is_complete, "thinning": thinning}
        note["with_valid"] = [n for n, each in enumerate(self.generations) if each.with_valid]
        filters = {str(index): each.bits for index, each in enumerate(self.generations)}
        return save(filters, {"cas": json.dumps(note), "cas_crc32": UNSEALED})


def write_seen(folder: Path, seen: SeenText) -> None:
    with atomic_file(folder / SEEN_FILE) as scratch:
        scratch.write_bytes(seen.to_bytes())
        seal(scratch)


def read_seen(folder: Path) -> SeenText | None:
    """That of a study's or an export's folder, if it has one."""
    if not (path := folder / SEEN_FILE).exists():
        return None
    note, is_sealed = read_note(path)
    if not (is_sealed and isinstance(note, dict)):
        raise DamagedFileError(f"{path} is damaged. Restore it from a copy.")
    check_format(note.get("format"), FORMAT, str(path))
    filters, with_valid = load_file(path), note.get("with_valid", ())
    numbered = enumerate(note["thinning"])
    generations = (_Generation(filters[str(n)], each, n in with_valid) for n, each in numbered)
    return SeenText(tuple(generations), note["is_complete"])


def _coarse(rows: Rows) -> Rows:
    """With each word replaced by its class, of which there are 32 + 4. Numbers are gone already."""
    plain = rows.words >> (64 - _WORD_BITS)
    with_digit = (rows.words >> (64 - _DIGIT_WORD_BITS)) + (1 << _WORD_BITS)
    return replace(rows, words=mixed(np.where(rows.has_digit, with_digit, plain) + np.uint64(1)))


def _keys(rows: Rows, split: Split) -> Hashes:
    """Two for each row, of its words alone: shape (2, rows)."""
    keys = SpanHasher(rows.words)(rows.starts, rows.starts + rows.lengths)
    keys = mixed(keys + np.uint64(SPLITS.index(split)))
    return np.stack([keys, ~keys])
