"""The Python API. Each function returns what the command of its name prints with `--json`.

What needs torch is imported by the function that needs it, so that `status` is quick.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

from cas.data.in_memory import texts as texts
from cas.errors import InputError
from cas.progress import Bar
from cas.records.studies import Study
from cas.records.trials import Trial
from cas.run import manage
from cas.schemas.base import flattened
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
from cas.store.studies import Studies, open_studies

if TYPE_CHECKING:
    from cas.inference.model import Model

Name = str | os.PathLike[str]
Result = dict[str, Any]
Callbacks = Iterable[Callable[..., object]] | None


class _Watcher(Bar):
    """Also calls Optuna's callbacks, once for each trial that finishes in this run."""

    def __init__(self, studies: Studies, progress: bool | None, callbacks: Callbacks) -> None:
        listed = list(callbacks) if isinstance(callbacks, Iterable) else callbacks or []
        if not (isinstance(listed, list) and all(map(callable, listed))):
            raise InputError("callbacks: give a list of functions of an Optuna study and trial.")
        self._studies, self._callbacks = studies, listed
        super().__init__(progress)

    def studying(self, study: Study) -> None:
        self._study = study
        self._told = {each.number for each in self._ended(self._studies.trials(study))}

    def _ended(self, trials: Sequence[Trial]) -> list[Trial]:
        return [t for t in trials if t.finished and not self._study.settings.awaits_measure(t)]

    def trials(self, trials: Sequence[Trial], spent_seconds: float, total_seconds: float) -> None:
        from cas.store.optuna_record import OptunaRecord

        super().trials(trials, spent_seconds, total_seconds)
        for trial in self._ended(trials) if self._callbacks else ():
            if trial.number not in self._told:
                self._told.add(trial.number)
                with closing(OptunaRecord(self._studies.database, self._study.name)) as record:
                    self.asks_to_stop |= record.call(self._callbacks, trial)


@flattened("base", "budget")
def search(
    request: StudyRequest,
    dry_run: bool = False,
    storage: str | None = None,
    progress: bool | None = None,
    callbacks: Callbacks = None,
) -> Result:
    """Search, and return the study, with `seeds` their comparison, or with `dry_run` the plan."""
    from cas.run import study as run

    if dry_run:
        with closing(Bar(progress)) as bar:
            return run.dry_run(request, storage, bar).plain()
    with open_studies(storage) as studies, closing(_Watcher(studies, progress, callbacks)) as own:
        names = list(run.start_seeds(request, studies, own))
        return (studies.compare(names) if request.seeds else studies.view(names[0])).plain()


@flattened("base", "budget", "out")
def train(
    request: TrainRequest,
    storage: str | None = None,
    progress: bool | None = None,
    callbacks: Callbacks = None,
) -> Result:
    """Train one architecture into the folder `out`. Each coordinate is a keyword."""
    from cas.run import study as run

    with open_studies(storage) as studies, closing(_Watcher(studies, progress, callbacks)) as own:
        study = run.start(manage.training_request(studies, request), studies, own)
    return run.trained(study, request.out).plain()


@flattened("study")
def resume(
    study: str,
    request: ResumeRequest,
    select: "Callable[[Model], float] | None" = None,
    storage: str | None = None,
    progress: bool | None = None,
    callbacks: Callbacks = None,
) -> Result:
    """Go on with a study, and return it. One that selects by a function needs that again."""
    from cas.run import study as run

    with open_studies(storage) as studies, closing(_Watcher(studies, progress, callbacks)) as own:
        run.resume(_name(study), request, studies, own, select=select)
        return studies.view(study).plain()


def status(study: str | None = None, *, storage: str | None = None) -> Any:
    """One study with its trials, or a list of all the studies, newest first."""
    with open_studies(storage) as studies:
        if study is not None:
            return studies.view(_name(study)).plain()
        return [StudySummary.of(each).plain() for each in studies.all()]


def compare(*studies: str, storage: str | None = None) -> Result:
    """Studies side by side, each against the first. A name may stand for its seeds."""
    with open_studies(storage) as opened:
        return opened.compare(map(_name, studies)).plain()


@flattened("model", "data")
def evaluate(
    model: "Name | Model", request: EvaluationRequest, progress: bool | None = None
) -> Result:
    """A model's perplexity on a corpus or a file. `model` may be what `load` returned."""
    from cas.inference.evaluation import evaluate_model
    from cas.inference.model import Model

    given = model._loaded if isinstance(model, Model) else _name(model)
    with closing(Bar(progress)) as bar:
        return evaluate_model(given, request, bar).plain()


@flattened("study", "out")
def export(study: Name, out: Name, options: ExportOptions, storage: str | None = None) -> Result:
    """Write a study's best model so far, or an exported one, into the new or empty folder `out`."""
    from cas.exporting.writing import export_model

    request = ExportRequest.of(model=_name(study), out=out, **dict(options))
    return export_model(request, storage).plain()


@flattened("model")
def load(model: Name, options: Scoring, keep_whitespace: bool = False) -> "Model":
    """Open an exported folder, a study's best model so far, or an untuned base."""
    from cas.inference.model import Model
    from cas.inference.opening import open_model

    return Model(open_model(_name(model), keep_whitespace=keep_whitespace, **dict(options)))


def _name(given: object) -> str:
    if not isinstance(given, str | os.PathLike):
        hint = ' Of what `search` returns, give its "study".' * isinstance(given, dict)
        raise InputError(f"Give a name or a path, not this {type(given).__name__}.{hint}")
    return os.fspath(given)
