"""How many tokens of earlier windows each block attends to, where the backbone can."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from cas_spaces.coordinates.interface import Footprint, Range, Scalar, SpaceError

if TYPE_CHECKING:
    from cas_spaces.architecture import Architecture, Traits
    from cas_spaces.space import Space

_MOST = 16384


@dataclass(frozen=True, kw_only=True)
class Value:
    memory: int = 0


@dataclass(frozen=True, kw_only=True)
class Choices:
    memories: tuple[int, ...] | None = None


class Memory(Scalar):
    name, title, key, order = "memory", "Memory", "memories", 90
    flag_type, help = int, "Tokens of memory, for Transformer-XL and XLNet."
    domain, unsaid = Range(0, _MOST), 0
    serving_fields = ("memory",)

    def usual(self, value: int, traits: Traits) -> Sequence[int]:
        return min(_MOST, 2 * value or traits.memory), value // 2

    def allowed(self, at: Architecture, space: Space, traits: Traits) -> Sequence[int]:
        return super().allowed(at, space, traits) if traits.memory else [0]

    def check_base(self, architecture: Architecture, traits: Traits) -> None:
        if architecture.memory and not traits.memory:
            raise SpaceError(f"{traits.name} keeps no memory between windows: leave out --memory.")

    def cost(self, architecture: Architecture, traits: Traits, so_far: Footprint) -> Footprint:
        return replace(so_far, memory_tokens=architecture.memory)


COORDINATE = Memory()
