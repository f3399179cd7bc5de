"""How a model is trained: the peak learning rate, dropout, and L2-SP."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cas_spaces.coordinates.interface import Range, Scalar

if TYPE_CHECKING:
    from cas_spaces.architecture import Architecture, Traits
    from cas_spaces.space import Space


@dataclass(frozen=True, kw_only=True)
class Value:
    l2sp: float = 1.0
    """How hard weights decay towards the pretrained ones, as a multiple of the recipe's rate."""
    dropout: float = 0.0
    """The same throughout the model."""
    learning_rate: float = 1e-4


@dataclass(frozen=True, kw_only=True)
class Choices:
    l2sp_scales: tuple[float, ...] | None = None
    dropouts: tuple[float, ...] | None = None
    learning_rates: tuple[float, ...] | None = None


class Rate(Scalar):
    name, title, key, order = "learning rate", "Learning rate", "learning_rates", 30
    flag_type, help = float, "At its peak."
    domain, is_recipe = Range(1e-9, 100, log=True), True

    def usual(self, value: float, traits: Traits) -> Sequence[float]:
        return [min(100, max(1e-9, float(f"{value * factor:.2g}"))) for factor in (2, 0.5)]

    def distance(self, value: float, other: float) -> float:
        return abs(math.log(other / value))


class Dropout(Scalar):
    name, title, key, order = "dropout", "Dropout", "dropouts", 50
    flag_type, help = float, "From 0 to 0.9."
    domain, is_recipe = Range(0, 0.9), True

    def usual(self, value: float, traits: Traits) -> Sequence[float]:
        less, more = round(max(0.0, value - 0.1), 2), round(min(0.6, value + 0.1), 2)
        return (less, more) if traits.takes_dropout else (less,)


class L2SP(Scalar):
    name, title, key, order = "l2sp", "L2-SP", "l2sp_scales", 10
    flag_type, help = float, "Decay towards the base, as a multiple of the usual. 0 is none."
    domain, is_recipe, unsaid = Range(0, 1e3), True, 1

    def usual(self, value: float, traits: Traits) -> Sequence[float]:
        return value / 4, min(1e3, 4 * value) or 1.0

    def allowed(self, at: Architecture, space: Space, traits: Traits) -> Sequence[float]:
        return super().allowed(at, space, traits)[: None if traits.pretrained else 1]


COORDINATES = Rate(), Dropout(), L2SP()
