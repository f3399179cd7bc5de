"""The architecture that a search starts from: the plain one, with each move that is known to pay.

The gains quoted are in nats per word, from the runs in `benchmarks/curves.json`.
"""

from dataclasses import replace
from random import Random

from cas.controller.costs import cost
from cas.controller.planning.recipe import is_small
from cas.controller.policy import POLICY
from cas.records.plans import BasePlan
from cas_spaces.architecture import Architecture
from cas_spaces.space import Space


def recommended_start(base: BasePlan, space: Space, training_seconds: float) -> Architecture:
    at = with_best_readout(base, space, training_seconds)
    if base.traits.earlier:
        return at  # Its layers have been trained together.
    if not is_small(base.traits):
        is_brief = base.tokens < POLICY.adapter_tokens and not at.has_pruned_blocks
        return _with_adapter(base, space, at) if is_brief else at
    if base.tokens >= min(POLICY.lstm_tokens, base.useful_tokens) and not at.rnns:
        at = _first_move(base, space, at, "rnn")
    # On a text that is used up, a mixture head gains 0.01 to 0.02: no more than a second run.
    mixture = space.nearest(replace(at, head="mixture"), base.traits)
    is_worth_it = base.is_text_limited and _full_runs(base, mixture, training_seconds) >= 2
    return mixture if is_worth_it and "mixture" in space.heads else at


def with_best_readout(base: BasePlan, space: Space, training_seconds: float) -> Architecture:
    """The query readout gains 0.38 in bert-base. In bert-tiny, too little to repay its time."""
    at = fitting_in_memory(base, space, space.nearest(base.start, base.traits))
    if base.traits.earlier or at.readout == "query":
        return at
    query = _first_move(base, space, at, "readout")
    is_slow = is_small(base.traits) and _full_runs(base, query, training_seconds) < 1
    return at if is_slow else query


def fitting_in_memory(base: BasePlan, space: Space, at: Architecture) -> Architecture:
    """With an adapter, if training in full would not fit the device."""
    return at if cost(base, at).fits else _with_adapter(base, space, at)


def has_room(base: BasePlan, at: Architecture, other: Architecture) -> bool:
    """Whether the move would fit the device, or at least ask no more of it."""
    price = cost(base, other)
    return price.fits or price.memory_bytes <= cost(base, at).memory_bytes


def _with_adapter(base: BasePlan, space: Space, at: Architecture) -> Architecture:
    return at if at.adapter else _first_move(base, space, at, "adapter")


def _first_move(base: BasePlan, space: Space, at: Architecture, coordinate: str) -> Architecture:
    """Or `at`, if the space or the device allows none."""
    moves = space.neighbours(coordinate, at, base.traits, Random(0))[:1]
    return next((other for other in moves if has_room(base, at, other)), at)


def _full_runs(base: BasePlan, architecture: Architecture, seconds: float) -> float:
    return seconds / cost(base, architecture).training_seconds(base.useful_tokens)
