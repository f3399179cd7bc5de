"""Whether the blocks that are not frozen train in full, or through LoRA adapters of some rank."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from cas_spaces.coordinates.interface import Footprint, Range, Scalar, SpaceError

if TYPE_CHECKING:
    from cas_spaces.architecture import Architecture, Traits
    from cas_spaces.space import Space

_USUAL_RANK = 16


@dataclass(frozen=True, kw_only=True)
class Value:
    adapter: int = 0
    """The rank, or 0 for none."""


@dataclass(frozen=True, kw_only=True)
class Choices:
    adapter_ranks: tuple[int, ...] | None = None


class Adapter(Scalar):
    name, title, key, order = "adapter", "Adapter", "adapter_ranks", 80
    flag_type, help = str, "lora:RANK trains low-rank changes to the blocks. Or none."
    domain, unsaid = Range(0, 1024), "none"

    def parse(self, given: str) -> dict[str, Any]:
        if not (match := re.fullmatch(r"none|lora(?::([1-9]\d{0,5}))?", given.strip(), re.ASCII)):
            raise SpaceError(f"Cannot read {given[:40]!r} in --adapter: give lora:16, or none.")
        return {"adapter": 0 if match[0] == "none" else int(match[1] or _USUAL_RANK)}

    def format(self, architecture: Architecture) -> str:
        return f"lora:{architecture.adapter}" if architecture.adapter else "none"

    def usual(self, value: int, traits: Traits) -> Sequence[int]:
        return (0, min(256, 4 * value), max(1, value // 4)) if value else (_USUAL_RANK,)

    def allowed(self, at: Architecture, space: Space, traits: Traits) -> Sequence[int]:
        """Random weights have nothing worth keeping."""
        suits = traits.pretrained and traits.block_sides
        return super().allowed(at, space, traits) if suits else (0,)

    def check_base(self, architecture: Architecture, traits: Traits) -> None:
        if architecture.adapter and not traits.block_sides:
            raise SpaceError(f"{traits.name} has no layers that take one: leave out --adapter.")

    def cost(self, architecture: Architecture, traits: Traits, so_far: Footprint) -> Footprint:
        if not architecture.adapter:
            return so_far
        added = so_far.trained_blocks * architecture.adapter * traits.block_sides
        return replace(
            so_far,
            trained_blocks=0,
            added_parameters=so_far.added_parameters + added,
            weight_bytes=traits.weight_bytes,
        )


COORDINATES = (Adapter(),)
