"""Which blocks keep their weights, and whether the embeddings do: the paper's FixSubset."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import PlainSerializer

from cas_spaces.coordinates.interface import (
    Coordinate,
    Range,
    SpaceError,
    block_ranges,
    read_blocks,
)

if TYPE_CHECKING:
    from cas_spaces.architecture import Architecture, Traits
    from cas_spaces.coordinates.interface import Dimensions, Footprint, Moves, Parameters
    from cas_spaces.space import Space


@dataclass(frozen=True, kw_only=True)
class Value:
    frozen: Annotated[frozenset[int], PlainSerializer(sorted, list[int])] = frozenset()
    frozen_embeddings: bool = False


@dataclass(frozen=True, kw_only=True)
class FreezeSpace:
    blocks: bool = True
    embeddings: bool = True


@dataclass(frozen=True, kw_only=True)
class Choices:
    freeze: FreezeSpace = FreezeSpace()


class Freeze(Coordinate):
    name, title, order = "freeze", "Frozen", 40
    flag_type, help = str, "Blocks, as 0-8 or embeddings,0,2."
    serving_fields = ("frozen_embeddings",)  # Frozen, they need a table apart from the head's.

    def parse(self, given: str) -> dict[str, Any]:
        parts = {part.strip().lower() for part in given.split(",")}
        listed = parts - {"", "none", "embeddings"}
        blocks = read_blocks(listed, self.flag, "0-8 or embeddings,0,2-4")
        return {"frozen": blocks, "frozen_embeddings": "embeddings" in parts}

    def format(self, architecture: Architecture) -> str:
        return _ranges(architecture.frozen, architecture.frozen_embeddings)

    def words(self, architecture: Architecture) -> list[str]:
        return self.format(architecture).split()

    def describe(self, old: Architecture, new: Architecture) -> list[str]:
        return [
            f"{verb} {what}"
            for verb, a, b in (("freeze", new, old), ("unfreeze", old, new))
            if (what := _ranges(a.frozen - b.frozen, a.frozen_embeddings > b.frozen_embeddings))
        ]

    def parameters(self, architecture: Architecture) -> Parameters:
        flags = {str(block): block in architecture.frozen for block in range(architecture.depth)}
        flags["embeddings"] = architecture.frozen_embeddings
        return {f"freeze_{name}": (int(frozen), Range(0, 1)) for name, frozen in flags.items()}

    def check(self, architecture: Architecture) -> None:
        base, depth = architecture.base, architecture.depth
        if missing := architecture.frozen - set(range(depth)):
            raise SpaceError(
                f"Cannot freeze block {max(missing)}: {base} has blocks 0 to {depth - 1}"
                + (", counting only those that are kept." if architecture.keep_blocks else ".")
            )

    def moves(self, at: Architecture, space: Space, traits: Traits, rng: Random) -> Moves:
        trained = [block for block in range(at.depth) if block not in at.frozen]
        share = max(1, at.depth // 4)
        if space.freeze.embeddings:
            yield replace(at, frozen_embeddings=not at.frozen_embeddings)
        if not space.freeze.blocks:
            return
        # Only an unbroken frozen run from the input saves a whole backward pass.
        lowest = at.frozen.union(trained[:share])
        yield replace(at, frozen=lowest, frozen_embeddings=space.freeze.embeddings)
        yield replace(at, frozen=at.frozen.difference(sorted(at.frozen)[-share:]))
        for _ in range(at.depth):
            yield replace(at, frozen=at.frozen ^ set(rng.sample(range(at.depth), share)))

    def dimensions(self, start: Architecture, space: Space, traits: Traits) -> Dimensions:
        def block(index: int, frozen: bool, at: Architecture) -> Architecture:
            return replace(at, frozen=at.frozen | {index} if frozen else at.frozen - {index})

        both = False, True
        found: Dimensions = {
            f"freeze {index}": [partial(block, index, frozen) for frozen in both]
            for index in range(start.depth * space.freeze.blocks)
        }
        if space.freeze.embeddings:
            found["freeze embeddings"] = [partial(replace, frozen_embeddings=each) for each in both]
        return found

    def cost(self, architecture: Architecture, traits: Traits, so_far: Footprint) -> Footprint:
        trained = set(range(architecture.depth)) - architecture.frozen
        starts = trained if architecture.frozen_embeddings else {0}
        lowest = min({so_far.lowest_trained, *starts})
        return replace(so_far, trained_blocks=len(trained), lowest_trained=lowest)


def _ranges(blocks: Iterable[int], embeddings: bool) -> str:
    return ",".join(["embeddings"] * embeddings + block_ranges(blocks))


COORDINATES = (Freeze(),)
