"""Excel workbooks. Each sheet that is not hidden is read as a table."""

import io
import warnings
import zipfile
from collections.abc import Iterator
from typing import IO, Any

from cas.data.reading.rows import Copying, Row
from cas.data.reading.source import RowOptions, Source, check_unpacked, library
from cas.data.reading.tables import in_quotes, table_rows
from cas.errors import InputError

Cells = list[tuple[Any, ...]]


def excel_rows(source: Source, options: RowOptions) -> Iterator[Row]:
    sheets = {title: cells for title, cells in _sheets(source).items() if any(map(any, cells))}
    if len(sheets) > 1:
        options.note(f"{source.name}: all of its {len(sheets)} sheets were read.")
    for title, cells in sheets.items():
        yield from _rows(source, title, cells, options)


def copy_excel(source: Source, options: RowOptions, copying: Copying, out: IO[bytes]) -> None:
    """Only values are kept, and none becomes a formula."""
    book, index, column = library("openpyxl", source).Workbook(), 0, copying.column
    book.remove(book.active)
    for title, cells in _sheets(source).items():
        sheet = book.create_sheet(title)
        for row in _rows(source, title, cells, options) if any(map(any, cells)) else ():
            if row.text is not None:
                if copying.keep(index):
                    sheet.append([*cells[row.line - 1], column and column.value(index)])
                index += 1
            elif row.others:  # The header.
                if column:
                    column.refuse_if_among(row.others)
                sheet.append([*cells[row.line - 1], column and column.name])
        for cell in (cell for row in sheet.iter_rows() for cell in row if cell.data_type == "f"):
            cell.data_type = "s"
    book.save(whole := io.BytesIO())
    out.write(whole.getvalue())


def _sheets(source: Source) -> dict[str, Cells]:
    """Each sheet's rows, all of one width. A formula gives the value that it last had."""
    openpyxl, sheets = library("openpyxl", source), {}
    with source.open() as stream:
        whole = io.BytesIO(stream.read())
    try:
        check_unpacked(sum(each.file_size for each in zipfile.ZipFile(whole).infolist()), source)
        with warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(whole, read_only=True, data_only=True)
            for sheet in (each for each in book.worksheets if each.sheet_state == "visible"):
                sheet.reset_dimensions()  # Some programs state too few rows.
                rows = list(sheet.values)
                width = max(map(len, rows), default=0)
                sheets[sheet.title] = [(*row, *[None] * (width - len(row))) for row in rows]
    except Exception as error:  # A damaged file can fail anywhere in the reader.
        raise InputError(
            f"{source.label} cannot be read as an Office workbook ({error!s:.200}). Save it "
            "again, or as CSV."
        ) from None
    return sheets


def _rows(source: Source, title: str, cells: Cells, options: RowOptions) -> Iterator[Row]:
    """By way of CSV, so that titles and headers are found as there. `line` is the row's number."""
    texts = (("" if cell is None else str(cell).replace("\r", "") for cell in row) for row in cells)
    lines = [",".join(map(in_quotes, row)) + "\n" for row in texts]
    return table_rows(lambda: enumerate(lines, 1), f"{source.label}, sheet {title!r}", options, ",")
