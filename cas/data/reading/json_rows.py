"""JSON and JSON Lines, told apart by what a file holds and not by its name."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import IO, Any, NamedTuple

from cas.data.reading.decoding import Lines, TextFile
from cas.data.reading.rows import (
    BROKEN,
    EACH,
    USUAL_FIELD,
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
_ESCAPE = re.compile(r"(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f]..", re.IGNORECASE)
_POSITION = re.compile(r"( at)?(: line .*| at index \d+)")
_PIECE_CHARACTERS = 1 << 16


class _Table(NamedTuple):
    """Rows that are held in one object."""

    rows: list[Any]
    rebuilt: Callable[[dict[int, Any]], object]
    """The object again, with only these rows, which are given by their index."""
    key: str = ""
    """That the rows are under."""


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
    table = _table(file, field)
    every = enumerate(table.rows if table else (row for _, row, _ in streamed(file)))
    kept = ((index, copying.extended(index, row)) for index, row in every if copying.keep(index))
    if table:
        out.write(_dumped(table.rebuilt(dict(kept))) + b"\n")
        return
    out.write(b"[")
    out.writelines((b",\n" if n else b"\n") + _dumped(row) for n, (_, row) in enumerate(kept))
    out.write(b"\n]\n")


def extended_line(row: Row, index: int, copying: Copying) -> str:
    """A line of JSON with the column added, and all else as it was written."""
    assert copying.column
    if row.is_bad:
        return row.raw
    fields = copying.extended(index, _loaded(row.raw))
    start, _, ending = row.raw.rpartition("}")
    added = json.dumps({copying.column.name: fields[copying.column.name]})[1:]
    return f"{start}{', ' * (len(fields) > 1)}{added}{ending}"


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


def is_json_lines(file: TextFile) -> bool:
    if _first_character(file) == "[":
        return False
    lines = list(islice((line for _, line in file.lines() if line.strip()), 2))
    if len(lines) < 2:
        return file.source.suffix != ".json"
    goes_on = (
        lines[1][0] == "{" and file.source.suffix != ".json" and _value_of(lines[1]) is not None
    )
    return goes_on or _value_of(lines[0]) is not None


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
    if (
        whole.keys() - {"index"} == {"columns", "data"}
        and _all_of_type(list, values)
        and _all_of_type(list, whole["data"])
    ):

        def split(kept: dict[int, Any]) -> object:
            index = {"index": [whole["index"][n] for n in kept]} if "index" in whole else {}
            columns = list(next(iter(kept.values()), whole["columns"]))
            return {
                "columns": columns,
                **index,
                "data": [list(row.values()) for row in kept.values()],
            }

        return _Table(
            [dict(zip(map(str, whole["columns"]), row, strict=False)) for row in whole["data"]],
            split,
        )
    if _all_of_type(dict, values) and all(map(str.isdigit, names)):
        return _Table(values, lambda kept: {names[n]: row for n, row in kept.items()})
    if (
        _all_of_type(dict, values)
        and values[0]
        and all(each.keys() == values[0].keys() for each in values)
    ):
        labels = list(values[0])
        if any(plain_name(label) == USUAL_FIELD for label in labels):  # Rows, by their ids.
            return _Table(values, lambda kept: {names[n]: row for n, row in kept.items()})
    elif (
        names[1:]
        and _all_of_type(list, values)
        and len(set(map(len, values))) == 1
        and values[0]
        and not any(isinstance(each[0], dict) for each in values)
    ):
        labels = list(range(len(values[0])))
    else:
        return None

    def columns(kept: dict[int, Any]) -> object:
        found = {
            name: {labels[n]: row[name] for n, row in kept.items()}
            for name in next(iter(kept.values()), names)
        }
        return (
            found
            if _all_of_type(dict, values)
            else {name: list(each.values()) for name, each in found.items()}
        )

    return _Table([{name: whole[name][label] for name in names} for label in labels], columns)


def _all_of_type(kind: type, values: list[Any]) -> bool:
    return all(isinstance(each, kind) for each in values)


def _wrapped_table(whole: dict[str, Any], field: str | None, label: str) -> _Table | None:
    wanted = plain_name((field or USUAL_FIELD).replace(EACH, ""))
    named = [key for key in whole if plain_name(key) in (wanted, wanted.split(".")[0])]
    arrays = [key for key in named or whole if isinstance(whole[key], list) and whole[key]]
    arrays = [key for key in arrays if isinstance(whole[key][0], dict)] or arrays
    if len(arrays) > 1:
        raise InputError(
            f"{label}: the rows could be under {listed(arrays)}. "
            f"Choose with --field, as in --field {arrays[0][:60]!r} or '{arrays[0][:60]}.text'."
        )
    if not arrays:
        return None
    return _Table(
        whole[arrays[0]], lambda kept: whole | {arrays[0]: list(kept.values())}, arrays[0]
    )


def streamed(file: TextFile) -> Values:
    """The items of each array in the file, and each value that is no array, in flat memory."""
    import json_stream

    label, line, held, fault = file.source.label, 1, 0, None

    def pieces(text: IO[str]) -> Iterator[str]:
        """No more than a line at a time, so that `line` is where the parser stands."""
        nonlocal line, held
        # The parser would garble an error raised here, so a record that is too long just ends.
        while (piece := _next_piece(text)) and (held := held + len(piece)) <= RECORD_CHARACTERS:
            yield piece
            line += piece.endswith("\n")

    try:
        with file.open(newline=None) as text:
            for top in json_stream.load_many(pieces(text), buffering=4096, correct_cursor=False):
                for item in _items(top):
                    yield line, _plain(item), ""
                    if held <= RECORD_CHARACTERS:
                        held = 0
    except (ValueError, RecursionError) as error:
        fault = error
    check_record(held, label, line, "Save the rows as JSON Lines.")
    if fault:
        raise _json_error(fault, label, line) from fault


def _next_piece(text: IO[str]) -> str:
    """Half a surrogate pair, as in a post that was cut short, is replaced: json-stream balks."""
    piece = text.readline(_PIECE_CHARACTERS)
    # A pair must not be cut, so near an escape the piece goes on, at most to its string's end.
    while piece[-1:] not in '"\n' and "\\" in piece[-12:] and len(piece) <= RECORD_CHARACTERS:
        if not (more := text.read(1)):
            break
        piece += more
    return _ESCAPE.sub(lambda found: found[1] or r"\ufffd", piece) if "\\u" in piece else piece


def _items(value: Any) -> Iterator[object]:
    """Those of an array, which may have a comma after the last. Any other value is one item."""
    try:
        yield from value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    except ValueError as error:
        if str(error) != "Unknown operator ]":
            raise
        value.streaming = False


def _plain(value: Any, depth: int = DEPTH) -> object:
    """Dicts and lists, from either parser's. Raises `RecursionError` if they nest too deep."""
    if value is None or isinstance(value, (str, bool, float)):
        return value
    if isinstance(value, int):
        return int(str(value))  # Python refuses to print too many digits: better here than later.
    if not depth:
        raise RecursionError
    if hasattr(value, "items"):
        return {key: _plain(child, depth - 1) for key, child in value.items()}
    return [_plain(child, depth - 1) for child in value]


def _loaded(text: str) -> object:
    value = _DECODER.decode(text.lstrip("\ufeff"))
    return _plain(value) if text.count("[") + text.count("{") > DEPTH else value


def _value_of(text: str) -> object:
    """None if it has none. The full parse will report the error and its line."""
    with suppress(ValueError, RecursionError):
        return _loaded(text)
    return None


def _json_error(error: Exception, label: str, line: int) -> InputError:
    cause = f"the JSON nests deeper than the limit of {DEPTH} levels"
    if not isinstance(error, RecursionError):
        # Neither parser's own position is the file's.
        cause = f"this is not valid JSON ({_POSITION.sub('', str(error))[:100]})"
    return InputError(f"{label}, line {line}: {cause}. Mend or remove it.")
