"""The course that every search takes, and the places where a strategy has its say.

1. Several bases race, with a short run each.
2. The strategy may try architectures in short runs.
3. Any smaller models for the front are trained. Then the incumbent's architecture gets a full run.
4. The strategy may use what time is left for more full runs.
5. If the plan has a teacher, it writes once the strategy pauses. The incumbent is then trained
   again with that text, and step 4 goes on.
"""

from dataclasses import replace

from cas.controller.budget import TimeLeft
from cas.controller.costs import cost
from cas.controller.policy import POLICY
from cas.controller.search.state import SearchState
from cas.records.plans import BasePlan
from cas.records.trials import Proposal, Schedule, Stage, Trial
from cas_spaces.architecture import Architecture, describe_move, describe_start, has_same_layers
from cas_spaces.space import Space


class Strategy:
    """A function of the stored trials: it keeps no state of its own. This one tries nothing."""

    space = "default"
    """The preset that it searches unless told otherwise."""
    blends = True
    """Whether its winner may get a blend."""
    teacher = "none"
    """The default of `--teacher`."""
    searches = False
    final_multiple = POLICY.final_multiple

    def start(self, base: BasePlan, space: Space, training_seconds: float) -> Architecture:
        return space.nearest(base.start, base.traits)

    def with_short_runs(self, base: BasePlan, space: Space, left: TimeLeft) -> BasePlan:
        """With the number that the time buys, and their length, unless a race has set that."""
        return base

    def runs_by_steps(self, base: BasePlan, space: Space, workers: int) -> int:
        """How many short runs it makes where `--steps` sets their length."""
        return 0

    def candidates(self, state: SearchState, count: int) -> list[tuple[str, Architecture]]:
        """At most `count` new architectures to set against the incumbent, with their coordinate."""
        return []

    def after_final_run(self, state: SearchState) -> list[Proposal]:
        return []

    def next_round(self, state: SearchState) -> list[Proposal]:
        """Trials that can run side by side. None ends the search."""
        if taught := taught_run(state):
            return taught
        if _is_trained(state):
            return self.after_final_run(state)
        return _race(state) or self._short_runs(state) or _smaller(state) or _final_run(state)

    def _short_runs(self, state: SearchState) -> list[Proposal]:
        base, at, incumbent = state.base, state.architecture, state.incumbent
        done = [trial for trial in state.planned if trial.proposal.coordinate != "base"]
        count = min(state.left.workers, base.short_runs - len(done))
        if count <= 0 or state.failed_rounds >= POLICY.attempts:
            return []
        schedule = Schedule(steps=base.short_steps)
        # Candidates may be slower than planned, and the final run is not to pay for that.
        is_late = state.left.alone_seconds < cost(base).training_seconds(base.tokens)
        if state.plan.steps:  # Its length is fixed, so the speed that was met counts.
            is_late = state.left.alone_seconds < state.run_seconds(at, base.schedule)
        is_late |= state.left.together_seconds < 2 * state.run_seconds(at, schedule)
        if is_late or not all(trial.proposal.is_short for trial in done):
            return []
        start = Proposal(
            stage="round", round=state.round, move="start", architecture=at, schedule=schedule
        )
        control = incumbent.number if incumbent else len(state.trials)
        moves = [
            replace(
                start,
                coordinate=coordinate,
                move=describe_move(at, other),
                architecture=other,
                parent=control,
                control=control,
            )
            for coordinate, other in self.candidates(state, count if incumbent else count - 1)
        ]
        return moves if incumbent else [start, *moves]


def rerun(state: SearchState, incumbent: Trial) -> Proposal:
    """A full run like the incumbent's, which is its control."""
    return Proposal(
        stage="rerun",
        round=state.round,
        move="another run",
        architecture=incumbent.architecture,
        parent=incumbent.number,
        control=incumbent.number,
        schedule=state.schedule_of(incumbent),
        taught=incumbent.proposal.taught,
    )


def taught_run(state: SearchState) -> list[Proposal]:
    """Once the teacher has written. Where steps or time are the limit, as long as its control."""
    teaching, control = state.plan.teaching, state.incumbent
    if not (teaching and teaching.written_tokens and control):
        return []
    # One that an earlier plan had no time for is proposed again.
    if any(t.proposal.taught and (t.has_run or t in state.planned) for t in state.trials):
        return []
    run = replace(rerun(state, control), coordinate="teacher", move="the teacher's text")
    base, at, schedule = state.base, run.architecture, run.schedule
    if base.is_text_limited and not state.plan.steps:
        steps = POLICY.most_taught_epochs * teaching.written_tokens / base.recipe.batch_tokens
        schedule = Schedule(steps=schedule.steps + int(steps), checks=POLICY.most_checks)
        seconds = POLICY.evaluation_margin * state.left.alone_seconds  # The deadline has the say.
        share = min(1, seconds / state.run_seconds(at, schedule))
        schedule = replace(schedule, steps=max(POLICY.least_steps, int(share * schedule.steps)))
    return [replace(run, schedule=schedule, taught=True)]


def _race(state: SearchState) -> list[Proposal]:
    if state.trials or not state.plan.bases[1:]:
        return []
    first, *rest = (
        _first_run("opening", state, base.start, Schedule(steps=base.short_steps))
        for base in state.plan.bases
    )
    return [first, *(replace(each, control=0) for each in rest)]


def _smaller(state: SearchState) -> list[Proposal]:
    """Before the final run, which takes the time that is left, unless they would take half."""
    tried = {trial.architecture.source for trial in state.trials}
    bases = [base for base in state.plan.smaller if base.start.source not in tried]
    if 2 * sum(state.run_seconds(b.start, b.schedule) for b in bases) > state.left.alone_seconds:
        return []
    return [_first_run("front", state, base.start, base.schedule) for base in bases]


def _first_run(stage: Stage, state: SearchState, at: Architecture, schedule: Schedule) -> Proposal:
    return Proposal(
        stage=stage,
        round=state.round,
        coordinate="base",
        move=describe_start(at),
        architecture=at,
        schedule=schedule,
    )


def _is_trained(state: SearchState) -> bool:
    """Not if the weights have been lost since, or if an error cut the final run short."""
    finals = [trial for trial in state.planned if trial.proposal.stage == "final"]
    is_done = any(trial.state == "complete" and not trial.error for trial in finals)
    return state.best is not None and (is_done or state.plan.is_exhausted)


def _final_run(state: SearchState) -> list[Proposal]:
    """From the base's weights, unless an earlier final run has left some to go on from."""
    base, best, at = state.base, state.best, state.architecture
    finals = [trial for trial in state.planned if trial.proposal.stage == "final"]
    is_hopeless = not best and state.failed_rounds >= POLICY.attempts
    is_late = state.left.alone_seconds < state.run_seconds(at, Schedule(steps=POLICY.least_steps))
    if len(finals) >= POLICY.attempts or is_hopeless or (best and is_late):
        return []
    if best and best.proposal.is_short and best.proposal.schedule.steps >= base.schedule.steps:
        return []  # The short runs were as long as the text is worth.
    origin = best if best and not best.proposal.is_short else None
    if origin and not has_same_layers(origin.architecture, at):
        at = origin.architecture  # Formats 1 to 4 could keep a move that was behind its control.
    parent = origin or state.incumbent
    done = sum(trial.progress.steps for trial in finals if origin and trial.state == "complete")
    proposal = Proposal(
        stage="final",
        round=state.round,
        move="final training",
        architecture=at,
        parent=parent.number if parent else None,
        inherits=origin is not None,
        taught=origin is not None and origin.proposal.taught,
        schedule=replace(base.schedule, steps=max(1, base.schedule.steps - done)),
    )
    return [proposal]
