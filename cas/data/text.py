"""What the rest of CAS knows of a corpus, and how its text is cleaned and cut into segments."""

import html
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import repeat
from typing import IO, Literal, NamedTuple, TypeVar

T = TypeVar("T")
Split = Literal["train", "valid", "test"]
SPLITS: tuple[Split, ...] = ("train", "valid", "test")
Layout = Literal["stream", "documents"]
Unit = Literal["word", "character", "byte"]
SEGMENT_CHARACTERS = 1 << 16
UNSPACED = re.compile(
    "[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Tibetan, Burmese, Khmer
    "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff]"  # kana, Han
)
_OWN_UNIT = re.compile(rf"{UNSPACED.pattern}|[\u3001-\u303f\uff01-\uff65]")  # CJK punctuation too.
_CONTROL = re.compile("[\0\x1a\ufeff]")  # Padding, DOS's end of file, BOMs of joined files.
_SURROGATE = re.compile("[\ud800-\udfff]")
_CHARACTER_REFERENCE = re.compile(r"&#?\w{1,32};")
_TO_LAST_SPACE = re.compile(r"(?s).+(?=\s)")


class Segment(NamedTuple):
    """A line or row without its line ending, or a part of a very long one."""

    text: str
    ends: bool = True
    """False if the line goes on in the next segment, so that no end token is due."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Corpus:
    """Text in splits, each of which can be read any number of times in flat memory."""

    name: str
    layout: Layout
    """Whether lines follow on from each other, or each stands alone."""
    unit: Unit
    """What perplexity is counted in."""
    fingerprint: str
    """Changes when the text does, and not when its files are moved or saved differently."""
    splits: Mapping[Split, Callable[[], Iterator[Segment]]]
    overlap_removed: int = 0
    """Lines or rows kept out of validation and test because their text stands elsewhere too."""
    notes: tuple[str, ...] = ()
    """What the user should know about how the files were read."""


def take(items: Iterator[T], size: Callable[[T], int], enough: int) -> list[T]:
    """The next items, up to the one with which their sizes reach `enough`."""
    taken, total = [], 0
    while total < enough and (item := next(items, None)) is not None:
        taken.append(item)
        total += size(item)
    return taken


def clean_line(text: str) -> str:
    """In NFC, without NULs, byte-order marks or trailing white space."""
    return _clean(text).rstrip()


def clean_row(text: str, indented: bool = False) -> str:
    """As `clean_line`, for a cell. Line breaks inside it become line feeds."""
    text = clean_line(text).replace("\r\n", "\n").replace("\r", "\n")
    return text if indented else text.lstrip()


def unescape(text: str) -> str:
    """`&apos;` becomes `'`. Unlike `html.unescape`, this leaves `x&region=1` alone."""
    return _CHARACTER_REFERENCE.sub(lambda found: html.unescape(found[0]), text)


def _clean(text: str) -> str:
    if text.isascii():
        return text.replace("\0", "").replace("\x1a", "")
    text = _SURROGATE.sub("\ufffd", _CONTROL.sub("", text))
    return unicodedata.normalize("NFC", text.replace("\xa0", " "))


def cut(segment: Segment, most: int = SEGMENT_CHARACTERS) -> Iterator[Segment]:
    """Parts of at most `most` characters that join to `segment`, cut before white space if any."""
    text, start = segment.text, 0
    while len(text) - start > most:
        head = _TO_LAST_SPACE.match(text, start, start + most + 1)
        end = head.end() if head else start + most
        yield Segment(text[start:end], ends=False)
        start = end
    yield Segment(text[start:], segment.ends) if start else segment


def read_segments(text: IO[str], *, close_last: bool) -> Iterator[Segment]:
    """Lines of any length, in flat memory. `close_last` ends a last line that has no line feed."""
    held = ""
    while piece := text.readline(SEGMENT_CHARACTERS):
        if piece[-1] == "\n":
            yield from cut(Segment(held + piece[:-1]))
            held = ""
        else:
            *parts, (held, _) = cut(Segment(held + piece))
            yield from parts
    if held:
        yield Segment(held, ends=close_last)


def cleaned(segments: Iterable[Segment]) -> Iterator[Segment]:
    """A text file's lines made clean, without the blank lines at its end."""
    blanks, in_line = 0, False
    for raw, ends in segments:
        text = clean_line(raw) if ends else _clean(raw)
        if text or in_line:
            yield from repeat(Segment(""), blanks)
            yield Segment(text, ends)
            blanks, in_line = 0, not ends
        else:
            blanks += ends


def split_units(text: str) -> list[str]:
    """Words, and the characters of scripts that are written without spaces."""
    return _OWN_UNIT.sub(r" \g<0> ", text).split()


def detect_unit(sample: str) -> Unit:
    """Characters for text that does not put spaces between its words, and otherwise words."""
    words = sample.split()
    characters = sum(map(len, words))
    mean_length = characters / max(len(words), 1)
    unspaced = len(UNSPACED.findall(sample)) > 0.3 * characters
    return "character" if mean_length > (5 if unspaced else 40) else "word"
