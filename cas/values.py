"""Frozen dataclasses to JSON and back, with types checked and unknown keys rejected."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, TypeVar, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from cas.errors import InputError

T = TypeVar("T")


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    # pydantic takes no settings for a bare dataclass, but passes them down from a container.
    return TypeAdapter(tuple[kind], config=ConfigDict(extra="forbid"))  # type: ignore[valid-type]


def to_json(value: object) -> Any:
    """`value` as dicts, lists, strings and numbers."""
    kind: type = type(value)
    return _adapter(kind).dump_python((value,), mode="json", by_alias=True)[0]


def from_json(kind: type[T], data: object, source: str) -> T:
    """`data` as a `kind`, or an error that names `source` and the first key at fault."""
    try:
        return _adapter(kind).validate_python((data,))[0]  # type: ignore[arg-type]
    except ValidationError as error:
        first = error.errors()[0]
        keys = first["loc"][1:]
        raise InputError(f"{source}: {explain(first, keys, _keys_of(kind, keys[:-1]))}") from None


def _keys_of(kind: Any, path: Sequence[object]) -> list[str]:
    """Of the dataclass that `path` leads to, if it leads to one."""
    for key in path:
        kind = get_type_hints(kind).get(str(key)) if is_dataclass(kind) else None
    return [each.name for each in fields(kind)] if is_dataclass(kind) else []


def explain(error: Mapping[str, Any], keys: Sequence[object], known: Sequence[str] = ()) -> str:
    """One of pydantic's errors, at `keys`, as a sentence that does not repeat the input."""
    unknown = error["type"] in ("unexpected_keyword_argument", "extra_forbidden")
    remedy = f"use {', '.join(sorted(known))}" if known else "check its spelling"
    cause = f"no such key; {remedy}" if unknown else error["msg"]
    parts = ".".join(map(str, keys))[:100], cause.removeprefix("Value error, ").rstrip(".")
    return ": ".join(filter(None, parts)) + "."


def check_format(found: object, known: int, source: str) -> None:
    """Refuse a stored format that this version of CAS cannot read."""
    if not isinstance(found, int) or isinstance(found, bool) or found < 1:
        raise InputError(f"{source} has no valid format version, so CAS did not write it.")
    if found > known:
        raise InputError(
            f"{source} is in format {found}, and this CAS reads up to format {known}. "
            "Upgrade CAS to open it."
        )
