"""A running study's trials: kept in memory, and written through to the database."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import sqlalchemy as sa
from optuna.exceptions import StorageInternalError

from cas.controller.budget import Meter
from cas.controller.search.state import best_trial
from cas.errors import CasError, ConflictError
from cas.records.studies import Best, Study
from cas.records.trials import Trial
from cas.store.folder import folder_of
from cas.store.optuna_record import OptunaRecord
from cas.store.studies import Studies

_PATIENCE_SECONDS = 60


def check_optuna(studies: Studies, study: Study) -> None:
    """That its tables open, and that a new study would not write into someone else's."""
    with closing(OptunaRecord(studies.database, study.name)) as record:
        if not study.plan and record.exists():
            raise ConflictError(
                f"The database has an Optuna study {study.name!r}: use another --study."
            )


class TrialLog:
    """Its `study` has the latest plan, settings, best model and warnings."""

    def __init__(self, studies: Studies, study: Study, meter: Meter) -> None:
        self._studies, self.study, self._meter = studies, study, meter
        self._optuna = OptunaRecord(studies.database, study.name)
        self._optuna.open(study.settings.limits, study.settings.select)
        self.folder = folder_of(study)
        self.trials = [
            replace(trial, state="waiting") if trial.state == "running" else trial
            for trial in studies.trials(study)
        ]
        self._write(self.trials)

    def close(self) -> None:
        self._optuna.close()

    @property
    def best_trial(self) -> Trial | None:
        return best_trial(self.trials, self.folder.checkpoints(), any_size=True)

    def put(self, *trials: Trial, stamp: bool = True) -> None:
        """Add trials, or replace those of the same number."""
        spent = self._meter.spent_seconds
        changed = [replace(trial, spent_seconds=spent) if stamp else trial for trial in trials]
        for trial in changed:
            self.trials[trial.number : trial.number + 1] = [trial]
        self._write(changed)

    @property
    def unscored_smaller(self) -> list[Trial]:
        """The front's smaller models that have been trained, and await their evaluation."""
        saved, settings = self.folder.checkpoints(), self.study.settings
        runs = (t for t in self.trials if t.proposal.stage == "front" and t.number in saved)
        return [t for t in runs if not settings.shapes[settings.place_of(t.architecture)].finished]

    def set_smaller(self, model: Best) -> None:
        settings = self.study.settings
        shapes, place = list(settings.shapes), settings.place_of(model.architecture)
        shapes[place] = replace(shapes[place], finished=model)
        self.update(settings=replace(settings, shapes=tuple(shapes)))

    def set_best(self, best: Best) -> None:
        self.update(best=best)
        self._patiently(self._optuna.record_best, best)

    def update(self, **values: Any) -> None:
        """Columns of the study's row."""
        self.study = replace(self.study, **values)
        self._patiently(self._studies.update, self.study, **values)

    def _write(self, changed: Sequence[Trial]) -> None:
        self.study = study = replace(self.study, best=self._best_now())
        spent = self._meter.spent_seconds
        self._patiently(self._studies.save, study, changed, best=study.best, spent_seconds=spent)
        for trial in changed:
            serving = study.settings.serving_of(trial.architecture)
            if study.settings.awaits_measure(trial):  # Optuna takes all its values at once.
                trial = replace(trial, state="running")
            self._patiently(self._optuna.record, trial, serving)

    def _best_now(self) -> Best | None:
        """A finished study's final metrics stand until another trial does better."""
        best, trial = self.study.best, self.best_trial
        if best and trial and best.trial == trial.number and best.is_scored:
            return best
        return self.folder.model_of(trial) if trial else None

    def _patiently(self, write: Callable[..., None], *given: Any, **named: Any) -> None:
        """Outlast a restart of the database server."""
        database, deadline = self._studies.database, time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                return write(*given, **named)
            except (sa.exc.OperationalError, StorageInternalError) as error:
                cause = database.hide_password(str(getattr(error, "orig", error)).splitlines()[0])
                if database.is_sqlite or time.monotonic() > deadline:
                    raise CasError(
                        f"Cannot write to {database}: {cause}. Put that right, then `cas resume`."
                    ) from None
                logging.getLogger("cas").debug("Waiting for the database: %s", cause)
                time.sleep(1)
