"""What earlier runs say of a search that has not begun. `benchmarks.record` makes the table."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import NormalDist, fmean
from typing import NamedTuple

from cas.records import BasePlan
from cas.values import from_json
from cas_spaces.architecture import Architecture, move_kind

TABLE = Path(__file__).with_name("curves.json")
LONGER, SHORTER = "length up", "length down"
"""The kinds of move that change only how long a run is."""

_REACH = {"parameters": 1.5, "tokens": 1.5, "1 + epochs": 1.0}
"""How far a record's lessons carry, in the natural logarithm of each."""
_FOREIGN_TOKENS, _FOREIGN_REACHES = 1.8, 3.0
"""A base that needs so many tokens for a word does not know the language, and has far more to
learn. Moves that were recorded on the other sort of text count as so many reaches away."""
_DOUBT_NATS = 0.01
"""Of a gain on new text: this much at a record's own place, and as much again for each reach."""
_MOST_DOUBT_NATS = 0.03
_UNRECORDED_NATS = -0.02
"""About the median recorded move: most do harm."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Run:
    """A whole run from the base's weights, with its learning rate falling to zero."""

    architecture: Architecture
    curve: tuple[tuple[int, float], ...]
    """Tokens trained on, and the network's nats per word on validation text."""
    blended: float
    """The nats per word of its best weights, with the blend. Gains are reckoned in these."""
    runs: int = 1

    @property
    def tokens(self) -> int:
        return self.curve[-1][0]


@dataclass(frozen=True, slots=True, kw_only=True)
class Record:
    """One base on one corpus."""

    base: str
    parameters: int
    corpus: str
    english: bool
    corpus_tokens: int
    untuned: float
    seeds: tuple[Run, ...]
    """The reference architecture, on the text in different orders."""
    averages: tuple[Run, ...]
    """Of those runs' weights."""
    moves: tuple[Run, ...]
    """Each one move from the reference, for as many steps."""
    lengths: tuple[Run, ...]
    """The reference, as planned for fewer or more tokens."""

    @property
    def reference(self) -> Run:
        return self.seeds[0]

    @property
    def nats(self) -> float:
        return fmean(run.blended for run in self.seeds)

    def gains(self) -> dict[str, float]:
        """In nats per word at equal tokens, by kind of move. Undoing a move undoes its gain."""
        at, length = self.reference.architecture, self.reference.tokens
        undone = {move_kind(run.architecture, at): run.blended - self.nats for run in self.moves}
        made = {move_kind(at, run.architecture): self.nats - run.blended for run in self.moves}
        lengths = {
            LONGER if run.tokens > length else SHORTER: self.nats - run.blended
            for run in self.lengths
        }
        return undone | made | lengths

    def learning_curve(self) -> list[tuple[int, float]]:
        """What runs of each length end at. Without such runs, the checks of the longest."""
        run = self.reference
        if self.lengths:
            return sorted([(run.tokens, self.nats), *((r.tokens, r.blended) for r in self.lengths)])
        share = run.blended / min(nats for _, nats in run.curve)
        return [(tokens, share * nats) for tokens, nats in run.curve]

    @property
    def averaging_gain(self) -> float:
        """From averaging endless runs, if n of them get all but one part in n of it."""
        mean = self.averages[-1]
        return (self.nats - mean.blended) / (1 - 1 / mean.runs)


@cache
def records() -> tuple[Record, ...]:
    return from_json(tuple[Record, ...], json.loads(TABLE.read_bytes()), str(TABLE))


class Belief(NamedTuple):
    """A normal distribution over a gain in nats per word."""

    mean: float
    spread: float

    @property
    def upside(self) -> float:
        """The expected gain from trying the move, and keeping it only if it helps."""
        normal, z = NormalDist(), self.mean / self.spread
        return self.mean * normal.cdf(z) + self.spread * normal.pdf(z)

    def after(self, gain: float, error: float) -> "Belief":
        """Having measured this gain, with this standard error."""
        own, new = self.spread**-2, error**-2
        return Belief((own * self.mean + new * gain) / (own + new), (own + new) ** -0.5)


class Priors:
    """For a base of this size that trains so long on so much text, from the nearest records."""

    def __init__(
        self, parameters: int, corpus_tokens: int, tokens: float, tokens_per_word: float = 1
    ) -> None:
        self._place = parameters, max(1, tokens), 1 + tokens / corpus_tokens
        self._is_foreign = tokens_per_word > _FOREIGN_TOKENS

    def distance(self, record: Record) -> float:
        tokens = record.reference.tokens
        place = record.parameters, tokens, 1 + tokens / record.corpus_tokens
        logs = (math.log(ours / theirs) for ours, theirs in zip(self._place, place, strict=True))
        return math.hypot(*(log / reach for log, reach in zip(logs, _REACH.values(), strict=True)))

    def _pooled(self, found: Iterable[tuple[Record, float]], foreign_reaches: float = 0) -> Belief:
        def distance_of(record: Record) -> float:
            is_unlike = record.english == self._is_foreign
            return math.hypot(self.distance(record), foreign_reaches * is_unlike)

        if not (pairs := [(distance_of(record), value) for record, value in found]):
            return Belief(_UNRECORDED_NATS, _MOST_DOUBT_NATS)
        nearest, values = min(pairs)[0], [value for _, value in pairs]
        weights = [math.exp(nearest**2 - distance**2) for distance, _ in pairs]
        mean = fmean(values, weights)
        scatter = math.sqrt(fmean([(value - mean) ** 2 for value in values], weights))
        return Belief(mean, math.hypot(scatter, min(_MOST_DOUBT_NATS, _DOUBT_NATS * (1 + nearest))))

    @staticmethod
    def knows(kind: str) -> bool:
        return any(kind in gains for _, gains in _gains())

    def gain(self, kind: str) -> Belief:
        found = ((r, gains[kind]) for r, gains in _gains() if kind in gains)
        return self._pooled(found, _FOREIGN_REACHES)

    @property
    def slope(self) -> float:
        """The nats per word that e times as many tokens would gain. It prices time and speed."""
        return max(0, self._pooled(_slopes()).mean)

    @property
    def averaging_gain(self) -> float:
        return max(0, self._pooled((r, r.averaging_gain) for r in records() if r.averages).mean)


@cache
def _gains() -> list[tuple[Record, dict[str, float]]]:
    return [(record, record.gains()) for record in records()]


def _slopes() -> Iterator[tuple[Record, float]]:
    for record in records():
        if (curve := record.learning_curve())[1:]:
            (fewer, worse), (more, better) = curve[-2 if record.lengths else 1], curve[-1]
            yield record, (worse - better) / math.log(more / fewer)


def priors_of(base: BasePlan) -> Priors:
    text = base.workload
    return Priors(base.traits.parameters, text.train_tokens, base.tokens, text.tokens_per_word)
