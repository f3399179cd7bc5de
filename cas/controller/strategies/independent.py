"""Strategies whose candidates are each fine-tuned from pretrained weights."""

from abc import abstractmethod
from dataclasses import replace
from random import Random
from typing import TYPE_CHECKING

from cas.controller.plan import MIN_STEPS, Allowance, Shape, Track
from cas.controller.strategies.interface import Situation, Strategy
from cas.store.trial import Proposal
from cas_spaces.architecture import Architecture, Traits
from cas_spaces.moves import describe_move
from cas_spaces.space import Space

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler

_ROUNDS = 10
_MAX_ROUNDS = 200


class Independent(Strategy):
    """Half the budget goes to candidates, and the best of them trains on with the rest."""

    @abstractmethod
    def sample(self, situation: Situation, count: int) -> list[Architecture]:
        """The next candidates."""

    def shape(
        self, track: Track, space: Space, allowance: Allowance, check_seconds: float
    ) -> Shape:
        seconds, count = 0.0, _ROUNDS
        if not allowance.steps:
            full = track.seconds(track.start, track.useful_tokens)
            share = max(0.5, 1 - full / allowance.alone_seconds) * allowance.together_seconds
            least = max(track.seconds(track.start, MIN_STEPS * track.recipe.batch_tokens), 1.0)
            seconds = min(full, max(share / _ROUNDS - check_seconds, least, 2 * check_seconds))
            count = min(_MAX_ROUNDS, round(share / (seconds + check_seconds)))
        return Shape(rounds=("all",) * count, candidates=allowance.workers, slice_seconds=seconds)

    def next_round(self, situation: Situation) -> list[Proposal]:
        shape, workers, at = situation.track.shape, situation.left.workers, situation.architecture
        schedule = situation.plan.slice(shape.slice_seconds, decays=True)
        searching = situation.rounds_of("round") < len(shape.rounds)
        if (
            not searching
            or situation.rounds_of("final")
            or not situation.affords_round(schedule, 1)
        ):
            return situation.final()
        incumbent = situation.incumbent
        others = self.sample(situation, workers)
        return [
            Proposal(
                stage="round",
                round=situation.round,
                coordinate="all",
                move=describe_move(at, other) if incumbent or other != at else "start",
                architecture=other,
                parent=situation.parent,
                control=situation.parent,
                schedule=schedule,
            )
            for other in (others if incumbent else [at, *others[1:]])
        ]


class Paper(Independent):
    """The best model so far, with uniformly sampled FixSubset, AddLSTM and AddLinear moves."""

    space = "paper"

    def sample(self, situation: Situation, count: int) -> list[Architecture]:
        rng, traits = situation.rng, situation.track.workload.traits
        tried = {trial.architecture for trial in situation.trials} | {situation.architecture}
        drawn = [_mutate(situation.architecture, situation.space, traits, rng) for _ in range(64)]
        return sorted(dict.fromkeys(drawn), key=tried.__contains__)[:count]


def _mutate(at: Architecture, space: Space, traits: Traits, rng: Random) -> Architecture:
    for move in rng.sample(("FixSubset", "AddLSTM", "AddLinear"), rng.randint(1, 3)):
        if move == "FixSubset" and space.freeze.blocks:
            at = replace(
                at, frozen=frozenset(rng.sample(range(at.depth), rng.randint(0, at.depth)))
            )
        elif move == "AddLSTM" and space.rnn.most and space.rnn.positions(at.depth):
            position = rng.choice(space.rnn.positions(at.depth))
            at = replace(at, rnns=(rng.choice(space.rnn.choices(traits, position)),))
        elif move == "AddLinear" and "linear" in space.heads:
            at = replace(at, head="linear")
    return at


class RandomSearch(Independent):
    """Optuna's random sampler over every coordinate at once."""

    def sampler(self, seed: int) -> "BaseSampler":
        from optuna.samplers import RandomSampler

        return RandomSampler(seed)

    def sample(self, situation: Situation, count: int) -> list[Architecture]:
        from cas.controller.strategies.sampling import ask

        return ask(self.sampler(situation.rng.getrandbits(31)), situation, count)


class Tpe(RandomSearch):
    """Optuna's tree-structured Parzen estimator."""

    def sampler(self, seed: int) -> "BaseSampler":
        from optuna.samplers import TPESampler

        return TPESampler(n_startup_trials=4, seed=seed)


class NoSearch(Strategy):
    """The baseline that a search must beat: the plain architecture with the whole budget."""

    def start(self, track: Track, space: Space) -> Architecture:
        return replace(super().start(track, space), readout="shift", objective="causal")

    def shape(
        self, track: Track, space: Space, allowance: Allowance, check_seconds: float
    ) -> Shape:
        return Shape()

    def next_round(self, situation: Situation) -> list[Proposal]:
        return situation.final()
