"""Parquet and Arrow. A row's number, from 1, serves as its line number."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any, NamedTuple

from cas.data.reading.rows import (
    EACH,
    Copying,
    Fields,
    Row,
    choose_paths,
    flatten,
    take_sample,
    text_at,
    value_rows,
)
from cas.data.reading.source import RowOptions, Source, check_record, check_unpacked
from cas.errors import InputError

ARROW_SUFFIXES = (".arrow", ".feather")
_BATCH_ROWS = 128


class _Table(NamedTuple):
    schema: Any
    batches: Callable[[int, list[str] | None], Iterator[Any]]
    """Record batches of at most this many rows, with these columns or all of them."""
    writer: Callable[[IO[bytes], Any], Any]
    """Opens a file of the same format, with this schema."""


def parquet_rows(source: Source, options: RowOptions) -> Iterator[Row]:
    """Every row, with the text of its chosen column. Only that column is read through."""
    with _opened(source) as file:
        if options.others or EACH in (options.field or ""):
            values = ((n, row, "") for n, row in enumerate(_values(file, None, source), 1))
            yield from value_rows(values, options, source.label)
            return
        columns = [column.name for column in file.schema if _holds_text(column.type)]
        if not columns:
            raise InputError(f"{source.label} has no column of strings. Give a file with text.")
        sample = take_sample(_rows(file, columns, source), lambda row: sum(map(len, row.values())))
        if not sample:
            return
        paths = choose_paths(sample, options, source.label)
        columns = [c for c in columns if any(f"{path}.".startswith(f"{c}.") for path in paths)]
        for number, fields in enumerate(_rows(file, columns, source), 1):
            text = text_at(fields, paths, source.label, number)
            check_record(len(text), source.label, number, "Break the row up.")
            yield Row(text, number)


def copy_parquet(source: Source, _: RowOptions, copying: Copying, out: IO[bytes]) -> None:
    """Write the kept rows, with all their columns."""
    import pyarrow as pa

    with _opened(source) as file:
        schema, start = file.schema, 0
        if column := copying.column:
            column.refuse_if_among(schema.names)
            schema = schema.append(pa.field(column.name, pa.float64()))
        with file.writer(out, schema) as writer:
            for batch in file.batches(8192, None):
                places = range(start, start := start + len(batch))
                if column:
                    batch = batch.append_column(
                        column.name, pa.array(map(column.value, places), pa.float64())
                    )
                writer.write_batch(batch.filter(pa.array(map(copying.keep, places), pa.bool_())))


@contextmanager
def _opened(source: Source) -> Iterator[_Table]:
    import pyarrow as pa

    is_arrow = source.suffix in ARROW_SUFFIXES
    with ExitStack() as stack:
        stream: IO[bytes] = stack.enter_context(source.open())
        if not stream.seekable():
            packed, stream = stream, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(packed, stream)
        try:
            yield _arrow(stream) if is_arrow else _parquet(stream, source)
        except (pa.ArrowException, OSError, UnicodeDecodeError, MemoryError) as error:
            if isinstance(error, OSError) and error.errno:
                raise  # The system's trouble, such as a full disk, and not the file's.
            raise InputError(
                f"{source.label} is damaged, or is not {'Arrow' if is_arrow else 'Parquet'} "
                f"({str(error).strip()}). Fetch or export it again."
            ) from error


def _parquet(stream: IO[bytes], source: Source) -> _Table:
    import pyarrow.parquet as pq

    file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    _check_size(sum(group.total_byte_size for group in groups), source)
    return _Table(
        file.schema_arrow,
        lambda rows, columns: file.iter_batches(rows, columns=columns, use_threads=False),
        pq.ParquetWriter,
    )


def _arrow(stream: IO[bytes]) -> _Table:
    """The streaming format, which `datasets` saves, or the file format, also called Feather."""
    import pyarrow as pa

    stream.seek(0)
    is_feather = stream.read(6) == b"ARROW1"

    def reader() -> Any:
        stream.seek(0)
        return pa.ipc.open_file(stream) if is_feather else pa.ipc.open_stream(stream)

    def batches(rows: int, columns: list[str] | None) -> Iterator[Any]:
        file = reader()
        wanted = [n for n, name in enumerate(file.schema.names) if not columns or name in columns]
        for batch in map(file.get_batch, range(file.num_record_batches)) if is_feather else file:
            batch.validate(full=True)  # Arrow otherwise trusts the offsets of a damaged file.
            chosen = batch.select(wanted)
            yield from (chosen.slice(start, rows) for start in range(0, len(batch), rows))

    writer = pa.ipc.new_file if is_feather else pa.ipc.new_stream
    return _Table(reader().schema, batches, writer)


def _rows(file: _Table, columns: list[str], source: Source) -> Iterator[Fields]:
    return map(flatten, _values(file, columns, source))


def _values(file: _Table, columns: list[str] | None, source: Source) -> Iterator[object]:
    unpacked_bytes = 0
    for batch in file.batches(_BATCH_ROWS, columns):
        # The footer gives sizes before repeated values are spelled out.
        unpacked_bytes += batch.nbytes
        _check_size(unpacked_bytes, source)
        yield from batch.to_pylist()


def _check_size(unpacked_bytes: int, source: Source) -> None:
    check_unpacked(unpacked_bytes, source.path.stat().st_size, source.label)


def _holds_text(kind: Any) -> bool:
    import pyarrow as pa

    if pa.types.is_dictionary(kind):
        return _holds_text(kind.value_type)
    if kind.num_fields:
        return any(_holds_text(kind.field(index).type) for index in range(kind.num_fields))
    return kind in (pa.string(), pa.large_string(), pa.string_view())
