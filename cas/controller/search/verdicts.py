"""Comparing a round's trials with their control, on the same validation text."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, stdev

from cas.controller.costs import cost
from cas.controller.policy import POLICY
from cas.records.metrics import Gain, students_t
from cas.records.plans import BasePlan, Plan
from cas.records.trials import Trial, Verdict
from cas_spaces.coordinates import COORDINATES


def can_judge(base: BasePlan) -> bool:
    """Whether there is enough validation text to tell a move's gain from chance."""
    return base.workload.valid_words >= POLICY.least_valid_words


def interval(gains: Sequence[float]) -> Gain:
    """The mean of paired differences, with its 95% interval."""
    mean, count = fmean(gains), len(gains)
    error = stdev(gains) / math.sqrt(count) if count > 1 else abs(mean)
    margin = students_t(count) * math.hypot(error, POLICY.run_noise_nats)
    return Gain(mean=mean, low=mean - margin, high=mean + margin)


def judge(finished: Sequence[Trial], trials: Sequence[Trial], plan: Plan) -> list[Trial]:
    """One finished round with its verdicts. At most one trial is kept.

    That is the one that clears its threshold by most. If none does, it is the best of those that
    had no control to beat. Under `--select`, the measure overrules that.
    """
    if finished[0].proposal.stage == "front":
        return [replace(trial, verdict=Verdict(kept=False)) for trial in finished]
    gains = {trial.number: _gain(trial, trials) for trial in finished}
    surplus = {
        trial.number: gain.mean - _threshold(gain, trial, trials, plan)
        for trial in finished
        if (gain := gains[trial.number])
    }
    kept = max((n for n in surplus if surplus[n] > 0), key=surplus.__getitem__, default=None)
    if kept is None:
        alone = [t for t in finished if t.state == "complete" and t.number not in surplus]
        best = min(alone, key=lambda trial: trial.word_perplexity or math.inf, default=None)
        kept = best.number if best else None
    if measured := [trial for trial in finished if trial.measure is not None]:
        kept = _by_measure(measured, trials, kept)
    return [
        replace(trial, verdict=Verdict(kept=trial.number == kept, measured=gains[trial.number]))
        for trial in finished
    ]


def _by_measure(measured: list[Trial], trials: Sequence[Trial], usual: int | None) -> int | None:
    """The lowest that is below its control. A tie goes to the `usual` one, kept by perplexity."""
    for trial in sorted(measured, key=lambda t: (t.measure, t.number != usual, t.rank)):
        control = trial.proposal.control
        lead = math.inf if control is None else trials[control].rank[0] - trial.rank[0]
        if lead > 0 or (lead == 0 and trial.number == usual):
            return trial.number
    return None


def _gain(trial: Trial, trials: Sequence[Trial]) -> Gain | None:
    """Of the weights that it keeps over those that its control keeps, passage by passage."""
    number = trial.proposal.control
    if number is None or not trial.state == trials[number].state == "complete":
        return None
    ours, theirs = (each.progress.kept_point.blocks for each in (trial, trials[number]))
    return interval([other - own for own, other in zip(ours, theirs, strict=True)])


def _threshold(gain: Gain, trial: Trial, trials: Sequence[Trial], plan: Plan) -> float:
    """What a coordinate's move must gain. Any other trial has only to be better.

    The largest of n normal errors is about sqrt(2 ln n) standard errors, so a long search would
    otherwise fit the validation text. After a short run, a move must also pay for its slower steps,
    which leave the final run fewer tokens.
    """
    proposal = trial.proposal
    if proposal.shuffle:
        return math.inf  # A repeat is better only by chance. It is there to be averaged.
    if proposal.coordinate not in COORDINATES or proposal.control is None:
        return 0.0
    tried = sum(each.proposal.coordinate in COORDINATES for each in trials)
    chance = math.sqrt(2 * math.log(1 + tried)) * (gain.high - gain.low) / 4
    if plan.steps or not proposal.is_short:
        return chance
    base, control = plan.of(trial.architecture), trials[proposal.control].architecture
    slowdown = cost(base, trial.architecture).training_work / cost(base, control).training_work
    return chance + POLICY.nats_per_log_tokens * math.log(max(1, slowdown))
