"""Filtering, sorting and paging a study's trials, at a cost that follows the page's size."""

import base64
import math
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal, NamedTuple, get_args

import sqlalchemy as sa
from pydantic import ConfigDict, Field

from cas.errors import InputError, NotFoundError
from cas.records.studies import Study
from cas.records.trials import Stage, Trial, TrialState
from cas.schemas.base import Body, Line
from cas.store import schema
from cas.store.studies import Studies, read_trial
from cas_spaces.coordinates.prediction import HeadKind, Readout
from cas_spaces.coordinates.rnn import RnnKind

MAX_NUMBER = 2**31 - 1

Sort = Literal[
    "number", "-number",
    "word_perplexity", "-word_perplexity",
    "device_seconds", "-device_seconds",
    "trainable_parameters", "-trainable_parameters",
]  # fmt: skip
"""Ties go by number."""

_CURSOR = struct.Struct(">Bdi")
_LARGEST_COUNT = 2**53
_columns = schema.trials.c


class TrialQuery(Body):
    """A trial has to meet every condition that is given."""

    model_config = ConfigDict(strict=False)

    state: list[TrialState] = Field(default_factory=list)
    """Any of these."""
    stage: Stage | None = None
    move: Line | None = None
    """Text that the move contains, as `freeze` or `add rnn`."""
    base: Line | None = None
    frozen: int | None = Field(default=None, ge=0, le=MAX_NUMBER)
    """A block that is frozen."""
    rnn: Literal[RnnKind, "none"] | None = None
    readout: Readout | None = None
    head: HeadKind | None = None
    since: int | None = Field(default=None, ge=0, le=MAX_NUMBER)
    """The lowest trial number."""
    sort: Sort = "number"
    """A minus means descending. Trials with no value come last."""


class Page(NamedTuple):
    trials: list[Trial]
    next: str | None
    """The cursor of the following page, if there is one."""


class _Place(NamedTuple):
    """Where the last page ended."""

    value: float | None
    number: int


def page(
    studies: Studies, study: Study, query: TrialQuery, limit: int, cursor: str | None = None
) -> Page:
    place = None if cursor is None else _decode(cursor, query.sort)
    rows: list[Any] = []
    with studies.database.engine.connect() as connection:
        for part in _parts(query.sort, place):
            if missing := limit + 1 - len(rows):
                rows += connection.execute(part.where(*_conditions(study, query)).limit(missing))
    last = rows[limit - 1] if len(rows) > limit else None
    following = last and _encode(_Place(last.value, last.number), query.sort)
    return Page([read_trial(row.record, study) for row in rows[:limit]], following)


def matching(studies: Studies, study: Study, query: TrialQuery) -> Iterator[Trial]:
    """Every match, without holding them all in memory."""
    cursor = None
    while True:
        found = page(studies, study, query, 500, cursor)
        yield from found.trials
        if (cursor := found.next) is None:
            return


def numbered(studies: Studies, study: Study, number: int) -> Trial:
    if 0 <= number <= MAX_NUMBER:
        found = page(studies, study, TrialQuery(since=number), 1).trials
        if found and found[0].number == number:
            return found[0]
    raise NotFoundError(f"The study {study.name!r} has no trial {number}.")


def _conditions(study: Study, query: TrialQuery) -> Iterator[sa.ColumnElement[bool]]:
    yield _columns.study_id == study.id
    if query.state:
        yield _columns.state.in_(_stored_states(study, query.state))
    columns = {name: _columns[name] for name in ("stage", "base")}
    columns |= {name: _columns.parameters[name].as_string() for name in ("readout", "head")}
    for name, column in columns.items():
        if (value := getattr(query, name)) is not None:
            yield column == value
    if query.move:
        yield _columns.move.icontains(query.move, autoescape=True)
    if query.frozen is not None:
        yield _columns.parameters[f"freeze_{query.frozen}"].as_integer() == 1
    if query.rnn == "none":
        yield _columns.parameters["rnns"].as_integer() == 0
    elif query.rnn:
        yield sa.cast(_columns.parameters, sa.Text).contains(f'_kind": "{query.rnn}"')
    if query.since:
        yield _columns.number >= query.since


def _stored_states(study: Study, wanted: list[TrialState]) -> list[str]:
    """Without a driver, a trial that is stored as running counts as waiting."""
    if study.state == "running":
        return list(wanted)
    orphans = ["running"] if "waiting" in wanted else []
    return [*(state for state in wanted if state != "running"), *orphans]


def _parts(sort: Sort, place: _Place | None) -> Iterator[sa.Select[Any]]:
    """Trials with a value, then those without: apart, each is one run of an index."""
    column, number = _columns[sort.removeprefix("-")], _columns.number
    direction, beyond = (sa.desc, "<") if sort.startswith("-") else (sa.asc, ">")
    rows = sa.select(column.label("value"), number, _columns.record)
    by_number = rows.order_by(direction(number))
    later = by_number.where(number.bool_op(beyond)(place.number)) if place else by_number
    if column is number:
        yield later
    elif place and place.value is None:
        yield later.where(column.is_(None))
    else:
        valued = rows.where(column.is_not(None)).order_by(direction(column), direction(number))
        if place:
            value = sa.literal(column.type.python_type(place.value), column.type)
            last = sa.tuple_(value, place.number)
            valued = valued.where(sa.tuple_(column, number).bool_op(beyond)(last))
        yield valued
        yield by_number.where(column.is_(None))


def _encode(place: _Place, sort: Sort) -> str:
    value = math.nan if place.value is None else place.value
    packed = _CURSOR.pack(get_args(Sort).index(sort), value, place.number)
    return base64.urlsafe_b64encode(packed).decode().rstrip("=")


def _decode(cursor: str, sort: Sort) -> _Place:
    with suppress(ValueError, struct.error):
        _, value, number = _CURSOR.unpack(base64.urlsafe_b64decode(f"{cursor}=="))
        place = _Place(None if math.isnan(value) else value, number)
        overflows = "trainable" in sort and abs(value) > _LARGEST_COUNT
        if _encode(place, sort) == cursor and not overflows:
            return place
    raise InputError("The cursor must be the `next` of an earlier page with the same sort.")
