"""Pages from the database, against filtering and sorting in plain Python."""

from dataclasses import replace
from typing import get_args

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from hypothesis import given
from hypothesis import strategies as st

from cas.errors import InputError
from cas.records.trials import TrialState
from cas.store import queries, schema
from cas.store.queries import Sort, TrialQuery
from cas.store.studies import open_studies
from tests.service.records import add_study, make_trial, random_trials


def maybe(*values):
    return st.sampled_from((None, None, None, *values))


QUERIES = st.builds(
    TrialQuery,
    state=st.lists(st.sampled_from(get_args(TrialState)), max_size=3).map(tuple),
    stage=maybe("round", "round", "final"),
    move=maybe("freeze", "ADD rnn", "%", "_"),
    base=maybe("bert-base"),
    frozen=maybe(0, 1, 11),
    rnn=maybe("lstm", "gru", "none"),
    readout=maybe("query"),
    head=maybe("mixture"),
    since=maybe(0, 20),
    sort=st.sampled_from(get_args(Sort)),
)


@pytest.fixture
def stored(storage):
    with open_studies(storage) as studies:
        add_study(studies, "other", random_trials(10, seed=1))
        yield studies, add_study(studies, "study", random_trials(60))


def meets(trial, query):
    architecture = trial.architecture
    kinds = {rnn.kind for rnn in architecture.rnns} or {"none"}
    return (
        (not query.state or trial.state in query.state)
        and query.stage in (None, trial.proposal.stage)
        and (query.move or "").lower() in trial.proposal.move
        and query.base in (None, architecture.base)
        and query.frozen in (None, *architecture.frozen)
        and query.rnn in (None, *kinds)
        and query.readout in (None, architecture.readout)
        and query.head in (None, architecture.head)
        and trial.number >= (query.since or 0)
    )


def reference(trials, query):
    name, sign = query.sort.lstrip("-"), -1 if query.sort[0] == "-" else 1

    def key(trial):
        value = getattr(trial if hasattr(trial, name) else trial.progress, name)
        return value is None, sign * (value or 0), sign * trial.number

    return sorted((trial for trial in trials if meets(trial, query)), key=key)


def paged(studies, study, query, limit, cursor=None):
    page = queries.page(studies, study, query, limit, cursor)
    assert page.next is None or len(page.trials) == limit
    assert page.trials or cursor is None
    return page.trials + (paged(studies, study, query, limit, page.next) if page.next else [])


def test_pages_hold_what_plain_python_finds(stored):
    studies, study = stored
    trials = studies.trials(study)

    @given(QUERIES, st.integers(1, 20))
    def check(query, limit):
        assert paged(studies, study, query, limit) == reference(trials, query)

    check()
    for sort in get_args(Sort):
        query = TrialQuery(sort=sort)
        assert paged(studies, study, query, 7) == reference(trials, query)


def test_trials_run_only_while_their_study_does(stored):
    studies, study = stored
    query = TrialQuery(state=("running",))
    assert paged(studies, study, query, 50) == []
    running = paged(studies, replace(study, state="running"), query, 50)
    assert running == [trial for trial in random_trials(60) if trial.state == "running"] != []


def test_a_trial_added_between_pages_repeats_and_hides_none(stored):
    studies, study = stored
    query = TrialQuery(sort="word_perplexity")
    before, first = reference(studies.trials(study), query), queries.page(studies, study, query, 9)
    studies.save(study, [make_trial(60, nats=1.0)])
    assert first.trials + paged(studies, study, query, 9, first.next) == before


def test_any_cursor_gives_a_page_or_a_clear_error(stored):
    studies, study = stored

    @given(st.sampled_from(get_args(Sort)), st.floats(), st.integers(-(2**31), 2**31 - 1))
    def check(sort, value, number):
        cursor = queries._encode(queries._Place(value, number), sort)
        try:
            assert len(queries.page(studies, study, TrialQuery(sort=sort), 5, cursor).trials) <= 5
        except InputError as error:
            assert "cursor" in str(error)

    check()
    of_another_sort = queries.page(studies, study, TrialQuery(sort="-number"), 5).next
    for cursor in (of_another_sort, "", "é", "x" * 18):
        with pytest.raises(InputError, match="same sort"):
            queries.page(studies, study, TrialQuery(), 5, cursor)


def test_the_migration_makes_the_tables_that_the_code_expects(stored):
    with stored[0].database.engine.connect() as connection:
        context = MigrationContext.configure(
            connection, opts={"version_table": "cas_schema_version"}
        )
        assert compare_metadata(context, schema.metadata) == []
