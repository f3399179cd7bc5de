"""Each trial's parameters, curve and value in Optuna's tables, for its dashboard and analyses.

Optuna commits apart from our tables, so ours are written first and `record` is safe to repeat:
a resumed study records all its trials again, which fills in whatever a crash left out.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict

import optuna
import sqlalchemy as sa
from optuna import distributions
from optuna.trial import TrialState

from cas.controller.planning.limits import limited
from cas.errors import InputError
from cas.records.metrics import ServingCost
from cas.records.studies import Best
from cas.records.trials import Trial
from cas.schemas.models import Best as BestView
from cas.store.database import SCHEMA_LOCK, Database
from cas_spaces.architecture import parameters
from cas_spaces.coordinates.interface import Range

_STATES = {
    "waiting": TrialState.WAITING,
    "running": TrialState.RUNNING,
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.FAIL,
}


class OptunaRecord:
    def __init__(self, database: Database, name: str) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        url = database.url_with_password
        with database.locks.waiting_for(SCHEMA_LOCK):
            _check_version_table(database)
            self._storage = optuna.storages.RDBStorage(url, engine_kwargs=database.engine_options)
        self._name = name

    def exists(self) -> bool:
        return self._name in optuna.get_all_study_names(self._storage)

    def open(self, bases: Sequence[str], limits: ServingCost = ServingCost()) -> None:
        """Each limited quantity is a further objective, after perplexity."""
        self._bases, self._limits = tuple(dict.fromkeys(bases)), limits
        names = ["word_perplexity", *self._limited(limits)]
        self._study = optuna.create_study(
            storage=self._storage,
            study_name=self._name,
            directions=["minimize"] * len(names),
            load_if_exists=True,
        )
        self._study.set_user_attr("objectives", names)
        self._id = self._storage.get_study_id_from_name(self._name)
        stored = self._study.get_trials(deepcopy=False)
        self._finished = {trial.number for trial in stored if trial.state.is_finished()}

    def record(self, trial: Trial, serving: ServingCost = ServingCost()) -> None:
        """Trials must first be recorded in order of number."""
        if trial.number in self._finished:
            return
        storage = self._storage
        try:
            trial_id = storage.get_trial_id_from_study_id_trial_number(self._id, trial.number)
        except KeyError:
            trial_id = storage.create_new_trial(self._id, self._template(trial))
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
                values = [trial.word_perplexity, *self._limited(serving).values()]
        storage.set_trial_state_values(trial_id, new, values)

    def _limited(self, serving: ServingCost) -> dict[str, float]:
        costs = asdict(limited(serving, self._limits))
        return {name: value for name, value in costs.items() if value is not None}

    def record_best(self, best: Best) -> None:
        self._study.set_user_attr("best", BestView.of(best).plain())

    def delete(self) -> None:
        with suppress(KeyError):
            optuna.delete_study(study_name=self._name, storage=self._storage)

    def close(self) -> None:
        self._storage.remove_session()
        self._storage.engine.dispose()

    def _template(self, trial: Trial) -> optuna.trial.FrozenTrial:
        found = {"base": (trial.architecture.base, self._bases)} | parameters(trial.architecture)
        return optuna.trial.create_trial(
            state=TrialState.WAITING,
            params={name: value for name, (value, _) in found.items()},
            distributions={name: _distribution(domain) for name, (_, domain) in found.items()},
            user_attrs={"move": trial.proposal.move},
        )


def _distribution(domain: Range | tuple[str, ...]) -> distributions.BaseDistribution:
    if not isinstance(domain, Range):
        return distributions.CategoricalDistribution(domain)
    low, high, log = domain
    if isinstance(low, int) and isinstance(high, int):
        return distributions.IntDistribution(low, high, log)
    return distributions.FloatDistribution(low, high, log)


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
