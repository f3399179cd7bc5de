"""From the bytes of a file or a pipe to lines of text."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, count
from typing import IO, Any

from cas.data.reading.source import RECORD_CHARACTERS, RowOptions, Source, check_record, stream_of
from cas.data.text import Segment, read_segments
from cas.errors import InputError

Lines = Iterator[tuple[int, str]]
"""Each line with its ending, counted from 1."""

_CHUNK_BYTES = 1 << 20
_NOT_TEXT = {
    rb"%PDF-": "a PDF file. Save its text as a .txt file",
    rb"PK\x03\x04": "an Office file or an archive. Save it as CSV, or name it .xlsx or .zip",
    rb"\xd0\xcf\x11\xe0": "an Office file. Save it as text or CSV",
    rb"\{\\rtf": "an RTF file. Save it as plain text",
    rb"PAR1\x15": "a Parquet file. Name it .parquet",
    rb"ARROW1\x00\x00|\xff{4}": "an Arrow file. Name it .arrow",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard. Give it as a file",
    rb"(?s).{257}ustar[\x00 ]": "a tar archive. Unpack it and give the folder",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the file with `git lfs pull`",
    rb"\x00{16}": "not text. It starts with zero bytes",
}


@dataclass(frozen=True, slots=True)
class TextFile:
    """A source, all of which is known to decode."""

    source: Source
    codec: str
    bom: str
    """The byte-order mark, or an empty string."""

    @contextmanager
    def open(self, newline: str | None = "") -> Iterator[io.TextIOWrapper]:
        """The text after the BOM; `newline` is as for `open`."""
        with self.source.open() as stream:
            stream.read(len(self.bom.encode(self.codec)))
            with io.TextIOWrapper(stream, self.codec, newline=newline) as text:
                yield text

    def lines(self) -> Lines:
        with self.open() as text:
            yield from _numbered(text, self.source.label)

    def segments(self, *, exact: bool = False) -> Iterator[Segment]:
        """Lines of any length. With `exact` only a line feed ends one, and none is added."""
        with self.open(newline="\n" if exact else None) as text:
            yield from read_segments(text, close_last=not exact)


def as_text(source: Source, options: RowOptions) -> TextFile:
    """Decode `source` once through, so that a bad byte is refused before any work is done."""
    file = TextFile(source, "utf-8", "")
    with source.open() as stream:
        for index, (codec, text) in enumerate(_decoded(stream, source.label, source.name, options)):
            bom = "\ufeff" if index == 0 and text.startswith("\ufeff") else file.bom
            file = TextFile(source, codec, bom)
    return file


def pipe_lines(pipe: IO[bytes], label: str, options: RowOptions) -> Lines:
    """Hands on each line as it arrives, and leaves the pipe open."""
    chunks = (text.encode(errors="replace") for _, text in _decoded(pipe, label, label, options))
    return _numbered(io.TextIOWrapper(stream_of(chunks), "utf-8-sig", newline=""), label)


def _numbered(text: IO[str], label: str) -> Lines:
    for number in count(1):
        if not (line := text.readline(RECORD_CHARACTERS + 1)):
            return
        check_record(len(line), label, number, "Break the line up.")
        yield number, line


def _decoded(stream: Any, label: str, name: str, options: RowOptions) -> Iterator[tuple[str, str]]:
    """What has arrived so far, and its codec, which is chosen where plain ASCII ends."""
    chunk, line = stream.read1(_CHUNK_BYTES), 1
    for magic, kind in _NOT_TEXT.items():
        if re.match(magic, chunk):
            raise InputError(f"{label} is {kind}.")
    while chunk and not options.encoding and _is_plain_ascii(chunk):
        yield "utf-8", chunk.decode()
        chunk, line = stream.read1(_CHUNK_BYTES), line + chunk.count(b"\n")
    if not chunk:
        return
    if chunk[-1] > 127:  # The chunk may end inside a character.
        chunk += stream.readline(_CHUNK_BYTES)
    # The codec must leave a byte-order mark in the text, so that rows encode as they came.
    codec = codecs.lookup(options.encoding or detect(chunk)).name.removesuffix("-sig")
    if codec in ("utf-16", "utf-32"):
        codec += "-be" if chunk.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)) else "-le"
    if codec != "utf-8" and not options.encoding:
        options.note(f"{name} was read as {codec}. If that is wrong, give --encoding.")
    decoder = codecs.getincrementaldecoder(codec)()
    try:
        for each in chain([chunk], iter(lambda: stream.read1(_CHUNK_BYTES), b""), [b""]):
            text = decoder.decode(each, final=not each)
            yield codec, text
            line += text.count("\n")
    except UnicodeDecodeError as error:
        text = error.object[: error.start].decode(codec, "replace")
        yield codec, text  # A pipe's earlier lines are still answered.
        line += text.count("\n")
        raise InputError(
            f"{label}, line {line}: the bytes here are not {codec}. Name the encoding with "
            "--encoding. Or the file is damaged there, mixes encodings, or is not text."
        ) from error


def detect(data: bytes) -> str:
    import chardet

    options: dict[str, Any] = {"exclude_encodings": ["hz", "utf-7"], "prefer_superset": True}
    found = chardet.detect(data, max_bytes=len(data) + 1, compat_names=False, **options)
    return found["encoding"] or "utf-8"


def _is_plain_ascii(chunk: bytes) -> bool:
    """ASCII reads the same in every encoding, but English in UTF-16 is ASCII with zero bytes."""
    return chunk.isascii() and not (0 in chunk and detect(chunk).startswith(("utf-16", "utf-32")))
