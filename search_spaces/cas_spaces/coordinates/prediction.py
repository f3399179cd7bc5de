"""How the next token is predicted: from which row, by which head, and from what context."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, get_args

from cas_spaces.coordinates.interface import Dimensions, Footprint, Range, Scalar, SpaceError

if TYPE_CHECKING:
    from cas_spaces.architecture import Architecture, Traits
    from cas_spaces.space import Space

Readout = Literal["shift", "query"]
"""Which row predicts the next token: the last input's own, or a query beside it."""
HeadKind = Literal["pretrained", "linear", "mixture"]
"""The output layer: the base's own, a fresh one (the paper's AddLinear), or a mixture."""
Objective = Literal["causal", "permutation"]
"""Whether training always reads left to right, or also in random orders as XLNet did."""
_MOST_MEMORY = 16384


@dataclass(frozen=True, kw_only=True)
class Value:
    objective: Objective = "causal"
    memory: int = 0
    """How many tokens of earlier windows each block attends to, where the backbone can."""
    head: HeadKind = "pretrained"
    readout: Readout = "shift"


@dataclass(frozen=True, kw_only=True)
class Choices:
    objectives: tuple[Objective, ...] = ("causal", "permutation")
    memories: tuple[int, ...] | None = None
    heads: tuple[HeadKind, ...] = ("pretrained", "mixture", "linear")
    readouts: tuple[Readout, ...] = ("shift", "query")


class Readouts(Scalar):
    name, title, key, order = "readout", "Readout", "readouts", 60
    flag_type, help = Readout, "query reads a masked model through [MASK] tokens."
    serving_fields = ("readout",)
    domain = get_args(Readout)

    def allowed(self, at: Architecture, space: Space, traits: Traits) -> Sequence[Readout]:
        listed = super().allowed(at, space, traits)
        if found := [readout for readout in listed if readout in traits.readouts]:
            return found
        raise SpaceError(
            f"{traits.name} has none of the space's readouts: add {traits.readouts[0]!r}."
        )

    def check_base(self, architecture: Architecture, traits: Traits) -> None:
        if architecture.readout not in traits.readouts:
            offered = " or ".join(traits.readouts)
            raise SpaceError(f"{traits.name} has no {architecture.readout} readout: use {offered}.")

    def cost(self, architecture: Architecture, traits: Traits, so_far: Footprint) -> Footprint:
        return replace(so_far, streams=2 if architecture.readout == "query" else 1)


class Head(Scalar):
    name, title, key, order = "head", "Head", "heads", 70
    flag_type, help = HeadKind, "The output layer."
    domain, serving_fields = get_args(HeadKind), ("head",)

    def cost(self, architecture: Architecture, traits: Traits, so_far: Footprint) -> Footprint:
        return replace(so_far, softmaxes=4 if architecture.head == "mixture" else 1)


class Memory(Scalar):
    name, title, key, order = "memory", "Memory", "memories", 90
    flag_type, help = int, "Tokens of memory, for Transformer-XL and XLNet."
    domain, unsaid = Range(0, _MOST_MEMORY), 0
    serving_fields = ("memory",)

    def usual(self, value: int, traits: Traits) -> Sequence[int]:
        return min(_MOST_MEMORY, 2 * value or traits.memory), value // 2

    def allowed(self, at: Architecture, space: Space, traits: Traits) -> Sequence[int]:
        return super().allowed(at, space, traits) if traits.memory else [0]

    def check_base(self, architecture: Architecture, traits: Traits) -> None:
        if architecture.memory and not traits.memory:
            raise SpaceError(f"{traits.name} keeps no memory between windows: leave out --memory.")

    def cost(self, architecture: Architecture, traits: Traits, so_far: Footprint) -> Footprint:
        return replace(so_far, memory_tokens=architecture.memory)


class Objectives(Scalar):
    name, title, key, order = "objective", "Objective", "objectives", 100
    flag_type, help = Objective, "permutation is for XLNet, and needs the query readout."
    domain, unsaid = get_args(Objective), "causal"

    def parse(self, given: Objective) -> dict[str, Any]:
        return super().parse(given) | ({"readout": "query"} if given == "permutation" else {})

    def allowed(self, at: Architecture, space: Space, traits: Traits) -> Sequence[Objective]:
        offered = traits.objectives if at.readout == "query" else ()
        found = [each for each in super().allowed(at, space, traits) if each in offered]
        return found or ["causal"]

    def dimensions(self, start: Architecture, space: Space, traits: Traits) -> Dimensions:
        return super().dimensions(replace(start, readout="query"), space, traits)

    def check_base(self, architecture: Architecture, traits: Traits) -> None:
        objective = architecture.objective
        if objective not in traits.objectives:
            raise SpaceError(f"{traits.name} has no {objective} objective: use causal.")
        if objective == "permutation" and architecture.readout != "query":
            raise SpaceError("The permutation objective needs the query readout.")


COORDINATES = Readouts(), Head(), Memory(), Objectives()
