"""LSTMs and GRUs before, between or after the blocks: the paper's AddLSTM."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import TYPE_CHECKING, Any, Literal, cast, get_args

from cas_spaces.coordinates.interface import Coordinate, Range, SpaceError, check_lists

if TYPE_CHECKING:
    from cas_spaces.architecture import Architecture, Traits
    from cas_spaces.coordinates.interface import Dimensions, Footprint, Moves, Parameters
    from cas_spaces.space import Space

RnnKind = Literal["lstm", "gru"]
Place = Literal["first", "between", "last"]

WIDTHS, LAYERS = Range(1, 8192, log=True), Range(1, 8)
_NOTATION = re.compile(r"(lstm|gru):(\d{1,9})(?:x(\d{1,9}))?(:plain)?@(\d{1,9})", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class Rnn:
    kind: RnnKind
    width: int
    position: int
    """How many blocks come before it."""
    layers: int = 1
    residual: bool = True
    """Adds to its input, starting from zero. Otherwise it replaces it, as in the paper."""

    def __post_init__(self) -> None:
        WIDTHS.check("An RNN's width", self.width)
        LAYERS.check("An RNN's layer count", self.layers)

    def __str__(self) -> str:
        layers = f"x{self.layers}" if self.layers > 1 else ""
        plain = "" if self.residual else ":plain"
        return f"{self.kind}:{self.width}{layers}{plain}@{self.position}"


def parse_rnn(text: str) -> Rnn:
    """The inverse of `str(rnn)`."""
    if not (match := _NOTATION.fullmatch(text.strip().lower())):
        raise SpaceError(
            f"Cannot read {text[:40]!r} as an RNN: write KIND:WIDTH@POSITION, as lstm:256@12, "
            "or gru:256x2@0 for two layers."
        )
    return Rnn(
        kind=cast(RnnKind, match[1]),
        width=int(match[2]),
        layers=int(match[3] or 1),
        residual=not match[4],
        position=int(match[5]),
    )


@dataclass(frozen=True, kw_only=True)
class Value:
    rnns: tuple[Rnn, ...] = ()
    """In order of position."""


@dataclass(frozen=True, kw_only=True)
class RnnSpace:
    most: int = 2
    """How many RNNs one model may have."""
    kinds: tuple[RnnKind, ...] = ("lstm", "gru")
    places: tuple[Place, ...] = ("last", "between", "first")
    widths: tuple[int, ...] | None = None
    """None for the backbone's width and twice that."""
    layers: tuple[int, ...] = (1,)
    residual: bool = True

    def __post_init__(self) -> None:
        check_lists(self)
        Range(0, 16).check("rnn.most", self.most)
        for width in self.widths or (1,):
            for layers in self.layers:
                Rnn(kind="lstm", width=width, layers=layers, position=0)

    def positions(self, depth: int) -> list[int]:
        places = {"first": [0], "between": list(range(1, depth)), "last": [depth]}
        listed = (at for place in self.places for at in places[place])
        return list(dict.fromkeys(listed)) if self.most else []

    def choices(self, traits: Traits, position: int) -> list[Rnn]:
        """Every RNN allowed at `position`, the first-listed values first."""
        return [
            Rnn(kind=kind, width=width, layers=layers, position=position, residual=self.residual)
            for layers in self.layers
            for kind in self.kinds
            for width in self.widths or [min(int(WIDTHS.high), n * traits.width) for n in (1, 2)]
        ]


@dataclass(frozen=True, kw_only=True)
class Choices:
    rnn: RnnSpace = RnnSpace()


class Rnns(Coordinate):
    name, title, order = "rnn", "RNNs", 20
    flag_type, help = list[str], "As lstm:256@12 or gru:64x2@0. Repeatable."
    serving_fields = ("rnns",)

    def parse(self, given: list[str]) -> dict[str, Any]:
        return {"rnns": tuple(map(parse_rnn, given))}

    def format(self, architecture: Architecture) -> list[str]:
        return list(map(str, architecture.rnns))

    words = format

    def describe(self, old: Architecture, new: Architecture) -> list[str]:
        removed = [f"remove rnn {rnn}" for rnn in old.rnns if rnn not in new.rnns]
        return removed + [f"add rnn {rnn}" for rnn in new.rnns if rnn not in old.rnns]

    def parameters(self, architecture: Architecture) -> Parameters:
        found: Parameters = {"rnns": (len(architecture.rnns), Range(0, 1000))}
        for count, rnn in enumerate(architecture.rnns, 1):
            name = f"rnn{count}" if count > 1 else "rnn"
            found[f"{name}_position"] = rnn.position, Range(0, 1000)
            found[f"{name}_kind"] = rnn.kind, get_args(RnnKind)
            found[f"{name}_width"] = rnn.width, WIDTHS
            found[f"{name}_layers"] = rnn.layers, LAYERS
        return found

    def check(self, architecture: Architecture) -> None:
        by_position = {rnn.position: rnn for rnn in architecture.rnns}
        positions = Range(0, architecture.depth)
        for position in by_position:
            positions.check(f"An RNN's position in {architecture.base}", position)
        if len(by_position) < len(architecture.rnns):
            raise SpaceError("Two RNNs share a position: give one more layers, as lstm:256x2@0.")
        object.__setattr__(architecture, "rnns", tuple(map(by_position.get, sorted(by_position))))

    def moves(self, at: Architecture, space: Space, traits: Traits, rng: Random) -> Moves:
        if traits.is_limited:
            return [replace(at, rnns=rnns) for rnns in (*((rnn,) for rnn in traits.spare_rnns), ())]
        taken = {rnn.position for rnn in at.rnns}
        free = [position for position in space.rnn.positions(at.depth) if position not in taken]
        has_room = len(at.rnns) < space.rnn.most
        new = [rnn for position in free if has_room for rnn in space.rnn.choices(traits, position)]
        rng.shuffle(new)
        plainest = space.rnn.choices(traits, at.depth)[0]
        new.sort(key=lambda rnn: (rnn != plainest, rnn.width))
        added = [(*at.rnns, rnn) for rnn in new]
        removed = [tuple(other for other in at.rnns if other != rnn) for rnn in at.rnns]
        return [replace(at, rnns=rnns) for rnns in (*added[:1], *removed, *added[1:])]

    def dimensions(self, start: Architecture, space: Space, traits: Traits) -> Dimensions:
        """One RNN at most."""
        if not (positions := space.rnn.positions(start.depth)):
            return {}
        kinds = space.rnn.choices(traits, positions[0])

        def keep(count: int, at: Architecture) -> Architecture:
            return replace(at, rnns=(*at.rnns, kinds[0])[:count])

        def shape(kind: Rnn, at: Architecture) -> Architecture:
            return replace(at, rnns=tuple(replace(kind, position=r.position) for r in at.rnns[:1]))

        def place(position: int, at: Architecture) -> Architecture:
            return replace(at, rnns=tuple(replace(rnn, position=position) for rnn in at.rnns[:1]))

        return {
            "rnns": [partial(keep, count) for count in (0, 1)],
            "rnn": [partial(shape, kind) for kind in kinds],
            "rnn position": [partial(place, position) for position in positions],
        }

    def cost(self, architecture: Architecture, traits: Traits, so_far: Footprint) -> Footprint:
        lowest, added = so_far.lowest_trained, so_far.added_parameters
        for rnn in architecture.rnns:
            gates = 4 if rnn.kind == "lstm" else 3
            inputs = traits.width + (2 * rnn.layers - 1) * rnn.width
            added += rnn.width * (gates * inputs + traits.width)
            lowest = min(lowest, rnn.position)
        return replace(so_far, lowest_trained=lowest, added_parameters=added)


COORDINATES = (Rnns(),)
