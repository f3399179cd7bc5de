"""A file or an archive's member as bytes, the options for reading it, and the size limits."""

import bz2
import gzip
import hashlib
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import IO, Any

from cas.data.options import ReadOptions
from cas.errors import InputError

RECORD_CHARACTERS = 32_000_000
"""The limit for a line, row or JSON value that has to be held whole."""
UNPACKED_FLOOR_BYTES = 256_000_000
UNPACKED_RATIO = 100
UNPACKED_CEILING_BYTES = 100_000_000_000


def _zstandard(file: IO[bytes], mode: str = "rb") -> Any:
    import pyarrow as pa

    return (pa.CompressedInputStream if mode == "rb" else pa.CompressedOutputStream)(file, "zstd")


PACKERS: dict[str, Callable[[IO[bytes], str], Any]] = {
    **dict.fromkeys((".gz", ".gzip"), lambda file, mode: gzip.GzipFile("", mode, 6, file, 0)),
    **dict.fromkeys((".zst", ".zstd"), _zstandard),
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _zstandard,
}
# zipfile raises RuntimeError for a password or an unknown method, and ValueError for an offset.
_DAMAGE = (EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)


@dataclass(frozen=True, kw_only=True)
class RowOptions(ReadOptions):
    """The user's options, with what the caller of a reader wants besides."""

    others: tuple[str, ...] = ()
    """Further fields that are wanted from each row."""
    skip_bad: bool = False
    """Whether a broken row is marked, and not refused."""
    edition: int = 2
    """1 reads files as earlier releases did, so that their studies find the same text."""
    note: Callable[[str], None] = lambda _: None
    """Called with a message for each guess that the reader makes."""


@dataclass(frozen=True, slots=True)
class Source:
    """A file, or a member of a zip archive."""

    path: Path
    member: str | None = None

    @property
    def label(self) -> str:
        return f"{self.path}/{self.member}" if self.member else str(self.path)

    @property
    def name(self) -> str:
        return PurePosixPath(self.member).name if self.member else self.path.name

    @property
    def resolved(self) -> "Source":
        """The same through any link."""
        return Source(self.path.resolve(), self.member)

    @property
    def suffix(self) -> str:
        return format_suffix(self.name)

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        """The unpacked bytes. Reading raises `InputError` for damage, or past the size limit."""
        with ExitStack() as stack:
            with _as_input_errors(self.label):
                stream = self._unpacked(stack)
            yield stream

    def _unpacked(self, stack: ExitStack) -> io.BufferedReader:
        if self.member:
            member = _archive(self.path, stamp(self.path)).open(self.member)
            return stream_of(self._checked(stack.enter_context(member)))
        file = stack.enter_context(self.path.open("rb"))
        for magic, unpacker in _UNPACKERS.items():
            if re.match(magic, file.peek(16)):
                return stream_of(self._checked(stack.enter_context(unpacker(file))))
        return file

    def _checked(self, unpacking: IO[bytes]) -> Iterator[bytes]:
        with _as_input_errors(self.label):
            unpacked_bytes = 0
            while chunk := unpacking.read(1 << 20):
                unpacked_bytes += len(chunk)
                check_unpacked(unpacked_bytes, self)
                yield chunk


def library(name: str, source: Source) -> Any:
    """Import a library of the `formats` extra."""
    try:
        return import_module(name)
    except ImportError:
        raise InputError(
            f"Reading {source.label} needs {name}: pip install 'cas-lm[formats]'."
        ) from None


def format_suffix(name: str) -> str:
    """`.csv` for both `a.CSV` and `a.csv.gz`."""
    path = PurePosixPath(name.lower())
    return PurePosixPath(path.stem).suffix if path.suffix in PACKERS else path.suffix


def stamp(path: Path) -> tuple[int, ...]:
    """Changes whenever the file is written."""
    with _as_input_errors(str(path)):
        status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def sha256(path: Path) -> str:
    with _as_input_errors(str(path)), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def zip_members(path: Path) -> list[Source]:
    """The files in an archive, by name. Nothing is ever extracted."""
    with _as_input_errors(str(path)):
        entries = _archive(path, stamp(path)).infolist()
    check_unpacked(sum(entry.file_size for entry in entries), Source(path))
    names = {entry.filename for entry in entries}
    return [Source(path, name) for name in sorted(names) if name and not name.endswith("/")]


def check_record(characters: int, label: str, line: int, remedy: str) -> None:
    if characters > RECORD_CHARACTERS:
        raise InputError(
            f"{label}, line {line}: one record is longer than the limit of "
            f"{RECORD_CHARACTERS:,} characters. {remedy}"
        )


def check_unpacked(unpacked_bytes: int, source: Source) -> None:
    """Refuse a decompression bomb."""
    packed_bytes = source.path.stat().st_size
    most = min(max(UNPACKED_FLOOR_BYTES, UNPACKED_RATIO * packed_bytes), UNPACKED_CEILING_BYTES)
    if unpacked_bytes > most:
        raise InputError(
            f"{source.label} unpacks to more than {most:,} bytes, the limit for a file of its "
            "size. If you trust it, unpack it yourself and give the result."
        )


@lru_cache(maxsize=1)
def _archive(path: Path, _stamp: tuple[int, ...]) -> zipfile.ZipFile:
    # Reading the directory anew for each member would take quadratic time.
    return zipfile.ZipFile(path)


@contextmanager
def _as_input_errors(label: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, *_DAMAGE) as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"Cannot read {label}: {error.strerror}.") from error
        raise InputError(
            f"Cannot unpack {label}: {str(error) or 'it ends too early'}. "
            "Fetch it again, or unpack it yourself."
        ) from error


def stream_of(chunks: Iterator[bytes]) -> io.BufferedReader:
    """A file that asks for the next chunk only when the last is used up."""
    return io.BufferedReader(_Chunks(chunks), 1 << 16)


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._held = filter(None, chunks), io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if size_bytes := self._held.readinto(buffer):
            return size_bytes
        self._held = io.BytesIO(next(self._chunks, b""))
        return self._held.readinto(buffer)
