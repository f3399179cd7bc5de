"""Which row predicts the next token: the last input's own, or a query beside it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, get_args

from cas_spaces.coordinates.interface import Footprint, Scalar, SpaceError

if TYPE_CHECKING:
    from cas_spaces.architecture import Architecture, Traits
    from cas_spaces.space import Space

Readout = Literal["shift", "query"]


@dataclass(frozen=True, kw_only=True)
class Value:
    readout: Readout = "shift"


@dataclass(frozen=True, kw_only=True)
class Choices:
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


COORDINATE = Readouts()
