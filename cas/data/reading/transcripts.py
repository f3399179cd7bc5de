"""Lines of speech and annotated sentences: Kaldi text, `<s>` marks, subtitles and CoNLL-U."""

import re
from collections.abc import Callable, Iterator
from itertools import groupby, islice
from typing import IO, Any

from cas.data.reading.decoding import TextFile, as_text
from cas.data.reading.rows import Copying, Row, choose_field
from cas.data.reading.source import RECORD_CHARACTERS, Reading, Source, check_record, library
from cas.errors import InputError

Peel = Callable[[str], tuple[str | None, str]]
"""From a line to its id, if it has one, and its text."""

_SAMPLE_LINES, _LEAST_LINES = 200, 3
_ID = re.compile(r"(?=.*\d)(?=.*[A-Za-z_-])\w[\w.-]{2,}\w", re.ASCII)
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d?-\d\d?-\d{4}|\d{4}-\d{4}|\d+(st|nd|rd|th)")
_WRAPPED = re.compile(r"\s*<s>\s*(.*?)\s*</s>\s*", re.DOTALL)
_AS_TEXT = "To keep them as text, give --read-as text."


def split_id(line: str) -> tuple[str | None, str]:
    parts = line.split(None, 1)
    return parts[0] if parts else None, "".join(parts[1:])


def _unwrapped(text: str) -> str:
    return found[1] if (found := _WRAPPED.fullmatch(text)) else text


def find_peel(file: TextFile, reading: Reading) -> Peel | None:
    """None for plain text. Every one of the first lines must agree."""
    if reading.read_as == "text":
        return None
    sample = [each.text for each in islice(file.segments(), _SAMPLE_LINES) if each.text.strip()]
    ids, name = [split_id(line)[0] or "" for line in sample], file.source.name
    has_ids = len(set(ids)) == len(ids) >= _LEAST_LINES
    has_ids = has_ids and all(_ID.fullmatch(each) and not _DATE.fullmatch(each) for each in ids)
    if has_ids and not reading.read_as:
        reading.note(f"{name} was read as Kaldi text, without ids such as {ids[0]!r}. {_AS_TEXT}")
    has_ids = has_ids or reading.read_as == "kaldi"
    texts = [split_id(line)[1] for line in sample] if has_ids else sample
    if is_wrapped := bool(texts) and all(map(_WRAPPED.fullmatch, texts)):
        reading.note(f"{name} was read without its <s> and </s> marks. {_AS_TEXT}")

    def peel(line: str) -> tuple[str | None, str]:
        own, text = split_id(line) if has_ids else (None, line)
        return own, _unwrapped(text) if is_wrapped else text

    return peel if has_ids or is_wrapped else None


def id_alone(reading: Reading, label: str, has_id: bool) -> int:
    """How many fields are wanted, where an id is the only one that there could be."""
    for name in reading.others:
        choose_field({"id": ()} if has_id else {}, name, label)
    return len(reading.others)


def line_rows(file: TextFile, reading: Reading) -> Iterator[Row]:
    peel = find_peel(file, reading)
    wanted = id_alone(reading, file.source.label, peel is not None)
    for number, line in file.lines():
        own, text = peel(line) if peel else (None, line)
        yield Row(text, number, line, (own,) * wanted, joint="\t")


def conllu_rows(file: TextFile, reading: Reading) -> Iterator[Row]:
    """A sentence's `# text`, or else its tokens as they were written."""
    conllu, label = library("conllu", file.source), file.source.label
    wanted, lines = id_alone(reading, label, True), file.lines()
    reading.note(f"{file.source.name} was read as CoNLL-U, without its annotations. {_AS_TEXT}")
    for is_blank, run in groupby(lines, lambda line: not line[1].strip()):
        if is_blank:
            continue
        numbers, block = zip(*run, strict=True)
        raw = "".join(block).rstrip("\r\n") + 2 * ("\r\n" if block[0].endswith("\r\n") else "\n")
        try:
            (sentence,) = conllu.parse(re.sub(r"\r\n?", "\n", raw))
        except (conllu.exceptions.ParseException, ValueError) as error:
            if not reading.skip_bad:
                raise InputError(
                    f"{label}, line {numbers[0]}: this is not CoNLL-U ({error!s:.100}). {_AS_TEXT}"
                ) from None
            yield Row("", numbers[0], raw, (None,) * wanted, is_bad=True)
            continue
        text = sentence.metadata.get("text") or _written(sentence)
        yield Row(
            text if sentence else None,
            numbers[0],
            raw,
            (sentence.metadata.get("sent_id"),) * wanted,
        )


def _written(sentence: Any) -> str:
    """A range of tokens stands for the words in it, and a decimal id for none."""
    parts, covered = [], 0
    for token in sentence:
        place = token["id"]
        if isinstance(place, tuple) and place[1] == "-":
            covered = place[2]
        elif not isinstance(place, int) or place <= covered:
            continue
        parts.append(
            token.get("form", "") + " " * ((token.get("misc") or {}).get("SpaceAfter") != "No")
        )
    return "".join(parts)


def _subtitles(source: Source, reading: Reading) -> Any:
    pysubs2 = library("pysubs2", source)
    with as_text(source, reading).open(newline=None) as file:
        check_record(
            len(text := file.read(RECORD_CHARACTERS + 1)), source.label, 1, "Split the file."
        )
    if source.suffix == ".vtt":  # The library would take cues' names, and notes, for their text.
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
    return cues


def subtitle_rows(source: Source, reading: Reading) -> Iterator[Row]:
    """A cue's number stands for its line, and is its id."""
    wanted = id_alone(reading, source.label, True)
    reading.note(f"{source.name} was read as subtitles, without times or styles. {_AS_TEXT}")
    for number, cue in enumerate(_subtitles(source, reading), 1):
        yield Row(" ".join(cue.plaintext.split()), number, "", (number,) * wanted)


def copy_subtitles(source: Source, reading: Reading, copying: Copying, out: IO[bytes]) -> None:
    if copying.column:
        raise InputError(f"{source.label} holds subtitles, which have no place for --score-field.")
    cues = _subtitles(source, reading)
    cues.events = [cue for index, cue in enumerate(cues) if copying.keep(index)]
    out.write(cues.to_string(source.suffix[1:]).encode())
