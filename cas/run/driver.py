"""The driver: turns the controller's rounds into jobs, and the workers' reports into records."""

import logging
import math
from collections import Counter
from contextlib import suppress
from dataclasses import replace

from cas import clock, schemas
from cas.controller.costs import Reserve
from cas.controller.limits import front
from cas.controller.plan import is_extended, is_outgrown, next_leg, retimed
from cas.controller.strategies import strategy_of
from cas.controller.strategies.interface import SearchState
from cas.controller.verdicts import judge
from cas.controller.warnings import over_limits, warnings_of
from cas.errors import CasError
from cas.progress import Observer
from cas.records import Allowance, StudyState, Trial, TrialState
from cas.run.jobs import JobMaker
from cas.run.planning import allowance
from cas.run.supervision import Supervisor
from cas.run.trial_log import TrialLog
from cas_workers.executors.interface import Executor
from cas_workers.jobs import Job, Report

_log = logging.getLogger("cas")

_SCORING = -1
"""The ticket for the full figures. A trial's ticket is its number."""
_ATTEMPTS = 3
_LAST_SECONDS = 0.7
_GRACE_SECONDS, _SILENT_SECONDS = 25.0, 8.0
_ADVICE = "`cas resume` goes on from here."


class Driver:
    """When it has run, `ending` has the study's state and any error."""

    def __init__(
        self,
        log: TrialLog,
        jobs: JobMaker,
        executor: Executor,
        supervisor: Supervisor,
        observer: Observer,
    ) -> None:
        self._log, self._jobs, self._executor, self._meter = log, jobs, executor, jobs.meter
        self._supervisor, self._observer = supervisor, observer
        self._losses: Counter[int] = Counter()
        self._furthest: Counter[int] = Counter()
        self._paused = {
            t.number for t in log.trials if t.progress.steps and not (t.finished or t.error)
        }
        """Trials that an earlier run left part of the way, and that have not moved in this one."""
        self._searching = True
        self._is_extended = any(
            is_extended(jobs.plan, log.trials[number], self._left()) for number in self._paused
        )
        self.ending: tuple[StudyState, str | None] | None = None

    def run(self) -> None:
        try:
            self._warn()
            self._advance()
            while not self.ending:
                if self._supervisor.stops:
                    self._wind_down(("stopped", None))
                elif self._meter.wall_seconds_left() < _LAST_SECONDS:
                    self._run_out()
                else:
                    self._dispatch()
                    self._listen()
        finally:
            self._executor.close()
            if not self._supervisor.lost_lock:
                with suppress(CasError):
                    self._put(*(replace(t, state="waiting") for t in self._having("running")))
                    self._log.folder.keep_blend(self._log.best)
                    self._warn()

    def _dispatch(self) -> None:
        executor, waiting = self._executor, self._having("waiting")
        if (
            waiting
            and executor.kind != "local"
            and not (self._jobs.settings.training or executor.running)
        ):
            executor.become("train" if self._jobs.is_data_parallel(waiting[0]) else "tune")
        while executor.free and (taken := self._take()):
            executor.submit(*taken)
        executor.resize(self._wanted_workers)
        devices = self._jobs.pool.devices
        self._meter.hold(devices(max(1, executor.ready)), group=devices(executor.group))

    def _listen(self) -> None:
        for ticket, report in self._executor.poll():
            if self._supervisor.lost_lock:
                raise CasError(
                    "The database restarted, and another driver has taken the study over."
                )
            if report.lost:
                self._hear_of_loss(ticket, report.lost)
            elif ticket == _SCORING:
                self._take_figures(report)
            else:
                self._hear(self._log.trials[ticket], report)

    @property
    def _wanted_workers(self) -> int:
        alone = not self._searching or self._log.trials[-1].proposal.stage in ("warm-up", "final")
        return 1 if alone else self._jobs.pool.workers

    def _take(self) -> tuple[int, Job] | None:
        while self._searching and (waiting := self._having("waiting")):
            trial = waiting[0]
            if job := self._job_for(trial):
                self._put(replace(trial, state="running", error=None))
                return trial.number, job
            self._put(self._cut_short(trial))
            self._advance()
        if self._searching or self._executor.running or self.ending:
            return None
        if not (best := self._log.best_trial):  # Its file has been damaged since.
            self._searching = True
            self._advance()
            return self._take()
        if self._log.folder.is_scored_in_full(self._log.best):  # By an earlier leg.
            self._end()
            return None
        self._observer.doing("Scoring the winner")
        return _SCORING, self._jobs.score(best)

    def _job_for(self, trial: Trial) -> Job | None:
        """None if the trial is not to run."""
        if trial.proposal.averages:
            return self._jobs.average(trial, self._wanted_workers)
        workers, group = self._wanted_workers, self._executor.group
        job = self._jobs.train(trial, self._log.trials, workers, self._reserve(trial), group)
        if self._is_outgrown:  # It ends where it is, so that the next plan can go on from there.
            return replace(job, limit_seconds=0, pace=None) if trial.progress.steps else None
        return job if job.limit_seconds > 1.5 * job.check_seconds or not self._log.best else None

    def _hear(self, trial: Trial, report: Report) -> None:
        # A resumed trial's first reports are empty, and must not blank its record.
        is_empty = not (report.progress.steps or report.progress.curve)
        progress = trial.progress if is_empty else report.progress
        if report.progress.steps > self._furthest[trial.number]:
            self._furthest[trial.number], self._losses[trial.number] = report.progress.steps, 0
            self._paused.discard(trial.number)
        trial = replace(trial, state=report.state, progress=progress, error=report.error)
        if (
            trial.state == "failed"
            and trial.proposal.stage == "final"
            and trial.number in self._paused
        ):
            # It trained before, so the fault is today's machine. It gets one more chance.
            trial = replace(trial, state="waiting")
        self._put(self._salvaged(trial) if trial.state == "failed" else trial)
        if trial.state == "waiting" and trial.error:
            self.ending = "stopped", f"{trial.error.rstrip('.')}. {_ADVICE}"
        self._advance()

    def _hear_of_loss(self, ticket: int, cause: str) -> None:
        """A lost trial goes on from its snapshot, unless it keeps losing workers at one place."""
        self._losses[ticket] += not self._supervisor.stops
        if self._losses[ticket] >= _ATTEMPTS:
            report = Report(state="failed", error=f"Its worker {cause}, {_ATTEMPTS} times.")
        else:
            report = Report(state="waiting")
        if ticket == _SCORING:
            self._take_figures(report)
        else:
            self._hear(self._log.trials[ticket], report)

    def _salvaged(self, trial: Trial) -> Trial:
        """However a trial has ended, any weights that it has saved count, with their own figure."""
        if not (saved := self._log.folder.saved(trial.number)):
            return trial
        progress = max(trial.progress, saved, key=lambda each: len(each.curve))
        return replace(trial, state="complete", progress=replace(progress, metrics=saved.metrics))

    def _cut_short(self, trial: Trial) -> Trial:
        if (kept := self._salvaged(trial)).finished:
            return kept
        cause = "The plan was made again" if self._is_outgrown else "The budget ran out"
        return replace(trial, state="pruned", error=f"{cause} first.")

    def _wind_down(self, ending: tuple[StudyState, str | None] | None) -> None:
        """Running trials save themselves, unless that takes too long or a stop is asked again."""
        executor, began, stops = self._executor, clock.now(), self._supervisor.stops
        executor.stop_jobs()
        self._observer.doing("Stopping")
        # `cas train` has no other model, so it waits for as long as its worker is alive.
        grace = math.inf if self._jobs.settings.training else _GRACE_SECONDS
        while (
            self._having("running")
            and self._supervisor.stops == stops
            and clock.now() < began + grace
        ):
            self._listen()
            if min(executor.silent_seconds, clock.now() - began) > _SILENT_SECONDS:
                self.ending = ending
                raise CasError(f"The workers did not answer, so they were killed. {_ADVICE}")
        self.ending = self.ending or ending

    def _run_out(self) -> None:
        """The budget has no room for more, so the study ends with the best that it has."""
        if self._jobs.settings.training and not self._log.best:
            self._wind_down(None)
        self._executor.close()
        self._put(*(replace(t, state="waiting") for t in self._having("running")))
        if self._log.folder.checkpoints():
            self._put(*map(self._cut_short, self._having("waiting")))
            self._judge_last_round()
        self._end()

    def _having(self, state: TrialState) -> list[Trial]:
        return [trial for trial in self._log.trials if trial.state == state]

    def _put(self, *trials: Trial) -> None:
        self._log.put(*trials)
        self._observer.trials(
            self._log.trials, self._meter.spent_seconds, self._meter.budget.seconds
        )

    def _reserve(self, *trials: Trial) -> Reserve:
        best = self._log.best.architecture if self._log.best else self._jobs.plan.bases[0].start
        return self._jobs.reserve(best, *(trial.architecture for trial in trials))

    def _left(self, aside_seconds: float = 0) -> Allowance:
        return allowance(self._meter, self._jobs.pool, self._jobs.settings.steps, aside_seconds)

    @property
    def _is_outgrown(self) -> bool:
        has_grown = self._is_extended or is_outgrown(self._jobs.plan, self._left())
        return has_grown and not self._jobs.settings.training

    def _follow_the_clock(self) -> None:
        """Take the last round's speeds into the plan, and make a new one if it no longer suits."""
        log, plan, settings = self._log, self._jobs.plan, self._jobs.settings
        leg = log.trials[plan.first_trial :]
        last = [trial for trial in leg if trial.proposal.round == leg[-1].proposal.round]
        for trial in filter(self._jobs.runs_as_measured, reversed(last)):
            plan = retimed(plan, trial)
        is_off_pace = any(trial.is_off_pace for trial in last)
        if is_off_pace or self._is_outgrown:
            promised = plan.promised_tokens or plan.bases[0].tokens if is_off_pace else 0
            strategy = strategy_of(settings)
            plan = next_leg(
                plan, log.best_trial, len(log.trials), strategy, settings.space, self._left()
            )
            plan, self._is_extended = replace(plan, promised_tokens=promised), False
            self._observer.planned(schemas.Plan.of(plan))
        if plan != self._jobs.plan:
            self._jobs = replace(self._jobs, plan=plan)
            log.set_plan(plan)

    def _advance(self) -> None:
        """If the round is complete, judge it and ask for the next."""
        log, settings = self._log, self._jobs.settings
        if not self._searching or not all(trial.finished for trial in log.trials):
            return
        self._judge_last_round()
        self._follow_the_clock()
        state = SearchState(
            trials=log.trials,
            checkpoints=log.folder.checkpoints(),
            plan=self._jobs.plan,
            space=settings.space,
            seed=settings.seed,
            left=self._left(self._reserve().seconds()),
        )
        proposals = strategy_of(settings).next_round(state)
        numbered = enumerate(proposals, len(log.trials))
        self._put(
            *(Trial(number=n, state="waiting", proposal=p, seed=settings.seed) for n, p in numbered)
        )
        needed = [number for proposal in proposals for number in proposal.needs]
        needed += front(log.trials, settings) if settings.limits else []
        log.folder.keep_only(needed + ([log.best.trial] if log.best else []))
        self._searching = bool(proposals)
        if not proposals and not log.best:
            self._end()

    def _judge_last_round(self) -> None:
        trials = self._log.trials
        if unjudged := [trial for trial in trials if trial.verdict is None]:
            self._log.put(*judge(unjudged, trials, self._jobs.plan), stamp=False)

    def _take_figures(self, report: Report) -> None:
        if report.error:
            self.ending = (
                "stopped",
                f"Scoring the winner failed: {report.error.rstrip('.')}. {_ADVICE}",
            )
        elif (best := self._log.best) and (figures := report.figures):
            if figures.test or not (best.test or best.valid == figures.valid):
                best = replace(best, valid=figures.valid, test=figures.test, blend=report.blend)
                best = replace(best, old_text=report.old_text, serving=report.serving)
                self._log.set_figures(replace(best, blocks=report.blocks, untuned=report.untuned))
            if report.state == "complete":
                self._end()

    def _warn(self) -> None:
        log, meter, has_ended = self._log, self._meter, self.ending and self.ending[0] == "finished"
        spent = meter.spent_seconds + meter.reserved_seconds
        share = spent / meter.budget.seconds if has_ended else None
        log.set_warnings(
            warnings_of(self._jobs.plan, log.trials, log.best, share)
            + over_limits(log.best, self._jobs.settings.limits)
        )

    def _end(self) -> None:
        best, failed, last = self._log.best, self._having("failed"), self._log.trials[-1:]
        if best and last[0].state == "failed" and last[0].proposal.stage == "final":
            kept = f"The best model is still that of trial {best.trial}."
            self.ending = "failed", f"Final training failed: {last[0].error} {kept}"
        elif best:
            self.ending = "finished", None
            if self._jobs.settings.training and last[0].error:
                _log.warning("%s Keeping the best weights so far.", last[0].error)
        elif failed:
            several = "Every trial failed. The last: " if failed[1:] else ""
            self.ending = "failed", f"{several}{failed[-1].error}"
        else:
            advice = "Go on with `cas resume --add-budget`."
            self.ending = "stopped", f"The budget ran out before the first trial ended. {advice}"
