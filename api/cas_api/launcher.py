"""Running each study in a detached process, which outlives the server.

A request is stored as a study in the state `starting`, and the process is given only its name.
"""

import os
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from subprocess import DEVNULL, Popen

import sqlalchemy as sa

from cas.controller.budget import parse_budget
from cas.errors import CasError, ConflictError, InputError, about
from cas.files import home
from cas.records.studies import Study
from cas.run import manage
from cas.schemas.requests import ResumeRequest, StudyRequest
from cas.store.folder import folder_of
from cas.store.studies import Studies, launch_lock

_PAUSE_SECONDS = 0.1


class Launcher:
    def __init__(self, studies: Studies, most: int) -> None:
        self._studies, self._most, self._locks = studies, most, studies.database.locks

    def start(self, request: StudyRequest, wait_seconds: float) -> Study:
        """Every path in `request` must be absolute. One that is refused in time leaves no study."""
        seeds, request = tuple(request.seeds or ()), manage.for_each_seed(self._studies, request)[0]
        settings, key = manage.settings_for(request, cwd_counts=False), manage.new_key()
        settings = replace(settings, seeds=seeds)
        with self._locks.waiting_for("launching"), ExitStack() as launch:
            self._studies.check_name_is_free(request.study or "")
            self.check_room()
            launch.enter_context(self._locks.waiting_for(launch_lock(key)))
            study = manage.create(
                self._studies, request.study, parse_budget(request.budget), settings, key
            )
            process = self._spawn(study, launch.pop_all(), seeds[1:])
        return self._outcome(study, process, wait_seconds)

    def resume(self, name: str, request: ResumeRequest, wait_seconds: float) -> Study:
        with self._locks.waiting_for("launching"), ExitStack() as launch:
            with manage.holding(self._studies, name) as (study, _):
                if study.state == "finished" and request.add_budget is None:
                    raise ConflictError(
                        f"{name!r} has finished. To search further, add to its budget."
                    )
                self.check_room(besides=name)
                launch.enter_context(self._locks.waiting_for(launch_lock(study.key)))
                manage.ask_to_resume(self._studies, study, request)
            process = self._spawn(study, launch.pop_all())
        return self._outcome(study, process, wait_seconds)

    def check_room(self, besides: str = "") -> None:
        others = [study for study in self._studies.all() if study.active and study.name != besides]
        if len(others) >= self._most:
            raise ConflictError(
                f"This server has no room for another search: --max-searches is {self._most}. "
                "Stop one, or wait for it to finish."
            )

    def _spawn(self, study: Study, launch: ExitStack, seeds: Sequence[int] = ()) -> Popen[bytes]:
        """`launch` holds the launch lock, until the process has the study's own or has ended."""
        with launch:
            folder = folder_of(study).path
            # A resumed study without its folder is refused by the driver, which must not find one.
            folder = folder if folder.is_dir() or not study.plan else home()
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / "driver.log").open("wb") as log:
                process = Popen(
                    [sys.executable, "-P", "-m", "cas.run", study.name, *map(str, seeds)],
                    stdin=DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd=folder,  # Where no folder of the user's can be taken for a Hub id.
                    env=self.environment(),
                    start_new_session=True,
                )
            watched = study, process, launch.pop_all()
            threading.Thread(target=self._watch, args=watched, daemon=True).start()
        return process

    def _watch(self, study: Study, process: Popen[bytes], launch: ExitStack) -> None:
        with launch, suppress(sa.exc.SQLAlchemyError):
            while process.poll() is None and not self._locks.is_held(study.key):
                time.sleep(_PAUSE_SECONDS)
        process.wait()  # Or it would stay as a zombie.

    def environment(self) -> dict[str, str]:
        """The storage may hold a password, so it travels here alone. Folders are made absolute."""
        storage = self._studies.database.url_with_password
        own = {"CAS_STORAGE": storage, "CAS_HOME": str(home()), "PYTHONUTF8": "1"}
        for name in ("CAS_DATA_DIR", "HF_HOME"):
            if folder := os.environ.get(name):
                own[name] = str(Path(folder).expanduser().absolute())
        return {name: value for name, value in os.environ.items() if name != "CAS_TOKEN"} | own

    def _outcome(self, asked: Study, process: Popen[bytes], wait_seconds: float) -> Study:
        """The study once it runs, or as it is when the wait is over. A refusal is raised."""
        deadline = time.monotonic() + wait_seconds
        study = self._studies.get(asked.name)
        while study.state == "starting" and time.monotonic() < deadline:
            time.sleep(_PAUSE_SECONDS)
            study = self._studies.get(asked.name)
        if study.error and study.spent_seconds == asked.spent_seconds:
            status = process.wait()
            while self._studies.is_driven(study):
                time.sleep(_PAUSE_SECONDS)
            if not study.plan:
                manage.discard(self._studies, study.name)
            with about(study.settings.refused_key or ""):
                raise (InputError if status == 2 else CasError)(study.error)
        return study
