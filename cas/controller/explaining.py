"""What each step of a study bought, and why a move was or was not kept."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from cas.records import Best, Gain, Trial, perplexity

Cause = Literal["base", "training", "moves", "averaging", "split", "blend"]


class Step(NamedTuple):
    cause: Cause
    label: str
    word_perplexity: float | None
    """After this step."""
    gain: float | None
    """The share of the last step's perplexity that this one took off."""
    words: int
    """Of the validation split, that it was measured on."""
    note: str = ""


def steps_to(best: Best | None, trials: Sequence[Trial]) -> list[Step]:
    """From the untuned base to the figure that the study leads with. Never on the test split."""
    if not best or not (sample := trials[best.trial].progress.metrics):
        return []
    line, steps = list(_ancestry(trials[best.trial], trials)), list[Step]()

    def add(cause: Cause, label: str, nats: float | None, words: int, note: str = "") -> None:
        before = steps[-1].word_perplexity if steps and cause != "split" else None
        after = None if nats is None else perplexity(nats)
        steps.append(
            Step(cause, label, after, before and after and 1 - after / before, words, note)
        )

    untuned = best.untuned.nats_per_word if best.untuned else None
    lacking = "Not scored: `cas eval` gives it." if best.is_scored else "Scored at the finish."
    add("base", "The base, untuned", untuned, sample.words, "" if untuned else lacking)
    runs = (t.progress.metrics for t in line if t.proposal.runs == 1 and t.progress.metrics)
    single = next(runs, sample).nats_per_word
    moves = {t.proposal.move: gain for t in reversed(line) if (gain := _kept_gain(t))}
    note = "Reckoned: the winner's figure, less what its moves gained." if moves else ""
    add("training", "Training", single + sum(moves.values()), sample.words, note)
    if moves or any(each.proposal.control is not None for each in trials):
        note = "; ".join(moves) or "None beat its control."
        add("moves", "The moves kept", single, sample.words, note)
    if (count := line[0].proposal.runs) > 1:
        add("averaging", f"Averaging {count} runs", sample.nats_per_word, sample.words)
    network = best.network.valid
    is_rounded = best.architecture.precision != "float32"
    if best.is_scored and (network.words != sample.words or is_rounded):
        label = f"In {best.architecture.precision}" if is_rounded else "The same network"
        note = "Another text, so neither a gain nor a loss." * (network.words != sample.words)
        add("split", label, network.nats_per_word, network.words, note)
    if best.blend:
        parts = " and ".join({"ngrams": "n-grams"}.get(each, each) for each in best.blend.parts)
        add("blend", "The blend", best.valid.nats_per_word, best.valid.words, f"With {parts}.")
    return steps


def _ancestry(trial: Trial, trials: Sequence[Trial]) -> Iterator[Trial]:
    yield trial
    proposal = trial.proposal
    earlier = proposal.averages[0][0] if proposal.averages else proposal.parent
    if earlier is not None and earlier < trial.number:
        yield from _ancestry(trials[earlier], trials)


def _kept_gain(trial: Trial) -> float:
    verdict, proposal = trial.verdict, trial.proposal
    is_move = proposal.coordinate not in ("", "base") and not proposal.averages
    return verdict.measured.mean if is_move and verdict and verdict.kept and verdict.measured else 0


def reason(trial: Trial) -> str | None:
    """In plain words, once its round has been judged."""
    verdict, proposal = trial.verdict, trial.proposal
    if not trial.has_run:
        return f"Not run. {trial.error or ''}".strip()
    if verdict is None or trial.state == "failed":
        return "Not kept: it failed." if trial.state == "failed" else None
    gain = verdict.projected or verdict.measured
    if not gain or not math.isfinite(gain.mean):
        if proposal.control is not None:
            return "Not compared: its control did not finish."
        if proposal.stage in ("warm-up", "final"):
            return None
        if verdict.kept:
            return "Kept: nothing in its round was clearly better."
        return "Not kept: another trial of its round did better."
    found = f"{_by(gain)} trial {proposal.control}"
    found += ", projected to the end of the budget" * (gain != verdict.measured)
    if verdict.kept:
        return f"Kept: it was {found}."
    if trial.state == "pruned":
        return f"Stopped early: it was already {found}."
    if gain.mean <= 0:
        return f"Not kept: it was {found}."
    if gain.low <= 0:
        return f"Not kept: it was {found}, which could be chance."
    return f"Not kept: it was {found}, but another did better, or there was too little to go on."


def _by(gain: Gain) -> str:
    ratio = perplexity(-gain.mean)
    if ratio >= 2:
        return f"{ratio:.3g} times as perplexed as"
    return f"{abs(1 - ratio):.1%} {'better' if ratio < 1 else 'worse'} than"
