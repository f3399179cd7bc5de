"""What every format's reader gives, and which field of a row holds the text."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

from cas.data.reading.source import RowOptions
from cas.data.text import UNSPACED, T, take
from cas.errors import FieldError, InputError

Fields = dict[str, str]
"""A row's texts by their dotted paths."""
Values = Iterator[tuple[int, object, str]]
"""Rows that may nest: the line number, the value and `Row.raw` of each."""

USUAL_FIELD = "text"
EACH = "[]"
"""In a field's path, it makes each item of that list a row."""
_TURNS = (
    "messages.content",
    "conversations.value",
    "conversations.content",
    "conversation.content",
)
_ANSWERS = tuple(
    key + within
    for key in ("chosen", "response", "completion", "output", "answer")
    for within in ("", ".content", ".value")
)
"""Where preference and instruction sets keep the reply that follows the turns."""
_SAMPLE_ROWS = 500
_SAMPLE_CHARACTERS = 1_000_000
_WORD = re.compile(r"[^\W\d_]\S*")


class Row(NamedTuple):
    text: str | None
    """None for what is no record: a title, a header, an empty row."""
    line: int
    raw: str = ""
    """The row as the file has it, line ending included."""
    others: tuple[Any, ...] = ()
    """The values of `RowOptions.others`."""
    is_bad: bool = False
    """A broken row that is being skipped. It has no text."""
    joint: str = ""
    """In a table's header and rows, what goes between `raw` and a further cell."""


class Column(NamedTuple):
    """To add to the records that are copied."""

    name: str
    value: Callable[[int], float | None]
    """By the record's index."""

    def refuse_if_among(self, names: Iterable[object]) -> None:
        if self.name in names:
            raise InputError(f"There is a field {self.name!r} already: give --score-field another.")


class Copying(NamedTuple):
    keep: Callable[[int], bool]
    """Whether to keep the record with this index, counted from 0."""
    column: Column | None = None


BROKEN = object()
"""Stands for the value of a row that is being skipped."""


def plain_name(name: str) -> str:
    """The same for `Review Text `, `review_text` and `reviewText`."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\s_\-\ufeff]+", "", folded)


def take_sample(rows: Iterator[T], characters: Callable[[T], int]) -> list[T]:
    """Enough of the first rows to judge a file by. `rows` goes on after them."""
    return take(islice(rows, _SAMPLE_ROWS), characters, _SAMPLE_CHARACTERS + 1)


def choose_field(columns: Mapping[str, Sequence[str]], field: str | None, label: str) -> str:
    """The one of `columns` (names with sample values) that `field` means, or the obvious one."""
    wanted = field or USUAL_FIELD
    if wanted in columns:
        return wanted
    found = [name for name in columns if plain_name(name) == plain_name(wanted)]
    if field is None and not found:
        found = [name for name in columns if name in _TURNS]
    if field is None and not found:
        words = {name: _mean_words(values) for name, values in columns.items()}
        sentences, phrases = ([n for n in words if words[n] >= least] for least in (3, 1.5))
        found = list(columns) if len(columns) == 1 else sentences or phrases
    if len(found) == 1:
        return found[0]
    if found:
        cause = f"the text could be in {listed(found)}"
    else:
        cause = f"there is no field {field!r}" if field else "no field looks like text"
    error = FieldError(f"{label}: {cause}. Choose with --field from: {listed(columns)}.")
    error.choices = tuple(columns)
    raise error


def listed(names: Iterable[str]) -> str:
    shown = [repr(name[:60]) for name in islice(names, 31)]
    return ", ".join(shown[:30] + ["…"] * (len(shown) > 30)) or "(it has no fields)"


def _mean_words(values: Sequence[str]) -> float:
    starts = [value[:200] for value in values if value.strip()]
    words = sum(len(_WORD.findall(start)) + len(UNSPACED.findall(start)) // 3 for start in starts)
    return words / max(len(starts), 1)


def value_rows(
    values: Values, options: RowOptions, label: str, ahead: bool = True
) -> Iterator[Row]:
    """The field is chosen from a sample, or from the first row if it may not read `ahead`."""
    if options.field and EACH in options.field:
        *lists, _ = (part.strip(".") for part in options.field.split(EACH))
        values = ((line, row, "") for line, value, _ in values for row in _each(value, lists))
        options = replace(options, field=options.field.replace(EACH, ""))
    flat = ((n, value, {} if value is BROKEN else flatten(value), raw) for n, value, raw in values)
    first = flat if ahead else islice(flat, 1)
    sample = take_sample(first, lambda row: sum(map(len, row[2].values())))
    whole = [(value, fields) for _, value, fields, _ in sample if value is not BROKEN]
    if options.skip_bad and any(isinstance(value, dict) for value, _ in whole):
        whole = [(value, fields) for value, fields in whole if isinstance(value, dict)]
    paths = _choose_paths((fields for _, fields in whole), options, label) if whole else [""]
    names = {name: () for _, fields in whole for name in fields}
    others = [choose_field(names, name, label) for name in options.others] if whole else []
    if whole and paths[0] not in _TURNS and (split := _joined_at(whole[0][0], paths[0])):
        options.note(f"Each list's texts were joined. For a row each, give --field '{split}'.")
    for line, value, fields, raw in chain(sample, flat):
        try:
            text = None if value is BROKEN else _text_at(fields, paths, label, line)
        except InputError:
            if not options.skip_bad:
                raise
            text = None
        found = tuple(_value_at(value, fields, name) for name in others)
        yield Row(text or "", line, raw, found, is_bad=text is None)


def _each(value: Any, lists: Sequence[str]) -> Iterator[Any]:
    """`value` once for each item of the list at the first path, with that item in its place."""
    if not lists or value is BROKEN:
        yield value
    elif not lists[0]:
        for item in value if isinstance(value, list) else [value]:
            yield from _each(item, lists[1:])
    else:
        key, _, rest = lists[0].partition(".")
        if isinstance(value, dict) and value.get(key):
            yield from (value | {key: inner} for inner in _each(value[key], [rest, *lists[1:]]))
        else:
            yield value


def _joined_at(value: Any, path: str) -> str | None:
    """`path` with its lists marked, if it leads through one of several items."""
    parts, is_joined = [], False
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
        parts.append(key + EACH * isinstance(value, list))
        if isinstance(value, list):
            value, is_joined = next(iter(value), None), is_joined or len(value) > 1
    return ".".join(parts) if is_joined else None


def _value_at(value: object, fields: Fields, name: str) -> Any:
    """A whole number stays one."""
    own = value.get(name) if isinstance(value, dict) else None
    return own if isinstance(own, int) else fields.get(name)


def flatten(value: object) -> Fields:
    """The texts in a row that may nest. What a list holds under one path is joined as lines."""
    found: dict[str, list[str]] = {}
    _collect(value, "", found)
    return {path: "\n".join(texts) for path, texts in found.items()}


def _collect(value: object, path: str, found: dict[str, list[str]]) -> None:
    if isinstance(value, dict):
        for key, child in value.items():
            _collect(child, f"{path}.{key}" if path else key, found)
    elif isinstance(value, list):
        for child in value:
            # A chat's turn is either a text, or a list of parts.
            if path.endswith("content") and isinstance(child, dict) and "text" in child:
                _collect(child["text"], path, found)
            _collect(child, path, found)
    else:
        found.setdefault(path, []).append("" if value is None else str(value))


def _choose_paths(sample: Iterable[Fields], options: RowOptions, label: str) -> list[str]:
    """The text's path in flattened rows, then that of a chat's answer if it is stored apart.

    The path of a bare string is empty.
    """
    columns: dict[str, list[str]] = {}
    for name, text in chain.from_iterable(fields.items() for fields in sample):
        columns.setdefault(name, []).append(text)
    if list(columns) == [""]:
        return [""]
    paths = [choose_field(columns, options.field, label)]
    if options.field is None:
        if paths[0] in _TURNS and options.edition > 1:
            paths += [name for name in _ANSWERS if _mean_words(columns.get(name, ())) >= 1.5][:1]
        options.note(f"The text was taken from the field {', then '.join(map(repr, paths))}.")
    return paths


def _text_at(fields: Fields, paths: Sequence[str], label: str, line: int) -> str:
    """The text at the `paths` that `_choose_paths` gave. Empty if the row lacks them."""
    path, *answers = paths
    text = fields.get(path)
    if text is None:
        if fields.get("") or (not path and any(fields)):
            raise InputError(
                f"{label}, line {line}: the rows mix objects and bare values. Make them all alike."
            )
        text = next((fields[key] for key in fields if plain_name(key) == plain_name(path)), "")
    for answer in (fields.get(name, "") for name in answers):
        # Some sets repeat the turns in the answer, or the answer in the turns.
        if not text.endswith(answer):
            text = answer if answer.startswith(text) else f"{text}\n{answer}"
    return text
