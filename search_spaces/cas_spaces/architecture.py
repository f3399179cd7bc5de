"""One point in the search: a base, what is frozen, where RNNs sit, and how it is trained."""

from dataclasses import dataclass
from typing import Annotated, Literal

from cas.errors import InputError
from cas.values import InOrder

RnnKind = Literal["lstm", "gru"]
Readout = Literal["shift", "query"]
HeadKind = Literal["pretrained", "linear", "mixture"]
Objective = Literal["causal", "permutation"]

MAX_RNN_WIDTH = 8192
MAX_RNN_LAYERS = 8
MAX_MEMORY = 16384


class SpaceError(InputError):
    """An architecture or a space that cannot be built."""


def check_range(what: str, value: float, lowest: float, highest: float) -> None:
    if not lowest <= value <= highest:
        raise SpaceError(f"{what} cannot be {value}: choose from {lowest} to {highest}.")


@dataclass(frozen=True, slots=True, kw_only=True)
class Rnn:
    """A recurrent network that reads the output of the first `position` blocks."""

    kind: RnnKind
    width: int
    position: int
    layers: int = 1
    residual: bool = True
    """Adds to its input, starting from zero. Otherwise it replaces it, as in the paper."""

    def __post_init__(self) -> None:
        check_range("An RNN's width", self.width, 1, MAX_RNN_WIDTH)
        check_range("An RNN's layer count", self.layers, 1, MAX_RNN_LAYERS)

    def __str__(self) -> str:
        layers = f"x{self.layers}" if self.layers > 1 else ""
        plain = "" if self.residual else ":plain"
        return f"{self.kind}:{self.width}{layers}{plain}@{self.position}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Architecture:
    """Block 0 is nearest the input. `rnns` is kept in order of position."""

    base: str
    depth: int
    frozen: Annotated[frozenset[int], InOrder] = frozenset()
    frozen_embeddings: bool = False
    rnns: tuple[Rnn, ...] = ()
    readout: Readout = "shift"
    head: HeadKind = "pretrained"
    memory: int = 0
    """Tokens of earlier windows that each block attends to, where the backbone can."""
    objective: Objective = "causal"
    learning_rate: float = 1e-4
    dropout: float = 0.0

    def __post_init__(self) -> None:
        if missing := sorted(self.frozen - set(range(self.depth))):
            raise SpaceError(
                f"Cannot freeze block {missing[-1]}: {self.base} has blocks 0 to {self.depth - 1}."
            )
        positions = [rnn.position for rnn in self.rnns]
        for position in positions:
            check_range(f"An RNN's position in {self.base}", position, 0, self.depth)
        if len(set(positions)) < len(positions):
            raise SpaceError("Two RNNs share a position: give one more layers, as lstm:256x2@0.")
        check_range("The memory", self.memory, 0, MAX_MEMORY)
        check_range("The learning rate", self.learning_rate, 1e-9, 100)
        check_range("The dropout", self.dropout, 0, 0.9)
        object.__setattr__(self, "rnns", tuple(sorted(self.rnns, key=lambda rnn: rnn.position)))


@dataclass(frozen=True, slots=True, kw_only=True)
class Traits:
    """What a base can do and how large it is: all that planning needs to know of it."""

    name: str
    depth: int
    width: int
    block_parameters: int
    """In one block."""
    vocabulary_size: int
    max_window: int
    readouts: tuple[Readout, ...] = ("shift",)
    objectives: tuple[Objective, ...] = ("causal",)
    memory: int = 0
    """The usual memory length, or 0 if the backbone has no memory."""
    pretrained: bool = True

    @property
    def parameters(self) -> int:
        """In all blocks, so without embeddings."""
        return self.depth * self.block_parameters

    def check(self, architecture: Architecture) -> None:
        """Refuse an architecture that asks for something this base lacks."""
        for what, value, offered in (
            ("readout", architecture.readout, self.readouts),
            ("objective", architecture.objective, self.objectives),
        ):
            if value not in offered:
                raise SpaceError(f"{self.name} has no {value} {what}: use {' or '.join(offered)}.")
        if architecture.objective == "permutation" and architecture.readout != "query":
            raise SpaceError("The permutation objective needs the query readout.")
        if architecture.memory and not self.memory:
            raise SpaceError(f"{self.name} keeps no memory between windows: leave out --memory.")
