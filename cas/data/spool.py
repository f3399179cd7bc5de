"""Text that waits on disk to be split, so that it can be read many times in flat memory."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cas.data.prepared import decode, encode
from cas.data.shingles import Rows, hash_rows, in_batches
from cas.data.text import Segment, cut


class Tape:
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
    """Encoded segments, and their hashes in batches. A row's number counts blank rows too."""

    def __init__(self, segments: Iterable[Segment], path: Path) -> None:
        self.path, self.longest_bytes = path, 0
        self._hashes = self.tape("hashes")
        with path.open("wb") as file:

            def written(segment: Segment) -> str:
                self.longest_bytes = max(self.longest_bytes, file.write(encode(segment)))
                return segment.text

            for batch in in_batches(map(written, segments)):
                self._hashes.append(*hash_rows(batch).arrays)
        self.size_bytes = path.stat().st_size

    def tape(self, name: str) -> Tape:
        """A new one beside it."""
        return Tape(self.path.with_name(f"{self.path.name}.{name}"))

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
        return Spool(parts, self.path.with_suffix(".short"))
