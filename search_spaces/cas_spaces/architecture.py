"""One point in the search, and how people type and read it."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from cas.values import from_json
from cas_spaces.coordinates import COORDINATES, Values
from cas_spaces.coordinates.interface import Footprint, Parameters, SpaceError
from cas_spaces.coordinates.prediction import Objective, Readout
from cas_spaces.coordinates.rnn import Rnn

Cell = Literal["frozen embeddings", "embeddings", "frozen", "trained", "lstm", "gru"]


@dataclass(frozen=True, kw_only=True)
class Architecture(Values):
    """A base, and a value for each coordinate. Block 0 is nearest the input."""

    base: str
    depth: int

    def __post_init__(self) -> None:
        for coordinate in COORDINATES.values():
            coordinate.check(self)

    @property
    def source(self) -> tuple[object, ...]:
        """Equal for those that start from the same weights: one base, pruned in the same way."""
        return self.base, self.keep_blocks, self.feed_forward, self.widths, self.vocabulary

    @property
    def is_pruned(self) -> bool:
        return self.has_pruned_blocks or self.vocabulary != "whole"

    @property
    def has_pruned_blocks(self) -> bool:
        return bool(self.keep_blocks or self.widths) or self.feed_forward < 1

    @property
    def scores_every_id(self) -> bool:
        """Whether the head is one plain softmax, with no class for the corpus's rare pieces."""
        return self.vocabulary == "corpus" or self.target == "transformers"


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
    takes_dropout: bool = True
    """Not if it was pretrained without: a rate of 0.01 takes SmolLM2 from 3.3 nats to 4.9."""
    block_sides: int = 0
    """The rows and the columns of all one block's matrices, which is what an adapter needs."""
    weight_bytes: int = 4
    """For each weight, as published."""
    earlier: Architecture | None = None
    """If the base is a model that CAS has trained, its architecture."""
    is_decoder: bool = False
    shape: Architecture | None = None
    """What has been settled before training, if anything. The sizes above are after any pruning."""
    kept_share: float = 1.0
    """Of the blocks' parameters, that pruning has left."""
    is_limited: bool = False
    """Whether `shape` was chosen to meet a limit on latency or size."""
    spare_rnns: tuple[Rnn, ...] = ()
    """Each has been measured to meet that limit too, in place of the shape's own."""
    window: int | None = None
    """As `--window` gave it."""

    @property
    def parameters(self) -> int:
        """In all blocks, so without embeddings."""
        return self.depth * self.block_parameters

    def check(self, architecture: Architecture) -> None:
        """Refuse an architecture that asks for something this base lacks."""
        for coordinate in COORDINATES.values():
            coordinate.check_base(architecture, self)

    def footprint(self, architecture: Architecture) -> Footprint:
        depth = architecture.depth
        found = Footprint(blocks=depth, trained_blocks=depth, lowest_trained=depth)
        for coordinate in COORDINATES.values():
            found = coordinate.cost(architecture, self, found)
        return found


def parse_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """From the flags of `cas train`, by keyword, to fields of `Architecture`."""
    known = {each.keyword: each for each in COORDINATES.values()}
    if unknown := flags.keys() - known.keys():
        raise SpaceError(f"There is no coordinate {min(unknown)!r}: use {', '.join(known)}.")
    found: dict[str, Any] = {}
    for keyword, coordinate in known.items():
        if keyword in flags:  # What a later flag implies gives way to what an earlier one says.
            given = flags[keyword]
            if isinstance(given, str) and coordinate.flag_type == list[str]:
                given = [given]
            found = coordinate.parse(from_json(coordinate.flag_type, given, keyword)) | found
    return found


def train_flags(architecture: Architecture) -> str:
    """The flags of `cas train` that give this architecture, quoted for a shell."""
    words = ["--base", architecture.base]
    for each in COORDINATES.values():
        words += (part for word in each.words(architecture) for part in (each.flag, word))
    return shlex.join(words)


def in_words(architecture: Architecture) -> dict[str, str]:
    """Each coordinate's value, by its title."""
    return {
        each.title: " ".join(each.words(architecture)) or str(each.format(architecture) or "none")
        for each in COORDINATES.values()
    }


def describe_move(old: Architecture, new: Architecture) -> str:
    """What changed, in a few words, such as `freeze 0-2` or `add rnn lstm:256@12`."""
    if old.base != new.base:
        return f"base {new.base}"
    changes = (part for each in COORDINATES.values() for part in each.describe(old, new))
    return ", ".join(changes) or "control"


def parameters(architecture: Architecture) -> Parameters:
    found = (each.parameters(architecture) for each in COORDINATES.values())
    return {name: parameter for own in found for name, parameter in own.items()}


def has_same_layers(one: Architecture, other: Architecture) -> bool:
    """Whether they differ only in how they are trained, so that their weights can be averaged."""
    layers = (each for each in COORDINATES.values() if not each.is_recipe)
    return one.base == other.base and all(c.format(one) == c.format(other) for c in layers)


def cells(architecture: Architecture) -> list[Cell]:
    """The layers from input to output, for drawing as a strip."""
    strip: list[Cell] = ["frozen embeddings" if architecture.frozen_embeddings else "embeddings"]
    for position in range(architecture.depth + 1):
        strip += [rnn.kind for rnn in architecture.rnns if rnn.position == position]
        if position < architecture.depth:
            strip.append("frozen" if position in architecture.frozen else "trained")
    return strip


def describe_start(start: Architecture) -> str:
    """For a race, such as `base gpt2, keep blocks 0-1,5`."""
    plain = Architecture(base=start.base, depth=start.depth)
    shown = [each for each in COORDINATES.values() if not each.is_searched]
    shown += [COORDINATES["readout"], COORDINATES["rnn"]] * start.is_pruned
    parts = (part for each in shown for part in each.describe(plain, start))
    return ", ".join([f"base {start.base}", *parts])
