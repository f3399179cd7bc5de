"""One search as real processes, and all that must be true once it has been seen to its end."""

import json
import math
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from random import Random
from unittest.mock import patch

import optuna
import psutil

import cas
from cas.store.folder import folder_of
from cas.store.studies import open_studies

_OPTUNA_STATES = {"complete": "COMPLETE", "pruned": "PRUNED", "failed": "FAIL"}
_PATIENCE_SECONDS = 240


class Scene(ExitStack):
    """`flags` follow `cas search`, or with an `--out`, `cas train`. A fault acts on the scene."""

    def __init__(self, folder, base, text, flags, postgres=None, seed=0, ray=True):
        super().__init__()
        self.folder, self.home, self.text = folder, folder / "home", text
        self.flags, self.postgres = ["--base", base, "--data", text, *flags], postgres
        self.storage = postgres.new_database() if postgres else f"sqlite:///{self.home}/cas.db"
        self.rng, self.driver, self.family = Random(seed), None, set()
        self.finished, self.spent_seconds = {}, 0
        self.verb = "train" if "--out" in flags else "search"
        self.program = "cas" if ray else "tests.without_ray"

    def __enter__(self):
        self.home.mkdir(parents=True)
        settings = {"CAS_HOME": str(self.home), "CAS_STORAGE": self.storage}
        self.enter_context(patch.dict(os.environ, settings))
        self.callback(self._kill_all)
        return self

    def view(self):
        """The study, or None. Each look also checks that nothing seen before has been undone."""
        with open_studies() as studies:
            view = studies.find("s") and studies.view("s").plain()
        if view:
            now = {t["number"]: _outcome(t) for t in view["trials"] if t["state"] != "running"}
            assert self.finished.items() <= now.items(), "A finished trial was lost or run again."
            assert view["budget"]["spent_seconds"] > self.spent_seconds - 2, "Spending was lost."
            self.finished, self.spent_seconds = now, view["budget"]["spent_seconds"]
        return view

    def study_folder(self):
        with open_studies() as studies:
            return folder_of(studies.get("s"))

    def start(self, *flags, wrapper=()):
        """Begin the search, or resume it. `wrapper` is a module, and its own arguments."""
        verb = ["resume", "s"] if self.view() else [self.verb, "--study", "s", *self.flags]
        command = [sys.executable, "-m", *wrapper, self.program, *map(str, verb), *flags, "--json"]
        self.logs = self.folder / "output", self.folder / "errors"
        with self.logs[0].open("w") as output, self.logs[1].open("w") as errors:
            self.driver = subprocess.Popen(
                command,
                stdout=output,
                stderr=errors,
                cwd=Path(__file__).parents[2],
                start_new_session=True,
            )

    def wait_for(self, condition, pause=0.1):
        """What `condition()` gives once that is true. The driver must live until then."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (found := condition()):
            assert self.driver.poll() is None, f"The search ended too soon: {self.said()}"
            assert time.monotonic() < deadline, f"The moment never came: {self.said()}"
            time.sleep(pause)
        return found

    def wait_for_training(self):
        """Until a search has finished a trial and begun another, or `cas train` has saved one."""
        before = len(self.finished)

        def training():
            view = self.view()
            if view and self.verb == "train":
                return view["state"] == "running" and view["best"]
            return view and len(self.finished) > before and len(view["trials"]) > len(self.finished)

        self.wait_for(training)
        self.note_family()

    def note_family(self):
        with suppress(psutil.NoSuchProcess):
            self.family |= set(psutil.Process(self.driver.pid).children(recursive=True))

    def worker(self):
        """Between two trials there may be none."""
        driver = psutil.Process(self.driver.pid)
        titles = ("ray::ResourceTrainable", "ray::RayTrainWorker")

        def workers():
            with suppress(psutil.NoSuchProcess):
                children = driver.children(recursive=True)
                return [each for each in children if " ".join(each.cmdline()).startswith(titles)]

        return self.rng.choice(self.wait_for(workers))

    def signal(self, number, group=False):
        self.note_family()
        (os.killpg if group else os.kill)(self.driver.pid, number)
        return self.end()

    def end(self):
        """Wait for the driver, and return the study."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self.driver.poll() is None:
            assert time.monotonic() < deadline, f"The driver never ended: {self.said()}"
            self.note_family()
            time.sleep(0.2)
        assert "Traceback" not in self.said(), self.said()
        view = self.view()
        assert not view or view["state"] != "running"
        assert not view or all(trial["state"] != "running" for trial in view["trials"])
        return view

    def said(self):
        return self.logs[1].read_text()

    def finish(self):
        """Let the search go on, or resume it, and check the result."""
        view = self.end()
        if not view or view["state"] != "finished":
            self.start()
            view = self.end()
        assert self.driver.returncode in (0, -signal.SIGKILL), self.said()
        assert (view["state"], view["waiting"]) == ("finished", []), view["error"]
        assert view["budget"]["spent_seconds"] <= view["budget"]["total_seconds"]
        if not self.driver.returncode:
            printed = json.loads(self.logs[0].read_text())
            assert printed.get("best", printed)["valid"] == view["best"]["valid"]
        self._check_optuna(view)
        self._check_export(view)
        assert not self._survivors(), "Processes were left behind."
        assert not [*self.home.glob("studies/*/.*")], "Half-written files were left behind."
        return view

    def _check_optuna(self, view):
        with open_studies() as studies:
            url = studies.database.url.render_as_string(hide_password=False)
        copies = optuna.load_study(study_name="s", storage=url).trials
        assert [c.state.name for c in copies] == [
            _OPTUNA_STATES[t["state"]] for t in view["trials"]
        ]
        for copy, trial in zip(copies, view["trials"], strict=True):
            assert trial["state"] != "complete" or copy.value == trial["word_perplexity"]

    def _check_export(self, view):
        cas.export("s", self.folder / "model")
        assert view["best"]["valid"]["complete"], "The winner was scored only in part."
        nats = cas.evaluate(self.folder / "model", self.text, split="valid")["nats"]
        assert math.isclose(nats, view["best"]["valid"]["nats"], rel_tol=1e-4)

    def _survivors(self):
        def living():
            return [p for p in self.family if is_alive(p)]

        deadline = time.monotonic() + 10
        while living() and time.monotonic() < deadline:
            time.sleep(0.2)
        return living()

    def _kill_all(self):
        if self.driver:
            self.note_family()
            self.driver.kill()
            self.driver.wait()
        for process in self.family:
            with suppress(psutil.Error):
                process.kill()


def _outcome(trial):
    return tuple(trial[key] for key in ("state", "move", "word_perplexity", "device_seconds"))


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
