"""Reading and writing studies and their trials."""

import math
import os
import re
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import is_dataclass, replace
from difflib import get_close_matches
from typing import Any

import sqlalchemy as sa

from cas.errors import ConflictError, InputError, NotFoundError
from cas.records.studies import MAX_NAME_LENGTH, Start, Study, is_valid_name
from cas.records.trials import Trial
from cas.schemas.comparisons import Comparison
from cas.schemas.studies import Study as StudyView
from cas.store import schema
from cas.store.database import Database
from cas.store.locks import Held
from cas.upgrades import Json, upgrade_study, upgrade_trial
from cas.values import check_format, from_json, to_json
from cas_spaces.architecture import parameters

_MAX_COMPARED = 100
FORMAT = 6
"""Of the JSON in a study's rows. `cas.upgrades` reads the earlier ones."""


class Studies:
    """Anyone may read, and ask a study to stop. All else is for the holder of its lock."""

    def __init__(self, database: Database) -> None:
        self.database, self._engine = database, database.engine

    def names(self) -> list[str]:
        with self._engine.connect() as connection:
            return list(connection.scalars(sa.select(schema.studies.c.name)))

    def all(self) -> list[Study]:
        """Newest first."""
        return [self._checked(study) for study in self._read(sa.true())]

    def find(self, name: str) -> Study | None:
        found = self._read(schema.studies.c.name == name) if is_valid_name(name) else []
        return self._checked(found[0]) if found else None

    def get(self, name: str) -> Study:
        if study := self.find(name):
            return study
        close = get_close_matches(name[:MAX_NAME_LENGTH], self.names(), n=1)
        hint = f"Did you mean {close[0]!r}?" if close else "`cas status` lists those there are."
        raise NotFoundError(f"There is no study named {name[:MAX_NAME_LENGTH]!r}. {hint}")

    def check_name_is_free(self, name: str) -> None:
        """A study that never got its plan gives up its name."""
        if (old := self.find(name)) and (old.plan or old.active):
            raise _name_taken(old)

    def _read(self, condition: sa.ColumnElement[bool]) -> list[Study]:
        query = schema.studies.select().where(condition).order_by(schema.studies.c.id.desc())
        with self._engine.connect() as connection:
            rows = [dict(row) for row in connection.execute(query).mappings()]
        for row in rows:
            check_format(row.pop("format"), FORMAT, f"The study {row['name']!r}")
        return [from_json(Study, upgrade_study(row), f"The study {row['name']!r}") for row in rows]

    def is_driven(self, study: Study) -> bool:
        """A launcher lets go only after the driver has taken its own lock, so it is asked first."""
        return any(map(self.database.locks.is_held, (launch_lock(study.key), study.key)))

    def view(self, name: str) -> StudyView:
        study = self.get(name)
        return StudyView.with_trials(study, self.trials(study))

    def compare(self, names: Iterable[str]) -> Comparison:
        """A name that is no study's own stands for its seeds."""
        found, known = dict[str, Study](), self.names()
        for name in names:
            seeds = [n for n in known if re.fullmatch(rf"{re.escape(name)}-seed\d+", n)]
            own = [name] if name in known or not seeds else sorted(seeds, key=lambda n: (len(n), n))
            found |= {each: self.get(each) for each in own}
        if not 1 <= len(found) <= _MAX_COMPARED:
            raise InputError(f"Name from 1 to {_MAX_COMPARED} studies to compare.")
        trials = {name: self.trials(study) for name, study in found.items()}
        return Comparison.of(list(found.values()), trials)

    def _checked(self, study: Study) -> Study:
        if not study.active or self.is_driven(study):
            return study
        # The driver may have finished and let go since the row was read.
        study = next(iter(self._read(schema.studies.c.id == study.id)), study)
        if study.state == "starting" and study.start:
            error = "Its process was ended before it began."
            return replace(study, state=study.start.after if study.plan else "failed", error=error)
        return replace(study, state="interrupted") if study.active else study

    @contextmanager
    def driving(self, key: str) -> Iterator[Held]:
        """Hold a study's lock, which only one process can."""
        if (held := self.database.locks.take(key)) is None:
            raise being_run(self._read(schema.studies.c.key == key)[0])
        try:
            yield held
        finally:
            held.release()

    def create(self, name: str, key: str, start: Start, **values: Any) -> Study:
        """In the state `starting`."""
        row = {"name": name, "key": key, "created_at": time.time(), "spent_seconds": 0}
        row = _stored(row | {"plan": None} | starting(start) | values)
        try:
            with self._engine.begin() as connection:
                connection.execute(schema.studies.insert().values(row))
        except sa.exc.IntegrityError:
            raise _name_taken(self.get(name)) from None
        return self._read(schema.studies.c.key == key)[0]

    def update(self, study: Study, **values: Any) -> None:
        self.save(study, (), **values)

    def beat(self, study: Study, spent_seconds: float) -> bool:
        """Store the spending, and return whether someone has asked the study to stop."""
        statement = _update(study, {"spent_seconds": spent_seconds})
        with self._engine.begin() as connection:
            return bool(connection.scalar(statement.returning(schema.studies.c.stop_requested)))

    def trials(self, study: Study) -> list[Trial]:
        """In order of number. Trials that a killed driver left running are given as waiting."""
        table = schema.trials
        query = sa.select(table.c.record).where(table.c.study_id == study.id)
        with self._engine.connect() as connection:
            records = list(connection.scalars(query.order_by(table.c.number)))
        return [read_trial(record, study) for record in records]

    def save(self, study: Study, trials: Iterable[Trial], **values: Any) -> None:
        """Write trials, new or changed, and any of the study's own columns, in one transaction."""
        table = schema.trials
        with self._engine.begin() as connection:
            for trial in trials:
                row = trial_row(study, trial)
                this = (table.c.study_id == study.id) & (table.c.number == trial.number)
                if not connection.execute(table.update().where(this).values(row)).rowcount:
                    connection.execute(table.insert().values(row))
            if values:
                connection.execute(_update(study, values))

    def delete(self, study: Study) -> None:
        with self._engine.begin() as connection:
            connection.execute(schema.trials.delete().where(schema.trials.c.study_id == study.id))
            connection.execute(schema.studies.delete().where(schema.studies.c.id == study.id))


@contextmanager
def open_studies(storage: str | None = None) -> Iterator[Studies]:
    with closing(Database(storage)) as database:
        yield Studies(database)


def launch_lock(key: str) -> str:
    """Held for a study while the process that is to drive it starts."""
    return f"{key}-launch"


def starting(start: Start) -> dict[str, Any]:
    """The columns of a study that has just been asked to run."""
    cleared = {"stop_requested": False, "error": None}
    return {"state": "starting", "start": start, "driver": this_process()} | cleared


def this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _name_taken(study: Study) -> ConflictError:
    running = f", and is being run by {study.driver}" if study.active else ""
    return ConflictError(
        f"A study named {study.name!r} exists already{running}. Choose another --study, "
        "go on with `cas resume`, or remove it with `cas delete`."
    )


def being_run(study: Study) -> ConflictError:
    return ConflictError(
        f"The study {study.name!r} is {study.state} already: it is being run by {study.driver}. "
        "Let it finish, or end it with `cas stop`."
    )


def read_trial(record: Json, study: Study) -> Trial:
    trial = from_json(Trial, upgrade_trial(record), f"A trial of the study {study.name!r}")
    orphaned = trial.state == "running" and study.state != "running"
    return replace(trial, state="waiting") if orphaned else trial


def trial_row(study: Study, trial: Trial) -> dict[str, Any]:
    architecture, progress = trial.architecture, trial.progress
    return {
        "study_id": study.id,
        "number": trial.number,
        "state": trial.state,
        "stage": trial.proposal.stage,
        "move": trial.proposal.move,
        "base": architecture.base,
        "parameters": {name: value for name, (value, _) in parameters(architecture).items()},
        "word_perplexity": _sortable(trial.word_perplexity),
        "device_seconds": _sortable(progress.device_seconds),
        "trainable_parameters": progress.trainable_parameters,
        "record": to_json(trial),
    }


def _sortable(value: float | None) -> float | None:
    """The two databases disagree on where NaN sorts."""
    return value if value is not None and math.isfinite(value) else None


def _update(study: Study, values: dict[str, Any]) -> sa.Update:
    return schema.studies.update().where(schema.studies.c.id == study.id).values(_stored(values))


def _stored(values: dict[str, Any]) -> dict[str, Any]:
    """Whoever writes a record in today's format marks the study as being in it."""
    records = {name: to_json(value) for name, value in values.items() if is_dataclass(value)}
    return ({"format": FORMAT} if records else {}) | values | records
