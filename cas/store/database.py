"""Opening SQLite or PostgreSQL, and bringing our tables up to date."""

import os
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from cas.errors import InputError
from cas.files import home
from cas.store.locks import FileLocks, Locks, PostgresLocks
from cas.values import check_format

REVISION = 3
VERSION_TABLE = "cas_schema_version"
SCHEMA_LOCK = "schema"

_BUSY_SECONDS = 60
_CONNECT_SECONDS = 5


def storage_url(storage: str | None = None) -> sa.URL:
    """`storage`, else `CAS_STORAGE`, else SQLite under `CAS_HOME`. Errors never repeat it."""
    text = storage or os.environ.get("CAS_STORAGE")
    if not text:
        return sa.URL.create("sqlite", database=str(home() / "cas.db"))
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        url = sa.URL.create("unreadable")
    if url.get_backend_name() in ("postgres", "postgresql"):
        if text.count("@") > 1:  # The password's tail would be taken for a host, and be shown.
            raise InputError("In the storage URL's user and password, write @ as %40.")
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
        return url.set(database=str(Path(str(url.database)).expanduser().resolve()))
    raise InputError(
        "The storage must be sqlite:///FILE or postgresql://USER:PASSWORD@HOST/DATABASE."
    )


class Database:
    def __init__(self, storage: str | None = None) -> None:
        self.url = storage_url(storage)
        self.url_with_password = self.url.render_as_string(hide_password=False)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        try:
            self.engine = sa.create_engine(self.url, **self.engine_options)
            folder = Path(f"{self.url.database}.locks")
            self.locks: Locks = FileLocks(folder) if self.is_sqlite else PostgresLocks(self.engine)
            self._upgrade()
        except ModuleNotFoundError:
            raise InputError(
                "PostgreSQL needs a driver: install CAS with its postgres extra."
            ) from None
        except (sa.exc.DBAPIError, OSError) as error:
            cause = self.hide_password(str(getattr(error, "orig", error)).splitlines()[0])
            raise InputError(
                f"Cannot open {self}: {cause}. Check --storage and CAS_HOME."
            ) from None

    def __str__(self) -> str:
        return self.hide_password(self.url.set(query={}).render_as_string(hide_password=True))

    def hide_password(self, text: str) -> str:
        secrets = self.url.password, *self.url.normalized_query.get("password", ())
        for secret in filter(None, secrets):
            text = text.replace(secret, "***")
        return text

    @property
    def engine_options(self) -> dict[str, Any]:
        if self.is_sqlite:
            return {"connect_args": {"timeout": _BUSY_SECONDS}}
        return {"pool_pre_ping": True, "connect_args": {"connect_timeout": _CONNECT_SECONDS}}

    def _revision(self) -> int:
        """0 for a database without our tables. One that this CAS cannot read is refused."""
        with self.engine.connect() as connection:
            if not sa.inspect(connection).has_table(VERSION_TABLE):
                return 0
            stored = connection.scalar(sa.text(f"SELECT version_num FROM {VERSION_TABLE}")) or "0"
        found = int(stored) if stored.isdecimal() else None
        if found != 0:
            check_format(found, REVISION, f"The database {self}")
        return found or 0

    def _upgrade(self) -> None:
        if self._revision() == REVISION:
            return
        from alembic import command, config

        with self.locks.waiting_for(SCHEMA_LOCK), self.engine.begin() as connection:
            if self.is_sqlite:
                # Without write-ahead logging, a reader blocks the writer.
                connection.exec_driver_sql("PRAGMA journal_mode=WAL")
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            settings = config.Config(attributes={"connection": connection})
            settings.set_main_option("script_location", "cas.store:migrations")
            command.upgrade(settings, "head")

    def close(self) -> None:
        self.engine.dispose()
