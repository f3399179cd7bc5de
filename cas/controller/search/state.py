"""A study between two rounds, as a strategy sees it."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from cas.controller.budget import TimeLeft
from cas.controller.costs import planned_cost
from cas.controller.policy import POLICY
from cas.records.plans import BasePlan, Plan
from cas.records.trials import Schedule, Trial
from cas_spaces.architecture import Architecture, has_same_layers
from cas_spaces.space import Space


def best_trial(
    trials: Iterable[Trial], checkpoints: Collection[int], any_size: bool = False
) -> Trial | None:
    """The lowest in rank among the trials whose weights exist, finished or not.

    One that has a control counts once it is kept: until then its gain may be chance. The front's
    smaller models count only with `any_size`: one may win, but the search does not go on from it.
    """

    def rank(trial: Trial) -> tuple[float, ...]:
        is_unproven = trial.proposal.control is not None and not trial.is_kept
        # A short run can be ahead of a full one on a user's noisy measure, but only by chance.
        is_short = trial.proposal.stage in ("opening", "round")
        return is_unproven, is_short and has_full_run, *trial.rank

    usable = [t for t in trials if t.number in checkpoints and t.word_perplexity is not None]
    usable = [trial for trial in usable if any_size or trial.proposal.stage != "front"]
    has_full_run = any(t.measure is not None and not t.proposal.is_short for t in usable)
    return min(usable, key=rank, default=None)


def are_alike(one: Trial, other: Trial) -> bool:
    """Whether their weights can be averaged. A teacher's text gives the head more classes."""
    has_same_text = one.proposal.taught == other.proposal.taught
    return has_same_text and has_same_layers(one.architecture, other.architecture)


@dataclass(frozen=True, slots=True, kw_only=True)
class SearchState:
    """All its trials have finished and been judged."""

    trials: Sequence[Trial]
    checkpoints: frozenset[int]
    """The trials whose weights are still on disk."""
    plan: Plan
    space: Space
    seed: int
    left: TimeLeft
    """Until the final evaluation must begin."""

    @property
    def planned(self) -> Sequence[Trial]:
        """The trials of the present plan."""
        return self.trials[self.plan.first_trial :]

    @property
    def round(self) -> int:
        """The number of the round to be proposed."""
        return self.trials[-1].proposal.round + 1 if self.trials else 0

    @property
    def last_round(self) -> list[Trial]:
        """The front's round does not count: its smaller models say nothing of the incumbent."""
        own = [trial for trial in self.planned if trial.proposal.stage != "front"]
        return [trial for trial in own if trial.proposal.round == own[-1].proposal.round]

    @property
    def failed_rounds(self) -> int:
        """In a row, up to now."""
        failed = takewhile(lambda trial: trial.state == "failed", reversed(self.planned))
        return len({trial.proposal.round for trial in failed})

    @property
    def best(self) -> Trial | None:
        return best_trial(self.trials, self.checkpoints)

    @property
    def incumbent(self) -> Trial | None:
        """The single run that was kept last, which moves are made from and compared with."""
        runs = (t for t in reversed(self.trials) if t.is_kept and not t.proposal.averages)
        return next(runs, None)

    def best_like(self, run: Trial, before: int | None = None) -> Trial | None:
        """Among the runs and averages whose weights could be averaged with its own."""
        alike = (trial for trial in self.trials[:before] if are_alike(trial, run))
        return best_trial(alike, self.checkpoints)

    @property
    def worth_keeping(self) -> set[int]:
        """The trials whose weights a later round may need, beside those that it names."""
        growing = self.incumbent and self.best_like(self.incumbent)
        return {trial.number for trial in (self.best, growing) if trial}

    @property
    def architecture(self) -> Architecture:
        """The one to go on with. If that has itself just diverged, its learning rate is lowered."""
        last, incumbent = self.last_round, self.incumbent
        own = next((trial.architecture for trial in last if trial.proposal.control is None), None)
        if own and all(trial.ending == "divergence" for trial in last):
            lowered = max(1e-9, POLICY.diverged_rate_factor * own.learning_rate)
            lower = [r for r in self.space.learning_rates or [lowered] if r < own.learning_rate]
            return replace(own, learning_rate=max(lower, default=own.learning_rate))
        if incumbent and (incumbent.number >= self.plan.first_trial or self.plan.is_exhausted):
            return incumbent.architecture
        return self.plan.bases[0].start

    @property
    def base(self) -> BasePlan:
        return self.plan.of(self.architecture)

    def schedule_of(self, run: Trial) -> Schedule:
        """For a run from the base's weights that is as long as this one."""
        if not run.proposal.inherits and run.ending != "deadline":
            return run.proposal.schedule
        steps = math.ceil(run.tokens_trained / self.base.recipe.batch_tokens)
        return replace(self.base.schedule, steps=steps)

    def run_seconds(self, architecture: Architecture, schedule: Schedule) -> float:
        """By the cost model, corrected by how long the latest run really took."""
        price, words = planned_cost(self.plan, architecture), self.plan.sample_words
        seconds = price.run_seconds(schedule.steps, schedule.checks, words)
        timed = (t for t in reversed(self.trials) if t.state == "complete" and t.progress.steps)
        if last := next(timed, None):
            done, its_price = last.progress, planned_cost(self.plan, last.architecture)
            took = done.train_seconds + done.evaluation_seconds
            seconds *= took / its_price.run_seconds(done.steps, len(done.curve), words)
        return seconds + price.check_seconds(0)
