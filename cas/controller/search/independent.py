"""Strategies that sample whole architectures, each fine-tuned in a short run."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from random import Random

from cas.controller.budget import TimeLeft
from cas.controller.costs import cost
from cas.controller.policy import POLICY
from cas.controller.search.state import SearchState
from cas.controller.search.strategy import Strategy
from cas.records.plans import BasePlan
from cas_spaces.architecture import Architecture, Traits
from cas_spaces.coordinates import COORDINATES
from cas_spaces.coordinates.interface import Edit
from cas_spaces.space import Space

_MOST_DRAWS = 64
"""With no new candidate among so many, the space counts as used up."""


class Independent(Strategy, ABC):
    """Half the budget goes to candidates, and the best architecture is trained with the rest."""

    searches = True

    @abstractmethod
    def sample(self, state: SearchState, rng: Random) -> Iterator[Architecture]:
        """Candidates without end. Those that have been tried are passed over."""

    def runs_by_steps(self, base: BasePlan, space: Space, workers: int) -> int:
        return POLICY.sampler_rounds * workers

    def with_short_runs(self, base: BasePlan, space: Space, left: TimeLeft) -> BasePlan:
        price, full_steps = cost(base), base.schedule.steps
        share = max(POLICY.sampler_share, 1 - full_steps * price.step_seconds / left.alone_seconds)
        seconds = share * left.together_seconds
        check = price.check_seconds(POLICY.least_sample_words)
        # A run trains for at least as long as it is scored.
        steps = max(check, seconds / POLICY.sampler_rounds - check) / price.step_seconds
        steps = base.short_steps or min(full_steps, max(POLICY.least_steps, int(steps)))
        rounds = round(seconds / (steps * price.step_seconds + check))
        rounds = min(POLICY.most_sampler_rounds, rounds)
        return replace(base, short_runs=rounds * left.workers * (rounds > 1), short_steps=steps)

    def candidates(self, state: SearchState, count: int) -> list[tuple[str, Architecture]]:
        tried = {trial.architecture for trial in state.trials} | {state.architecture}
        fresh: dict[Architecture, None] = {}
        for other in islice(self.sample(state, Random(f"{state.seed}/{state.round}")), _MOST_DRAWS):
            if len(fresh) == count:
                break
            if other not in tried:
                fresh[other] = None
        return [("all", other) for other in fresh]


class Paper(Independent):
    """The best model so far, with uniformly sampled FixSubset, AddLSTM and AddLinear moves."""

    space, blends = "paper", False

    def sample(self, state: SearchState, rng: Random) -> Iterator[Architecture]:
        at, traits = state.architecture, state.base.traits
        while True:
            yield state.space.nearest(_mutate(at, state.space, traits, rng), traits)


def _mutate(at: Architecture, space: Space, traits: Traits, rng: Random) -> Architecture:
    for move in rng.sample(("FixSubset", "AddLSTM", "AddLinear"), rng.randint(1, 3)):
        if move == "FixSubset" and space.freeze.blocks:
            blocks = rng.sample(range(at.depth), rng.randint(0, at.depth))
            at = replace(at, frozen=frozenset(blocks))
        elif move == "AddLSTM" and space.rnn.positions(at.depth):
            position = rng.choice(space.rnn.positions(at.depth))
            at = replace(at, rnns=(rng.choice(space.rnn.choices(traits, position)),))
        elif move == "AddLinear" and "linear" in space.heads:
            at = replace(at, head="linear")
    return at


class Sampled(Independent):
    """One of Optuna's samplers, by its name, over every coordinate at once."""

    def __init__(self, sampler: str, **options: int) -> None:
        self._sampler, self._options = sampler, options

    def sample(self, state: SearchState, rng: Random) -> Iterator[Architecture]:
        """The sampler learns from the stored trials each time, and so needs no state of its own."""
        import optuna  # It takes a second, which `cas status` should not wait for.

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = getattr(optuna.samplers, self._sampler)(seed=rng.getrandbits(31), **self._options)
        study = optuna.create_study(sampler=sampler)
        start, traits = state.base.start, state.base.traits
        edits = {
            name: listed
            for coordinate in COORDINATES.values()
            if coordinate.is_searched
            for name, listed in coordinate.dimensions(start, state.space, traits).items()
        }
        ranges: dict[str, optuna.distributions.BaseDistribution] = {
            name: optuna.distributions.CategoricalDistribution(range(len(listed)))
            for name, listed in edits.items()
        }
        for trial in state.planned:
            if trial.proposal.stage == "round" and trial.state == "complete":
                params = _chosen(edits, trial.architecture)
                known = {name: ranges[name] for name in params}
                own = trial.word_perplexity if trial.measure is None else trial.measure
                study.add_trial(optuna.create_trial(params=params, distributions=known, value=own))
        while True:
            params = study.ask(ranges).params
            edited = start
            for name, listed in edits.items():
                edited = listed[params[name]](edited)
            yield state.space.nearest(edited, traits)


def _chosen(edits: dict[str, list[Edit]], at: Architecture) -> dict[str, int]:
    """In each dimension that matters to `at`, the one edit that would leave it as it is."""
    idle = {
        name: [i for i, edit in enumerate(own) if edit(at) == at] for name, own in edits.items()
    }
    return {name: found[0] for name, found in idle.items() if len(found) == 1}
