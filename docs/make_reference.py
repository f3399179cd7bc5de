"""Writes reference.md and cas/__init__.pyi from the code: `python docs/make_reference.py`."""

import dataclasses
import inspect
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel
from typer.models import ArgumentInfo

import cas
from cas.cli.main import app
from cas.inference.model import Model
from cas.schemas import comparisons, models, plans, results, studies
from cas.schemas.base import View

PAGE = Path(__file__).with_name("reference.md")
STUB = PAGE.parents[1] / "cas" / "__init__.pyi"
_STUB_OPENING = """\
# For editors and type checkers. `python docs/make_reference.py` writes it, so do not edit it.
# fmt: off
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

from cas.errors import CasError as CasError
from cas.errors import InputError as InputError
from cas.inference.model import Model
from cas.library import Callbacks, Name
"""
_TAKEN_AS = {
    **dict.fromkeys(("data", "old_data", "tune_on"), "Name | Iterable[Any] | None"),
    **dict.fromkeys(("teacher", "tune_refs"), "Name | None"),
    "base": "Name | Iterable[Name] | None",
    "space": "Name | dict[str, Any] | None",
    "callbacks": "Callbacks",
}
"""Keywords that take more in Python than their fields hold."""
_OPENING = """# Reference

`python docs/make_reference.py` writes this page from the code, so do not edit it.
[Conventions](commands.md) has the exit codes, the environment variables and the rules for names and
outputs."""
_PYTHON = """## Python

A function takes its command's flags as keywords, with underscores, and returns what that prints
with `--json`. A path may be a `Path`, and a repeatable flag a list. An argument shown as `...` is
required. See [Python](python.md) for examples."""
_READING = "Reading files"
_PRINTED: dict[str, list[type[View]]] = {
    "`search`, `resume`, `status STUDY`": [studies.Study],
    "`status`, as a list; `stop`": [studies.StudySummary],
    "`search --dry-run`": [plans.Plan],
    "`compare`, `search --seeds`": [comparisons.Comparison],
    "`train`": [studies.Trained],
    "`export` of a study, or of a folder": [models.Exported, models.Converted],
    "`export --format arpa`": [models.ArpaExport],
    "`eval`": [models.Evaluation],
    "`score`, on each line": [results.Score],
    "`predict`, as a list": [results.Prediction],
    "`complete`, as a list": [results.Completion],
    "`filter`": [results.Filtered],
    "`rescore`": [results.RescoreSummary],
}
_JSON_TYPES = {
    **{str: "text", Path: "path", int: "integer", float: "number"},
    **{bool: "boolean", NoneType: "null"},
}


def table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [titles, ["---"] * len(titles), *rows]
    cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def link(kind: type) -> str:
    return f"[{kind.__name__}](#{kind.__name__.lower()})"


def described(kind: Any, met: list[type]) -> str:
    """A type in JSON's words. The records that it names are added to `met`."""
    origin, parts = get_origin(kind), [each for each in get_args(kind) if each is not ...]
    if origin is Annotated:
        return described(parts[0], met)
    if origin is Literal:
        return ", ".join(f"`{each}`" for each in parts)
    if origin in (Union, UnionType):
        return " or ".join(described(each, met) for each in parts)
    if origin:
        return f"{'object' if origin is dict else 'list'} of {described(parts[-1], met)}"
    if kind in _JSON_TYPES:
        return _JSON_TYPES[kind]
    if issubclass(kind, tuple):
        return f"[{', '.join(kind._fields)}]"
    met += [kind] * (kind not in met)
    return link(kind)


def flag_row(parameter: inspect.Parameter) -> list[str]:
    kind, info = get_args(parameter.annotation)
    default, name = parameter.default, parameter.name.replace("_", "-")
    if isinstance(info, ArgumentInfo):
        return [f"`{info.metavar}`", "", "", info.help or ""]
    flag = "`--json`" if name == "as-json" else f"`--{name}`"
    flag += f", `--no-{name}`" * (kind == bool | None)
    value = described(kind, []).removesuffix(" or null").replace("boolean", "")
    shown = "" if default is None or default is False else f"`{default}`"
    meaning = (info.help or "").replace("<", "&lt;")
    return [flag, value, "required" if default is parameter.empty else shown, meaning]


def commands() -> Iterator[str]:
    titles, shared = ("Flag", "Value", "Default", "Meaning"), {}
    yield "## Commands"
    for command in app.registered_commands:
        assert command.callback
        _, *parameters = inspect.signature(command.callback).parameters.values()
        reading = [p for p in parameters if get_args(p.annotation)[1].rich_help_panel == _READING]
        reading = reading if len(reading) > 2 else []
        shared |= {each.name: each for each in reading}
        own = [each for each in parameters if each not in reading]
        own.sort(key=lambda each: not isinstance(get_args(each.annotation)[1], ArgumentInfo))
        more = " It also takes the flags for [reading files](#reading-files)." * bool(reading)
        yield f"### cas {command.name}\n\n{command.callback.__doc__}{more}"
        yield table(titles, [flag_row(each) for each in own])
    yield f"### {_READING}"
    yield table(titles, [flag_row(each) for each in shared.values()])


def functions() -> Iterator[str]:
    yield _PYTHON
    public = {f"cas.{name}": getattr(cas, name) for name in cas.__all__ if name.islower()}
    public |= {f"model.{name}": each for name, each in vars(Model).items() if name[0] != "_"}
    rows = []
    for name, function in public.items():
        given = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
        bare = inspect.Signature([each.replace(annotation=each.empty) for each in given])
        rows.append([f"`{name}{bare}`".replace("Ellipsis", "..."), function.__doc__])
    yield table(("Call", "Does"), rows)


def spelt(kind: Any) -> str:
    """A type as Python writes it, widened to what a keyword converts to it."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return spelt(parts[0])
    if origin in (Union, UnionType):
        return " | ".join(map(spelt, parts))
    if origin is list:
        return f"str | Iterable[{spelt(parts[0])}]"
    if kind in (Path, os.PathLike[str]):
        return "Name"
    return re.sub(r"(\w+\.)+", "", inspect.formatannotation(kind)).replace("NoneType", "None")


def declared(name: str) -> str:
    function, words = getattr(cas, name), []
    signature = inspect.signature(function)
    for each in signature.parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(word[0] == "*" for word in words):
            words.append("*")
        kind = _TAKEN_AS.get(each.name) or spelt(each.annotation).strip("'")
        default = "" if each.default is each.empty else f" = {each.default!r}"
        star = "*" * (each.kind is each.VAR_POSITIONAL)
        words.append(f"{star}{each.name}: {kind}{default}".replace("Ellipsis", "..."))
    lines = [f"def {name}(", "   "]
    for word in words:
        lines += ["   "] * (len(lines[-1]) + len(word) > 98)
        lines[-1] += f" {word},"
    returned = inspect.formatannotation(inspect.unwrap(function).__annotations__["return"])
    returned = re.sub(r"(\w+\.)+|'", "", returned)
    return "\n".join([*lines, f") -> {returned}:", f'    """{function.__doc__}"""', ""])


def stub() -> str:
    return "\n".join([_STUB_OPENING, *(declared(name) for name in cas.__all__ if name.islower())])


def records() -> Iterator[str]:
    yield "## Results\n\nThe keys of `--json`, of what Python returns, and of REST's answers."
    rows = [[printer, ", ".join(map(link, kinds))] for printer, kinds in _PRINTED.items()]
    yield table(("Command", "Prints"), rows)
    met: list[type] = [kind for kinds in _PRINTED.values() for kind in kinds]
    for kind in met:  # It grows as it is read.
        yield f"### {kind.__name__}"
        if issubclass(kind, BaseModel):
            parents = [each for each in kind.__bases__ if each is not View]
            own = {name: kind.model_fields[name] for name in inspect.get_annotations(kind)}
            keys = {name: (each.annotation, each.description or "") for name, each in own.items()}
            inherited = " and ".join(described(each, met) for each in parents)
            opening = [kind.__doc__, parents and f"It also has the keys of {inherited}."]
            yield " ".join(" ".join(filter(None, opening)).split())
        else:
            hints = get_type_hints(kind)
            keys = {each.name: (hints[each.name], "") for each in dataclasses.fields(kind)}
        rows = [[f"`{key}`", described(own, met), meaning] for key, (own, meaning) in keys.items()]
        yield table(("Key", "Value", "Meaning"), rows)


def reference() -> str:
    parts = (_OPENING, *commands(), *functions(), *records())
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
    STUB.write_text(stub(), encoding="utf-8")
