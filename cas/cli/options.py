"""Arguments that several commands share, and the flags that follow from a request's fields."""

from collections.abc import Callable
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

from pydantic.fields import FieldInfo
from typer import Argument, Context, Option

from cas import clock
from cas.data.options import ReadOptions
from cas.errors import InputError
from cas.schemas.base import flattened, requests_of
from cas.schemas.requests import Loading, NewStudy, StudyRequest, TrainRequest

_STARTED = clock.now()
_TYPED_AS = {"data": list[str], "old_data": list[str], "seeds": str, "format": str}
_PLACES = {"budget": -3, "base": -2, "data": -1, "device": 1, "storage": 2, "as_json": 3}
"""In the help, where the other flags come at 0."""

Storage = Annotated[str | None, Option(help=Loading.model_fields["storage"].description)]
AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON value.")]
StudyName = Annotated[str, Argument(metavar="STUDY", help="A study's name.")]
Model = Annotated[str, Argument(metavar="MODEL", help="An exported folder, a study or a base.")]


def seconds_since_start() -> float:
    """Start-up is part of what a budget pays for."""
    return clock.now() - _STARTED


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """`command` for typer, with a flag for each field of each request that it takes."""
    flat = flattened()(command)
    parameters = dict(signature(flat).parameters)
    for kind in requests_of(command).values():
        for name, field in kind.options().items():
            is_coordinate = kind is TrainRequest and name not in kind.model_fields
            typed = NewStudy.model_fields.get(name, field) if kind is StudyRequest else field
            parameters[name] = _flag(parameters[name], typed, is_coordinate)

    def run(context: Context, **given: Any) -> None:
        if context.args:  # A shell's glob gives `--data a.txt b.txt`.
            if not given.get("data"):
                hint = " Files go after --data." * ("data" in given)
                raise InputError(f"Unexpected argument {context.args[0]!r}.{hint}")
            given["data"] += context.args
        flat(**{name: value for name, value in given.items() if value is not None})

    listed = sorted(parameters.values(), key=lambda each: _PLACES.get(each.name, 0))
    listed.insert(0, Parameter("context", Parameter.KEYWORD_ONLY, annotation=Context))
    run.__signature__ = Signature(listed)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in listed}
    run.__doc__ = command.__doc__
    return run


def _flag(parameter: Parameter, field: FieldInfo, is_coordinate: bool) -> Parameter:
    name = parameter.name
    kind: Any = field.annotation
    if name in _TYPED_AS:
        parameter, kind = parameter.replace(default=None), _TYPED_AS[name] | None
    panel = (
        "Coordinates" if is_coordinate else "Reading files" if hasattr(ReadOptions, name) else None
    )
    switch = [f"--{name}".replace("_", "-")] if kind is bool else []  # With no --no- form.
    option = Option(*switch, help=field.description, rich_help_panel=panel)
    return parameter.replace(annotation=Annotated[kind, option])
