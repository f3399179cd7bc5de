"""Where the commands that answer line by line read from and write to."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Annotated

from typer import Argument

from cas.errors import InputError

STDIN = Path("/dev/stdin")
"""As an input that must not be replaced: the shell may have opened a file for it."""

Lines = Annotated[
    Path | None,
    Argument(metavar="[FILE]", help="Text or a table. By default, or as -, standard input."),
]


def input_path(file: Path | None) -> Path | None:
    """None for standard input."""
    if file is None and sys.stdin.isatty():
        raise InputError("Name a FILE or pipe one in. To type the lines, give - as the FILE.")
    return None if file == Path("-") else file


@contextmanager
def input_patterns(given: list[str] | None, has_fields: bool) -> Iterator[list[str]]:
    """As given, except that a pipe is saved to a file."""
    from cas.data.records import rereadable

    with ExitStack() as stack:
        paths = [input_path(None)] if not given else [input_path(Path(each)) for each in given]
        yield [str(stack.enter_context(rereadable(path, has_fields))) for path in paths]


@contextmanager
def destination(out: Path | None, as_json: bool, *inputs: Path | None) -> Iterator[IO[bytes]]:
    """`out`, which is replaced only on success; else standard output, unless `--json` has that."""
    from cas.data.records import is_pipe
    from cas.data.shards import check_packable, packed_file
    from cas.outputs import Output, check_files

    if out is None and not as_json:
        yield sys.stdout.buffer
        sys.stdout.flush()
    elif out is None or is_pipe(out):
        with (out or Path(os.devnull)).open("wb") as file:
            yield file
    else:
        check_packable(out)
        check_files([Output(out)], filter(None, inputs))
        with packed_file(out) as file:
            yield file
