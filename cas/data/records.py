"""Lines and rows one at a time, for commands that answer each with a result.

Where a path may be None, that means standard input. Notes go to the `cas` logger.
"""

import logging
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from itertools import chain, islice
from pathlib import Path
from queue import Queue
from typing import IO

from cas.data.reading.decoding import pipe_lines
from cas.data.reading.finding import find, find_sources
from cas.data.reading.formats import read_rows
from cas.data.reading.json_rows import line_values
from cas.data.reading.rows import Row, value_rows
from cas.data.reading.source import RowOptions, Source
from cas.data.reading.transcripts import id_fields, split_id
from cas.data.text import clean_line, clean_row
from cas.errors import InputError

_log = logging.getLogger("cas")
_SUFFIXES = {b"{": ".jsonl", b"[": ".json"}
_AHEAD_CHARACTERS = 1 << 20
_ROW_OVERHEAD = 64
"""What even an empty row counts as, in characters."""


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
    for source in find_sources([str(path)], options):
        yield from read_rows(source, options)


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
    found = find([str(path)])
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
        return read_ahead(rows)
    return [chain(list(islice(rows, 1)), rows)]


def read_ahead(rows: Iterable[Row]) -> Iterator[Iterator[Row]]:
    """Read `rows` on a thread. Each burst ends where the next row has not arrived yet."""
    waiting = Queue[Row | Exception | None]()

    def read(_stdin: object) -> None:
        characters = 0
        try:
            for row in rows:
                waiting.put(row)
                characters += len(row.raw or row.text or "") + _ROW_OVERHEAD
                if characters > _AHEAD_CHARACTERS:
                    waiting.join()
                    characters = 0
            waiting.put(None)
        except Exception as error:
            waiting.put(error)

    def burst(row: object) -> Iterator[Row]:
        while isinstance(row, Row):
            waiting.task_done()
            yield row
            row = waiting.get() if waiting.queue and isinstance(waiting.queue[0], Row) else None

    # The thread holds on to standard input: Python aborts if it closes it on exit during a read.
    threading.Thread(target=read, args=(sys.stdin,), daemon=True).start()
    while isinstance(first := waiting.get(), Row):
        yield burst(first)
    if first:
        raise first
