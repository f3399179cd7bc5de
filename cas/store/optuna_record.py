"""Each trial's parameters, curve and value in Optuna's tables, for its dashboard and analyses.

Optuna commits apart from our tables, so ours are written first and `record` is safe to repeat:
a resumed study records all its trials again, which fills in whatever a crash left out.

A parameter is whatever differs between the trials so far, as a choice among the values that were
tried. Optuna's importances would otherwise credit a constant, or a number with gaps in its range.
"""

import re
import warnings
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import optuna
import sqlalchemy as sa
from optuna.distributions import CategoricalDistribution, distribution_to_json
from optuna.trial import TrialState

from cas.controller.planning.limits import limited
from cas.errors import InputError
from cas.records.metrics import ServingCost
from cas.records.studies import Best
from cas.records.trials import Trial
from cas.schemas.models import Best as BestView
from cas.store.database import SCHEMA_LOCK, Database
from cas_spaces.architecture import parameters

Parameters = dict[str, Any]

_STATES = {
    "waiting": TrialState.WAITING,
    "running": TrialState.RUNNING,
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.FAIL,
}
_COLUMNS = "trial_id", "param_name", "param_value", "distribution_json"
_PARAMETERS = sa.table("trial_params", *map(sa.column, _COLUMNS))
"""Optuna's own table. Its API cannot give a finished trial a parameter that varies only later."""


class _Stoppable(optuna.Study):
    """Optuna's own `stop` works only within its `optimize`."""

    is_stopped = False

    def stop(self) -> None:
        self.is_stopped = True


class OptunaRecord:
    def __init__(self, database: Database, name: str) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        url = database.url_with_password
        with database.locks.waiting_for(SCHEMA_LOCK):
            _check_version_table(database)
            self._storage = optuna.storages.RDBStorage(url, engine_kwargs=database.engine_options)
        self._name, self._engine = name, database.engine
        self._parameters: dict[int, Parameters] = {}
        """All that each trial has, by Optuna's id for it."""
        self._varying: dict[str, CategoricalDistribution] = {}

    def exists(self) -> bool:
        return self._name in optuna.get_all_study_names(self._storage)

    def open(self, limits: ServingCost = ServingCost(), select: str | None = None) -> None:
        """The user's measure and each limited quantity are further objectives, after perplexity."""
        self._limits, self._selects = limits, select is not None
        names = ["word_perplexity", *filter(None, [select]), *self._limited(limits)]
        self._study = optuna.create_study(
            storage=self._storage,
            study_name=self._name,
            directions=["minimize"] * len(names),
            load_if_exists=True,
        )
        self._study.set_user_attr("objectives", names)
        if names[1:]:  # A lone value keeps its usual name in Optuna's tables and plots.
            with warnings.catch_warnings(action="ignore"):
                self._study.set_metric_names(names)
        self._id = self._storage.get_study_id_from_name(self._name)

    def record(self, trial: Trial, serving: ServingCost = ServingCost()) -> None:
        """Trials must first be recorded in order of number."""
        storage = self._storage
        try:
            trial_id = storage.get_trial_id_from_study_id_trial_number(self._id, trial.number)
        except KeyError:
            labels = {"move": trial.proposal.move, "stage": trial.proposal.stage}
            template = optuna.trial.create_trial(state=TrialState.WAITING, user_attrs=labels)
            trial_id = storage.create_new_trial(self._id, template)
        if (own := parameters_of(trial)) != self._parameters.get(trial_id):
            self._write_parameters(trial_id, self._parameters | {trial_id: own})
        old, new, values = storage.get_trial(trial_id).state, _STATES[trial.state], None
        if old == new or old.is_finished():
            return
        if old == TrialState.WAITING:
            storage.set_trial_state_values(trial_id, TrialState.RUNNING)
        if new.is_finished():
            for point in trial.progress.curve:
                # Optuna's steps are 32-bit, so they count thousands of tokens.
                step = point.tokens // 1000
                storage.set_trial_intermediate_value(trial_id, step, point.word_perplexity)
            if trial.error:
                storage.set_trial_user_attr(trial_id, "error", trial.error)
            if trial.word_perplexity is not None:
                measure = trial.rank[: self._selects]
                values = [trial.word_perplexity, *measure, *self._limited(serving).values()]
        storage.set_trial_state_values(trial_id, new, values)

    def _limited(self, serving: ServingCost) -> dict[str, float]:
        costs = asdict(limited(serving, self._limits))
        return {name: value for name, value in costs.items() if value is not None}

    def record_best(self, best: Best) -> None:
        self._study.set_user_attr("best", BestView.of(best).plain())

    def call(self, callbacks: Iterable[Callable[..., object]], trial: Trial) -> bool:
        """Returns whether one has stopped the study.

        Their trial has every parameter, since a tracker cannot be told later what came to vary.
        """
        study = _Stoppable(self._name, self._storage)
        stored = study.trials[trial.number]
        stored.params = parameters_of(trial)
        constants = {name: CategoricalDistribution([own]) for name, own in stored.params.items()}
        stored.distributions = constants | stored.distributions
        for callback in callbacks:
            callback(study, stored)
        return study.is_stopped

    def delete(self) -> None:
        with suppress(KeyError):
            optuna.delete_study(study_name=self._name, storage=self._storage)

    def close(self) -> None:
        self._storage.remove_session()
        self._storage.engine.dispose()

    def _write_parameters(self, changed: int, every: dict[int, Parameters]) -> None:
        """Of one trial, or of all if it has changed what varies."""
        varying = _varying(every.values())
        ids = [changed] if varying == self._varying else list(every)
        rows = [
            (each, name, own.to_internal_repr(value), distribution_to_json(own))
            for each in ids
            for name, value in every[each].items()
            if (own := varying.get(name))
        ]
        with self._engine.begin() as connection:
            connection.execute(_PARAMETERS.delete().where(_PARAMETERS.c.trial_id.in_(ids)))
            for row in rows:
                connection.execute(_PARAMETERS.insert().values(row))
        self._parameters, self._varying = every, varying


def parameters_of(trial: Trial) -> Parameters:
    """With its length, or a final run's architecture would get the credit for training longer."""
    proposal, architecture = trial.proposal, trial.architecture
    found = {name: value for name, (value, _) in parameters(architecture).items()}
    length = {"runs": proposal.runs} if proposal.averages else {"steps": proposal.schedule.steps}
    return {"base": architecture.base, "taught": proposal.taught} | found | length


def _varying(trials: Collection[Parameters]) -> dict[str, CategoricalDistribution]:
    """One that only some trials have, such as an RNN's position, varies too."""
    names = dict.fromkeys(name for own in trials for name in own)
    values: dict[str, set[Any]] = {name: {own.get(name) for own in trials} for name in names}
    return {
        name: CategoricalDistribution(sorted(own - {None}))
        for name, own in values.items()
        if len(own) > 1
    }


def _check_version_table(database: Database) -> None:
    """Optuna takes any table of Alembic's usual name for its own, and then asks to be upgraded."""
    with database.engine.connect() as connection:
        if not sa.inspect(connection).has_table("alembic_version"):
            return
        revisions = list(connection.scalars(sa.text("SELECT version_num FROM alembic_version")))
    if not all(re.fullmatch(r"v\d+(\.\d+)+\.[a-z]", revision) for revision in revisions):
        raise InputError(
            f"{database} has another program's alembic_version table, and Optuna needs that name. "
            "Give --storage a database of its own."
        )
