"""What each step of a study gained, and why a trial was or was not kept."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from cas.records.metrics import Metrics, perplexity
from cas.records.studies import Best
from cas.records.trials import Trial

Cause = Literal[
    "base",
    "short run",
    "shape",
    "training",
    "moves",
    "teacher",
    "averaging",
    "window",
    "split",
    "blend",
]


@dataclass(frozen=True, slots=True)
class Step:
    """One step from the untuned base to the finished model, on validation text."""

    cause: Cause
    label: str
    word_perplexity: float | None
    """Measured after this step."""
    gain: float | None
    """The share of the last step's perplexity that this one took off."""
    words: int
    """Of the validation split, that it was measured on."""
    note: str = ""


def steps_to(best: Best | None, trials: Sequence[Trial]) -> list[Step]:
    """From the untuned base to the study's validation perplexity. Never on the test split."""
    if not best or not (sample := trials[best.trial].progress.metrics):
        return []
    winner, steps = trials[best.trial], list[Step]()

    def add(cause: Cause, label: str, metrics: Metrics | None, note: str = "") -> None:
        is_comparable = steps and cause not in ("split", "short run")
        before = steps[-1].word_perplexity if is_comparable else None
        after = metrics.word_perplexity if metrics else None
        gain = before and after and 1 - after / before
        steps.append(Step(cause, label, after, gain, (metrics or sample).words, note))

    lacking = "Not scored: `cas eval` gives it." if best.is_scored else "Scored at the end."
    add("base", "The base, untuned", best.untuned, "" if best.untuned else lacking)
    raced = [t for t in trials if t.proposal.stage == "opening" and t.state == "complete"]
    raced = [t for t in raced if t.architecture.base == best.architecture.base]
    chosen_shape = [t for t in raced if t.architecture.source == best.architecture.source]
    controls = [t for t in raced if not t.architecture.widths and t not in chosen_shape]
    if best.architecture.widths and chosen_shape and controls:
        add("short run", "Whole blocks", controls[0].progress.metrics, "Dropped, then a short run.")
        add("shape", "The shape", chosen_shape[0].progress.metrics, "In a run of the same time.")
    kept = [t for t in trials[: best.trial + 1] if t.is_kept and not t.proposal.averages]
    taught = next((t for t in kept if t.proposal.coordinate == "teacher"), None)
    first = taught or (kept[-1] if winner.proposal.averages and kept else winner)
    while first.proposal.stage == "rerun" and first.proposal.control is not None:
        first = trials[first.proposal.control]
    moves = [t for t in kept if t.proposal.coordinate not in ("", "base") and t.verdict]
    chosen = "; ".join(
        t.proposal.move for t in moves if t.proposal.is_short and t.proposal.control is not None
    )
    note = f"With the moves that short runs chose: {chosen}." if chosen else ""
    add("training", "Training", first.progress.metrics, note)
    for is_taught in (False, True) if taught else (False,):
        runs = [t for t in trials if t.proposal.stage == "rerun" and t.proposal.taught == is_taught]
        if taught and is_taught:
            note = f"Against trial {taught.proposal.control}, which had only the real text."
            add("teacher", "The teacher's text", taught.progress.metrics, note)
        if runs := [t for t in runs if t.proposal.coordinate != "teacher"]:
            won = [t for t in runs if t in kept]
            last = (won or [taught if taught and is_taught else first])[-1]
            note = "; ".join(t.proposal.move for t in won) or "None beat its control."
            add("moves", "The moves kept", last.progress.metrics, note)
    if taught and winner.proposal.inherits:
        add("training", "More training", sample)
    if (count := winner.proposal.runs) > 1:
        add("averaging", f"Averaging {count} runs", sample)
    network, precision = best.network.valid, best.architecture.precision
    changes = [f"in {precision}"] * (precision != "float32")
    changes += [f"with a window of {best.protocol.window:,}"] if best.protocol else []
    is_other_text = network.words != sample.words
    if best.is_scored and (is_other_text or changes):
        note = "Another text, so neither a gain nor a loss." * is_other_text
        label = ", ".join(changes).capitalize() or "The same network"
        add("window" if best.protocol and not is_other_text else "split", label, network, note)
    if best.blend:
        parts = " and ".join({"ngrams": "n-grams"}.get(each, each) for each in best.blend.parts)
        add("blend", "The blend", best.valid, f"With {parts}.")
    return steps


def reason(trial: Trial) -> str | None:
    """In plain words, once its round has been judged."""
    verdict, proposal = trial.verdict, trial.proposal
    if not trial.has_run:
        return f"Not run. {trial.error or ''}".strip()
    if verdict is None or trial.state == "failed":
        return "Not kept: it failed." if trial.state == "failed" else None
    if proposal.stage == "front":
        return "A smaller model, for the front."
    if not (gain := verdict.measured) or not math.isfinite(gain.mean):
        if proposal.control is not None:
            return "Not compared: its control did not finish."
        if not proposal.is_short:
            return None
        if verdict.kept:
            return "Kept: nothing in its round was better."
        return "Not kept: it was beaten."
    change = perplexity(-gain.mean) - 1
    direction = "lower" if change < 0 else "higher"
    found = f"its perplexity was {abs(change):.1%} {direction} than trial {proposal.control}'s"
    if trial.state == "pruned":  # Only in studies of formats 1 to 4.
        return f"Stopped early: {found}."
    if trial.measure is not None:
        return f"{'Kept' if verdict.kept else 'Not kept'}, by its measure; {found}."
    if proposal.shuffle and not verdict.kept:
        return f"A repeat, for averaging: {found}."
    if verdict.kept or change >= 0:
        return f"{'Kept' if verdict.kept else 'Not kept'}: {found}."
    if gain.low <= 0:
        return f"Not kept: {found}, which could be chance."
    return f"Not kept: {found}, but another did better, or that is under its threshold."
