"""Excel workbooks. Each sheet that is not hidden is read as a table."""

import csv
import io
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from cas.data.reading.decoding import TextFile
from cas.data.reading.rows import Copying, Row
from cas.data.reading.source import RowOptions, Source, library, zip_members
from cas.data.reading.tables import table_rows
from cas.errors import InputError


def _sheets(source: Source) -> dict[str, list[tuple[Any, ...]]]:
    """A formula gives the value that it last had."""
    openpyxl = library("openpyxl", source)
    with source.open() as stream, tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, "book.xlsx")).write_bytes(stream.read())
        try:
            zip_members(copy)  # Refuses a decompression bomb.
            with warnings.catch_warnings(action="ignore"):
                book = openpyxl.load_workbook(
                    io.BytesIO(copy.read_bytes()), read_only=True, data_only=True
                )
                shown = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
                for sheet in shown:
                    sheet.reset_dimensions()  # Some programs state too few rows.
                return {sheet.title: list(sheet.values) for sheet in shown}
        except Exception as error:  # A damaged file can fail anywhere in the reader.
            cause = str(error).replace(str(copy), "it")[:200]
            raise InputError(
                f"{source.label} cannot be read as an Office workbook ({cause}). Save it again, "
                "or as CSV."
            ) from None


def _rows(
    source: Source, title: str, cells: list[tuple[Any, ...]], options: RowOptions
) -> Iterator[Row]:
    """One for each row of `cells`, by way of the reader of tables. `line` counts those rows."""
    width, label = max(map(len, cells), default=0), f"{source.label}, sheet {title!r}"
    with tempfile.TemporaryDirectory() as folder:
        path, starts, line = Path(folder, "sheet.csv"), {}, 1
        with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
            writer = csv.writer(file, quoting=csv.QUOTE_ALL)
            for number, row in enumerate(cells, 1):
                texts = ["" if cell is None else str(cell).replace("\r", "") for cell in row]
                writer.writerow(texts + [""] * (width - len(row)))
                starts[line], line = number, line + 1 + sum(text.count("\n") for text in texts)
        own = replace(options, note=lambda text: options.note(text.replace(path.name, source.name)))
        try:
            for found in table_rows(TextFile(Source(path), "utf-8", ""), own, ","):
                yield found._replace(line=starts.get(found.line, 0))
        except InputError as error:
            raise InputError(str(error).replace(str(path), label)) from None


def excel_rows(source: Source, options: RowOptions) -> Iterator[Row]:
    sheets = {title: cells for title, cells in _sheets(source).items() if any(map(any, cells))}
    if len(sheets) > 1:
        options.note(f"{source.name}: all of its {len(sheets)} sheets were read.")
    for title, cells in sheets.items():
        yield from _rows(source, title, cells, options)


def copy_excel(source: Source, options: RowOptions, copying: Copying, out: IO[bytes]) -> None:
    """Values alone are kept, and none becomes a formula."""
    openpyxl, seen, column = library("openpyxl", source), 0, copying.column
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, cells in _sheets(source).items():
        sheet, width = book.create_sheet(title), max(map(len, cells), default=0)
        for row in _rows(source, title, cells, options) if any(map(any, cells)) else ():
            added: Any = None
            if row.text is None and not row.others:
                continue
            if row.text is None and column:
                column.refuse_if_among(row.others)
                added = column.name
            elif row.text is not None:
                seen += 1
                if not copying.keep(seen - 1):
                    continue
                added = column and column.value(seen - 1)
            values = cells[row.line - 1]
            sheet.append([*values, *[None] * (width - len(values)), added])
        for cell in (cell for row in sheet.iter_rows() for cell in row if cell.data_type == "f"):
            cell.data_type = "s"
    book.save(whole := io.BytesIO())
    out.write(whole.getvalue())
