"""How hard weights decay towards the pretrained ones, as a multiple of the recipe's L2-SP rate."""

from __future__ import annotations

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


@dataclass(frozen=True, kw_only=True)
class Choices:
    l2sp_scales: tuple[float, ...] | None = None


class L2SP(Scalar):
    name, title, key, order = "l2sp", "L2-SP", "l2sp_scales", 10
    flag_type, help = float, "Decay towards the base, as a multiple of the usual. 0 is none."
    domain, is_recipe, unsaid = Range(0, 1e3), True, 1

    def usual(self, value: float, traits: Traits) -> Sequence[float]:
        return value / 4, min(1e3, 4 * value) or 1.0

    def allowed(self, at: Architecture, space: Space, traits: Traits) -> Sequence[float]:
        return super().allowed(at, space, traits)[: None if traits.pretrained else 1]


COORDINATE = L2SP()
