"""The copy in Optuna's tables, which must come out the same wherever a crash falls."""

from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import count
from random import Random

import optuna
import pytest
import sqlalchemy as sa
from optuna.distributions import CategoricalDistribution
from optuna.importance import get_param_importances

from cas.errors import InputError
from cas.records.studies import Best
from cas.store.optuna_record import OptunaRecord
from cas.store.studies import open_studies
from tests.store.records import ARCHITECTURE, METRICS, create, planted, trial

STATES = ("complete", "pruned", "failed", "running", "waiting")
TRIALS = [trial(number, state) for number, state in enumerate(STATES)]


@contextmanager
def opened(studies, name="study"):
    with closing(OptunaRecord(studies.database, name)) as copy:
        copy.open()
        yield copy


def as_optuna_sees(copy, name="study"):
    study = optuna.load_study(study_name=name, storage=copy._storage)
    return [
        (t.number, t.state.name, t.value, t.params, t.user_attrs, t.intermediate_values)
        for t in study.trials
    ]


def test_optuna_reads_the_trials_and_the_best(studies, storage):
    with opened(studies) as copy:
        for each in TRIALS:
            for state in ("waiting", "running", "waiting", "running"):  # As across a resume.
                copy.record(trial(each.number, state))
            copy.record(each)
        copy.record_best(Best(trial=0, architecture=ARCHITECTURE, valid=METRICS))
    study = optuna.load_study(study_name="study", storage=storage)
    names = [trial.state.name for trial in study.trials]
    assert names == ["COMPLETE", "PRUNED", "FAIL", "RUNNING", "WAITING"]
    assert study.best_value == pytest.approx(METRICS.word_perplexity)
    assert study.best_params == {}  # They are all alike.
    assert study.best_trial.intermediate_values == {2**40 // 1000: pytest.approx(study.best_value)}
    assert study.trials[2].user_attrs["error"] == "It diverged."
    assert study.user_attrs["best"]["valid"]["words"] == 100


def recorded(studies, trials, name="study"):
    with opened(studies, name) as copy:
        for each in trials:
            copy.record(each)
    return optuna.load_study(study_name=name, storage=studies.database.url_with_password)


def changed(number, **fields):
    own = trial(number)
    moved = replace(own.proposal, architecture=replace(ARCHITECTURE, **fields))
    return replace(own, proposal=moved)


def test_only_what_varies_is_a_parameter_of_every_trial(studies):
    first = replace(ARCHITECTURE.rnns[0], position=0)
    trials = [changed(0), changed(1, dropout=0.25), changed(2, rnns=(first,)), changed(3)]
    study, usual = recorded(studies, trials), ARCHITECTURE.dropout
    assert [each.params for each in study.trials] == [
        {"dropout": dropout, "rnn_position": position}
        for dropout, position in ((usual, 2), (0.25, 2), (usual, 0), (usual, 2))
    ]
    assert study.trials[0].distributions == {
        "dropout": CategoricalDistribution([usual, 0.25]),
        "rnn_position": CategoricalDistribution([0, 2]),
    }
    assert recorded(studies, trials).trials == study.trials  # As on a resume.


@pytest.mark.quick_for("rnn_position")
@pytest.mark.parametrize("cause", ["rnn_position", "freeze_1", "learning_rate", "steps"])
def test_importances_find_a_planted_effect(tmp_path, cause):
    with open_studies(f"sqlite:///{tmp_path / 'cas.db'}") as studies:
        study = recorded(studies, planted(cause, Random(0)))
    assert next(iter(get_param_importances(study))) == cause


def test_a_resume_fills_in_what_a_crash_between_the_two_commits_left_out(studies):
    study = create(studies)
    with opened(studies, "whole") as copy:
        for each in TRIALS[:3]:
            copy.record(each)
        whole = as_optuna_sees(copy, "whole")
    with opened(studies) as copy:
        copy.record(TRIALS[0])
        copy.record(trial(1, "running"))
        studies.save(study, TRIALS[:3])
    for _ in range(2):
        with opened(studies) as copy:
            for each in studies.trials(study):
                copy.record(each)
            assert as_optuna_sees(copy) == whole


class LostReplyError(Exception):
    pass


@contextmanager
def losing_the_reply_to(commit):
    """The commit with this number succeeds, but its caller hears that it failed."""
    commits = count()

    def listener(_, transaction):
        if transaction.parent is None and next(commits) == commit:
            raise LostReplyError

    sa.event.listen(sa.orm.Session, "after_transaction_end", listener)
    try:
        yield
    finally:
        sa.event.remove(sa.orm.Session, "after_transaction_end", listener)


def test_recording_can_be_repeated_after_any_of_its_commits(studies):
    with opened(studies) as copy:
        for number in count():
            try:
                with losing_the_reply_to(number):
                    copy.record(trial(number))
                break
            except LostReplyError:
                copy.record(trial(number))
        *repeated, unbroken = as_optuna_sees(copy)
    assert number > 3
    assert repeated == [(index, *unbroken[1:]) for index in range(number)]


def test_deleting_removes_one_study_and_can_be_repeated(studies):
    with opened(studies, "kept") as kept, opened(studies, "gone") as gone:
        gone.record(TRIALS[0])
        gone.delete()
        gone.delete()
        assert kept.exists()
        assert not gone.exists()


def test_another_programs_version_table_is_named(studies):
    with studies.database.engine.begin() as connection:
        connection.execute(sa.text("CREATE TABLE alembic_version (version_num VARCHAR(32))"))
        connection.execute(sa.text("INSERT INTO alembic_version VALUES ('ae1027a6acf')"))
    with pytest.raises(InputError, match="another program's alembic_version"):
        OptunaRecord(studies.database, "study")
    assert not sa.inspect(studies.database.engine).has_table("trials")
