"""A whole search played out against a model of training, in no time at all.

The plan, the strategy and the verdicts are the product's own. A subclass says what training gives.
"""

import math
from dataclasses import replace
from random import Random

from cas.controller.budget import TimeLeft
from cas.controller.costs import cost
from cas.controller.planning.plan import extended_plan, final_evaluation, first_plan
from cas.controller.planning.teaching import suited_teachers, with_best_teacher
from cas.controller.search.state import SearchState, best_trial
from cas.controller.search.strategies import STRATEGIES
from cas.controller.search.verdicts import judge
from cas.records.metrics import Metrics
from cas.records.plans import Budget
from cas.records.trials import Point, Progress, Trial
from cas_spaces.space import load_space

DIFFICULTY = [Random(block).gauss(0, 0.5) for block in range(24)]
DIFFICULTY = [each - sum(DIFFICULTY) / len(DIFFICULTY) for each in DIFFICULTY]


def point(tokens, nats, noise=None, spread=0.01):
    blocks = tuple(nats + hard + (noise.gauss(0, spread) if noise else 0) for hard in DIFFICULTY)
    mean = sum(blocks) / len(blocks)
    return Point(tokens=tokens, train_seconds=1, nats_per_word=mean, blocks=blocks)


def progress(curve, tokens, seconds, steps=1, kept=None, evaluation_seconds=0):
    nats = 1000 * (kept or curve[-1]).nats_per_word
    return Progress(
        fraction=1,
        steps=steps,
        tokens=tokens,
        train_seconds=seconds,
        evaluation_seconds=evaluation_seconds,
        curve=tuple(curve),
        metrics=Metrics(nats=nats, words=1000, tokens=1000, bytes=5000),
    )


class Simulation:
    """`seconds` is device time if `by_device`, and otherwise wall time."""

    timing_noise = 0.0
    """The standard deviation of the logarithm of a trial's speed."""
    block_noise = 0.01
    averaging_gain = 0.04
    """In nats per word, from averaging endless runs. Two get half of it."""

    def __init__(
        self,
        strategy,
        seconds,
        workloads,
        workers=1,
        steps=None,
        space=None,
        seed=0,
        by_device=False,
        machine=None,
    ):
        """With a `machine`, it has `--teacher auto`, for English text."""
        self.strategy, self.seed, self.trials = STRATEGIES[strategy], seed, []
        self.space = space or load_space(self.strategy.space)
        self.workers, self.steps, self.by_device = workers, steps, by_device
        self.seconds_left, self.wall_seconds, self.checkpoints = seconds, 0.0, frozenset()
        self.budget = Budget(seconds, "device" if by_device else "wall")
        self.plan = first_plan(workloads, *self._terms, steps)
        if machine:
            offered = [each for each in suited_teachers(self.plan, self.left) if each.english]
            self.plan = with_best_teacher(self.plan, offered, machine, self.left)
        self.truth, self.spending = {}, {}
        """For each trial, its nats per word without the validation text's noise, and its cost."""

    def nats(self, proposal, tokens, number):
        """After training on so many tokens in all, or None if that diverges."""
        raise NotImplementedError

    def averaged(self, proposal):
        def gain(runs):
            return self.averaging_gain * (1 - 1 / runs)

        singles = (
            runs * (self.truth[number] + gain(self.trials[number].proposal.runs))
            for number, runs in proposal.averages
        )
        return sum(singles) / proposal.runs - gain(proposal.runs)

    @property
    def left(self):
        alone = max(1e-3, self.seconds_left)
        return TimeLeft(alone, alone / (self.workers if self.by_device else 1), self.workers)

    @property
    def _terms(self):
        return self.strategy, self.space, self.budget, self.left

    @property
    def best(self):
        return best_trial(self.trials, self.checkpoints)

    @property
    def evaluation_seconds(self):
        return self._evaluating(self.best.architecture if self.best else self.plan.bases[0].start)

    def _evaluating(self, winner):
        plan = self.plan
        return final_evaluation(plan.of(winner), plan.seconds, plan.sample_words, winner).seconds

    @property
    def _state(self):
        given = {key: getattr(self, key) for key in ("checkpoints", "plan", "space", "seed")}
        left = self.left.less(self.evaluation_seconds)
        return SearchState(trials=self.trials, left=left, **given)

    def propose(self):
        return self.strategy.next_round(self._state)

    def teach(self):
        """The teacher keeps to its plan."""
        if not (teaching := self.plan.teaching_to_come):
            return []
        self.seconds_left -= teaching.tuning_seconds + teaching.writing_seconds
        devices = self.workers if self.by_device else 1
        self.wall_seconds += teaching.tuning_seconds + teaching.writing_seconds / devices
        self.plan = replace(self.plan, teaching=replace(teaching, written_tokens=teaching.tokens))
        return self.propose()

    def play(self):
        while proposals := self.propose() or self.teach():
            assert len(self.trials) < 5000, "the search does not end"
            needed = {number for proposal in proposals for number in proposal.needs}
            assert needed <= self.checkpoints
            self.checkpoints = frozenset(needed | self._state.worth_keeping)
            first = len(self.trials)
            for start in range(0, len(proposals), self.workers):
                self._wave(proposals[start : start + self.workers])
            self.trials[first:] = judge(self.trials[first:], self.trials, self.plan)
        return self.trials

    def add_budget(self, seconds):
        """The trials that it buys."""
        count, self.seconds_left = len(self.trials), seconds
        self.budget = replace(self.budget, seconds=self.budget.seconds + seconds)
        self.plan = extended_plan(self.plan, self.best, count, *self._terms)
        return self.play()[count:]

    def _wave(self, proposals):
        """A worker that has finished is charged until the wave ends."""
        devices = len(proposals) if self.by_device else 1
        reserved = max(
            self.evaluation_seconds, *(self._evaluating(p.architecture) for p in proposals)
        )
        limit = self.left.less(reserved).alone_seconds / devices
        seconds = max([self._run(proposal, limit) for proposal in proposals])
        self.seconds_left -= seconds * devices
        self.wall_seconds += seconds
        for trial in self.trials[-len(proposals) :]:
            self.spending[trial.number] = seconds * devices / len(proposals)

    def _run(self, proposal, limit):
        """Add the trial, and return the seconds that it takes."""
        architecture, schedule, number = proposal.architecture, proposal.schedule, len(self.trials)
        base, noise = self.plan.of(architecture), Random(f"{self.seed}/{number}")
        price, words = cost(base, architecture), self.plan.sample_words
        checks = schedule.checks * price.check_seconds(words)
        if proposal.stage == "rerun":
            limit -= price.averaging_seconds(words, self.workers)
        if self.best and not proposal.averages and limit < price.check_seconds(words):
            self.trials.append(
                Trial(number=number, state="pruned", proposal=proposal, seed=self.seed)
            )
            return 0
        each = price.step_seconds * math.exp(noise.gauss(0, self.timing_noise))
        steps = min(schedule.steps, max(1, int((limit - checks) / each)))
        tokens = steps * base.recipe.batch_tokens
        before = self.trials[proposal.parent].tokens_trained if proposal.inherits else 0
        places = [before + tokens * (k + 1) // schedule.checks for k in range(schedule.checks)]
        if proposal.averages:
            checks = price.averaging_seconds(words, len(proposal.averages) - 1)
            places = [sum(self.trials[n].tokens_trained for n, _ in proposal.averages)]
            truths = [self.averaged(proposal)]
        else:
            truths = [self.nats(proposal, at, number) for at in places]
        trial = Trial(number=number, state="complete", proposal=proposal, seed=self.seed)
        if None in truths:
            self.trials.append(replace(trial, state="failed", ending="divergence", error="NaN"))
            return 0
        spread = self.block_noise / proposal.runs
        curve = [point(at, nats, noise, spread) for at, nats in zip(places, truths, strict=True)]
        kept = min(curve, key=lambda each: each.nats_per_word)
        self.truth[number] = truths[curve.index(kept)]
        self.checkpoints |= {number}
        done = progress(curve, tokens, steps * each, steps, kept, checks)
        ending = "length" if steps == schedule.steps else "deadline"
        self.trials.append(replace(trial, progress=done, ending=ending))
        return steps * each + checks
