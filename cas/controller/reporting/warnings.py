"""What a reader of a study's results has to know, in sentences."""

from collections.abc import Iterator, Sequence

from cas.controller.budget import format_seconds
from cas.controller.planning.limits import format_serving, limited
from cas.controller.policy import POLICY
from cas.controller.reporting.outline import why_no_moves
from cas.data.seen import INCOMPLETE, SeenText
from cas.records.metrics import ServingCost
from cas.records.plans import Plan
from cas.records.studies import Best
from cas.records.trials import Trial

_FAR_FEWER = 0.4
"""Of the planned tokens. An estimate of the speed is seldom out by half."""
_OVER, _UNDER = 1.02, 0.8
"""Of the budget. Spending between the two needs no explaining."""


def warnings_while_running(plan: Plan, seen: SeenText | None) -> Iterator[str]:
    if seen and not seen.is_complete:
        yield INCOMPLETE
    if (words := plan.bases[0].workload.valid_words) < POLICY.least_valid_words:
        yield (
            f"The validation text has only {words} words. Its perplexity is rough, and moves are "
            f"judged only on {POLICY.least_valid_words} or more: give more text."
        )


def warnings_at_the_end(
    plan: Plan, trials: Sequence[Trial], best: Best, limits: ServingCost, spent: float
) -> Iterator[str]:
    base, budget = plan.of(best.architecture), plan.budget
    runs = [t for t in trials if not t.proposal.averages and t.proposal.stage != "front"]
    final = next((t for t in reversed(runs) if t.proposal.stage == "final"), None)
    is_cut_short = not final or final.state == "pruned" or final.ending == "deadline"
    trained = (final if final and final.progress.curve else trials[best.trial]).tokens_trained
    if is_cut_short and trained < _FAR_FEWER * base.tokens:
        yield (
            f"The longest run trained on {trained:,} tokens, where {base.tokens:,} were planned: "
            "the time ran out. Run it again on a quiet machine, or add budget."
        )
    if base.workload.train_on_valid:
        yield (
            "The validation perplexity is from before --train-on-valid took effect. Only the test "
            "perplexity is the finished model's."
        )
    if plan.teaching and plan.teaching.error:
        yield f"The teacher, {plan.teaching.name}, was given up. {plan.teaching.error}"
    elif plan.searches and len(runs) == 1:
        yield f"It ran one trial, of CAS's starting architecture. {why_no_moves(plan, base)}"
    elif spent < _UNDER * budget.seconds and not plan.steps:
        cause = _why_no_more((runs or trials)[-1])
        yield f"Only {spent / budget.seconds:.0%} of the budget was spent. {cause}"
    if spent > _OVER * budget.seconds:
        yield (
            f"It ran {format_seconds(spent - budget.seconds)} over its budget. The blend and the "
            "final evaluation always complete, and they took longer than planned."
        )
    if not best.serving.meets(limits):
        taken = limited(best.serving, limits)
        is_large = limits.size_bytes and (taken.size_bytes or 0) > limits.size_bytes
        cause = "The export is larger" if is_large else "The machine is slower"
        yield (
            f"The finished model takes {format_serving(taken)}, against a limit of "
            f"{format_serving(limits)}. {cause} than when the shape was chosen. Export a smaller "
            "trial on the front, with `cas export --trial`."
        )


def _why_no_more(last: Trial) -> str:
    if last.error:
        return f"Its last trial ended early: {last.error}"
    if last.ending == "deadline":
        return "The final evaluation took less time than was set aside for it."
    if last.proposal.stage == "rerun":
        return "The rest would not pay for another run, or more runs had stopped gaining."
    return "More training would only learn so small a text by heart."
