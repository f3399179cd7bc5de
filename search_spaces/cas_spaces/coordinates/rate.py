"""The peak learning rate."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cas_spaces.coordinates.interface import Range, Scalar

if TYPE_CHECKING:
    from cas_spaces.architecture import Traits


@dataclass(frozen=True, kw_only=True)
class Value:
    learning_rate: float = 1e-4


@dataclass(frozen=True, kw_only=True)
class Choices:
    learning_rates: tuple[float, ...] | None = None


class Rate(Scalar):
    name, title, key, order = "learning rate", "Learning rate", "learning_rates", 30
    flag_type, help = float, "At its peak."
    domain, is_recipe = Range(1e-9, 100, log=True), True

    def usual(self, value: float, traits: Traits) -> Sequence[float]:
        return [min(100, max(1e-9, float(f"{value * factor:.2g}"))) for factor in (2, 0.5)]

    def distance(self, value: float, other: float) -> float:
        return abs(math.log(other / value))


COORDINATE = Rate()
