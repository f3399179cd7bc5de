"""What is measured of a model: perplexity, gains, latency and size."""

import math
from dataclasses import dataclass

from cas.errors import InputError

_MAX_EXPONENT = 700


@dataclass(frozen=True, slots=True, kw_only=True)
class Protocol:
    """Windows start every `stride` tokens, and each scores the tokens that the last did not."""

    window: int
    stride: int
    memory: int = 0

    def __post_init__(self) -> None:
        if not 1 <= self.stride <= self.window:
            raise InputError(f"The stride must be from 1 to the window, which is {self.window}.")
        if self.memory and self.stride != self.window:
            raise InputError("With memory, windows cannot overlap: leave out --stride.")


@dataclass(frozen=True, slots=True, kw_only=True)
class Metrics:
    """Totals over a text. Words and bytes count one end mark for each line or row."""

    nats: float
    words: int
    tokens: int
    bytes: int
    complete: bool = True
    """False if only a part of the split was scored."""
    margin: float | None = None
    """Of a part: how far the whole split's nats per word may lie from its own, at 95%."""

    @property
    def word_perplexity_interval(self) -> tuple[float, float] | None:
        nats, margin = self.nats_per_word, self.margin
        return None if margin is None else (perplexity(nats - margin), perplexity(nats + margin))

    @property
    def nats_per_word(self) -> float:
        return self.nats / self.words

    @property
    def word_perplexity(self) -> float:
        return perplexity(self.nats_per_word)

    @property
    def token_perplexity(self) -> float:
        return perplexity(self.nats / self.tokens)

    @property
    def bits_per_byte(self) -> float:
        return self.nats / self.bytes / math.log(2)


def perplexity(nats_per_unit: float) -> float:
    """Capped, so that even the worst text gives a number that JSON can hold."""
    return math.exp(min(nats_per_unit, _MAX_EXPONENT))


def students_t(draws: int) -> float:
    """For a 95% interval. From five draws up, an approximation that is within 4%."""
    return {2: 12.71, 3: 4.30, 4: 3.18}.get(draws, 1.96 + 2.8 / max(1, draws - 1))


@dataclass(frozen=True, slots=True, kw_only=True)
class Gain:
    """How far below its control a trial's nats per word are, with a 95% interval."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True, slots=True, kw_only=True)
class SplitMetrics:
    valid: Metrics
    test: Metrics | None = None


Blocks = dict[str, tuple[float, ...]]
"""For each split, as in a `Point`: what two models on one text are compared in pairs by."""


@dataclass(frozen=True, slots=True, kw_only=True)
class OldText:
    before: Metrics
    after: Metrics


@dataclass(frozen=True, slots=True, kw_only=True)
class Change:
    """From a model to its export, on one text."""

    text: str
    before: Metrics
    after: Metrics


@dataclass(frozen=True, slots=True, kw_only=True)
class ServingCost:
    """What a model costs to use, or the most that it may."""

    latency_seconds: float | None = None
    """To score one text of 32 tokens, on one thread of the CPU."""
    size_bytes: int | None = None
    """Of its export."""

    def __bool__(self) -> bool:
        return self.latency_seconds is not None or self.size_bytes is not None

    def against(self, limits: "ServingCost") -> list[float]:
        """Each of its measures that is limited, as a share of the limit."""
        pairs = (self.latency_seconds, limits.latency_seconds), (self.size_bytes, limits.size_bytes)
        return [(own or 0) / most for own, most in pairs if most is not None]

    def meets(self, limits: "ServingCost") -> bool:
        return all(share <= 1 for share in self.against(limits))
