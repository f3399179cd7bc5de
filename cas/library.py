"""The Python API. Each function returns what the command of its name prints with `--json`.

What needs torch is imported by the function that needs it, so that `status` is quick.
"""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cas.caches import entry
from cas.errors import InputError
from cas.files import atomic_file, short_hash
from cas.progress import Observer
from cas.run import manage
from cas.schemas.base import flattened
from cas.schemas.plans import Plan
from cas.schemas.requests import (
    EvaluationRequest,
    ExportOptions,
    ExportRequest,
    ResumeRequest,
    Scoring,
    StudyRequest,
    TrainRequest,
)
from cas.schemas.studies import StudySummary
from cas.store.studies import open_studies

if TYPE_CHECKING:
    from cas.inference.model import Model

Name = str | os.PathLike[str]
Result = dict[str, Any]


@flattened("base", "budget")
def search(request: StudyRequest, dry_run: bool = False, storage: str | None = None) -> Result:
    """Search, and return the study, with `seeds` their comparison, or with `dry_run` the plan."""
    from cas.run import study as run

    if dry_run:
        return Plan.of(run.dry_run(request, storage, Observer())).plain()
    with open_studies(storage) as studies:
        names = list(run.start_seeds(request, studies, Observer()))
        return (studies.compare(names) if request.seeds else studies.view(names[0])).plain()


@flattened("base", "budget", "out")
def train(request: TrainRequest, storage: str | None = None) -> Result:
    """Train one architecture into the folder `out`. Each coordinate is a keyword."""
    from cas.run import study as run

    with open_studies(storage) as studies:
        study = run.start(manage.training_request(studies, request), studies, Observer())
    return run.trained(study, request.out).plain()


@flattened("study")
def resume(study: str, request: ResumeRequest, storage: str | None = None) -> Result:
    """Go on with a study, and return it."""
    from cas.run import study as run

    with open_studies(storage) as studies:
        run.resume(study, request, studies, Observer())
        return studies.view(study).plain()


def status(study: str | None = None, *, storage: str | None = None) -> Any:
    """One study with its trials, or a list of all the studies, newest first."""
    with open_studies(storage) as studies:
        if study is not None:
            return studies.view(study).plain()
        return [StudySummary.of(each).plain() for each in studies.all()]


def compare(*studies: str, storage: str | None = None) -> Result:
    """Studies side by side, each against the first. A name may stand for its seeds."""
    with open_studies(storage) as opened:
        return opened.compare(studies).plain()


@flattened("model", "data")
def evaluate(model: "Name | Model", request: EvaluationRequest) -> Result:
    """A model's perplexity on a corpus or a file. `model` may be what `load` returned."""
    from cas.inference.evaluation import evaluate_model

    given = os.fspath(model) if isinstance(model, str | os.PathLike) else model._loaded
    return evaluate_model(given, request, Observer()).plain()


@flattened("study", "out")
def export(study: Name, out: Name, options: ExportOptions, storage: str | None = None) -> Result:
    """Write a study's best model so far, or an exported one, into the new or empty folder `out`."""
    from cas.exporting.writing import export_model

    return export_model(ExportRequest.of(model=study, out=out, **dict(options)), storage).plain()


@flattened("model")
def load(model: Name, options: Scoring, keep_whitespace: bool = False) -> "Model":
    """Open an exported folder, a study's best model so far, or an untuned base."""
    from cas.inference.model import Model
    from cas.inference.opening import open_model

    return Model(open_model(os.fspath(model), keep_whitespace=keep_whitespace, **dict(options)))


def texts(documents: Iterable[str]) -> Path:
    """Strings in memory as something to give as `data`. Each is a document, like a table's row."""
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
