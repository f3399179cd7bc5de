"""What is kept of the base: which blocks, how much of each, and which of its pieces."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from cas_spaces.coordinates.interface import Range, Settled, SpaceError, block_ranges, read_blocks

if TYPE_CHECKING:
    from cas_spaces.architecture import Architecture
    from cas_spaces.coordinates.interface import Parameters

Extent = Literal["whole", "corpus"]
"""The base's whole vocabulary, or only the corpus's pieces and enough others to spell anything."""
_NOTATION = re.compile(r"(\d{1,4})/(\d{1,7})", re.ASCII)
_HEADS, _UNITS = Range(0, 9999), Range(0, 9_999_999)


class Width(NamedTuple):
    heads: int
    units: int


@dataclass(frozen=True, kw_only=True)
class Value:
    vocabulary: Extent = "whole"
    widths: tuple[Width, ...] = ()
    """One for each block that is kept. Empty if the blocks are as wide as the base's."""
    feed_forward: float = 1.0
    """The share of each feed-forward layer's units that is kept. Those that add least go."""
    keep_blocks: tuple[int, ...] = ()
    """By their numbers in the base, ascending. Empty if all are kept."""


@dataclass(frozen=True, kw_only=True)
class Choices:
    vocabularies: tuple[Extent, ...] = ("whole", "corpus")
    feed_forwards: tuple[float, ...] = (1.0, 0.5, 0.25)
    drop_blocks: bool = True


class KeepBlocks(Settled):
    name, title, order = "keep blocks", "Blocks kept", 110
    flag_type, help = str, "As 0-1,5. --freeze and --rnn then count only these."
    unsaid = "all"

    def parse(self, given: str) -> dict[str, Any]:
        parts = {part.strip().lower() for part in given.split(",")}
        blocks = frozenset() if parts == {"all"} else read_blocks(parts, self.flag, "0-1,5")
        return {"keep_blocks": tuple(sorted(blocks))}

    def format(self, architecture: Architecture) -> str:
        return ",".join(block_ranges(architecture.keep_blocks)) or "all"

    def parameters(self, architecture: Architecture) -> Parameters:
        kept = {f"keep_{block}": (1, Range(0, 1)) for block in architecture.keep_blocks}
        return {"blocks": (architecture.depth, Range(1, 1000)), **kept}

    def check(self, architecture: Architecture) -> None:
        if (kept := architecture.keep_blocks) and len(kept) != architecture.depth:
            raise SpaceError(f"{len(kept)} blocks are kept, where there are {architecture.depth}.")


class FeedForward(Settled):
    name, title, key, order = "feed forward", "Feed-forward share", "feed_forwards", 120
    flag_type, help = float, "The share of each feed-forward layer to keep, as 0.5."
    domain, unsaid = Range(0.01, 1.0), 1.0


class Widths(Settled):
    name, title, order = "widths", "Heads/units", 115
    flag_type, unsaid = str, "all"
    help = "Each kept block's attention heads and feed-forward units, as 9/1536,0/256."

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


class Vocabulary(Settled):
    name, title, key, order = "vocabulary", "Vocabulary", "vocabularies", 130
    flag_type, help = Extent, "corpus drops the pieces that the training text does not use."
    domain, unsaid = get_args(Extent), "whole"


COORDINATES = KeepBlocks(), FeedForward(), Widths(), Vocabulary()
