"""The rate of dropout, which is the same throughout the model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cas_spaces.coordinates.interface import Range, Scalar

if TYPE_CHECKING:
    from cas_spaces.architecture import Traits


@dataclass(frozen=True, kw_only=True)
class Value:
    dropout: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Choices:
    dropouts: tuple[float, ...] | None = None


class Dropout(Scalar):
    name, title, key, order = "dropout", "Dropout", "dropouts", 50
    flag_type, help = float, "From 0 to 0.9."
    domain, is_recipe = Range(0, 0.9), True

    def usual(self, value: float, traits: Traits) -> Sequence[float]:
        return round(max(0.0, value - 0.1), 2), round(min(0.6, value + 0.1), 2)


COORDINATE = Dropout()
