"""Lines and rows one at a time, for commands that answer each with a result.

Where a path may be None, that means standard input. Notes go to the `cas` logger.
"""

import logging
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import IO

from cas.data.reading.decoding import pipe_lines
from cas.data.reading.finding import find
from cas.data.reading.formats import check_has_fields, read_rows
from cas.data.reading.json_rows import line_values
from cas.data.reading.rows import Row, value_rows
from cas.data.reading.source import RowOptions, Source
from cas.data.reading.transcripts import id_fields, split_id
from cas.data.text import clean_line, clean_row
from cas.errors import InputError

_log = logging.getLogger("cas")
_SUFFIXES = {b"{": ".jsonl", b"[": ".json"}
_AHEAD_CHARACTERS = 1 << 20
_LINE_OVERHEAD = 64


def noted(options: RowOptions) -> RowOptions:
    """`options` for these commands: it keeps indentation, and logs each distinct note once."""
    return replace(options, keep_whitespace=True, note=cache(_log.warning))


def read_records(path: Path | None, options: RowOptions = RowOptions()) -> Iterator[Row]:
    """Every line of a text file or row of a table, in order and in flat memory.

    Each is cleaned as training text is, but keeps its indentation, and is empty for a blank line or
    a missing field. A pipe holds plain text, or with a field JSON or a table. Its text and JSON
    Lines are handed on as each line arrives.
    """
    return (_piped if path is None or is_pipe(path) else _stored)(path, noted(options))


def is_pipe(path: Path) -> bool:
    return path.is_fifo() or path.is_char_device()


@contextmanager
def rereadable(path: Path | None, has_fields: bool) -> Iterator[Path]:
    """`path`, or a temporary file with all that a pipe holds."""
    if path is not None and not is_pipe(path):
        yield path
        return
    with _opened(path) as pipe:
        chunks = iter(lambda: pipe.read(1 << 16), b"")
        with _saved(chunks, _label(path), has_fields) as copy:
            yield copy


def _stored(path: Path | None, options: RowOptions) -> Iterator[Row]:
    notes: list[str] = []
    sources = [each.source for each in find([str(path)], notes)]
    check_has_fields(sources, options)
    for note in notes:
        options.note(note)
    yield from (row for source in sources for row in read_rows(source, options))


def _piped(path: Path | None, options: RowOptions) -> Iterator[Row]:
    label = _label(path)
    with _opened(path) as pipe:
        lines = pipe_lines(pipe, label, options)
        if options.read_as or not (options.field or options.others):
            wanted = id_fields(options, label, is_kaldi := options.read_as == "kaldi")
            for number, line in lines:
                own, text = split_id(line) if is_kaldi else (None, line)
                yield Row(clean_line(text), number, others=(own,) * wanted)
            return
        number, first = next((each for each in lines if each[1].strip()), (1, ""))
        lines = chain([(number, first)], lines)
        if first.lstrip()[:1] in ("", "{"):
            rows = value_rows(line_values(lines, label), options, label, ahead=False)
            yield from (row._replace(text=clean_row(row.text or "", indented=True)) for row in rows)
            return
        # A table's layout is judged from many lines, so it is saved and read as a file.
        chunks = chain([b"\n" * (number - 1)], (line.encode() for _, line in lines))
        with _saved(chunks, label, has_fields=True) as copy:
            yield from _stored(copy, replace(options, encoding="utf-8"))


@contextmanager
def _saved(chunks: Iterable[bytes], label: str, has_fields: bool) -> Iterator[Path]:
    """A temporary file that is named for its format, and goes by `label` in errors."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "input")
        with copy.open("w+b") as file:
            file.writelines(chunks)
            file.seek(0)
            first = file.read(4096).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1]
        if has_fields:
            copy = copy.rename(copy.with_suffix(_SUFFIXES.get(first, ".csv")))
        try:
            yield copy
        except InputError as error:
            raise InputError(str(error).replace(str(copy), label)) from error


def one_source(path: Path) -> Source:
    found = find([str(path)], [])
    if len(found) > 1:
        raise InputError(f"{path} holds {len(found)} files. Give one of them.")
    return found[0].source


def _opened(pipe: Path | None) -> AbstractContextManager[IO[bytes]]:
    return pipe.open("rb") if pipe else nullcontext(sys.stdin.buffer)


def _label(pipe: Path | None) -> str:
    return str(pipe) if pipe else "Standard input"


def bursts(path: Path | None, options: RowOptions) -> Iterable[Iterator[Row]]:
    """Every record, in runs that can each be read to their end without waiting.

    A file that cannot be read is refused here, before any model is loaded.
    """
    rows = read_records(path, options)
    if path is None or is_pipe(path):
        return ReadAhead(rows).bursts()
    return [chain(list(islice(rows, 1)), rows)]


class ReadAhead:
    """Takes `lines` on a thread of its own, and holds a bounded amount of them."""

    def __init__(self, lines: Iterable[Row]) -> None:
        self._waiting: deque[Row] = deque()
        self._characters, self._ended = 0, False
        self._error: Exception | None = None
        self._changed = threading.Condition()
        # Python aborts if it closes standard input on exit while the thread is waiting on it.
        self._keep_open = sys.stdin
        threading.Thread(target=self._read, args=(lines,), daemon=True).start()

    def bursts(self) -> Iterator[Iterator[Row]]:
        """Each burst ends where the next line has not come yet. An error follows the last one."""
        while self._wait():
            yield self._burst()
        if self._error:
            raise self._error

    def _wait(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._ended)
            return bool(self._waiting)

    def _burst(self) -> Iterator[Row]:
        while self._waiting:
            with self._changed:
                line = self._waiting.popleft()
                self._characters -= len(line.raw or line.text or "") + _LINE_OVERHEAD
                self._changed.notify()
            yield line

    def _read(self, lines: Iterable[Row]) -> None:
        try:
            for line in lines:
                with self._changed:
                    self._changed.wait_for(lambda: self._characters < _AHEAD_CHARACTERS)
                    self._waiting.append(line)
                    self._characters += len(line.raw or line.text or "") + _LINE_OVERHEAD
                    self._changed.notify()
        except Exception as error:
            self._error = error
        with self._changed:
            self._ended = True
            self._changed.notify()
