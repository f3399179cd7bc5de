"""How many attention heads and feed-forward units each block keeps, down to none of either."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from cas_spaces.coordinates.interface import Range, Settled, SpaceError

if TYPE_CHECKING:
    from cas_spaces.architecture import Architecture
    from cas_spaces.coordinates.interface import Parameters

_NOTATION = re.compile(r"(\d{1,4})/(\d{1,7})", re.ASCII)
_HEADS, _UNITS = Range(0, 9999), Range(0, 9_999_999)


class Width(NamedTuple):
    heads: int
    units: int


@dataclass(frozen=True, kw_only=True)
class Value:
    widths: tuple[Width, ...] = ()
    """One for each block that is kept. Empty if the blocks are as wide as the base's."""


@dataclass(frozen=True, kw_only=True)
class Choices:
    pass


class Widths(Settled):
    name, title, order = "widths", "Heads/units", 115
    flag_type, help = (
        str,
        "Each kept block's attention heads and feed-forward units, as 9/1536,0/256.",
    )
    unsaid = "all"

    def parse(self, given: str) -> dict[str, Any]:
        widths = []
        for part in [] if given.strip().lower() == self.unsaid else given.split(","):
            if not (match := _NOTATION.fullmatch(part.strip())):
                raise SpaceError(
                    f"Cannot read {part[:40]!r} in --widths: give HEADS/UNITS for each block, as "
                    "9/1536,0/256."
                )
            widths.append(Width(int(match[1]), int(match[2])))
        return {"widths": tuple(widths)}

    def format(self, architecture: Architecture) -> str:
        return ",".join(f"{heads}/{units}" for heads, units in architecture.widths) or self.unsaid

    def describe(self, old: Architecture, new: Architecture) -> list[str]:
        heads, units = (sum(each[part] for each in new.widths) for part in (0, 1))
        return [f"heads {heads}, units {units:,}"] * (old.widths != new.widths)

    def parameters(self, architecture: Architecture) -> Parameters:
        found: Parameters = {}
        for block, (heads, units) in enumerate(architecture.widths):
            found |= {f"heads_{block}": (heads, _HEADS), f"units_{block}": (units, _UNITS)}
        return found

    def check(self, architecture: Architecture) -> None:
        if not (widths := architecture.widths):
            return
        if len(widths) != architecture.depth:
            raise SpaceError(
                f"--widths lists {len(widths)} blocks, and the model has {architecture.depth}."
            )
        if (0, 0) in widths:
            raise SpaceError("A block of 0/0 does nothing: leave it out, with --keep-blocks.")
        if not widths[0].heads:  # Its cached keys say how far into the text the model is.
            raise SpaceError("The first block in --widths needs at least one head.")
        if architecture.feed_forward < 1:
            raise SpaceError("Give --widths or --feed-forward, and not both.")


COORDINATE = Widths()
