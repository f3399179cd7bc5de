"""A throwaway PostgreSQL server, and the fixtures that run a test on both databases."""

import importlib.util
import os
import pwd
import secrets
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest


def binaries():
    """The newest server in Debian's layout, else the one on PATH, else None."""
    found = sorted(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3])
    )
    initdb = found[-1] if found else shutil.which("initdb")
    return Path(initdb).parent if initdb else None


def what_is_missing():
    if binaries() is None:
        return "PostgreSQL's server is not installed (apt-get install postgresql)"
    if importlib.util.find_spec("psycopg") is None:
        return "psycopg is not installed (install CAS with its postgres extra)"
    return None


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _owner():
    """Arguments for subprocess. PostgreSQL refuses to run as root."""
    if os.geteuid() != 0:
        return {}
    account = pwd.getpwnam("nobody")
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}


class PostgresServer:
    """Listens on loopback only. Use it in a `with` block, which deletes its data at the end.

    `durable` waits for the disk at each commit, as a real server does: set it for timings.
    """

    def __init__(self, durable=False):
        self.password = secrets.token_hex(12)
        self.port = free_port()
        self._durable = durable

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="cas-postgres-"))
        try:
            self._initialise()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop("immediate")
        shutil.rmtree(self._folder)

    def start(self):
        self._run("pg_ctl", "start", "--wait", "--log=log")

    def stop(self, mode="fast"):
        if (self._folder / "data" / "postmaster.pid").exists():
            self._run("pg_ctl", "stop", "--wait", f"--mode={mode}")

    def restart(self):
        """Drops every connection, and comes back on the same port with the same data."""
        self.stop()
        self.start()

    def url(self, database):
        return f"postgresql://cas:{self.password}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        """Creates an empty database, and gives its URL."""
        import psycopg

        name = f"cas_{secrets.token_hex(6)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def _initialise(self):
        if owner := _owner():
            os.chown(self._folder, owner["user"], owner["group"])
        (self._folder / "password").write_text(self.password)
        (self._folder / "password").chmod(0o644)  # The folder itself is private.
        login = ("--username=cas", "--pwfile=password", "--auth=scram-sha-256")
        self._run("initdb", *login, "--encoding=UTF8", "--no-locale", "--no-sync")
        with (self._folder / "data" / "postgresql.conf").open("a") as settings:
            settings.write(
                f"listen_addresses = '127.0.0.1'\nport = {self.port}\n"
                f"unix_socket_directories = ''\nfsync = {self._durable}\n"
            )

    def _run(self, program, *arguments):
        command = [binaries() / program, *arguments, f"--pgdata={self._folder / 'data'}"]
        done = subprocess.run(command, cwd=self._folder, capture_output=True, text=True, **_owner())
        if done.returncode != 0:
            log = self._folder / "log"
            details = log.read_text() if log.exists() else ""
            raise RuntimeError(f"{program} failed: {done.stderr}{details}")


@pytest.fixture(scope="session")
def postgres_server():
    if missing := what_is_missing():
        if os.environ.get("CAS_TEST_SERVICES") == "required":
            pytest.fail(f"{missing}, and CAS_TEST_SERVICES=required.")
        pytest.skip(missing)
    with PostgresServer() as server:
        yield server


@pytest.fixture
def postgres_url(postgres_server):
    return postgres_server.new_database()


@pytest.fixture(params=["sqlite", "postgres"])
def storage(request, tmp_path):
    """The URL of an empty database, of each kind in turn."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'cas.db'}"
    return request.getfixturevalue("postgres_url")
