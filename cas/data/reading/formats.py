"""Which reader takes which file. A new format is one `Format` in `FORMATS`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import IO, NamedTuple

from cas.data.reading.decoding import TextFile, as_text
from cas.data.reading.excel import copy_excel, excel_rows
from cas.data.reading.json_rows import copy_document, extended_line, is_json_lines, json_rows
from cas.data.reading.parquet import ARROW_SUFFIXES, copy_parquet, parquet_rows
from cas.data.reading.rows import EACH, Column, Copying, Row, take_sample
from cas.data.reading.source import RowOptions, Source
from cas.data.reading.subtitles import copy_subtitles, subtitle_rows
from cas.data.reading.tables import extended_row, table_rows
from cas.data.reading.transcripts import are_wrapped, conllu_rows, line_rows, unwrap
from cas.data.text import clean_line, clean_row
from cas.errors import InputError


class Format(NamedTuple):
    rows: Callable[[Source, RowOptions], Iterator[Row]]
    copy: Callable[[Source, RowOptions, Copying, IO[bytes]], None]
    """Writes the kept records in the format that they came in."""
    has_fields: bool = True
    """If not, its rows follow on from each other, as the lines of a text do."""


def _with_comment(row: Row, column: Column, index: int) -> str:
    """A CoNLL-U sentence, with the column as a comment above it."""
    if row.text is None or (value := column.value(index)) is None:
        return row.raw
    ending = "\r\n" if row.raw.endswith("\r\n") else "\n"
    return f"# {' '.join(column.name.split())} = {value}{ending}{row.raw}"


def _csv_rows(file: TextFile, options: RowOptions) -> Iterator[Row]:
    return table_rows(file.lines, file.source.label, options)


def _of_lines(
    parse: Callable[[TextFile, RowOptions], Iterator[Row]],
    extended: Callable[[Row, Column, int], str] = extended_row,
    has_fields: bool = True,
) -> Format:
    """A format whose rows are runs of lines, which are copied as they were read."""

    def copy(source: Source, options: RowOptions, copying: Copying, out: IO[bytes]) -> None:
        file, seen = as_text(source, options), 0
        out.write(file.bom.encode(file.codec))
        for row in parse(file, options):
            # All that stands above the first record stays.
            if seen == 0 if row.text is None else copying.keep(seen):
                raw = extended(row, copying.column, seen) if copying.column else row.raw
                out.write(raw.encode(file.codec, "backslashreplace"))
            seen += row.text is not None

    return Format(
        lambda source, options: parse(as_text(source, options), options), copy, has_fields
    )


def _copy_json(source: Source, options: RowOptions, copying: Copying, out: IO[bytes]) -> None:
    if EACH in (options.field or ""):
        raise InputError(f"The items of a list cannot be kept apart: leave {EACH} out of --field.")
    if is_json_lines(file := as_text(source, options)):
        _JSON_LINES.copy(source, options, copying, out)
    else:
        copy_document(file, options.field, copying, out)


TEXT = _of_lines(line_rows, has_fields=False)
_JSON_LINES = _of_lines(json_rows, extended_line)
FORMATS = {
    **dict.fromkeys(("", ".txt", ".text", ".md", ".markdown", ".rst", ".tokens", ".raw"), TEXT),
    **dict.fromkeys((".csv", ".tsv", ".tab"), _of_lines(_csv_rows)),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), _JSON_LINES._replace(copy=_copy_json)),
    **dict.fromkeys((".parquet", ".pq", *ARROW_SUFFIXES), Format(parquet_rows, copy_parquet)),
    **dict.fromkeys((".xlsx", ".xlsm"), Format(excel_rows, copy_excel)),
    **dict.fromkeys((".srt", ".vtt", ".ass", ".ssa"), Format(subtitle_rows, copy_subtitles, False)),
    ".conllu": _of_lines(conllu_rows, _with_comment, has_fields=False),
}


def format_of(source: Source, options: RowOptions = RowOptions()) -> Format:
    """An unknown suffix means plain text."""
    return TEXT if options.read_as else FORMATS.get(source.suffix, TEXT)


def has_fields(source: Source, options: RowOptions = RowOptions()) -> bool:
    return format_of(source, options).has_fields


def check_has_fields(sources: Sequence[Source], options: RowOptions) -> None:
    """Refuse a field that no file could have, since whole lines would be read in its place."""
    if options.field is not None and not any(has_fields(each, options) for each in sources):
        raise InputError(
            f"{sources[0].label} is read as plain text, which has no field {options.field!r}. "
            "Leave out --field, or end the file's name in .csv, .tsv, .json, .jsonl or .parquet."
        )


def read_rows(source: Source, options: RowOptions) -> Iterator[Row]:
    """Every record, with its text cleaned."""
    kind = format_of(source, options)
    clean = partial(clean_row, indented=options.keep_whitespace) if kind.has_fields else clean_line
    rows: Iterator[Row] = (row for row in kind.rows(source, options) if row.text is not None)
    is_wrapped = False
    if kind.has_fields and options.edition > 1:
        sample = take_sample(rows, lambda row: len(row.text or ""))
        rows, is_wrapped = chain(sample, rows), are_wrapped([r.text for r in sample if r.text])
    if is_wrapped:
        options.note(f"{source.name} was read without the start and end tokens around each row.")
    for row in rows:
        yield row._replace(text=clean(unwrap(row.text or "") if is_wrapped else row.text or ""))
