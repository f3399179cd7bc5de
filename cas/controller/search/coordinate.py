"""Coordinate search: change one coordinate of the incumbent, and keep the change if it gains.

Where time is the limit, moves are tried in short runs before the final one, or not at all. Where
the text is the limit, they are tried in full runs after it. The rest of the budget then repeats the
incumbent, and runs with the same layers are averaged into one model.
"""

import math
from dataclasses import replace
from itertools import takewhile, zip_longest
from random import Random

from cas.controller.budget import TimeLeft
from cas.controller.costs import cost
from cas.controller.planning.start import has_room, recommended_start
from cas.controller.policy import POLICY
from cas.controller.search.state import SearchState, are_alike
from cas.controller.search.strategy import Strategy, rerun
from cas.controller.search.verdicts import can_judge
from cas.records.plans import BasePlan
from cas.records.trials import Proposal, Schedule, Trial
from cas_spaces.architecture import Architecture, describe_move
from cas_spaces.coordinates import COORDINATES
from cas_spaces.space import Space

_IN_ORDER = sorted(COORDINATES, key=lambda name: COORDINATES[name].order)


class Coordinate(Strategy):
    searches, teacher = True, "auto"

    def start(self, base: BasePlan, space: Space, training_seconds: float) -> Architecture:
        return recommended_start(base, space, training_seconds)

    def runs_by_steps(self, base: BasePlan, space: Space, workers: int) -> int:
        moves = len(neighbours(base, space, base.start, 0))
        return moves and 1 + moves

    def with_short_runs(self, base: BasePlan, space: Space, left: TimeLeft) -> BasePlan:
        if base.is_text_limited:
            return base
        runs = [base.start, *(other for _, other in neighbours(base, space, base.start, 0))]
        step_seconds = [cost(base, each).step_seconds for each in runs]
        for count in range(len(runs), POLICY.least_short_runs - 1, -1):
            # A round lasts as long as its slowest run.
            firsts = range(0, count, left.workers)
            seconds = sum(max(step_seconds[:count][n : n + left.workers]) for n in firsts)
            steps = int(POLICY.short_run_share * left.together_seconds / seconds)
            if steps >= max(base.short_steps, POLICY.least_short_steps):
                return replace(base, short_runs=count, short_steps=base.short_steps or steps)
        return base

    def candidates(self, state: SearchState, count: int) -> list[tuple[str, Architecture]]:
        """A move that has lost from one incumbent is not tried from the next."""
        at, incumbent = state.architecture, state.incumbent
        is_short = not incumbent or incumbent.proposal.is_short
        peers = [trial for trial in state.trials if trial.proposal.is_short == is_short]
        moves, seen = {t.proposal.move for t in peers}, {t.architecture for t in peers}
        return [
            (coordinate, other)
            for coordinate, other in neighbours(state.base, state.space, at, state.seed)
            if other not in seen and describe_move(at, other) not in moves
        ][:count]

    def after_final_run(self, state: SearchState) -> list[Proposal]:
        if state.plan.steps or not (incumbent := state.incumbent):
            return []
        if state.plan.teaching_to_come:
            return [run for run in self._full_runs(state, incumbent) if run.coordinate]
        return _averages(state, incumbent) or self._full_runs(state, incumbent)

    def _full_runs(self, state: SearchState, incumbent: Trial) -> list[Proposal]:
        """Moves, while they leave the repeats or the teacher their time. Other workers repeat."""
        run, left = rerun(state, incumbent), state.left
        at, schedule = run.architecture, run.schedule
        averaging = cost(state.base, at).averaging_seconds(state.plan.sample_words, left.workers)
        seconds, each = left.together_seconds - averaging, state.run_seconds(at, schedule)
        planned = state.plan.seconds * left.together_seconds / max(1, left.alone_seconds)
        waves = math.ceil(POLICY.most_repeats / left.workers)
        reserved = min(POLICY.repeat_share * planned, waves * each)
        if teaching := state.plan.teaching_to_come:
            reserved = teaching.seconds * left.together_seconds / left.alone_seconds
        runs = [
            replace(run, coordinate=coordinate, move=describe_move(at, other), architecture=other)
            for coordinate, other in self.candidates(state, left.workers * can_judge(state.base))
            if state.run_seconds(other, schedule) < seconds - reserved
        ]
        if seconds > POLICY.shortest_repeat * each and _repeats_still_gain(state, incumbent):
            steps = math.ceil(schedule.steps * min(1, seconds / each))
            run = replace(run, schedule=replace(schedule, steps=steps))
            numbers = range(len(state.trials) + len(runs), len(state.trials) + left.workers)
            runs += [replace(run, shuffle=number) for number in numbers]
        return runs


def neighbours(
    base: BasePlan, space: Space, at: Architecture, seed: int
) -> list[tuple[str, Architecture]]:
    """Each coordinate's likeliest move, then each one's second."""

    def moves(name: str) -> list[tuple[str, Architecture]]:
        found = space.neighbours(name, at, base.traits, Random(seed))
        fitting = [(name, other) for other in found if has_room(base, at, other)]
        return fitting[: POLICY.moves_per_coordinate]

    return [move for rank in zip_longest(*map(moves, _IN_ORDER)) for move in rank if move]


def _repeats_still_gain(state: SearchState, incumbent: Trial) -> bool:
    since = [t for t in state.planned if t.number > incumbent.number and not t.proposal.coordinate]
    fruitless = takewhile(lambda trial: not trial.is_kept, reversed(since))
    rounds = {trial.proposal.round for trial in fruitless if trial.proposal.shuffle}
    repeats = sum(bool(trial.proposal.shuffle) for trial in since)
    return len(rounds) < POLICY.attempts and repeats < POLICY.most_repeats


def _averages(state: SearchState, incumbent: Trial) -> list[Proposal]:
    """The best weights so far with the last round's best run, with its best two, and so on."""
    last, at = state.last_round, incumbent.architecture
    earlier = state.best_like(incumbent, last[0].number) if last else None
    if not earlier or earlier.proposal.is_short or state.left.together_seconds <= 0:
        return []
    limit = incumbent.progress.kept_point.nats_per_word + POLICY.averaging_gap_nats
    new = sorted(
        (trial.progress.kept_point.nats_per_word, trial.number)
        for trial in last
        if trial.proposal.stage == "rerun"
        and trial.number in state.checkpoints
        and are_alike(trial, incumbent)
    )
    members = [(number, 1) for nats, number in new if nats < limit]
    control = state.best_like(incumbent) or earlier
    return [
        Proposal(
            stage="average",
            round=state.round,
            move=f"average of {earlier.proposal.runs + count} runs",
            architecture=at,
            parent=control.number,
            control=control.number,
            schedule=Schedule(steps=0),
            taught=incumbent.proposal.taught,
            averages=(*members[:count], (earlier.number, earlier.proposal.runs)),
        )
        for count in range(1, len(members) + 1)
    ]
