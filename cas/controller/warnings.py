"""What a reader of a study's figures has to know, in sentences."""

from collections.abc import Iterator, Sequence

from cas.controller.limits import format_serving, limited
from cas.controller.verdicts import LEAST_WORDS, can_compare
from cas.records import Best, Plan, Serving, Trial

_FAR_LESS = 0.4
_WELL_SPENT = 0.95


def warnings_of(
    plan: Plan, trials: Sequence[Trial], best: Best | None, spent_share: float | None
) -> tuple[str, ...]:
    """`spent_share` is of the budget, and is given once the study has finished."""
    found = []
    if not can_compare(base := plan.bases[0]):
        found.append(
            f"The validation text has only {base.workload.valid_words} words. Its figure is rough, "
            f"and moves are judged only on {LEAST_WORDS} or more: give more text."
        )
    if best and spent_share is not None:
        found += _of_finish(plan, trials, best, spent_share)
    return tuple(found)


def _of_finish(plan: Plan, trials: Sequence[Trial], best: Best, spent: float) -> Iterator[str]:
    base, steps = plan.of(best.architecture), plan.allowance.steps
    promised = plan.promised_tokens or base.tokens
    trained = max(
        sum(trial.progress.tokens for trial in trials), trials[best.trial].progress.curve[-1].tokens
    )
    last = next((t for t in reversed(trials) if t.proposal.stage == "final"), None)
    if steps:
        if not last or last.progress.steps < _FAR_LESS * (last.proposal.schedule.steps or 0):
            yield "Training ended well short of the steps that were asked for."
    elif trained < _FAR_LESS * promised and spent > 0.8:
        yield (
            f"It trained on {trained:,} tokens, where {promised:,} were planned: the machine was "
            "slower than when it was timed. Run it again on a quiet machine, or add budget."
        )
    if not best.test:
        yield "No time was left for the winner's full figures: use `cas eval`."
    if spent < _WELL_SPENT and not steps:
        why = _why_no_more(trials, (1 - spent) * plan.allowance.together_seconds)
        yield f"Only {int(100 * spent)}% of the budget was spent. {why}"


def _why_no_more(trials: Sequence[Trial], seconds_left: float) -> str:
    last = next(trial for trial in reversed(trials) if not trial.proposal.averages)
    progress, schedule = last.progress, last.proposal.schedule
    if last.error:
        return f"Its last trial ended early: {last.error}"
    if progress.fraction >= 1 and progress.steps < (schedule.steps or 0):
        return "Scoring the winner took less time than was set aside for it."
    if last.proposal.stage == "rerun" and seconds_left < progress.train_seconds:
        return "The rest would not pay for another whole run."
    if last.proposal.stage == "rerun":
        return "No untried move promises a gain, and further runs no longer improve their average."
    return "More training would only learn so small a text by heart."


def over_limits(best: Best | None, limits: Serving) -> tuple[str, ...]:
    if not best or best.serving.meets(limits):
        return ()
    taken = format_serving(limited(best.serving, limits))
    return (
        f"The finished model takes {taken}, against a limit of {format_serving(limits)}: the "
        "machine was faster when its shape was chosen. Export a smaller trial on the front, with "
        "`cas export --trial`.",
    )
