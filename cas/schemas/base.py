"""What all requests and views have in common."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WithJsonSchema

from cas.errors import InputError
from cas.values import explain

Line = Annotated[str, Field(min_length=1, max_length=1000, pattern=r"^[^\x00-\x1f]*$")]
Number = Annotated[float, WithJsonSchema({"anyOf": [{"type": "number"}, {"type": "null"}]})]
"""One that is not finite is written as null."""


class Body(BaseModel):
    """Making one checks all that can be checked without opening a model or a corpus."""

    model_config = ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True)

    @classmethod
    def of(cls, **values: Any) -> Self:
        """For a caller in this process, who gets an `InputError`."""
        try:
            return cls.model_validate(values, strict=False)
        except ValidationError as error:
            first = error.errors()[0]
            refusal = InputError(explain(first, first["loc"][:1]))
            refusal.key = key_at_fault(first, first["loc"])
            raise refusal from None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """From those of a function's arguments that it has a field for."""
        return cls.of(**{name: arguments[name] for name in cls.model_fields if name in arguments})


def key_at_fault(error: Mapping[str, Any], keys: Sequence[object]) -> str | None:
    """Of one of pydantic's errors."""
    return getattr(error.get("ctx", {}).get("error"), "key", str(keys[0]) if keys else None)


class View(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, from_attributes=True)

    def plain(self) -> dict[str, Any]:
        """What `--json` prints, and Python returns. A finished trial never changes in it."""
        changing = {"__all__": {"command"}}
        return json.loads(self.model_dump_json(exclude={"trials": changing, "waiting": changing}))


def shared_fields(view: type[View], record: object) -> dict[str, Any]:
    """Those of the view's fields that the record has, under the same name."""
    return {name: getattr(record, name) for name in view.model_fields if hasattr(record, name)}
