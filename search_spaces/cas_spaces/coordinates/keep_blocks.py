"""Which of the base's blocks the model has. Every other coordinate counts only those."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cas_spaces.coordinates.interface import Range, Settled, SpaceError, block_ranges, read_blocks

if TYPE_CHECKING:
    from cas_spaces.architecture import Architecture
    from cas_spaces.coordinates.interface import Parameters


@dataclass(frozen=True, kw_only=True)
class Value:
    keep_blocks: tuple[int, ...] = ()
    """By their numbers in the base, ascending. Empty if all are kept."""


@dataclass(frozen=True, kw_only=True)
class Choices:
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


COORDINATE = KeepBlocks()
