"""JSON and JSON Lines, told apart by what a file holds and not by its name."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import IO, Any, NamedTuple

from cas.data.reading.decoding import Lines, TextFile
from cas.data.reading.rows import (
    BROKEN,
    EACH,
    USUAL_FIELD,
    Column,
    Copying,
    Row,
    Values,
    listed,
    plain_name,
    value_rows,
)
from cas.data.reading.source import RECORD_CHARACTERS, RowOptions, check_record
from cas.errors import InputError

DEPTH = 100
_DECODER = json.JSONDecoder(strict=False)  # Bare tabs in strings are common, and unambiguous.
_NEXT_ITEM = re.compile(r"[^\s,]|\Z")
_AHEAD_CHARACTERS = 1 << 20


class _Table(NamedTuple):
    """Rows that are held in one object."""

    rows: list[Any]
    rebuilt: Callable[[dict[int, Any]], object]
    """The object again, with only these rows, which are given by their index."""
    key: str = ""
    """The key that the rows are under."""


def json_rows(file: TextFile, options: RowOptions) -> Iterator[Row]:
    """Every line's value, or every item of the file's array, with the text of its chosen field."""
    label = file.source.label
    if is_json_lines(file):
        return value_rows(line_values(file.lines(), label, options.skip_bad), options, label)
    if not (table := _table(file, options.field)):
        return value_rows(streamed(file), options, label)
    if table.key and options.field:
        within = re.sub(rf"^{re.escape(table.key)}(\[\])?\.", "", options.field)
        options = replace(options, field=within)
    return value_rows(((n, row, "") for n, row in enumerate(table.rows, 1)), options, label)


def copy_document(file: TextFile, field: str | None, copying: Copying, out: IO[bytes]) -> None:
    """Write the kept rows as an array in UTF-8, or in the kind of object that held them."""
    table, (keep, column) = _table(file, field), copying
    rows: Iterable[Any] = table.rows if table else (row for _, row, _ in streamed(file))
    kept = ((n, r | _score(r, column, n) if column else r) for n, r in enumerate(rows) if keep(n))
    if table:
        out.write(_dumped(table.rebuilt(dict(kept))) + b"\n")
        return
    out.write(b"[")
    out.writelines((b",\n" if n else b"\n") + _dumped(row) for n, (_, row) in enumerate(kept))
    out.write(b"\n]\n")


def extended_line(row: Row, column: Column, index: int) -> str:
    """A line of JSON with the column added, and all else as it was written."""
    if row.is_bad:
        return row.raw
    fields, (start, _, ending) = _loaded(row.raw), row.raw.rpartition("}")
    added = json.dumps(_score(fields, column, index)).removeprefix("{")
    return f"{start}{', ' if fields else ''}{added}{ending}"


def _score(row: object, column: Column, index: int) -> dict[str, float | None]:
    if not isinstance(row, dict):
        raise InputError("The rows are not objects, so --score-field has no place in them.")
    column.refuse_if_among(row)
    return {column.name: column.value(index)}


def _dumped(value: object) -> bytes:
    # Half a surrogate pair has no UTF-8, and this error handler writes it as JSON's own escape.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")


def line_values(lines: Lines, label: str, skip_bad: bool = False) -> Values:
    """The value on each line that is not blank."""
    for number, line in lines:
        if line.strip():
            try:
                yield number, _loaded(line), line
            except (ValueError, RecursionError) as error:
                if not skip_bad:
                    raise _json_error(error, label, number) from error
                yield number, BROKEN, line


def streamed(file: TextFile) -> Values:
    """The items of each array in the file, and each value that is no array, in bounded memory."""
    label, remedy = file.source.label, "Save the rows as JSON Lines."
    line, in_array, has_more = 1, False, True
    text, at, ahead = "", 0, _AHEAD_CHARACTERS
    with file.open(newline=None) as stream:
        while has_more or at < len(text):
            start = next(_NEXT_ITEM.finditer(text, at)).start()
            line, at = line + text.count("\n", at, start), start
            if has_more and len(text) - at <= ahead:
                more = stream.read(2 * ahead)
                text, at, has_more = text[at:] + more, 0, bool(more)
            elif text.startswith("]" if in_array else "[", at):
                in_array, at = not in_array, at + 1
            elif at < len(text):
                try:
                    value, end = _DECODER.raw_decode(text, at)
                    _check_depth(value)
                except (ValueError, RecursionError) as error:
                    if has_more and ahead < RECORD_CHARACTERS:  # The item may go on.
                        ahead *= 2
                        continue
                    end = getattr(error, "pos", at)
                    is_open = "Unterminated" in str(error)
                    check_record((len(text) if is_open else end) - at, label, line, remedy)
                    raise _json_error(error, label, line + text.count("\n", at, end)) from error
                check_record(end - at, label, line, remedy)
                yield line, value, ""
                line, at = line + text.count("\n", at, end), end
    if in_array:
        raise _json_error(ValueError("the array is not closed"), label, line)


def is_json_lines(file: TextFile) -> bool:
    if _first_character(file) == "[":
        return False
    lines = list(islice((line for _, line in file.lines() if line.strip()), 2))
    is_named_so = file.source.suffix != ".json"
    if len(lines) < 2:
        return is_named_so
    second_is_object = lines[1][0] == "{" and _value_of(lines[1]) is not None
    return (is_named_so and second_is_object) or _value_of(lines[0]) is not None


def _first_character(file: TextFile) -> str:
    with file.open() as text:
        return next(filter(str.strip, iter(lambda: text.read(1), "")), "")


def _table(file: TextFile, field: str | None) -> _Table | None:
    """None unless the whole file is one object that has rows."""
    with file.open() as text:
        whole = _value_of(text.read(RECORD_CHARACTERS)) if _first_character(file) == "{" else None
        if not (isinstance(whole, dict) and whole) or text.read(1):
            return None
    return _pandas_table(whole) or _wrapped_table(whole, field, file.source.label)


def _pandas_table(whole: dict[str, Any]) -> _Table | None:
    """In its `split`, `index` or `columns` form, or as columns that are lists."""
    names, values = list(whole), list(whole.values())
    are_lists, are_dicts = (all(isinstance(v, kind) for v in values) for kind in (list, dict))

    def as_split(kept: dict[int, Any]) -> object:
        index = {"index": [whole["index"][n] for n in kept]} if "index" in whole else {}
        columns = list(next(iter(kept.values()), whole["columns"]))
        return {"columns": columns, **index, "data": [list(row.values()) for row in kept.values()]}

    def as_columns(kept: dict[int, Any]) -> object:
        columns = next(iter(kept.values()), names)
        if are_lists:
            return {name: [row[name] for row in kept.values()] for name in columns}
        return {name: {labels[n]: row[name] for n, row in kept.items()} for name in columns}

    is_split = are_lists and whole.keys() - {"index"} == {"columns", "data"}
    if is_split and all(isinstance(row, list) for row in whole["data"]):
        header = list(map(str, whole["columns"]))
        return _Table([dict(zip(header, row, strict=False)) for row in whole["data"]], as_split)
    labels: list[Any] = []
    if are_dicts:
        if all(each.keys() == values[0].keys() for each in values):
            labels = list(values[0])
        if all(map(str.isdigit, names)) or USUAL_FIELD in map(plain_name, labels):  # Rows by id.
            return _Table(values, lambda kept: {names[n]: row for n, row in kept.items()})
    elif are_lists and names[1:] and len(set(map(len, values))) == 1 and values[0]:
        holds_rows = any(isinstance(each[0], dict) for each in values)
        labels = [] if holds_rows else list(range(len(values[0])))
    rows = [{name: whole[name][label] for name in names} for label in labels]
    return _Table(rows, as_columns) if rows else None


def _wrapped_table(whole: dict[str, Any], field: str | None, label: str) -> _Table | None:
    """An array of rows under a key, as in `{"data": [...]}`."""
    wanted = plain_name((field or USUAL_FIELD).replace(EACH, ""))
    named = [key for key in whole if plain_name(key) in (wanted, wanted.split(".")[0])]
    arrays = [key for key in named or whole if isinstance(whole[key], list) and whole[key]]
    arrays = [key for key in arrays if isinstance(whole[key][0], dict)] or arrays
    if not arrays:
        return None
    key, *others = arrays
    if others:
        raise InputError(
            f"{label}: the rows could be under {listed(arrays)}. "
            f"Choose with --field, as in --field {key[:60]!r} or '{key[:60]}.text'."
        )
    return _Table(whole[key], lambda kept: whole | {key: list(kept.values())}, key)


def _check_depth(value: object, levels: int = DEPTH) -> None:
    if isinstance(value, (dict, list)):
        if not levels:
            raise RecursionError
        for child in value.values() if isinstance(value, dict) else value:
            _check_depth(child, levels - 1)


def _loaded(text: str) -> object:
    value = _DECODER.decode(text.lstrip("\ufeff"))
    if text.count("[") + text.count("{") > DEPTH:
        _check_depth(value)
    return value


def _value_of(text: str) -> object:
    """None if it has none. The full parse will report the error and its line."""
    with suppress(ValueError, RecursionError):
        return _loaded(text)
    return None


def _json_error(error: Exception, label: str, line: int) -> InputError:
    cause = f"the JSON nests deeper than the limit of {DEPTH} levels"
    if not isinstance(error, RecursionError):
        message = getattr(error, "msg", str(error)).removesuffix(" at")  # Without its position.
        cause = f"this is not valid JSON ({message[:100]})"
    return InputError(f"{label}, line {line}: {cause}. Mend or remove it.")
