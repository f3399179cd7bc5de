"""Text that Python holds, written to the cache as files, so that it is read as any other is."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from cas.caches import cached_folder, write_manifest
from cas.data.reading.finding import files_on_disk
from cas.data.sources import DataSpec
from cas.errors import InputError
from cas.files import short_hash

_KINDS = (
    "Give a path, a list of paths, a pandas DataFrame or Series, a datasets Dataset, or a dict of "
    "those by split, such as a DatasetDict. Strings go in cas.texts()."
)
_CONTENTS = re.compile(r"(string|binary|list<\w+: (?:halffloat|float|double))(?!\w*:)")
"""In a column's type. Audio is bytes, or once decoded, a list of floats."""
_BATCH_ROWS = 10_000
_log = logging.getLogger("cas")


def texts(documents: Iterable[str]) -> Path:
    """Strings in memory as something to give as `data`. Each is a document, like a table's row."""
    listed = list(documents) if _is_several(documents) else [documents]
    for text in listed:
        if not isinstance(text, str):
            raise InputError(f"A text must be a string, not {type(text).__name__}: {text!r:.60}.")
    return json_lines("texts.jsonl", ({"text": text} for text in listed))


def json_lines(name: str, values: Iterable[object]) -> Path:
    rows = [json.dumps(value).encode() + b"\n" for value in values]
    return _cached(name, lambda: rows)


def as_paths(given: Any) -> list[str]:
    """What `data=` was given, with each table replaced by its file."""
    if isinstance(given, Mapping):
        paths = [_table_file(table, f".{quote(str(key), '')}") for key, table in given.items()]
        if paths[1:] and not DataSpec(paths=tuple(paths)).has_own_splits():
            raise InputError(f"Name the splits train, and validation or test, not {[*given]}.")
        return paths
    if isinstance(given, str | os.PathLike | None):
        return [] if given is None else [os.fspath(given)]
    if type(given).__name__ == "Column":  # Of a Dataset.
        return [str(texts(given))]
    if not _is_several(given) or _is_from(given, "pandas", "datasets"):
        return [_table_file(given)]
    paths = [path for each in given for path in as_paths(each)]
    if paths[1:] and " " in paths[0] and not any(map(os.path.exists, files_on_disk(paths[:1]))):
        raise InputError(f"There is no file {paths[0]!r:.60}. {_KINDS}")
    return paths


def _table_file(given: Any, split: str = "") -> str:
    """In Arrow's streaming format, without the columns of numbers, audio or images."""
    import pyarrow as pa

    if _is_from(given, "pandas") and hasattr(given, "to_frame"):
        given = given.to_frame("text")
    if _is_from(given, "pandas") and hasattr(given, "columns"):
        columns = [_column(values) for _, values in given.items()]
        table = pa.table(columns, names=list(map(str, given.columns)))
        name, schema, tables = "frame", table.schema, lambda: [table]
    elif _is_from(given, "datasets") and hasattr(given, "num_rows"):
        if given.format["type"] == "custom":
            raise InputError("The data set has a transform, which CAS cannot store: use its map().")
        rows = given.with_format("arrow")
        name, schema, tables = "dataset", given.data.schema, lambda: rows.iter(_BATCH_ROWS)
    else:
        raise InputError(f"Cannot read data from this {type(given).__name__}. {_KINDS}")
    kinds = {each: set(_CONTENTS.findall(str(each.type))) for each in schema}
    if not (kept := [each for each in schema if kinds[each] == {"string"}]):
        raise InputError(f"The {name} has no column of strings, only {schema.names}.")
    if twins := [each.name for each in kept if schema.names.count(each.name) > 1]:
        raise InputError(f"Several of the {name}'s columns are named {twins[0]!r}. Keep one.")

    def messages() -> Iterator[Any]:
        yield pa.schema(kept).serialize()
        for part in tables():
            strings = part.select([each.name for each in kept]).combine_chunks()
            yield from (batch.serialize() for batch in strings.to_batches(_BATCH_ROWS))

    return str(_cached(f"{name}{split}.arrow", messages))


def _column(values: Any) -> Any:
    """pandas allows numbers among a column's strings, and Arrow does not."""
    import pyarrow as pa

    try:
        return pa.array(values.astype(object), from_pandas=True)
    except (pa.ArrowException, OverflowError):
        if not any(isinstance(each, list | dict) for each in values):
            return pa.array(values.astype("string"))
    _log.warning(
        "The column %r was left out, because its rows differ in structure. To read it, save the "
        "frame as JSON Lines.",
        values.name,
    )
    return pa.nulls(len(values))


def _cached(name: str, parts: Callable[[], Iterable[Any]]) -> Path:
    """The parts are read twice, so that a data set need not fit in memory."""

    def write(folder: Path) -> None:
        with (folder / name).open("wb") as file:
            file.writelines(parts())
        write_manifest(folder)

    key = short_hash(name, [hashlib.sha256(part).digest() for part in parts()])
    return cached_folder("given", key, write) / name


def _is_several(given: object) -> bool:
    return isinstance(given, Iterable) and not isinstance(given, str | bytes)


def _is_from(given: object, *packages: str) -> bool:
    return any(kind.__module__.partition(".")[0] in packages for kind in type(given).__mro__)
