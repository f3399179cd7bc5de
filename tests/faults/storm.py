"""Seeded faults, by the hundred, against the real driver and store.

    python -m tests.faults.storm [--faults 1000] [--seed 0] [--storage URL]

Workers are stand-ins that take no time, but write real files. Each run of the driver is a forked
process, which suffers one fault. A study is resumed, with another fault, until it finishes.
"""

import argparse
import errno
import json
import logging
import os
import sqlite3
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count, cycle
from pathlib import Path
from random import Random

import numpy as np
import optuna
import sqlalchemy as sa
from safetensors.numpy import save_file

import cas
from cas.errors import CasError, DamagedFileError
from cas.files import UNSEALED, atomic_file, read_note, seal
from cas.records.metrics import Metrics
from cas.records.trials import Point, Progress
from cas.run import study as run
from cas.store.folder import folder_of
from cas.store.studies import open_studies
from cas.values import from_json, to_json
from cas_workers.executors.interface import Executor
from cas_workers.executors.link import Pool
from cas_workers.jobs import MeasureJob, Report, ScoreJob, TrainJob
from tests import tiny
from tests.controller.world import workload

KINDS = ("kill", "full disk", "kill", "damaged file", "kill", "failure at resume", "lost worker")
_KILLED, _MISSED, _CRASHED = 2, 3, 4
_OPTUNA_STATES = {"complete": "COMPLETE", "pruned": "PRUNED", "failed": "FAIL"}


class Instant(Executor):
    """Two workers. Each poll takes every job one report further."""

    fate = staticmethod(lambda job: None)
    """The report that ends a job after its first, if it is not to go well."""

    def _start(self):
        self._pool, self._heard = Pool(workers=2, gpus=False), float("inf")

    def _end(self):
        self.running.clear()

    def submit(self, ticket, job):
        self.running[ticket] = self._reports(job)

    def poll(self):
        reports = [(ticket, next(each)) for ticket, each in self.running.items()]
        for ticket, report in reports:
            if report.state != "running":
                del self.running[ticket]
        return reports

    def _reports(self, job):
        if isinstance(job, MeasureJob):
            yield Report(state="complete", workload=workload(job.inputs.base.name, depth=3))
        try:
            if isinstance(job, ScoreJob):
                metrics = Metrics(**read_note(job.checkpoint)[0]["progress"]["metrics"])
                model = replace(job.model, valid=metrics, test=metrics)
                yield self.fate(job) or Report(state="complete", finished=model)
            yield from self._training(job)
        except (OSError, DamagedFileError) as error:
            yield Report(state="waiting", error=str(error))

    def _training(self, job):
        """Its figure follows from what is trained, and final training saves itself half way."""
        is_final = job.schedule.checks > 1
        nats = 5 - Random(repr(job.architecture)).random() / 5 - 0.05 * is_final
        if job.parent:
            try:
                inherited = read_note(job.parent)[0]["progress"]["metrics"]["nats"] / 1000
            except DamagedFileError:
                yield Report(state="failed", error="Its parent's weights are damaged.")
            nats = inherited - 0.05
        with suppress(DamagedFileError):  # As a real trial, it never replaces better weights.
            if (
                kept := from_json(Progress, read_note(job.checkpoint)[0]["progress"], "")
            ).steps == 2:
                yield Report(state="complete", progress=kept)
        for step, own in enumerate((nats + 0.01, nats), 1):
            metrics = Metrics(nats=1000 * own, words=1000, tokens=1000, bytes=5000)
            point = Point(tokens=step, train_seconds=1, nats_per_word=own, blocks=(own,) * 8)
            progress = Progress(steps=step, tokens=step, curve=(point,), metrics=metrics)
            _write(job.checkpoint if step == 2 or is_final else job.snapshot, progress)
            yield Report(state="complete" if step == 2 else "running", progress=progress)
            if report := self.fate(job):
                yield report


def _write(path, progress):
    note = {"cas": json.dumps({"progress": to_json(progress)}), "cas_crc32": UNSEALED}
    with atomic_file(path) as scratch:
        save_file({"weights": np.ones(64)}, scratch, note)
        seal(scratch)


def before_each_write(action):
    """Of a file in a study's folder, and of our tables or Optuna's. It is told which of the two."""

    def audit(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in ("os.rename", "os.remove")) and "/studies/" in str(arguments[0]):
            action(event)

    def note(connection, cursor, statement, *_):
        connection.info["wrote"] = connection.info.get("wrote") or statement[:6] != "SELECT"

    sys.addaudithook(audit)
    sa.event.listen(sa.Engine, "before_cursor_execute", note)
    sa.event.listen(sa.Engine, "commit", lambda c: c.info.pop("wrote", False) and action("commit"))


def arm(kind, when, hits):
    """`hits` grows as the fault strikes: at write or job number `when`."""
    writes, jobs, struck = count(), count(), partial(hits.append, 1)

    def kill(_):
        if next(writes) == when:
            os._exit(0 if hits else _KILLED)

    def fill(event):
        if next(writes) >= when and event != "os.remove":
            struck()
            if event == "commit":
                cause = sqlite3.OperationalError("database or disk is full")
                raise sa.exc.OperationalError("COMMIT", None, cause)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fate(job):
        if kind == "failure at resume":
            if isinstance(job, TrainJob) and not next(jobs):
                return struck() or Report(state="failed", error="Out of memory.")
        elif when % 8 <= next(jobs) <= when % 8 + when % 4:
            return struck() or Report(state="waiting", lost="died")
        return None

    if kind in ("failure at resume", "lost worker"):
        Instant.fate = staticmethod(fate)
        when += 20  # It is killed a little later, so that the study lasts for more faults.
    before_each_write(fill if kind == "full disk" else kill)


class Storm:
    def __init__(self, folder, seed):
        self.folder, self.rng, self.struck = folder, Random(seed), Counter()
        self.studies, self.seed = 0, seed
        tiny.MAKERS["bert"](folder / "base")
        self.text = tiny.write_corpus(folder / "text")

    def drive(self, name, exists):
        if exists:
            return cas.resume(name)
        flags = {"data": self.text, "steps": 2, "blend": "none", "seed": self.studies}
        return cas.search(self.folder / "base", "1h", study=name, **flags)

    def suffer(self, name, exists, kind):
        """It counts only if it strikes before the study ends."""
        when = self.rng.randrange(120 if kind in ("kill", "full disk") else 32)
        if not (child := os.fork()):
            hits = []
            try:
                arm(kind, when, hits)
                self.drive(name, exists)
            except (CasError, OSError, sa.exc.OperationalError, optuna.exceptions.OptunaError):
                if kind != "full disk":
                    traceback.print_exc()
                    os._exit(_CRASHED)
            except BaseException:
                traceback.print_exc()
                os._exit(_CRASHED)
            os._exit(0 if hits else _MISSED)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, _KILLED, _MISSED), f"The driver crashed after a {kind} at {when}."
        self.struck["kill" if status else kind] += status != _MISSED

    def damage(self, study):
        """Returns the file, if there was one."""
        if not (files := sorted(folder_of(study).path.glob("*.safetensors"))):
            return None
        data = (file := self.rng.choice(files)).read_bytes()
        at, how = self.rng.randrange(max(1, len(data) - 4)), self.rng.randrange(3)
        file.unlink()
        if how:
            file.write_bytes(data[:at] + (b"\xff" * 4 + data[at + 4 :]) * (how - 1))
        return file

    def weather(self, kinds):
        """One study, from its start to its end."""
        name, finished, best, study = f"{self.seed}-{self.studies}", {}, np.inf, None
        self.studies += 1
        for kind in kinds:
            if kind == "damaged file" and (file := study and self.damage(study)):
                self.struck[kind] += 1
                if study.best and file == folder_of(study).checkpoint(study.best.trial):
                    best = np.inf
            exists = bool(study and study.plan)
            kind = "kill" if kind == "damaged file" else kind
            self.suffer(name, exists, kind)
            with open_studies() as studies:
                study = studies.find(name)
                trials = studies.trials(study) if study else []
            now = {t.number: replace(t, verdict=None) for t in trials if t.finished}
            assert all(now.get(n) == t for n, t in finished.items()), "A finished trial was lost."
            assert not (study and study.active), "The study was left running."
            saved = study and study.best and folder_of(study).saved(study.best.trial)
            assert best == np.inf or (saved and saved.metrics.nats <= best), "The best was lost."
            finished, best = now, saved.metrics.nats if saved else np.inf
            if study and study.plan and study.state in ("finished", "failed"):
                return self.check_end(study, trials, saved)
        raise AssertionError("The faults ran out.")

    def check_end(self, study, trials, saved):
        assert all(trial.finished for trial in trials)
        if study.state == "failed":  # Only if final training kept failing, which it must say.
            assert "Final training failed" in study.error, study.error
        assert study.best.test.nats == saved.metrics.nats, "The figures are of other weights."
        with open_studies() as studies:
            url = studies.database.url.render_as_string(hide_password=False)
        storage = optuna.storages.RDBStorage(url)
        copies = optuna.load_study(study_name=study.name, storage=storage).trials
        storage.engine.dispose()
        assert [c.state.name for c in copies] == [_OPTUNA_STATES[t.state] for t in trials]
        assert not [*folder_of(study).path.glob(".*")], "Half-written files were left behind."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="at least so many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--storage", default="", help="by default, SQLite")
    options = parser.parse_args()
    logging.disable()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(CAS_HOME=f"{folder}/home", CAS_STORAGE=options.storage)
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        run.Executor, storm, kinds = Instant, Storm(Path(folder), options.seed), cycle(KINDS)
        storm.drive(f"calm-{options.seed}", False)  # All is imported once, and not in every child.
        while storm.struck.total() < options.faults:
            storm.weather(kinds)
    print(json.dumps({"studies": storm.studies, "faults": storm.struck.total()} | storm.struck))


if __name__ == "__main__":
    main()
