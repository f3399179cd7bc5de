"""Where the commands that answer line by line read from and write to."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, BinaryIO

from typer import Argument

from cas.errors import InputError
from cas.files import atomic_file

Lines = Annotated[
    Path | None,
    Argument(metavar="[FILE]", help="Text or a table. By default, or as -, standard input."),
]
_PACKED = (".gz", ".bz2", ".xz", ".zip")


def input_path(file: Path | None) -> Path | None:
    """None for standard input."""
    if file is None and sys.stdin.isatty():
        raise InputError("Name a FILE or pipe one in. To type the lines, give - as the FILE.")
    return None if file == Path("-") else file


@contextmanager
def destination(out: Path | None, as_json: bool, *inputs: Path | None) -> Iterator[BinaryIO]:
    """`out`, which is replaced only on success; else standard output, unless `--json` has that."""
    if out is None and not as_json:
        yield sys.stdout.buffer
        sys.stdout.flush()
    elif out is None or out.is_fifo() or out.is_char_device():
        with (out or Path(os.devnull)).open("wb") as file:
            yield file
    else:
        _check_out(out, [each for each in inputs if each and each.exists()])
        with atomic_file(out.resolve()) as scratch, scratch.open("wb") as file:
            yield file


def _check_out(out: Path, inputs: list[Path]) -> None:
    folder = out.resolve().parent
    if out.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(
            f"Cannot write {out}. Give --out a file in a folder that you can write in."
        )
    if out.exists() and any(map(out.samefile, inputs)):
        raise InputError(f"{out} is also the input, which would be lost. Give --out another name.")
    if out.suffix.lower() in _PACKED:
        raise InputError(f"The output is not compressed: leave {out.suffix} out of its name.")
