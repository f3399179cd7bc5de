"""The output layer: the base's own, a fresh one (the paper's AddLinear), or a mixture."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, get_args

from cas_spaces.coordinates.interface import Footprint, Scalar

if TYPE_CHECKING:
    from cas_spaces.architecture import Architecture, Traits

HeadKind = Literal["pretrained", "linear", "mixture"]


@dataclass(frozen=True, kw_only=True)
class Value:
    head: HeadKind = "pretrained"


@dataclass(frozen=True, kw_only=True)
class Choices:
    heads: tuple[HeadKind, ...] = ("pretrained", "mixture", "linear")


class Head(Scalar):
    name, title, key, order = "head", "Head", "heads", 70
    flag_type, help = HeadKind, "The output layer."
    domain, serving_fields = get_args(HeadKind), ("head",)

    def cost(self, architecture: Architecture, traits: Traits, so_far: Footprint) -> Footprint:
        return replace(so_far, softmaxes=4 if architecture.head == "mixture" else 1)


COORDINATE = Head()
