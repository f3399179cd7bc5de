"""Whether training always reads left to right, or also in random orders as XLNet did."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, get_args

from cas_spaces.coordinates.interface import Dimensions, Scalar, SpaceError

if TYPE_CHECKING:
    from cas_spaces.architecture import Architecture, Traits
    from cas_spaces.space import Space

Objective = Literal["causal", "permutation"]


@dataclass(frozen=True, kw_only=True)
class Value:
    objective: Objective = "causal"


@dataclass(frozen=True, kw_only=True)
class Choices:
    objectives: tuple[Objective, ...] = ("causal", "permutation")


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


COORDINATE = Objectives()
