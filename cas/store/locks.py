"""Named locks that the system frees when their holder dies, however it dies."""

import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa
from filelock import FileLock, Timeout

_NAMESPACE = 0x434153  # "CAS": keeps our advisory locks apart from other programs'.
_KEEPALIVE = {
    "tcp_keepalives_idle": "30",
    "tcp_keepalives_interval": "10",
    "tcp_keepalives_count": "3",
}
"""Otherwise the server keeps the lock of a machine that has lost power for over two hours."""


class Held(NamedTuple):
    release: Callable[[], None]
    renew: Callable[[], bool] = lambda: True
    """False if the lock was lost and someone else has it now."""


class Locks(ABC):
    @abstractmethod
    def take(self, name: str) -> Held | None:
        """None if the lock is held already."""

    @abstractmethod
    def is_held(self, name: str) -> bool: ...

    @contextmanager
    def waiting_for(self, name: str) -> Iterator[None]:
        while (held := self.take(name)) is None:
            time.sleep(0.05)
        try:
            yield
        finally:
            held.release()


class FileLocks(Locks):
    """Looking at a lock means taking it briefly, so all attempts queue behind a second lock."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._gate = FileLock(folder / "gate", poll_interval=0.002)  # Reentrant, in each thread.

    def take(self, name: str) -> Held | None:
        lock = FileLock(self._folder / name, thread_local=False)
        with self._gate, suppress(Timeout):
            lock.acquire(blocking=False)
            return Held(lock.release)
        return None

    def is_held(self, name: str) -> bool:
        with self._gate:
            if held := self.take(name):
                held.release()
            return held is None


def _number(name: str) -> int:
    return zlib.crc32(name.encode()) >> 1


class _Session:
    """An advisory lock, which lasts as long as its own connection."""

    def __init__(self, engine: sa.Engine, name: str) -> None:
        self._engine, self._name = engine, name
        self._connection: sa.Connection | None = None

    def renew(self) -> bool:
        """After a restart of the server, take the lock again."""
        if self._connection is not None:
            with suppress(sa.exc.DBAPIError):
                self._connection.execute(sa.select(1))
                return True
            self.release()
        attempt = sa.func.pg_try_advisory_lock(_NAMESPACE, _number(self._name))
        settings = (sa.func.set_config(name, value, False) for name, value in _KEEPALIVE.items())
        with ExitStack() as unless_taken:
            connection = unless_taken.enter_context(self._engine.connect())
            connection.execution_options(isolation_level="AUTOCOMMIT")
            if connection.scalar(sa.select(attempt, *settings)):
                self._connection = connection
                unless_taken.pop_all()
        return self._connection is not None

    def release(self) -> None:
        if self._connection is not None:
            with suppress(sa.exc.SQLAlchemyError):
                self._connection.execute(sa.select(sa.func.pg_advisory_unlock_all()))
            self._connection.close()
            self._connection = None


class PostgresLocks(Locks):
    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine

    def take(self, name: str) -> Held | None:
        session = _Session(self._engine, name)
        return Held(session.release, session.renew) if session.renew() else None

    def is_held(self, name: str) -> bool:
        query = sa.text(
            "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND granted"
            " AND classid = :space AND objid = :number"
            " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
        )
        with self._engine.connect() as connection:
            return bool(connection.scalar(query, {"space": _NAMESPACE, "number": _number(name)}))
