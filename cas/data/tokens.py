"""A corpus tokenised once, in flat memory, into files that are read by memory mapping."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cas.caches import cached_folder, read_manifest, write_manifest
from cas.data.lexicon import Lexicon
from cas.data.text import Corpus, Layout, Segment, Split
from cas.errors import DamagedFileError
from cas.files import short_hash

FORMAT = 1
SPAN_WORDS = 128
"""Lines are indexed in spans of at most this many words, so that any text can be sampled."""

SPAN = np.dtype([(name, "=i8") for name in ("stop", "words", "bytes", "unspelled_bytes", "ends")])
Ids = NDArray[np.int32]


@dataclass(frozen=True)
class Tokens:
    """One split. `ids` opens with an end token, which is context for the first token."""

    ids: Ids
    spans: NDArray[Any]
    """`stop` indexes a span's last token; `words` and `bytes` count its end token too."""
    layout: Layout

    def __len__(self) -> int:
        return len(self.ids) - 1

    @cached_property
    def words(self) -> int:
        return int(self.spans["words"].sum())

    @cached_property
    def marks(self) -> NDArray[np.int64]:
        """Where the end tokens are: line i has the tokens after `marks[i]` up to `marks[i + 1]`."""
        return np.concatenate([[0], self.spans["stop"][self.spans["ends"] > 0]])

    def sequence(self, spans: range) -> Ids:
        """The tokens of `spans`, led by the one token before them."""
        start = self.spans["stop"][spans.start - 1] if spans.start else 0
        return self.ids[start : self.spans["stop"][spans.stop - 1] + 1]

    def longest_texts(self, count: int) -> list[Ids]:
        """Of those that are read from a fresh start. A stream is one."""
        marks = self.marks if self.layout == "documents" else np.array([0, len(self)])
        rows = np.argsort(-np.diff(marks), kind="stable")[:count]
        return [self.ids[marks[row] : marks[row + 1] + 1] for row in rows]

    def counts(self, vocabulary_size: int) -> NDArray[np.int64]:
        """How often each id occurs."""
        counts = np.zeros(vocabulary_size, np.int64)
        for start in range(1, len(self.ids), 1 << 22):
            counts += np.bincount(self.ids[start : start + (1 << 22)], minlength=vocabulary_size)
        return counts


def joined(parts: Sequence[Tokens]) -> Tokens:
    """One text after another, in memory."""
    spans = np.concatenate([part.spans for part in parts])
    offsets = np.cumsum([0, *map(len, parts[:-1])])
    spans["stop"] += offsets.repeat([len(part.spans) for part in parts])
    ids = np.concatenate([parts[0].ids[:1], *(part.ids[1:] for part in parts)])
    return Tokens(ids, spans, parts[0].layout)


def tokenise(corpus: Corpus, lexicon: Lexicon) -> Path:
    """The cache folder for this text and lexicon, written now if it is missing or damaged."""
    key = short_hash(
        FORMAT, corpus.fingerprint, corpus.layout, sorted(corpus.splits),
        lexicon.file.read_bytes(), lexicon.conventions,
    )  # fmt: skip

    def write(folder: Path) -> None:
        for split, segments in corpus.splits.items():
            _write_split(folder, split, segments(), lexicon)
        write_manifest(folder, format=FORMAT, layout=corpus.layout, fingerprint=corpus.fingerprint)

    return cached_folder("tokens", key, write)


def open_tokens(folder: Path, split: Split) -> Tokens:
    if not (manifest := read_manifest(folder)):
        raise DamagedFileError(f"The cache in {folder} is damaged. The next run makes it again.")
    return Tokens(
        ids=np.asarray(np.memmap(folder / f"{split}.ids", np.int32, "r")),
        spans=np.asarray(np.memmap(folder / f"{split}.spans", SPAN, "r")),
        layout=manifest["layout"],
    )


def _write_split(folder: Path, split: Split, segments: Iterable[Segment], lexicon: Lexicon) -> None:
    end, spaced = lexicon.conventions.end_id, not lexicon.conventions.verbatim
    stop, opens_line = 0, True
    with (folder / f"{split}.ids").open("wb") as ids, (folder / f"{split}.spans").open("wb") as out:
        ids.write(array("i", [end]))
        for words, ends in _spans(segments, lexicon):
            spelled = lexicon.spell(words, opens_line)
            ids.write(array("i", spelled.ids + [end] * ends))
            stop += len(spelled.ids) + ends
            joint = int(spaced and not opens_line and bool(words))
            size = lexicon.byte_count(words) + joint + ends
            units = size if lexicon.conventions.unit == "byte" else lexicon.count(words) + ends
            out.write(array("q", [stop, units, size, spelled.unspelled_bytes, ends]))
            opens_line = ends


def _spans(segments: Iterable[Segment], lexicon: Lexicon) -> Iterator[tuple[list[str], bool]]:
    for text, ends in segments:
        words = lexicon.split(text)
        for start in range(0, max(len(words), ends), SPAN_WORDS):
            yield words[start : start + SPAN_WORDS], ends and start + SPAN_WORDS >= len(words)
