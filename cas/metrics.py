"""The figures that CAS reports, and the protocol that they were measured under."""

import math
from dataclasses import asdict, dataclass
from typing import Any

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

    @property
    def nats_per_word(self) -> float:
        return self.nats / self.words

    @property
    def word_perplexity(self) -> float:
        return perplexity(self.nats_per_word)

    def report(self) -> dict[str, Any]:
        """The totals and what follows from them, as JSON."""
        return asdict(self) | {
            "word_perplexity": self.word_perplexity,
            "token_perplexity": perplexity(self.nats / self.tokens),
            "bits_per_byte": self.nats / self.bytes / math.log(2),
        }


def perplexity(nats_per_unit: float) -> float:
    """Capped, so that even the worst text gives a number that JSON can hold."""
    return math.exp(min(nats_per_unit, _MAX_EXPONENT))
