"""Subtitles: SubRip, WebVTT and SubStation. Each cue is one line of text."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import IO, Any

from cas.data.reading.decoding import as_text
from cas.data.reading.rows import Copying, Row
from cas.data.reading.source import RECORD_CHARACTERS, RowOptions, Source, check_record, library
from cas.data.reading.transcripts import AS_TEXT, id_fields
from cas.data.text import clean_row, unescape
from cas.errors import InputError

_WORD_TIME = re.compile(r"<\d[\d:.]+>")
_PADDED_CUE = re.compile(r"(-->.*\n)[ \t]+\n")  # YouTube opens a cue with a line of one space.
_DIRECTION_MARKS = re.compile("[\u200e\u200f]")


def subtitle_rows(source: Source, options: RowOptions) -> Iterator[Row]:
    """A cue's number serves as its line number and its id."""
    wanted = id_fields(options, source.label, has_id=True)
    options.note(f"{source.name} was read as subtitles, without times or styles. {AS_TEXT}")
    for number, cue in enumerate(_cues(source, options), 1):
        text = cue.plaintext
        if options.edition > 1:
            text = _DIRECTION_MARKS.sub("", unescape(text))
        yield Row(" ".join(text.split()), number, "", (number,) * wanted)


def copy_subtitles(source: Source, options: RowOptions, copying: Copying, out: IO[bytes]) -> None:
    if copying.column:
        raise InputError(f"{source.label} holds subtitles, which have no place for --score-field.")
    cues = _cues(source, options)
    cues.events = [cue for index, cue in enumerate(cues) if copying.keep(index)]
    out.write(cues.to_string(source.suffix[1:]).encode())


def _cues(source: Source, options: RowOptions) -> Any:
    pysubs2 = library("pysubs2", source)
    with as_text(source, options).open(newline=None) as file:
        text = file.read(RECORD_CHARACTERS + 1)
    check_record(len(text), source.label, 1, "Split the file.")
    if options.edition > 1:
        text = _PADDED_CUE.sub(r"\1", _WORD_TIME.sub("", text))
    if source.suffix == ".vtt":  # pysubs2 would take cue names and comments for text.
        blocks = (re.search(r"(?m)^.*-->(?s:.*)", block) for block in re.split(r"\n\s*\n", text))
        text = "\n\n".join(block[0] for block in blocks if block)
    try:
        cues = pysubs2.SSAFile.from_string(text, source.suffix[1:])
    except (pysubs2.Pysubs2Error, ValueError, IndexError):
        cues = pysubs2.SSAFile()
    if not cues and text.strip():
        raise InputError(
            f"{source.label} has no subtitles that can be read. If it is plain text, give "
            "--read-as text."
        )
    cues.events = [cue for cue in cues if cue.is_text]
    if options.edition > 1 and (unrolled := _unrolled(cues.events)):
        options.note(f"{source.name} has roll-up captions. Each line was read once.")
        cues.events = unrolled
    return cues


def _unrolled(cues: list[Any]) -> list[Any] | None:
    """Roll-up captions with only each cue's new lines, or None for ordinary subtitles.

    In roll-up captions most cues repeat the end of the cue before, and some then add a line.
    """
    shown = [list(filter(None, map(clean_row, cue.plaintext.split("\n")))) for cue in cues]
    added = []
    for before, lines in pairwise([[], *shown]):
        # Broadcast captions (CEA-608) roll up four lines at most.
        repeated = next((n for n in (4, 3, 2, 1) if lines[:n] == before[-n:]), 0)
        added.append(lines[repeated:])
    repeating = [new for new, lines in zip(added, shown, strict=True) if new != lines]
    if 2 * len(repeating) < sum(map(bool, shown)) or not any(repeating):
        return None
    for cue, new in zip(cues, added, strict=True):
        cue.plaintext = "\n".join(new)
    return [cue for cue in cues if cue.text]
