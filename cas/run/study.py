"""A study's life in one driver: prepare, plan, dispatch, record, and for `cas train`, export."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import sqlalchemy as sa

from cas.controller.budget import Meter, parse_budget
from cas.errors import CasError, DamagedFileError
from cas.exporting.writing import export_trained
from cas.files import cache_folder
from cas.progress import Observer
from cas.records.plans import Budget
from cas.records.studies import Study, StudyState
from cas.run import manage, selecting
from cas.run.driver import Driver
from cas.run.jobs import JobMaker
from cas.run.planning import Planner, needs_shaping
from cas.run.supervision import StoppedError, Supervisor
from cas.run.trial_log import TrialLog, check_optuna
from cas.schemas.plans import Plan
from cas.schemas.requests import ResumeRequest, StudyRequest
from cas.schemas.studies import StudySummary, Trained
from cas.store.folder import StudyFolder, exported_files, folder_of, is_exported
from cas.store.locks import Held
from cas.store.studies import Studies, open_studies, this_process
from cas_workers.executors.interface import Executor, Kind

_log = logging.getLogger("cas")


def start(
    request: StudyRequest, studies: Studies, observer: Observer, spent_seconds: float = 0
) -> Study:
    """Run a new study until it ends or is stopped. One that is refused leaves nothing behind."""
    settings, key = manage.settings_for(request), manage.new_key()
    with studies.driving(key) as held:
        study = manage.create(studies, request.study, parse_budget(request.budget), settings, key)
        try:
            _Run(studies, study, held, observer, spent_seconds, request.select).to_the_end()
        except BaseException:
            with suppress(sa.exc.OperationalError):
                if not studies.get(study.name).plan:
                    manage.remove(studies, study)
            raise
    return studies.get(study.name)


def start_seeds(
    request: StudyRequest, studies: Studies, observer: Observer, spent_seconds: float = 0
) -> Iterator[str]:
    """One study after another, until one does not finish. Yields each one's name as it ends."""
    for each in manage.for_each_seed(studies, request):
        study = start(each, studies, observer, spent_seconds)
        yield study.name
        if study.state != "finished":
            break
        spent_seconds = 0


def resume(
    name: str,
    request: ResumeRequest,
    studies: Studies,
    observer: Observer,
    spent_seconds: float = 0,
    select: object = None,
) -> Study:
    """Go on with a study. If that is refused, the study is as it was."""
    with manage.holding(studies, name) as (study, held):
        if study.state == "finished" and not request.add_budget:
            if not is_exported(study) and (loss := folder_of(study).lost_best(study)):
                raise DamagedFileError(loss)
            _log.warning("This study has finished. To search further, give --add-budget.")
            return study
        asked = manage.ask_to_resume(studies, study, request, select)
        try:
            _Run(studies, asked, held, observer, spent_seconds, select).to_the_end()
        finally:
            manage.withdraw(studies, asked, study.error)
    return studies.get(name)


def carry_out(studies: Studies, study: Study, held: Held, spent_seconds: float) -> bool:
    """Run a study that is `starting`. Returns whether it finished. A refusal is stored."""
    try:
        _Run(studies, study, held, Observer(), spent_seconds).to_the_end()
    except Exception as error:
        cause = studies.database.hide_password(str(error))
        manage.withdraw(studies, study, cause, getattr(error, "key", None))
        raise
    return studies.get(study.name).state == "finished"


def dry_run(
    request: StudyRequest,
    storage: str | None,
    observer: Observer,
    spent_seconds: float = 0,
    cwd_counts: bool = True,
) -> Plan:
    """The plan alone. Nothing is stored."""
    settings = manage.settings_for(request, cwd_counts)
    meter = Meter(parse_budget(request.budget), spent_seconds)
    with (
        Executor("tune" if request.ray_address else "local", settings.hardware) as executor,
        TemporaryDirectory(dir=cache_folder("shapes")) as scratch,
    ):
        database = partial(open_studies, storage)
        folder = StudyFolder(Path(scratch)) if needs_shaping(settings) else None
        plan = Planner(executor, meter, observer).first(settings, folder, database)[2]
    return Plan.of(plan, settings.keep_trials)


class _Run:
    """Of a study that is `starting`, and whose lock is held."""

    def __init__(
        self,
        studies: Studies,
        study: Study,
        held: Held,
        observer: Observer,
        spent_seconds: float,
        select: Any = None,
    ) -> None:
        assert study.start
        self._studies, self._observer, self._select = studies, observer, select
        self._study, self._start = study, study.start
        budget = Budget(study.total_seconds + study.start.added_seconds, study.budget_kind)
        self._meter = Meter(budget, study.spent_seconds + spent_seconds)
        self._supervisor = Supervisor(studies, study, held, self._meter)

    def to_the_end(self) -> None:
        """The study's state afterwards says how it went."""
        hardware, settings = self._start.hardware, self._study.settings
        # Ray Tune runs a search. `cas train` starts Ray only for several workers.
        kind: Kind = "train" if settings.training else "tune"
        if settings.training and (hardware.workers or 1) == 1 and not hardware.ray_address:
            kind, hardware = "local", replace(hardware, workers=1)
        executor = Executor(kind, hardware, exact=settings.steps is not None)
        with self._supervisor, executor:
            try:
                with self._supervisor.interruptible():
                    jobs = self._prepare_and_plan(executor)
            except StoppedError:
                self._studies.update(self._study, state=self._start.after, start=None)
                return
            self._studies.update(
                self._study,
                state="running",
                start=None,
                driver=this_process(),
                settings=jobs.settings,
                plan=jobs.plan,
                total_seconds=self._meter.budget.seconds,
                spent_seconds=self._meter.spent_seconds,
            )
            self._supervisor.charging = True
            self._observer.studying(self._study)
            with self._recording():
                self._drive(jobs, executor)

    def _prepare_and_plan(self, executor: Executor) -> JobMaker:
        studies, study, folder = self._studies, self._study, folder_of(self._study)
        folder.clear_leftovers()
        if loss := folder.lost_best(study):
            _log.warning("%s The study goes on from what is left.", loss)
        check_optuna(studies, study)
        asked = replace(study.settings, hardware=self._start.hardware, data=self._start.data)
        planner = Planner(executor, self._meter, self._observer)
        if study.plan:
            planned = planner.resumed(study, asked, studies.trials(study))
        else:
            planned = planner.first(asked, folder, lambda: nullcontext(studies))
        settings, inputs, plan, corpus = planned
        folder.keep_given(filter(None, [settings.tune_on]))
        self._study = replace(study, settings=settings, plan=plan)
        return JobMaker(settings, plan, inputs, corpus, folder, executor.groups, self._meter)

    @contextmanager
    def _recording(self) -> Iterator[None]:
        """However the work ends, the study says how, unless another driver has it now."""
        self._ending: tuple[StudyState, str | None] = "interrupted", None
        try:
            yield
        except Exception as cause:
            self._ending = self._ending[0], self._studies.database.hide_password(str(cause))
            if isinstance(cause, OSError):
                raise CasError(f"{self._ending[1]}. Put that right, then `cas resume`.") from cause
            raise
        finally:
            self._meter.hold(1)
            state, error = self._ending
            if not self._supervisor.lost_lock:
                folder_of(self._study).clear_leftovers()
                spent = self._meter.spent_seconds
                with suppress(sa.exc.OperationalError):  # A full disk: it reads as interrupted.
                    self._studies.update(self._study, state=state, error=error, spent_seconds=spent)

    def _drive(self, jobs: JobMaker, executor: Executor) -> None:
        with closing(TrialLog(self._studies, self._study, self._meter)) as log:
            measure = partial(selecting.measure, self._study, self._select)
            driver = Driver(log, jobs, executor, self._supervisor, self._observer, measure)
            try:
                driver.run()
            finally:
                self._ending = driver.ending or self._ending
                if jobs.settings.training and log.study.best and not self._supervisor.lost_lock:
                    self._export(log.study)

    def _export(self, study: Study) -> None:
        """The study's own weights go only once they are finished, and safe in the export."""
        self._observer.doing("Exporting")
        training = None
        try:
            training = export_trained(study)
            self._studies.update(study, settings=replace(study.settings, training=training))
        except (OSError, CasError, sa.exc.OperationalError) as error:
            # An export that the study has no record of would stand in the way of the next.
            written = replace(study, settings=replace(study.settings, training=training))
            for file in exported_files(written):
                file.unlink()
            self._ending, name = ("stopped", None), shlex.quote(study.name)
            cause = self._studies.database.hide_password(str(getattr(error, "orig", error)))
            raise CasError(
                f"Cannot export the model: {cause.strip().rstrip('.')}. It is kept as a study: put "
                f"that right and run `cas resume {name}`, or use `cas export {name} DIR`."
            ) from error
        if self._ending[0] == "finished" and study.settings.target == "cas":
            folder_of(study).delete(but_teacher=True)


def trained(study: Study, out: Path) -> Trained:
    """What `cas train` answers with: the metrics of its export. It is an error if there is none."""
    summary, name = StudySummary.of(study), shlex.quote(study.name)
    written = study.settings.training.written if study.settings.training else None
    if not (study.best and written):
        raise CasError(study.error or f"Stopped before any training. To go on: cas resume {name}")
    if study.state != "finished":
        _log.warning(
            "%s These are the best weights so far. To go on: cas resume %s",
            study.error or "Stopped.",
            name,
        )
    shared = {key: getattr(summary, key) for key in ("study", "unit", "state", "budget")}
    best = written.best or study.best
    shared |= {"format": best.architecture.target, "precision": best.architecture.precision}
    return Trained.of(best, out=out, change=written.change, warnings=written.warnings, **shared)
