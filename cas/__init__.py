"""Coordinate architecture search for left-to-right language models.

Each function does what the command of its name does, and returns what that prints with `--json`.
Importing this package is quick: each function imports what it needs when it is called.
"""

import json
import os
from collections.abc import Iterable, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from cas.errors import CasError, InputError

if TYPE_CHECKING:
    from cas.data.text import Unit
    from cas.inference.model import Model
    from cas_spaces.coordinates.precision import Precision
    from cas_spaces.coordinates.target import Format

__all__ = [
    "CasError",
    "InputError",
    "compare",
    "evaluate",
    "export",
    "load",
    "resume",
    "search",
    "status",
    "texts",
    "train",
]

# Imported later, the package of this name would take the place of the function below.
import_module("cas.exporting")

_Path = str | os.PathLike[str]
_Paths = _Path | Sequence[_Path]


def search(
    base: _Paths = "auto",
    budget: str = "",
    *,
    data: _Paths = "ptb",
    field: str | None = None,
    unit: "Unit | None" = None,
    encoding: str | None = None,
    header: bool | None = None,
    read_as: Literal["text", "kaldi"] | None = None,
    keep_whitespace: bool = False,
    old_data: _Paths = (),
    study: str | None = None,
    strategy: str = "coordinate",
    space: _Path | None = None,
    blend: Literal["auto", "none"] = "auto",
    public_text: bool = False,
    max_latency: str | None = None,
    max_size: str | None = None,
    target: "Format" = "cas",
    workers: int | None = None,
    device: str = "auto",
    seed: int = 0,
    seeds: Sequence[int] | None = None,
    steps: int | None = None,
    ray_address: str | None = None,
    dry_run: bool = False,
    storage: str | None = None,
) -> dict[str, Any]:
    """Search, and return the study, with `seeds` their comparison, or with `dry_run` a plan."""
    given = locals() | {"base": ",".join(_strings(base)), "data": _strings(data)}
    given["old_data"] = _strings(old_data)
    from cas.progress import Observer
    from cas.run import study as run
    from cas.schemas.plans import Plan
    from cas.schemas.requests import StudyRequest
    from cas.store.studies import open_studies

    request = StudyRequest.among(given | {"space": space and os.fspath(space)})
    if dry_run:
        return Plan.of(run.dry_run(request, storage, Observer())).plain()
    with open_studies(storage) as studies:
        if request.seeds:
            return studies.compare(list(run.start_seeds(request, studies, Observer()))).plain()
        return studies.view(run.start(request, studies, Observer()).name).plain()


def train(
    base: _Path | None = None,
    budget: str = "",
    out: _Path = "",
    *,
    like: str | None = None,
    data: _Paths = "ptb",
    field: str | None = None,
    unit: "Unit | None" = None,
    encoding: str | None = None,
    header: bool | None = None,
    read_as: Literal["text", "kaldi"] | None = None,
    keep_whitespace: bool = False,
    old_data: _Paths = (),
    study: str | None = None,
    blend: Literal["auto", "none"] = "auto",
    public_text: bool = False,
    workers: int | None = None,
    ray_address: str | None = None,
    device: str = "auto",
    seed: int = 0,
    steps: int | None = None,
    storage: str | None = None,
    **coordinates: Any,
) -> dict[str, Any]:
    """Train one architecture into the folder `out`. `coordinates` are as `freeze="0-8"`."""
    given = locals() | {"base": base and os.fspath(base), "data": _strings(data)}
    given["old_data"] = _strings(old_data)
    from cas.progress import Observer
    from cas.run import manage
    from cas.run import study as run
    from cas.store.studies import open_studies

    if not out:
        raise InputError("Say where the model goes: give `out`, a new or empty folder.")
    with open_studies(storage) as studies:
        request = manage.training_request(studies, like, coordinates, given)
        return run.trained(run.start(request, studies, Observer()), Path(out)).plain()


def resume(
    study: str,
    *,
    add_budget: str | None = None,
    data: _Paths = (),
    workers: int | None = None,
    device: str | None = None,
    ray_address: str | None = None,
    storage: str | None = None,
) -> dict[str, Any]:
    """Go on with a study, and return it."""
    given = locals() | {"data": _strings(data)}
    from cas.progress import Observer
    from cas.run import study as run
    from cas.schemas.requests import ResumeRequest
    from cas.store.studies import open_studies

    with open_studies(storage) as studies:
        run.resume(study, ResumeRequest.among(given), studies, Observer())
        return studies.view(study).plain()


def status(study: str | None = None, *, storage: str | None = None) -> Any:
    """One study with its trials, or a list of all the studies, newest first."""
    from cas.schemas.studies import StudySummary
    from cas.store.studies import open_studies

    with open_studies(storage) as studies:
        if study is not None:
            return studies.view(study).plain()
        return [StudySummary.of(each).plain() for each in studies.all()]


def compare(*studies: str, storage: str | None = None) -> dict[str, Any]:
    """Studies side by side, each against the first. A name may stand for its seeds."""
    from cas.store.studies import open_studies

    with open_studies(storage) as opened:
        return opened.compare(studies).plain()


def evaluate(
    model: "_Path | Model",
    data: _Paths = "ptb",
    *,
    field: str | None = None,
    unit: "Unit | None" = None,
    encoding: str | None = None,
    header: bool | None = None,
    read_as: Literal["text", "kaldi"] | None = None,
    keep_whitespace: bool = False,
    split: Literal["valid", "test"] | None = None,
    window: int | None = None,
    stride: int | None = None,
    memory: int | None = None,
    adapt: bool = False,
    precision: "Precision | None" = None,
    device: str = "auto",
    storage: str | None = None,
) -> dict[str, Any]:
    """A model's perplexity on a corpus or a file, as `cas eval` measures it."""
    from cas.data.sources import DataSpec
    from cas.inference.evaluation import evaluate_model
    from cas.inference.model import Model
    from cas.progress import Observer

    return evaluate_model(
        lambda: (
            (
                model if isinstance(model, Model) else load(model, device=device, storage=storage)
            )._loaded
        ),
        DataSpec(
            paths=tuple(_strings(data)),
            field=field,
            unit=unit,
            encoding=encoding,
            header=header,
            read_as=read_as,
            keep_whitespace=keep_whitespace,
        ),
        Observer(),
        split=split,
        window=window,
        stride=stride,
        memory=memory,
        adapt=adapt,
        precision=precision,
    ).plain()


def export(
    study: _Path,
    out: _Path,
    *,
    format: "Format | None" = None,
    precision: "Precision | None" = None,
    blend: Literal["auto", "none"] = "auto",
    trial: int | None = None,
    data: _Paths = (),
    storage: str | None = None,
) -> dict[str, Any]:
    """Write a study's best model so far, or an exported one, into the new or empty folder `out`."""
    given = locals() | {"model": os.fspath(study), "data": _strings(data)}
    from cas.exporting.writing import export_model
    from cas.schemas.requests import ExportRequest

    return export_model(ExportRequest.among(given), storage).plain()


def load(
    model: _Path,
    *,
    keep_whitespace: bool = False,
    precision: "Precision | None" = None,
    device: str = "auto",
    storage: str | None = None,
) -> "Model":
    """Open an exported folder, a study's best model so far, or an untuned base."""
    from cas.inference.model import Model
    from cas.inference.opening import open_model

    return Model(open_model(os.fspath(model), device, storage, keep_whitespace, precision))


def texts(documents: Iterable[str]) -> Path:
    """Strings in memory as something to give as `data`. Each is a document, like a table's row."""
    from cas.caches import entry
    from cas.files import atomic_file, short_hash

    rows = []
    for text in [documents] if isinstance(documents, str) else documents:
        if not isinstance(text, str):
            raise InputError(f"A text must be a string, not {type(text).__name__}: {text!r:.60}.")
        rows.append(json.dumps({"text": text}) + "\n")
    path = entry("given", short_hash(rows)) / "texts.jsonl"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        with atomic_file(path) as scratch, scratch.open("w") as file:
            file.writelines(rows)
    return path


def _strings(paths: _Paths) -> list[str]:
    return [
        os.fspath(each) for each in ([paths] if isinstance(paths, str | os.PathLike) else paths)
    ]
