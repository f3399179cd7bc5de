"""What all requests and views have in common."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, WithJsonSchema
from pydantic.fields import FieldInfo

from cas.data.in_memory import as_paths
from cas.errors import InputError, about
from cas.values import explain

T = TypeVar("T")
Line = Annotated[str, Field(min_length=1, max_length=1000, pattern=r"^[^\x00-\x1f]*$")]
Number = Annotated[float, WithJsonSchema({"anyOf": [{"type": "number"}, {"type": "null"}]})]
"""NaN and infinity are written as null."""


def between(lowest: float, highest: float) -> AfterValidator:
    def check(value: float | None) -> float | None:
        if value is not None and not lowest <= value <= highest:
            raise ValueError(f"choose from {lowest:,} to {highest:,}, not {value}")
        return value

    return AfterValidator(check)


class Body(BaseModel):
    """A request. Each field is a flag, a keyword and a REST key, and its docstring is their help.

    Making one checks all that can be checked without opening a model or a corpus.
    """

    model_config = ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True)

    @classmethod
    def of(cls, **values: Any) -> Self:
        """For a caller in this process, who may give paths and tables as objects."""
        given = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in values.items()}
        for key in given.keys() & {"data", "old_data"}:
            with about(key):
                given[key] = as_paths(given[key])
        try:
            return cls.model_validate(given, strict=False)
        except ValidationError as error:
            first = error.errors()[0]
            flag = [f"--{name}".replace("_", "-") for name in first["loc"][:1]]
            own = (each["msg"] for each in error.errors() if each["loc"][:1] == first["loc"][:1])
            causes = ", or ".join(dict.fromkeys(own)).replace("or Input should be", "or")
            message = explain({**first, "msg": causes}, flag)
            if first["type"].endswith("_type") and flag:
                field, kind = cls.model_fields[str(first["loc"][0])], type(first["input"]).__name__
                message = f"{message[:-1]}, not this {kind}. {field.description or ''}".strip()
            refusal = InputError(message)
            refusal.key = key_at_fault(first, first["loc"])
            raise refusal from None

    @classmethod
    def options(cls) -> dict[str, FieldInfo]:
        """The fields that a user may set."""
        return {name: field for name, field in cls.model_fields.items() if not field.exclude}


def key_at_fault(error: Mapping[str, Any], keys: Sequence[object]) -> str | None:
    """The request's key that one of pydantic's errors is about."""
    return getattr(error.get("ctx", {}).get("error"), "key", str(keys[0]) if keys else None)


def requests_of(function: Callable[..., object]) -> dict[str, type[Body]]:
    """The parameters of `function` that are requests, with their types."""
    types = function.__annotations__.items()
    return {name: kind for name, kind in types if isinstance(kind, type(Body)) and name != "return"}


def flattened(*positional: str) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Replace each parameter that is a request with a keyword for each of its fields.

    The names in `positional` may also be given by position. One that is required, but follows an
    optional one, shows `...` as its default.
    """

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        requests, own = requests_of(function), signature(function).parameters
        flat = {n: p.replace(kind=p.KEYWORD_ONLY) for n, p in own.items() if n not in requests}
        for kind in requests.values():
            for name, field in kind.options().items():
                default = Parameter.empty if field.is_required() else field.default
                flat[name] = Parameter(
                    name, Parameter.KEYWORD_ONLY, default=default, annotation=field.annotation
                )
        first = [
            flat.pop(name).replace(kind=Parameter.POSITIONAL_OR_KEYWORD) for name in positional
        ]
        if first and first[0].default is not Parameter.empty:
            first = [p.replace(default=...) if p.default is p.empty else p for p in first]
        accepted = Signature([*first, *flat.values()])

        @wraps(function)
        def call(*arguments: Any, **keywords: Any) -> T:
            try:
                given = accepted.bind(*arguments, **keywords).arguments
            except TypeError as error:
                names = ", ".join(name for name in accepted.parameters if name != "self")
                raise InputError(f"{function.__name__}(): {error}. It takes {names}.") from None
            values = {name: given[name] for name in own if name in given}
            for name, kind in requests.items():
                values[name] = kind.of(**{k: given[k] for k in kind.options() if k in given})
            return function(**values)

        call.__signature__ = accepted  # type: ignore[attr-defined]
        return call

    return decorate


class View(BaseModel):
    """A result."""

    model_config = ConfigDict(use_attribute_docstrings=True, from_attributes=True)

    def plain(self) -> dict[str, Any]:
        """What `--json` prints, and Python returns. A finished trial never changes in it."""
        changing = {"__all__": {"command"}}
        return json.loads(self.model_dump_json(exclude={"trials": changing, "waiting": changing}))


def shared_fields(view: type[BaseModel], record: object) -> dict[str, Any]:
    """Those of the view's fields that the record has, under the same name."""
    return {name: getattr(record, name) for name in view.model_fields if hasattr(record, name)}
