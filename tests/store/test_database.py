"""Opening a database: its URL, its tables, its format and its password."""

import sys
import traceback
from contextlib import ExitStack, closing

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from cas.errors import InputError
from cas.store import schema
from cas.store.database import REVISION, VERSION_TABLE, Database, storage_url
from cas.store.optuna_record import OptunaRecord
from cas.store.studies import open_studies
from tests.postgres import free_port
from tests.store.records import create, process, trial

SECRET = "hunter2"


def test_the_migrations_build_exactly_the_schema(studies):
    options = {"version_table": VERSION_TABLE, "compare_type": True}
    with studies.database.engine.connect() as connection:
        context = MigrationContext.configure(connection, opts=options)
        assert compare_metadata(context, schema.metadata) == []
        assert context.get_current_revision() == str(REVISION)


@pytest.mark.parametrize(
    ("version", "message"),
    [("99", f"format 99, and this CAS reads up to format {REVISION}"), ("x1", "no valid format")],
)
def test_a_newer_or_foreign_database_is_refused_by_name(studies, storage, version, message):
    with studies.database.engine.begin() as connection:
        connection.execute(sa.text(f"UPDATE {VERSION_TABLE} SET version_num = '{version}'"))
    with pytest.raises(InputError, match=message) as caught:
        Database(storage)
    assert str(studies.database) in str(caught.value)


CREATE_ON_EACH_SIGNAL = """
import os, sys
import alembic.command
from cas.store.optuna_record import OptunaRecord
from cas.store.studies import open_studies
from tests.store.records import create
print("ready", flush=True)
for url in sys.stdin:
    with open_studies(url.strip()) as studies:
        create(studies, str(os.getpid()))
        OptunaRecord(studies.database, str(os.getpid())).open()
    print("created", flush=True)
"""


def test_two_processes_create_one_database_at_once(storage):
    with ExitStack() as stack:
        runs = [stack.enter_context(process(CREATE_ON_EACH_SIGNAL)) for _ in range(2)]
        assert [run.stdout.readline() for run in runs] == ["ready\n"] * 2
        for run in runs:
            print(storage, file=run.stdin, flush=True)
        assert [run.stdout.readline() for run in runs] == ["created\n"] * 2
    with open_studies(storage) as studies:
        assert sorted(studies.names()) == sorted(str(run.pid) for run in runs)


def test_a_reader_does_not_block_the_writer(studies, storage):
    study = create(studies)
    with closing(Database(storage)) as other, other.engine.connect() as reading:
        if other.is_sqlite:
            assert reading.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"
            reading.exec_driver_sql("BEGIN")
        reading.execute(schema.studies.select()).all()
        studies.save(study, [trial(0)])
    assert studies.trials(study) == [trial(0)]


def test_the_flag_wins_over_the_variable_and_that_over_the_home(fresh_home, monkeypatch):
    assert storage_url().database == str(fresh_home / "cas.db")
    monkeypatch.setenv("CAS_STORAGE", "sqlite:////from/variable.db")
    assert storage_url().database == "/from/variable.db"
    assert storage_url("sqlite:////from/flag.db").database == "/from/flag.db"


def test_a_home_with_awkward_characters_holds_one_database(tmp_path, monkeypatch):
    monkeypatch.setenv("CAS_HOME", str(tmp_path / "100%41 of it? #@ü"))
    with open_studies() as studies, closing(OptunaRecord(studies.database, "study")) as copy:
        copy.open()
        assert {"studies", "cas_studies"} <= {
            *sa.inspect(studies.database.engine).get_table_names()
        }
    assert len(list(tmp_path.iterdir())) == 1


def test_the_shorter_scheme_names_the_same_database(postgres_url):
    with open_studies(postgres_url.replace("postgresql://", "postgres://")) as studies:
        create(studies)
    with open_studies(postgres_url) as studies:
        assert studies.names() == ["study"]


def test_a_password_that_needs_escaping(postgres_url):
    url = sa.make_url(postgres_url)
    with closing(Database(postgres_url)) as database, database.engine.begin() as connection:
        connection.execute(sa.text(f"CREATE USER {url.database} SUPERUSER PASSWORD 'a@b/c%d'"))
    url = url.set(username=url.database, password="a@b/c%d").render_as_string(hide_password=False)
    with open_studies(url) as studies, closing(OptunaRecord(studies.database, "study")) as copy:
        copy.open()
        assert copy.exists()


def refusal(storage):
    """All that `--debug` would show."""
    with pytest.raises(InputError) as caught:
        Database(storage)
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("storage", "advice"),
    [
        (f"mysql://cas:{SECRET}@127.0.0.1/cas", "must be sqlite"),
        (f"cas:{SECRET}@127.0.0.1", "must be sqlite"),
        (f"postgresql://cas:{SECRET}/cas", "must be sqlite"),
        (f"postgresql://cas:x@{SECRET}@127.0.0.1/cas", "%40"),
        ("sqlite://", "must be sqlite"),
    ],
)
def test_a_bad_url_is_not_repeated(storage, advice):
    shown = refusal(storage)
    assert advice in shown
    assert SECRET not in shown


def test_no_failure_to_connect_shows_the_password(postgres_server):
    url, password = postgres_server.url("postgres"), postgres_server.password
    in_query = f"{url.replace(f':{password}', '')}?password={SECRET}"
    for storage, cause in (
        (url.replace(password, SECRET), "authentication failed"),
        (in_query, "authentication failed"),
        (postgres_server.url("missing"), "does not exist"),
        (url.replace(f":{postgres_server.port}", f":{free_port()}"), "refused"),
        (f"{url}?no_such_option=1", "no_such_option"),
    ):
        shown = refusal(storage)
        assert cause in shown
        assert SECRET not in shown
        assert password not in shown


def test_without_the_driver_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    assert "postgres extra" in refusal(f"postgresql://127.0.0.1:{free_port()}/cas")


def test_a_file_that_is_no_database_is_refused_and_left_alone(tmp_path):
    (tmp_path / "notes").write_text("my notes\n" * 200)
    assert "not a database" in refusal(f"sqlite:///{tmp_path / 'notes'}")
    assert (tmp_path / "notes").read_text() == "my notes\n" * 200
