import gc
import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

# These are read when torch and huggingface_hub are imported.
os.environ["OMP_NUM_THREADS"] = "1"  # Tiny models gain nothing from threads.
os.environ["HF_HUB_OFFLINE"] = "1"

from tests import tiny
from tests.without_ray import PROGRAM, in_this_process

pytest_plugins = ["tests.postgres", "tests.published"]

os.environ["PYTHONPATH"] = os.pathsep.join(
    str(Path(__file__).parents[1] / root) for root in ("", "search_spaces", "workers", "api")
)
for name in ("CAS_STORAGE", "CAS_DATA_DIR"):
    os.environ.pop(name, None)

gc.set_threshold(100_000)  # Each full collection goes through all of torch and transformers.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=3000)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """`quick_for(*values)` leaves a test's other cases to `make test-slow`."""
    for item in items:
        for mark in item.iter_markers("quick_for"):
            cases = getattr(item, "callspec", None)
            if cases and not any(f"-{each}-" in f"-{cases.id}-" for each in mark.args):
                item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _session_home(tmp_path_factory):
    """No test, and no fixture of any scope, touches the user's own `CAS_HOME`."""
    os.environ["CAS_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture
def fresh_home(tmp_path, monkeypatch):
    monkeypatch.setenv("CAS_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def tiny_base(tmp_path_factory):
    """Gives the folder of a tiny random model of a family, as transformers would save it."""

    @cache
    def folder(family="bert"):
        path = tmp_path_factory.mktemp(f"tiny-{family}")
        tiny.MAKERS[family](path)
        return path

    return folder


@pytest.fixture(scope="session")
def corpus_folder(tmp_path_factory):
    return tiny.write_corpus(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="session")
def small_space(tmp_path_factory):
    """A space that leaves only the RNN and freeze rounds."""
    path = tmp_path_factory.mktemp("space") / "small.toml"
    path.write_text(
        'readouts = ["shift"]\nheads = ["pretrained"]\nobjectives = ["causal"]\n'
        "dropouts = [0.1]\nlearning_rates = [3e-3]\nmemories = [16]\nl2sp_scales = [1]"
    )
    return path


@pytest.fixture
def without_ray():
    """Jobs run in the test's own process, for tests of what is decided and not of where."""
    with in_this_process():
        yield


class Cas:
    """The `cas` command, in a process of its own."""

    def command(self, *arguments, ray=True):
        return [sys.executable, *(("-m", "cas") if ray else PROGRAM), *map(str, arguments)]

    def __call__(self, *arguments, status=0, **options):
        done = subprocess.run(
            self.command(*arguments), capture_output=True, text=True, timeout=400, **options
        )
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)


@pytest.fixture(scope="session")
def cas():
    return Cas()
