"""From a trial to the job that a worker runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from cas.controller.budget import Meter, TimeLeft
from cas.controller.costs import Cost, planned_cost
from cas.controller.planning.limits import with_room_for_a_blend
from cas.controller.planning.plan import FinalEvaluation, final_evaluation, pays_in_parallel
from cas.controller.planning.recipe import warmup_steps
from cas.controller.policy import POLICY
from cas.data.lexicon import Lexicon
from cas.data.text import Corpus
from cas.data.tokens import tokenise
from cas.records.plans import Plan
from cas.records.studies import Settings
from cas.records.trials import Trial
from cas.store.folder import StudyFolder
from cas_spaces.architecture import Architecture
from cas_workers.executors.link import Pool
from cas_workers.jobs import AverageJob, JobInputs, LastRun, ScoreJob, TrainJob


@dataclass(frozen=True, slots=True)
class JobMaker:
    settings: Settings
    plan: Plan
    inputs: Sequence[JobInputs]
    corpus: Corpus
    folder: StudyFolder
    pool: Pool
    meter: Meter

    def time_left(self, *winners: Architecture) -> TimeLeft:
        """Until the study's one deadline, which leaves the time to evaluate any of `winners`."""
        evaluating = max((self._evaluation(each).seconds for each in winners), default=0)
        return self.pool.time_left(self.meter).less(evaluating)

    def is_data_parallel(self, trial: Trial) -> bool:
        """Whether all of a search's GPUs train it together. A device budget would gain nothing."""
        pool, is_wall = self.pool, self.meter.budget.kind == "wall"
        may_share = trial.proposal.stage == "final" and is_wall and pool.gpus
        return may_share and pays_in_parallel(
            self.plan, trial.architecture, pool.workers, pool.one_machine
        )

    def train(self, trial: Trial, rivals: list[Trial], running: int, group: int) -> TrainJob:
        """For one of `running` workers, or a `group` of them. Any of `rivals` may yet win."""
        proposal, price = trial.proposal, planned_cost(self.plan, trial.architecture)
        base = self.plan.of(trial.architecture)
        words, recipe = self.plan.sample_words, base.recipe
        runs = max(1, proposal.schedule.steps) * recipe.batch_tokens / base.useful_tokens
        if proposal.is_short or proposal.taught:
            recipe = replace(recipe, warmup_steps=warmup_steps(proposal.schedule.steps))
        left = self.time_left(*(each.architecture for each in rivals))
        is_by_device = self.meter.budget.kind == "device"
        seconds = left.alone_seconds / (self.pool.devices(running) if is_by_device else 1)
        if proposal.stage == "rerun":
            seconds -= price.averaging_seconds(words, running)
        return TrainJob(
            **self._shared(trial, running * group),
            snapshot=self.folder.snapshot(trial.number),
            parent=self.folder.checkpoint(proposal.parent or 0) if proposal.inherits else None,
            architecture=trial.architecture,
            recipe=recipe,
            schedule=proposal.schedule,
            seed=trial.seed,
            shuffle=proposal.shuffle,
            real_share=min(POLICY.most_real_share, POLICY.most_real_runs / runs),
            sample_words=words,
            check_seconds=price.check_seconds(words),
            seconds=seconds,
            exact=self.plan.steps is not None,
            checks_on_stop=self.settings.training is not None,
        )

    def average(self, trial: Trial, running: int) -> AverageJob:
        members = trial.proposal.averages
        return AverageJob(
            **self._shared(trial, running),
            members=tuple((self.folder.checkpoint(number), runs) for number, runs in members),
            recipe=self.plan.of(trial.architecture).recipe,
            sample_words=self.plan.sample_words,
        )

    def score(self, trial: Trial) -> ScoreJob:
        """As planned. The untuned base is scored too if time is left over."""
        evaluation, words = self._evaluation(trial.architecture), self.plan.sample_words
        needed = planned_cost(self.plan, trial.architecture).untuned_seconds(words)
        has_time = self.time_left(trial.architecture).alone_seconds > needed
        return ScoreJob(
            **self._shared(trial, 1),
            model=self.folder.model_of(trial),
            words=evaluation.words,
            untuned_words=words if evaluation.scores_untuned or has_time else None,
            longer_window=evaluation.longer_window,
            blend=self.folder.new_file("blend") if self.settings.blend else None,
            public_text=self.settings.public_text,
            limits=self.settings.limits,
            seen_bytes=self.folder.seen_bytes if self.settings.target == "cas" else 0,
            last_run=self._last_run(trial) if self.settings.train_on_valid else None,
        )

    def _last_run(self, trial: Trial) -> LastRun:
        base = self.plan.of(trial.architecture)
        steps = math.ceil(POLICY.last_run_share * base.tokens / base.recipe.batch_tokens)
        recipe = replace(base.recipe, warmup_steps=warmup_steps(steps), compiled=False)
        file = self.folder.new_file("final")
        return LastRun(checkpoint=file, recipe=recipe, steps=steps, seed=trial.seed)

    def score_smaller(self, trial: Trial) -> ScoreJob:
        """Within the front's share of the budget, and so perhaps on less text than the winner."""
        plan, settings, at = self.plan, self.settings, trial.architecture
        own = final_evaluation(plan.of(at), POLICY.front_share * plan.seconds, plan.sample_words)
        limits = with_room_for_a_blend(settings.serving_of(at), settings.limits)
        return replace(self.score(trial), words=own.words, untuned_words=None, limits=limits)

    def _evaluation(self, winner: Architecture) -> FinalEvaluation:
        plan = self.plan
        return final_evaluation(plan.of(winner), plan.seconds, plan.sample_words, winner)

    def inputs_of(self, architecture: Architecture, taught: bool) -> JobInputs:
        inputs = self.inputs[self.settings.place_of(architecture)]
        if not taught:
            return inputs
        written = self.folder.teacher_text(self.corpus)
        lexicon = Lexicon(inputs.base.tokenizer_file, inputs.conventions)
        return replace(inputs, written_tokens_folder=tokenise(written, lexicon))

    def placed(self, inputs: JobInputs, price: Cost, running: int) -> dict[str, Any]:
        """The fields of any job that is one of so many."""
        sharing = self.pool.sharing(running)
        return {"inputs": inputs, "sharing": sharing, "patience_seconds": price.patience_seconds}

    def _shared(self, trial: Trial, running: int) -> dict[str, Any]:
        inputs = self.inputs_of(trial.architecture, trial.proposal.taught)
        placed = self.placed(inputs, planned_cost(self.plan, trial.architecture), running)
        return placed | {"checkpoint": self.folder.checkpoint(trial.number)}
