"""The driver: turns the strategy's rounds into jobs, and the workers' reports into records."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from cas import clock
from cas.controller.planning.front import front
from cas.controller.planning.plan import extended_plan
from cas.controller.policy import POLICY
from cas.controller.reporting.warnings import warnings_at_the_end, warnings_while_running
from cas.controller.search.state import SearchState, best_trial
from cas.controller.search.strategies import strategy_of
from cas.controller.search.verdicts import judge
from cas.data.seen import read_seen
from cas.errors import CasError
from cas.progress import Observer
from cas.records.studies import Best, StudyState
from cas.records.trials import Trial, TrialState
from cas.run.jobs import JobMaker
from cas.run.supervision import StoppedError, Supervisor
from cas.run.teaching import Teacher
from cas.run.trial_log import TrialLog
from cas.schemas.plans import Plan
from cas_workers.executors.interface import Executor
from cas_workers.jobs import AverageJob, Report, ScoreJob, TrainJob

_log = logging.getLogger("cas")

_FIRST_REPORT_SECONDS = 3
"""A job that a worker has taken reports within a second, or later on a busy machine."""
_GRACE_SECONDS, _SILENT_SECONDS = 25.0, 8.0
"""A stop waits so long for trials to save themselves, which is within the 30 seconds that Slurm
and Kubernetes allow, and so long for workers that do not answer."""
_ADVICE = "`cas resume` goes on from here."


class _EndedError(Exception):
    """Leaves the search, once `Driver.ending` has been set."""


def _cause(report: Report) -> str:
    return (report.error or f"its worker {report.lost}").rstrip(".")


class Driver:
    """When it has run, `ending` has the study's state and any error."""

    def __init__(
        self,
        log: TrialLog,
        jobs: JobMaker,
        executor: Executor,
        supervisor: Supervisor,
        observer: Observer,
        measure: Callable[[Best], float],
    ) -> None:
        self._log, self._jobs, self._executor, self._meter = log, jobs, executor, jobs.meter
        self._settings, self._strategy = jobs.settings, strategy_of(jobs.settings)
        self._supervisor, self._observer, self._measure = supervisor, observer, measure
        self._usual_kind = executor.kind
        self._losses: Counter[int] = Counter()
        self._furthest: Counter[int] = Counter()
        self._unscorable: set[int] = set()
        self._paused = {
            t.number for t in log.trials if t.progress.steps and not (t.finished or t.error)
        }
        """Trials that an earlier run left part of the way, and that have not moved in this one."""
        self.ending: tuple[StudyState, str | None] | None = None

    def run(self) -> None:
        try:
            with suppress(_EndedError):
                seen = read_seen(self._log.folder.path)
                self._log.update(warnings=tuple(warnings_while_running(self._jobs.plan, seen)))
                self._end_runs_of_a_smaller_budget()
                while self._having("waiting") or self._propose() or self._teach():
                    self._run_round()
                self._finish()
        finally:
            self._executor.close()
            if not self._supervisor.lost_lock:
                with suppress(CasError):
                    self._put(*(replace(t, state="waiting") for t in self._having("running")))
                    smaller = (shape.finished for shape in self._log.study.settings.shapes)
                    self._log.folder.keep_files_of(self._log.study.best, *smaller)

    @property
    def _has_more_budget(self) -> bool:
        return self._meter.budget.seconds > self._jobs.plan.budget.seconds

    def _end_runs_of_a_smaller_budget(self) -> None:
        """Their batch and falling learning rate suit the old budget, so a new plan takes over.

        Short runs go on: they can be compared only at their whole length.
        """
        for trial in self._having("waiting") if self._has_more_budget else ():
            is_text_limited = self._jobs.plan.of(trial.architecture).is_text_limited
            if not (is_text_limited or trial.proposal.is_short):
                schedule = replace(trial.proposal.schedule, steps=trial.progress.steps)
                self._put(replace(trial, proposal=replace(trial.proposal, schedule=schedule)))

    def _propose(self) -> bool:
        """Judge the round that has ended, and store the next one's trials, if there are any."""
        log, settings, plan = self._log, self._settings, self._jobs.plan
        self._measure_trials()
        if unjudged := [trial for trial in log.trials if trial.verdict is None]:
            log.put(*judge(unjudged, log.trials, plan), stamp=False)
        self._finish_smaller_models()
        if self._has_more_budget:
            terms = self._strategy, settings.space, self._meter.budget, self._jobs.time_left()
            best = best_trial(log.trials, log.folder.checkpoints())
            plan = extended_plan(plan, best, len(log.trials), *terms)
            self._jobs = replace(self._jobs, plan=plan)
            log.update(plan=plan)
            self._observer.planned(Plan.of(plan, settings.keep_trials))
        winner = log.study.best
        state = SearchState(
            trials=tuple(log.trials),
            checkpoints=log.folder.checkpoints(),
            plan=plan,
            space=settings.space,
            seed=settings.seed,
            left=self._jobs.time_left(winner.architecture if winner else plan.bases[0].start),
        )
        proposals = self._strategy.next_round(state)
        numbered = enumerate(proposals, len(log.trials))
        self._put(
            *(Trial(number=n, state="waiting", proposal=p, seed=settings.seed) for n, p in numbered)
        )
        on_front = front(log.trials, settings, winner) if settings.limits else []
        needed = state.worth_keeping.union(on_front, *(p.needs for p in proposals))
        log.folder.keep_only(state.checkpoints if settings.keep_trials else needed)
        return bool(proposals)

    def _finish_smaller_models(self) -> None:
        """One that fails keeps its trial's perplexity, and is not tried again until a resume."""
        for trial in self._log.unscored_smaller:
            if trial.number in self._unscorable:
                continue
            report = self._score(self._jobs.score_smaller(trial), "a smaller model")
            if model := report.finished:
                measure = self._measure(model) if self._settings.select else None
                self._log.set_smaller(replace(model, measure=measure))
            else:
                self._unscorable.add(trial.number)
                _log.warning(
                    "Scoring trial %s failed, so it has no blend and no test perplexity: %s.",
                    trial.number,
                    _cause(report),
                )

    def _teach(self) -> bool:
        """Have any teacher write, and propose again."""
        plan, best = self._jobs.plan, self._log.study.best
        if not (best and (teaching := plan.teaching_to_come)):
            return False

        def while_waiting() -> None:
            self._obey_any_stop()
            self._show()

        teacher = Teacher(teaching, best.architecture, self._jobs, self._executor, while_waiting)
        with suppress(StoppedError), self._supervisor.interruptible():  # It may be downloading.
            teaching = teacher.teach()
        self._obey_any_stop()
        self._jobs = replace(self._jobs, plan=replace(plan, teaching=teaching))
        self._log.update(plan=self._jobs.plan)
        for file in self._log.folder.teacher_weights:
            file.unlink(missing_ok=True)
        return self._propose()

    def _run_round(self) -> None:
        executor, pool, waiting = self._executor, self._jobs.pool, self._having("waiting")
        executor.become("train" if self._jobs.is_data_parallel(waiting[0]) else self._usual_kind)
        running = min(len(waiting), pool.workers)
        self._meter.hold(pool.devices(running), group=pool.devices(executor.group))
        while (waiting := self._having("waiting")) or executor.running:
            self._obey_any_stop()
            if waiting and len(executor.running) < running:
                self._start(waiting[0], running)
            else:
                self._measure_trials()
                self._listen()

    def _measure_trials(self) -> None:
        """Each is stored before it is measured, so a fault in the measure costs no training."""
        for trial in filter(self._settings.awaits_measure, self._log.trials):
            if trial.progress.metrics and self._log.folder.saved(trial.number):
                began = clock.now()
                measure, done = self._measure(Best.of(trial)), trial.progress
                seconds = done.evaluation_seconds + clock.now() - began  # Later runs allow for it.
                done = replace(done, evaluation_seconds=seconds)
                self._put(replace(trial, measure=measure, progress=done))

    def _start(self, trial: Trial, running: int) -> None:
        job: AverageJob | TrainJob
        if trial.proposal.averages:
            job = self._jobs.average(trial, running)
        else:
            best = self._log.best_trial
            rivals = [each for each in self._log.trials if each is best or not each.verdict]
            job = self._jobs.train(trial, rivals, running, self._executor.group)
            is_late = best and job.seconds < job.check_seconds and not trial.progress.steps
            if is_late or not job.schedule.steps:
                cause = "The budget ran out" if is_late else "The plan was made again"
                return self._put(replace(trial, state="pruned", error=f"{cause} first."))
        self._put(replace(trial, state="running", ending=None, error=None))
        return self._executor.submit(trial.number, job)

    def _listen(self) -> None:
        for number, report in self._executor.poll():
            self._check_lock()
            if report.lost:
                report = self._after_loss(number, report.lost)
            self._hear(self._log.trials[number], report)
        if self.ending:
            raise _EndedError

    def _check_lock(self) -> None:
        if self._supervisor.lost_lock:
            raise CasError("The database restarted, and another driver has taken the study over.")

    def _after_loss(self, number: int, cause: str) -> Report:
        """A lost trial goes on from its snapshot, unless it keeps losing workers at one step."""
        self._losses[number] += not self._supervisor.stops
        if self._losses[number] < POLICY.attempts:
            return Report(state="waiting")
        error = f"Its worker {cause}, {POLICY.attempts} times."
        return Report(state="failed", ending="error", error=error)

    def _hear(self, trial: Trial, report: Report) -> None:
        number = trial.number
        if report.progress.steps > self._furthest[number]:
            self._furthest[number], self._losses[number] = report.progress.steps, 0
            self._paused.discard(number)
        if report.progress.steps or report.progress.curve:  # A resumed trial's first are empty.
            trial = replace(trial, progress=report.progress)
        trial = replace(trial, state=report.state, ending=report.ending, error=report.error)
        if trial.state == "failed" and trial.proposal.stage == "final" and number in self._paused:
            # It trained before, so the fault is today's machine. It gets one more chance.
            trial = replace(trial, state="waiting")
        elif trial.state == "failed" and (saved := self._log.folder.saved(number)):
            # Any weights that a failed trial has saved count, with their own perplexity.
            progress = max(trial.progress, saved, key=lambda each: len(each.curve))
            progress = replace(progress, metrics=saved.metrics)
            trial = replace(trial, state="complete", progress=progress)
        self._put(trial)
        if trial.state == "waiting" and trial.error:
            self.ending = "stopped", f"{trial.error.rstrip('.')}. {_ADVICE}"

    def _obey_any_stop(self) -> None:
        """Running trials save themselves, unless that takes too long or a stop is asked again."""
        self._check_lock()
        if not (stops := self._supervisor.stops):
            return
        executor, began = self._executor, clock.now()
        executor.stop_jobs()
        self._observer.doing("Stopping")
        # `cas train` has no other model, so it waits for as long as its worker is alive.
        end = math.inf if self._settings.training else began + _GRACE_SECONDS
        while self._having("running") and self._supervisor.stops == stops and clock.now() < end:
            self._listen()
            if not executor.has_begun and clock.now() - began > _FIRST_REPORT_SECONDS:
                break  # There is nothing to save, and a worker's start can take minutes.
            if min(executor.silent_seconds, clock.now() - began) > _SILENT_SECONDS:
                self.ending = "stopped", None
                raise CasError(f"The workers did not answer, so they were killed. {_ADVICE}")
        self.ending = "stopped", None
        raise _EndedError

    def _finish(self, drops_blend: bool = False) -> None:
        log, failed = self._log, self._having("failed")
        if not (winner := log.best_trial):
            several = "Every trial failed. The last: " if failed[1:] else ""
            self.ending = "failed", f"{several}{log.trials[-1].error}"
            return
        job = self._jobs.score(winner)
        if drops_blend or not log.folder.is_scored(log.study.best, job.words):
            report = self._score(replace(job, blend=None) if drops_blend else job, "the winner")
            if not report.finished:
                self.ending = "stopped", f"Scoring the winner failed: {_cause(report)}. {_ADVICE}"
                return
            log.set_best(report.finished)
        if self._settings.select and (best := log.study.best):
            log.set_best(replace(best, measure=(measure := self._measure(best))))
            if best.blend and self._measure(replace(best, blend=None)) < measure:
                _log.warning("The blend makes the measure of --select worse, so it is left out.")
                self._finish(drops_blend=True)
                return
        self._conclude(log.trials[-1])

    def _score(self, job: ScoreJob, what: str) -> Report:
        self._observer.doing(f"Scoring {what}")
        self._meter.hold(1)
        return self._executor.run(job, while_waiting=self._obey_any_stop)

    def _conclude(self, last: Trial) -> None:
        log, plan, best = self._log, self._jobs.plan, self._log.study.best
        assert best
        spent = self._meter.spent_seconds + self._meter.reserved_seconds
        at_the_end = warnings_at_the_end(plan, log.trials, best, self._settings.limits, spent)
        earlier = warnings_while_running(plan, read_seen(log.folder.path))
        log.update(warnings=(*earlier, *at_the_end))
        self.ending = "finished", None
        if last.state == "failed" and last.proposal.stage == "final":
            kept = f"The best model is still that of trial {best.trial}."
            self.ending = "failed", f"Final training failed: {last.error} {kept}"
        elif self._settings.training and last.error:
            _log.warning("%s Keeping the best weights so far.", last.error)

    def _having(self, state: TrialState) -> list[Trial]:
        return [trial for trial in self._log.trials if trial.state == state]

    def _put(self, *trials: Trial) -> None:
        self._log.put(*trials)
        self._show()

    def _show(self) -> None:
        meter = self._meter
        self._observer.trials(self._log.trials, meter.spent_seconds, meter.budget.seconds)
        self._supervisor.stops = max(self._supervisor.stops, self._observer.asks_to_stop)
