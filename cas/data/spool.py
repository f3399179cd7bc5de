"""Text that waits on disk to be split, so that it can be read many times in bounded memory."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cas.data.prepared import Draft, SplitLines, decode, encode
from cas.data.shingles import Rows, hash_rows, in_batches
from cas.data.text import SPLITS, Segment, cut

Places = NDArray[np.int8]
"""For each row, one of the values below. The first three are indices into `SPLITS`."""
TRAIN, VALID, TEST, DROPPED, BLANK, NEW = range(6)
MIN_ROWS = 10
"""The fewest different rows from which a text can be split."""
MAX_SHARE = 0.15
_USUAL_SHARE, _ENOUGH_BYTES, _MAX_BYTES = 0.05, 20_000, 1_000_000
_BLOCK_BYTES, _MIN_BLOCKS, _MAX_BLOCKS = 2_000, 3, 32


class ArrayFile:
    """Arrays on disk, which are read back in the order that they were written."""

    def __init__(self, path: Path) -> None:
        self._path, self._count = path, 0
        path.write_bytes(b"")

    def append(self, *arrays: NDArray[Any]) -> None:
        with self._path.open("ab") as file:
            for array in arrays:
                np.save(file, array)
        self._count += len(arrays)

    def __iter__(self) -> Iterator[NDArray[Any]]:
        with self._path.open("rb") as file:
            yield from (np.load(file) for _ in range(self._count))


class Spool:
    """Encoded segments, one a line, and their hashes in batches."""

    def __init__(self, segments: Iterable[Segment], path: Path) -> None:
        self.path, self.longest_bytes = path, 0
        self._hashes = ArrayFile(path.with_suffix(".hashes"))
        with path.open("wb") as file:

            def written(segment: Segment) -> str:
                self.longest_bytes = max(self.longest_bytes, file.write(encode(segment)))
                return segment.text

            for batch in in_batches(map(written, segments)):
                self._hashes.append(*hash_rows(batch).arrays)
        self.size_bytes = path.stat().st_size

    def lines(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            yield from file

    def batches(self) -> Iterator[Rows]:
        arrays = iter(self._hashes)
        return map(Rows, arrays, arrays, arrays, arrays)

    def in_short_lines(self) -> "Spool":
        """Cut finer where a few long lines make up the text, since a split takes whole segments."""
        if self.longest_bytes <= max(self.size_bytes // 20, 1000):
            return self
        most = max(self.size_bytes // 200, 100)
        parts = (part for line in self.lines() for part in cut(decode(line), most))
        return Spool(parts, self.path.with_name(f"short-{self.path.name}"))

    @property
    def held_out_share(self) -> float:
        """How much of the text validation and test each get."""
        share = min(max(_ENOUGH_BYTES / self.size_bytes, _USUAL_SHARE), MAX_SHARE)
        return min(share, _MAX_BYTES / self.size_bytes)

    def block_grid(self, rows: int) -> tuple[int, int]:
        """A stream's stretches, and the blocks in each. A split takes one block a stretch."""
        per_stretch = min(round(1 / self.held_out_share), rows)
        stretches = max(self.size_bytes // per_stretch // _BLOCK_BYTES, _MIN_BLOCKS)
        return min(stretches, _MAX_BLOCKS, rows // per_stretch), per_stretch

    def placed(self, places: Iterable[Places], first: int, draft: Draft) -> SplitLines:
        """Each line with its split. A blank line follows the line above it, or goes to `first`."""
        place = first
        row_places = chain.from_iterable(batch.tolist() for batch in places)
        for own, line in zip(row_places, self.lines(), strict=True):
            place = place if own == BLANK else own
            if place != DROPPED:
                yield SPLITS[place], line
            elif own == DROPPED:
                draft.overlap_removed += 1
