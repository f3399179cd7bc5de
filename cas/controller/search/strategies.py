"""The strategies that train one architecture, and all by the name that `--strategy` takes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cas.controller.planning.start import fitting_in_memory, recommended_start, with_best_readout
from cas.controller.search.coordinate import Coordinate
from cas.controller.search.independent import Paper, Sampled
from cas.controller.search.state import SearchState
from cas.controller.search.strategy import Strategy, taught_run
from cas.errors import InputError
from cas.records.plans import BasePlan
from cas.records.studies import Settings
from cas.records.trials import Proposal
from cas_spaces.architecture import Architecture, parse_flags
from cas_spaces.space import Space


class NoSearch(Strategy):
    """Plain fine-tuning: the shift readout, nothing frozen and no RNN."""

    blends = False

    def start(self, base: BasePlan, space: Space, training_seconds: float) -> Architecture:
        start = super().start(base, space, training_seconds)
        is_settled = base.traits.earlier or base.traits.is_limited
        return start if is_settled else replace(start, readout="shift", objective="causal")


class StartOnly(Strategy):
    """The control that a search must beat: the architecture that `coordinate` starts from."""

    teacher = "auto"

    def start(self, base: BasePlan, space: Space, training_seconds: float) -> Architecture:
        return recommended_start(base, space, training_seconds)


class Given(Strategy):
    """`cas train`: the user's own architecture, tried once."""

    final_multiple = 1

    def __init__(self, flags: Mapping[str, Any]) -> None:
        self._fields = parse_flags(flags)
        self._fields.pop("keep_blocks", None)  # The base has been pruned to them.

    def start(self, base: BasePlan, space: Space, training_seconds: float) -> Architecture:
        start = replace(with_best_readout(base, space, training_seconds), **self._fields)
        if "adapter" not in self._fields:
            start = fitting_in_memory(base, space, replace(start, adapter=0))
        base.traits.check(start)
        return start

    def next_round(self, state: SearchState) -> list[Proposal]:
        if state.planned:
            return taught_run(state)
        return [replace(proposal, move="train") for proposal in super().next_round(state)]


STRATEGIES: dict[str, Strategy] = {
    "coordinate": Coordinate(),
    "paper": Paper(),
    "random": Sampled("RandomSampler"),
    "tpe": Sampled("TPESampler", n_startup_trials=4),
    "start": StartOnly(),
    "none": NoSearch(),
}


def strategy_named(name: str) -> Strategy:
    if name not in STRATEGIES:
        raise InputError(f"There is no strategy {name!r}: choose from {', '.join(STRATEGIES)}.")
    return STRATEGIES[name]


def strategy_of(settings: Settings) -> Strategy:
    training = settings.training
    return Given(training.flags) if training else strategy_named(settings.strategy)
