"""A plan in words: what will be tried, and if nothing, why not and what it would take."""

from itertools import count

from cas.controller.budget import TimeLeft, format_budget
from cas.controller.costs import cost
from cas.controller.planning.plan import final_evaluation, first_plan
from cas.controller.policy import POLICY
from cas.controller.search.coordinate import Coordinate
from cas.controller.search.verdicts import can_judge
from cas.records.plans import BasePlan, Budget, Plan
from cas_spaces.space import Space

_GROWTH = 1.25
"""From one budget that is tried to the next. The one named has so much to spare."""


def outline(plan: Plan, base: BasePlan) -> str:
    if not (teaching := plan.teaching_to_come):
        return _runs(plan, base)
    first = (
        "One run, and any moves that leave the teacher its time." if plan.searches else "One run."
    )
    download = f", a download of {teaching.megabytes:,} MB," if teaching.megabytes else ""
    return (
        f"{_runs(plan, base) if base.short_runs else first} Then {teaching.name}{download} learns "
        f"the training text, and writes up to {teaching.tokens:,} tokens like it. A run on both "
        "texts is kept if it is better."
    )


def _runs(plan: Plan, base: BasePlan) -> str:
    if base.short_runs:
        final = f" of {base.schedule.steps:,} steps" if plan.steps else ""
        short = f"Up to {base.short_runs} short runs of {base.short_steps:,} steps"
        return f"{short} try moves. The best architecture then gets the final run{final}."
    if not plan.searches:
        return "One run, with no moves."
    if plan.steps or (runs := _full_runs(plan, base)) < 1 + POLICY.shortest_repeat:
        return f"One run. {why_no_moves(plan, base)}"
    if not _tries_moves(plan, base):
        return f"One run, then repeats that are averaged with it. {why_no_moves(plan, base)}"
    return (
        f"About {runs:,.0f} full runs fit. Those after the first try moves, or repeat the best run "
        "and are averaged with it."
    )


def why_no_moves(plan: Plan, base: BasePlan) -> str:
    if not can_judge(base):
        return "There is too little validation text to judge a move."
    if plan.steps:
        return "The space allows no move."
    cause = (
        "The first run leaves too little time to try moves"
        if base.is_text_limited
        else "More training gains more here than trying moves would"
    )
    enough = format_budget(_budget_for_moves(plan, base))
    return f"{cause}: a budget of about {enough} would try some."


def _full_runs(plan: Plan, base: BasePlan) -> float:
    words = plan.sample_words
    run = cost(base).run_seconds(base.schedule.steps, base.schedule.checks, words)
    return (plan.seconds - final_evaluation(base, plan.seconds, words).seconds) / run


def _tries_moves(plan: Plan, base: BasePlan) -> bool:
    """In short runs, or in a second full run beside the share that is kept for repeats."""
    has_time = _full_runs(plan, base) > 2 / (1 - POLICY.repeat_share)
    return bool(base.short_runs) or (has_time and can_judge(base))


def _budget_for_moves(plan: Plan, base: BasePlan) -> Budget:
    start_up, kind = plan.budget.seconds - plan.seconds, plan.budget.kind
    devices = plan.workers if kind == "device" and base.workload.gpu else 1

    def is_enough(seconds: float) -> bool:
        left = TimeLeft(seconds, seconds / devices, plan.workers)
        longer = first_plan([base.workload], Coordinate(), Space(), Budget(seconds, kind), left)
        return _tries_moves(longer, longer.bases[0])

    tried = (plan.seconds * _GROWTH**power for power in count(1))
    enough = next(s for s in tried if is_enough(s / _GROWTH) and is_enough(s))
    return Budget(start_up + enough, kind)
