"""Parquet and Arrow. A row's number, from 1, serves as its line number.

pyarrow is imported late, because `cas status` imports this module.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any, NamedTuple

from cas.data.reading.rows import EACH, USUAL_FIELD, Copying, Row, value_rows
from cas.data.reading.source import RowOptions, Source, check_record, check_unpacked
from cas.errors import InputError

ARROW_SUFFIXES = (".arrow", ".feather")
_BATCH_ROWS = 1024


class _Table(NamedTuple):
    schema: Any
    batches: Callable[[list[str] | None], Iterator[Any]]
    """Its record batches, with these columns or all of them. They can be read once."""
    writer: Callable[[IO[bytes], Any], Any]
    """Opens a file of the same format, with this schema."""


def parquet_rows(source: Source, options: RowOptions) -> Iterator[Row]:
    """Every row, with the text of its chosen column. Columns that cannot hold it are not read."""
    with _opened(source) as table:
        columns: list[str] | None = [each.name for each in table.schema if _holds_text(each.type)]
        field = options.field or USUAL_FIELD
        if options.others or EACH in field:
            columns = None
        elif not columns:
            raise InputError(f"{source.label} has no column of strings. Give a file with text.")
        elif field in columns and not table.schema.field(field).type.num_fields:
            columns = [field]
        values = enumerate(_values(table.batches(columns), source), 1)
        for row in value_rows(((n, value, "") for n, value in values), options, source.label):
            check_record(len(row.text or ""), source.label, row.line, "Break the row up.")
            yield row


def copy_parquet(source: Source, _: RowOptions, copying: Copying, out: IO[bytes]) -> None:
    """Write the kept rows, with all their columns."""
    import pyarrow as pa

    with _opened(source) as table:
        schema, start = table.schema, 0
        if column := copying.column:
            column.refuse_if_among(schema.names)
            schema = schema.append(pa.field(column.name, pa.float64()))
        with table.writer(out, schema) as writer:
            for batch in table.batches(None):
                places = range(start, start := start + len(batch))
                if column:
                    scores = pa.array(map(column.value, places), pa.float64())
                    batch = batch.append_column(column.name, scores)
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
        except (pa.ArrowException, OSError, UnicodeDecodeError, MemoryError, KeyError) as error:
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
    check_unpacked(sum(group.total_byte_size for group in groups), source)
    return _Table(
        file.schema_arrow,
        lambda columns: file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False),
        pq.ParquetWriter,
    )


def _arrow(stream: IO[bytes]) -> _Table:
    """The streaming format, which `datasets` saves, or the file format, also called Feather."""
    import pyarrow as pa

    stream.seek(0)
    is_feather = stream.read(6) == b"ARROW1"
    stream.seek(0)
    file = pa.ipc.open_file(stream) if is_feather else pa.ipc.open_stream(stream)

    def batches(columns: list[str] | None) -> Iterator[Any]:
        for batch in map(file.get_batch, range(file.num_record_batches)) if is_feather else file:
            batch.validate(full=True)  # Arrow otherwise trusts the offsets of a damaged file.
            chosen = batch.select(columns) if columns else batch
            yield from (chosen.slice(n, _BATCH_ROWS) for n in range(0, len(batch), _BATCH_ROWS))

    return _Table(file.schema, batches, pa.ipc.new_file if is_feather else pa.ipc.new_stream)


def _values(batches: Iterator[Any], source: Source) -> Iterator[object]:
    unpacked_bytes = 0
    for batch in batches:
        # Parquet's footer gives the sizes before dictionary-encoded values are expanded.
        unpacked_bytes += batch.nbytes
        check_unpacked(unpacked_bytes, source)
        yield from batch.to_pylist()


def _holds_text(kind: Any) -> bool:
    import pyarrow as pa

    if pa.types.is_dictionary(kind):
        return _holds_text(kind.value_type)
    if kind.num_fields:
        return any(_holds_text(kind.field(index).type) for index in range(kind.num_fields))
    return kind in (pa.string(), pa.large_string(), pa.string_view())
