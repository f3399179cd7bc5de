"""From a trial to the job that a worker runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cas.controller.budget import Meter
from cas.controller.costs import SHUTDOWN_SECONDS, Cost, Reserve, cost, pays_in_parallel
from cas.records import Plan, Settings, Trial
from cas.store.folder import StudyFolder
from cas_spaces.architecture import Architecture
from cas_workers.executors.link import Pool
from cas_workers.jobs import AverageJob, JobInputs, Pace, ScoreJob, TrainJob

_MAX_LOSS_SECONDS = 60
_MAX_LOSS_SHARE = 0.02
_PACE_TOLERANCE = 3
"""The batch follows the square root of the tokens, so a smaller change is not worth a new plan."""


@dataclass(frozen=True, slots=True, kw_only=True)
class JobMaker:
    settings: Settings
    plan: Plan
    inputs: Sequence[JobInputs]
    folder: StudyFolder
    pool: Pool
    meter: Meter

    def _cost(self, architecture: Architecture) -> Cost:
        return cost(self.plan.of(architecture), architecture)

    def _shared(self, trial: Trial) -> dict[str, Any]:
        return {
            "inputs": self.inputs[self.settings.place_of(trial.architecture)],
            "device": self.settings.hardware.device,
            "checkpoint": self.folder.checkpoint(trial.number),
            "patience_seconds": self._cost(trial.architecture).patience_seconds,
        }

    def reserve(self, *architectures: Architecture) -> Reserve:
        seconds = self.plan.allowance.alone_seconds
        return Reserve(plan=self.plan, architectures=architectures, budget_seconds=seconds)

    def runs_as_measured(self, trial: Trial) -> bool:
        """Whether its speed can be set against the plan's. Alone, it has other workers' cores."""
        is_alone = trial.proposal.stage in ("warm-up", "final")
        shares_cores = self.pool.sharing(self.pool.workers) > 1 and not self.pool.gpus
        is_faster = (is_alone and shares_cores) or self.is_data_parallel(trial)
        return not (self.plan.allowance.steps or is_faster)

    def is_data_parallel(self, trial: Trial) -> bool:
        """Whether all of a search's GPUs train it together. A device budget would gain nothing."""
        plan, pool = self.plan, self.pool
        if trial.proposal.stage != "final" or self.meter.budget.kind == "device" or not pool.gpus:
            return False
        return pays_in_parallel(plan, trial.architecture, pool.workers, pool.one_machine)

    def train(
        self, trial: Trial, trials: Sequence[Trial], running: int, reserve: Reserve, group: int = 1
    ) -> TrainJob:
        """For one of `running` workers, or for a `group` of them."""
        proposal, price = trial.proposal, self._cost(trial.architecture)
        control = None if proposal.control is None else trials[proposal.control]
        paces = control and control.state == "complete" and not proposal.schedule.decays
        if proposal.coordinate == "base" and self.settings.limits:
            paces = False  # A loser may still be on the front.
        inherited = proposal.parent if proposal.inherits else None
        devices, budget = self.pool.devices(running), self.meter.budget
        budget_seconds = budget.seconds / (devices if budget.kind == "device" else 1)
        check_seconds = price.check_seconds(self.plan.sample_words)
        is_whole = proposal.stage == "rerun"
        averaging = 1.5 * price.averaging_seconds(self.plan.sample_words, running) * is_whole
        return TrainJob(
            **self._shared(trial),
            sharing=self.pool.sharing(running * group),
            snapshot=self.folder.snapshot(trial.number),
            parent=None if inherited is None else self.folder.checkpoint(inherited),
            rival=control.progress.curve[0] if control and paces else None,
            architecture=trial.architecture,
            recipe=self.plan.of(trial.architecture).recipe,
            schedule=proposal.schedule,
            seed=trial.seed,
            shuffle=proposal.shuffle,
            sample_words=self.plan.sample_words,
            check_seconds=check_seconds,
            limit_seconds=self.meter.wall_seconds_left(devices, reserve.seconds()) - averaging,
            pace=self._pace(trial, reserve),
            max_loss_seconds=max(_MAX_LOSS_SECONDS, _MAX_LOSS_SHARE * budget_seconds),
            exact=self.plan.allowance.steps is not None,
            checks_on_stop=self.settings.training is not None,
        )

    def _pace(self, trial: Trial, reserve: Reserve) -> Pace | None:
        if self.plan.allowance.steps:
            return None
        price, bounds = self._cost(trial.architecture), (0.0, math.inf)
        may_replan = trial.proposal.stage == "final" and not self.settings.training
        if may_replan and self.runs_as_measured(trial):
            each = price.training_seconds(1)
            bounds = each / _PACE_TOLERANCE, each * _PACE_TOLERANCE
        scoring = price.scoring_seconds(1)
        return Pace(token_seconds=scoring, reserve=reserve, training_seconds=bounds)

    def average(self, trial: Trial, running: int) -> AverageJob:
        members = trial.proposal.averages
        return AverageJob(
            **self._shared(trial),
            sharing=self.pool.sharing(running),
            members=tuple((self.folder.checkpoint(number), runs) for number, runs in members),
            recipe=self.plan.of(trial.architecture).recipe,
            sample_words=self.plan.sample_words,
        )

    def score(self, trial: Trial) -> ScoreJob:
        """With all the time that is left. The worker scores less if it proves too slow."""
        price, planned = self._cost(trial.architecture), self.plan.allowance.alone_seconds
        left = self.meter.wall_seconds_left(1) - SHUTDOWN_SECONDS
        reserve = price.untuned_reserve(planned, least := self.plan.sample_words)
        scoring = left - price.preparing_seconds(planned) - reserve
        spare = scoring - price.figures_seconds()
        fits = price.figures_seconds() <= 1.2 * scoring
        return ScoreJob(
            **self._shared(trial),
            limit_seconds=left,
            words=None if fits else max(least, price.part_words(left - reserve, planned)),
            least_words=least,
            untuned_seconds=price.untuned_seconds(least),
            reserve_seconds=reserve,
            blend=self.folder.new_blend() if self.settings.blend else None,
            public_text=self.settings.public_text,
            counting_seconds=max(1.5 * price.counting_seconds(planned), spare / 2),
            limits=self.settings.limits,
        )
