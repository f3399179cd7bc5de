"""Writing files and folders so that a reader sees all of one or none of it."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL = ".partial"


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path`, flushed to disk, if the block succeeds."""
    scratch = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder that takes the place of `path` if the block succeeds."""
    scratch = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        shutil.rmtree(path, ignore_errors=True)
        scratch.rename(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def clear_partials(path: Path) -> None:
    """Remove what killed writers of the folder `path` left. The caller must be its only writer."""
    for scratch in path.parent.glob(f".{path.name}.*{PARTIAL}"):
        shutil.rmtree(scratch, ignore_errors=True)


def link_or_copy(source: Path, target: Path) -> None:
    """Share a file that is never changed in place; across file systems, copy it."""
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        shutil.copyfile(source, target)


def short_hash(*parts: object) -> str:
    """A stable name for whatever `parts` describe."""
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:20]
