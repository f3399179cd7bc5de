"""The size of the final evaluation. It follows from the plan alone, and is never cut short."""

import math
from typing import NamedTuple

from cas.controller.costs import cost
from cas.controller.policy import POLICY
from cas.records.plans import BasePlan
from cas_spaces.architecture import Architecture


class FinalEvaluation(NamedTuple):
    words: int | None
    """Of each held-out split, or None for all."""
    scores_untuned: bool
    seconds: float
    """To set aside for it, the blend included."""


def final_evaluation(
    base: BasePlan, budget_seconds: float, sample_words: int, winner: Architecture | None = None
) -> FinalEvaluation:
    """What is scored is the same for any winner. The time is the start's, unless one is given."""
    start, words = cost(base), None
    if start.held_out_seconds() > POLICY.whole_evaluation_share * budget_seconds:
        affordable = POLICY.partial_evaluation_share * budget_seconds / start.held_out_seconds(1)
        words = max(sample_words, int(affordable))
    untuned = start.untuned_seconds(sample_words)
    scores_untuned = untuned <= POLICY.untuned_share * budget_seconds
    price, scored = cost(base, winner), words or math.inf
    seconds = price.finishing_seconds(scored) + price.held_out_seconds(scored)
    seconds += untuned if scores_untuned else 0
    return FinalEvaluation(words, scores_untuned, POLICY.evaluation_margin * seconds)
