"""A FILE argument, which may be a pipe. None stands for standard input.

A file that cannot be read is refused here, before any model is loaded.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

from cas.app.arrivals import Arrivals
from cas.app.observer import Observer
from cas.corpus.reading.pipes import is_pipe, pipe_label
from cas.corpus.records import copy_records, read_records
from cas.errors import InputError

T = TypeVar("T")

_PROGRESS_EVERY = 500
_SUFFIXES = {b"{": ".jsonl", b"[": ".json"}


def text_bursts(path: Path | None, field: str | None) -> Iterable[Iterator[str]]:
    """Every record's text, in runs that can each be read to their end without waiting."""
    if path is None or is_pipe(path):
        return Arrivals(read_records(path, field)).bursts()
    return [file_texts(path, field)]


def file_texts(path: Path, field: str | None) -> Iterator[str]:
    texts = read_records(path, field)
    return chain(list(islice(texts, 1)), texts)


def check_copyable(path: Path, field: str | None) -> None:
    """Read the file through, so that a broken last row does not waste all the scoring."""
    with Path(os.devnull).open("wb") as nowhere:
        copy_records(path, lambda _: False, nowhere, field)


def counted(items: Iterable[T], what: str, observer: Observer) -> Iterator[T]:
    for done, item in enumerate(items):
        if done % _PROGRESS_EVERY == 0:
            observer.doing(f"Scoring: {done:,} {what} read")
        yield item


@contextmanager
def rereadable(path: Path | None, has_fields: bool) -> Iterator[Path]:
    """`path`, or a temporary file with all that a pipe holds."""
    if path is not None and not is_pipe(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "input")
        with path.open("rb") if path else nullcontext(sys.stdin.buffer) as pipe:
            with copy.open("wb") as file:
                shutil.copyfileobj(pipe, file)
            if has_fields:
                copy = copy.rename(copy.with_suffix(_suffix(copy)))
        try:
            yield copy
        except InputError as error:
            raise InputError(str(error).replace(str(copy), pipe_label(path))) from error


def _suffix(path: Path) -> str:
    with path.open("rb") as file:
        first = file.read(4096).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1]
    return _SUFFIXES.get(first, ".csv")
