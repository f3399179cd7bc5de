"""CSV and TSV."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, pairwise
from pathlib import PurePath
from typing import NamedTuple

from cas.data.reading.decoding import Lines
from cas.data.reading.rows import USUAL_FIELD, Column, Row, choose_field, plain_name, take_sample
from cas.data.reading.source import RECORD_CHARACTERS, RowOptions, check_record, format_suffix
from cas.errors import InputError

ROW_LINES = 500_000
"""A quoted cell that spans more is taken for a quote that was never closed."""
_ONE_COLUMN = "\x1f"
"""A separator that text does not hold, so that a lone column may have bare commas."""
_QUOTE_FIRST = '"'
"""Starts `Row.joint` if the row's only cell holds separators, and needs quotes before another."""
_SEPARATORS = "\t,;|"
_MAX_TITLE_ROWS = 30
_QUOTING = 'Put text that holds a separator, quote or line break in quotes, and write " as "".'


class _Layout(NamedTuple):
    separator: str
    header: list[str] | None
    """None if the table begins with data."""
    title_lines: int
    """Lines above the header, or above the data if there is no header."""


class _Cells(NamedTuple):
    values: list[str]
    line: int
    raw: str = ""


def table_rows(
    lines: Callable[[], Lines], label: str, options: RowOptions, separator: str = ""
) -> Iterator[Row]:
    """Every row of a table, with the text of its chosen column. The `separator` may be known."""
    name = PurePath(label).name
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_CHARACTERS))
    start = take_sample((line for _, line in lines()), len)
    layout = _find_layout(start, options, separator)
    yield Row(None, 1, "".join(start[: layout.title_lines]))
    joint = layout.separator.replace(_ONE_COLUMN, "\t" if format_suffix(name) != ".csv" else ",")
    may_be_bare = layout.separator in ("\t|" if options.edition > 1 else "\t")
    quoted = not may_be_bare or _is_quoted(lines, label, layout)
    if not quoted:
        options.note(f"{name}: quotes were read as ordinary characters.")
    rows = _parse(lines, label, layout, quoted=quoted)
    header = list(islice(rows, 1 if layout.header else 0))
    for row in header:
        yield Row(None, row.line, row.raw, tuple(layout.header or ()), joint=joint)
    sample = take_sample(rows, lambda row: len(row.raw))
    if not layout.header and not any(_holds_data(row, layout) for row in sample):
        return
    names = _column_names(layout, sample)
    # Text with unquoted separators would make the wrong column look obvious.
    for row in () if options.skip_bad else sample:
        _check_width(row, layout, len(names), label)
    column = _choose_column(names, sample, options.field, label)
    others = [_choose_column(names, sample, each, label) for each in options.others]
    _note_layout(name, layout, names[column], options)
    # A space after the separator in every row, as in `id, text`, is not indentation.
    rests = (row.raw.partition(layout.separator)[2] for row in header + sample if any(row.values))
    is_padded = column > 0 and all(rest.startswith(" ") for rest in rests)
    keeps_indentation = options.keep_whitespace and options.edition > 1 and not is_padded
    # In a table of one column, a row that equals the header is as likely to be a word of the text.
    is_one_column = len(names) == 1 and options.edition > 1
    body = layout._replace(header=None) if is_one_column else layout
    for row in chain(sample, rows):
        try:
            # Some programs leave out empty last cells. That is harmless after the text's column.
            least = min(len(names), column + 2) if _holds_data(row, body) else 0
            _check_width(row, layout, len(names), label, least)
            if options.edition > 1:
                _check_merged_ids(row, layout.separator, label)
        except InputError:
            if not options.skip_bad:
                raise
            yield Row("", row.line, row.raw, (None,) * len(others), is_bad=True)
            continue
        text = row.values[column] if least else None
        if text and keeps_indentation:
            text = _indentation(row, column, layout) + text
        found = tuple(row.values[c] if c < len(row.values) else None for c in others)
        gap = joint * (1 + max(0, len(layout.header or names) - len(row.values)))
        is_bare = (
            layout.separator == _ONE_COLUMN and joint in row.raw and not row.raw.startswith('"')
        )
        yield Row(text, row.line, row.raw, found, joint=_QUOTE_FIRST * is_bare + gap)


def _note_layout(file_name: str, layout: _Layout, column: str, options: RowOptions) -> None:
    first_line = layout.title_lines + 1
    if layout.title_lines:
        options.note(f"{file_name}: the table was taken to begin at line {first_line}.")
    if not layout.header and options.header is None:
        options.note(
            f"{file_name} seems to have no header. Its column {column} was read. If it has "
            "one, give --header."
        )
    elif layout.header and options.field is None:
        options.note(f"The text was taken from the field {column!r}.")
    is_expected = plain_name(column) == plain_name(options.field or USUAL_FIELD)
    if layout.header and options.header is None and not is_expected:
        options.note(
            f"{file_name}: line {first_line} was taken for a header. If it is data, give "
            "--no-header."
        )


def _indentation(row: _Cells, column: int, layout: _Layout) -> str:
    """The spaces before an unquoted cell. `_parse` skips them, so as to read `a, "b, c"`."""
    if column >= len(row.values) or f"{layout.separator} " not in layout.separator + row.raw:
        return ""
    cells = row.raw.rstrip("\r\n").split(layout.separator)
    if len(cells) != len(row.values):  # Some are quoted.
        cells = next(csv.reader(io.StringIO(row.raw, newline=""), delimiter=layout.separator))
    cell, value = "".join(cells[column : column + 1]), row.values[column]
    return cell.removesuffix(value) if cell.lstrip(" ") == value else ""


def extended_row(row: Row, column: Column, index: int) -> str:
    """A header or a row with the column's cell added, and all else as it was written."""
    if row.text is None and row.others:
        column.refuse_if_among(row.others)
        cell = column.name
    elif row.text is None or row.is_bad:
        return row.raw
    else:
        cell = "" if (value := column.value(index)) is None else str(value)
    cells = row.raw.rstrip("\r\n")
    ending, joint = row.raw[len(cells) :], row.joint.removeprefix(_QUOTE_FIRST)
    needs_quotes = any(mark in cell for mark in (joint[-1], '"', "\n", "\r"))
    cells = in_quotes(cells) if row.joint.startswith(_QUOTE_FIRST) else cells
    return cells + joint + (in_quotes(cell) if needs_quotes else cell) + ending


def in_quotes(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _parse(
    lines: Callable[[], Lines], label: str, layout: _Layout, *, quoted: bool
) -> Iterator[_Cells]:
    raw: list[str] = []
    first, characters = layout.title_lines + 1, 0

    def feed() -> Iterator[str]:
        nonlocal characters
        for _, line in islice(lines(), layout.title_lines, None):
            raw.append(line)
            characters += len(line)
            check_record(characters, label, first, "Look for an unclosed quote.")
            if len(raw) > ROW_LINES:
                raise InputError(
                    f"{label}, line {first}: this row spans more than the limit of "
                    f"{ROW_LINES:,} lines. Break it up, or look for a quote that is not closed."
                )
            yield line

    reader = csv.reader(
        feed(),
        delimiter=layout.separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    try:
        for values in reader:
            yield _Cells(values, first, "".join(raw))
            first, characters = first + len(raw), 0
            raw.clear()
    except csv.Error as error:
        raise InputError(
            f"{label}, line {first}: a quote in this row is not closed where its cell "
            f"ends. {_QUOTING}"
        ) from error


def _is_quoted(lines: Callable[[], Lines], label: str, layout: _Layout) -> bool:
    """Whether quotes delimit cells. Between tabs or bars, they are often ordinary characters.

    They do unless that fails, or makes one row of several lines that are each a whole row.
    """
    try:
        for row in _parse(lines, label, layout, quoted=True):
            spanned = row.raw.rstrip("\r\n").split("\n")
            are_rows = all(s.count(layout.separator) == len(row.values) - 1 > 0 for s in spanned)
            quotes_every_cell = re.match(r'"[^"\n]*"\|', row.raw)
            if len(spanned) > 1 and are_rows and not quotes_every_cell:
                return False
    except InputError:
        return False
    return True


def _check_merged_ids(row: _Cells, separator: str, label: str) -> None:
    """Refuse a quoted cell whose lines start or end with ids that count up, as rows' do."""
    lines = list(filter(str.strip, row.raw.splitlines()))
    if len(lines) < 2 or not all(separator in line for line in lines):
        return
    # A line that starts `2,000` starts with an amount.
    starts = [line.partition(separator)[0] for line in lines if not re.match(r"\d+,\d{3}\b", line)]
    ends = [line.rpartition(separator)[2] for line in lines]
    if (len(starts) == len(lines) and _count_up(starts)) or _count_up(ends):
        raise InputError(
            f"{label}, line {row.line}: a quote here makes one cell of {len(lines)} lines, but "
            f"their ids make them look like rows. If they are rows: {_QUOTING} If they are one "
            "cell, save the table as JSON Lines."
        )


def _count_up(cells: Sequence[str]) -> bool:
    """True for `clip-09`, `clip-10` and `clip-11`."""
    found = (re.fullmatch(r'([^"]{0,60}?)(\d{1,18})', cell) for cell in cells)
    # Less its position, every id gives the same number.
    origins = {match and (match[1], int(match[2]) - n) for n, match in enumerate(found)}
    return len(origins) == 1 and None not in origins


def _holds_data(row: _Cells, layout: _Layout) -> bool:
    """False for an empty row, and for the header again, as when tables were joined."""
    values = [value.strip(" \t\r\n\ufeff\x1a") for value in row.values]
    return any(values) and values != layout.header


def _column_names(layout: _Layout, sample: Sequence[_Cells]) -> list[str]:
    """The header, with numbers for the columns that it leaves unnamed."""
    if not layout.header:
        width = next(len(row.values) for row in sample if _holds_data(row, layout))
        return [str(number) for number in range(1, width + 1)]
    width = max(number for number, name in enumerate(layout.header, 1) if name)
    names = [name or str(number) for number, name in enumerate(layout.header[:width], 1)]
    first = {name: column for column, name in reversed(list(enumerate(names)))}
    return [name if first[name] == c else f"{name} ({c + 1})" for c, name in enumerate(names)]


def _choose_column(names: list[str], sample: list[_Cells], field: str | None, label: str) -> int:
    numbers = [str(number) for number in range(1, len(names) + 1)]
    if field not in names and field in numbers:
        return numbers.index(field)
    columns: dict[str, list[str]] = {name: [] for name in names}
    for row in sample:
        for name, value in zip(names, row.values, strict=False):
            columns[name].append(value)
    chosen = choose_field(columns, field, label)
    twins = [str(c + 1) for c, name in enumerate(names) if name == f"{chosen} ({c + 1})"]
    if twins:
        raise InputError(
            f"{label}: several columns are named {chosen!r}. "
            f"Choose by number: --field {names.index(chosen) + 1} or {' or '.join(twins)}."
        )
    return names.index(chosen)


def _check_width(row: _Cells, layout: _Layout, width: int, label: str, least: int = 0) -> None:
    cells = len(row.values)
    is_wider = cells > (len(layout.header) if layout.header else width)
    if cells < least or (is_wider and any(value.strip() for value in row.values[width:])):
        raise InputError(
            f"{label}, line {row.line}: this row has {cells} cell{'s' * (cells != 1)}, "
            f"and the table has {width} columns. {_QUOTING}"
        )


def _find_layout(lines: Sequence[str], options: RowOptions, separator: str) -> _Layout:
    """The likeliest reading of a table that starts with `lines`.

    The sniffers of csv, CleverCSV and DuckDB go by the cells' types and by counts of characters.
    Columns of sentences mislead them, and none of them knows which field is wanted.
    """
    hint = re.fullmatch(r'"?sep=([^\w"\r\n ])"?\s*', lines[0]) if lines else None
    separators, field = separator or (hint[1] if hint else _SEPARATORS), options.field
    tables = {
        each: _sample_rows(lines, each, skip=1 if hint else 0) for each in separators + _ONE_COLUMN
    }
    ranked = sorted(separators, key=lambda each: -_regularity(tables[each]))
    for separator in [*ranked, _ONE_COLUMN] if options.header is not False else ():
        header = _named_header(tables[separator], field)
        if header and (len(header.values) > 1 or separator == _ONE_COLUMN):
            return _Layout(separator, header.values, header.line - 1)
    rows = tables[ranked[0]]
    has_names = bool(rows) and len(rows[0].values) > 1 and _is_header(rows[0], rows)
    separator = ranked[0] if has_names or _regularity(rows) > 0.6 else _ONE_COLUMN
    rows = tables[separator]
    if not rows:
        return _Layout(separator, None, len(lines))
    first = rows[0] if options.header is False else _first_full_row(rows)
    is_header = _is_header(first, rows) if options.header is None else options.header
    return _Layout(separator, first.values if is_header else None, first.line - 1)


def _sample_rows(lines: Sequence[str], separator: str, skip: int) -> list[_Cells]:
    """The rows that hold anything, less the comments above the first."""
    reader = csv.reader(lines[skip:], delimiter=separator, skipinitialspace=True)
    rows: list[_Cells] = []
    above = skip
    with suppress(csv.Error):  # The full parse will report the error and its line.
        for cells in reader:
            values = [cell.strip() for cell in cells]
            if any(values) and (rows or not re.match(r"# *\w[\w ]*:", values[0])):
                rows.append(_Cells(values, above + 1))
            above = skip + reader.line_num
    return rows


def _usual_width(rows: Sequence[_Cells]) -> tuple[int, int]:
    """The commonest number of cells above one, and how many rows have it."""
    widths = Counter(len(row.values) for row in rows if len(row.values) > 1)
    return widths.most_common(1)[0] if widths else (1, 0)


def _regularity(rows: Sequence[_Cells]) -> float:
    return _usual_width(rows)[1] / max(len(rows), 1)


def _named_header(rows: Sequence[_Cells], field: str | None) -> _Cells | None:
    """The row that names the wanted field, unless that name is only a value of some column."""
    wanted = plain_name(field or USUAL_FIELD)
    if wanted.isdigit():
        return None
    for row in rows[:_MAX_TITLE_ROWS]:
        names = [plain_name(value[:200]) for value in row.values]
        if wanted in names and not _recurs(row, names.index(wanted), rows):
            return row if field or row is rows[0] or _is_header(row, rows) else None
    return None


def _first_full_row(rows: Sequence[_Cells]) -> _Cells:
    """The first row that is no title: one that fills the columns as the others do."""
    width = _usual_width(rows)[0]
    if width == 1:  # Only an empty row tells a title from a lone column's name.
        gaps = [below.line - above.line > 1 for above, below in pairwise(rows[:3])]
        return rows[1] if gaps == [True, False] and _is_header(rows[1], rows) else rows[0]
    usual = Counter(sum(map(bool, row.values)) for row in rows).most_common(1)[0][0]
    for above, row in pairwise([_Cells([], 0), *rows[:_MAX_TITLE_ROWS]]):
        unnamed_index = not row.values[0] and all(row.values[1:]) and len(row.values) == width
        if sum(map(bool, row.values)) >= usual or unnamed_index:
            # A header is narrower than its rows if those hold separators without quotes.
            is_narrow = len(above.values) > 1 and all(above.values)
            return above if is_narrow and not _is_header(row, rows) else row
    return rows[0]


def _is_header(row: _Cells, rows: Sequence[_Cells]) -> bool:
    """Whether every cell reads as a name, and none is a value further down its column."""
    filled = [column for column, value in enumerate(row.values[:200]) if value]
    return all(
        _is_name(row.values[c]) and not _recurs(row, c, rows) and not _is_id(row, c, rows)
        for c in filled
    )


def _is_id(row: _Cells, column: int, rows: Sequence[_Cells]) -> bool:
    """Whether the cell has digits, and differs only in those from the next ones in its column."""
    below = (
        other.values[column] for other in rows if other.line > row.line and other.values[column:]
    )
    own, *others = (re.sub(r"\d+", "0", cell) for cell in (row.values[column], *islice(below, 3)))
    return "0" in own and any(map(str.isalpha, own)) and set(others) == {own}


def _is_name(cell: str) -> bool:
    if len(cell) > 60 or len(cell.split()) > 4 or re.search(r"\s.*[.?!]$|[。？！]$", cell):
        return False
    return any(map(str.isalpha, cell)) or re.fullmatch(r"#|(19|20)\d\d", cell) is not None


def _recurs(row: _Cells, column: int, rows: Sequence[_Cells]) -> bool:
    cell = row.values[column : column + 1]
    return any(o.values[column : column + 1] == cell and o.values != row.values for o in rows)
