"""What a coordinate says of itself, so that nothing else in CAS has to name it."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import groupby
from random import Random
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from cas.errors import InputError

if TYPE_CHECKING:
    from cas_spaces.architecture import Architecture, Traits
    from cas_spaces.space import Space

MAX_CHOICES = 32
_BLOCKS = re.compile(r"(\d{1,3})(?:-(\d{1,3}))?", re.ASCII)

Edit = Callable[["Architecture"], "Architecture"]
Dimensions = dict[str, list[Edit]]
Moves = Iterable["Architecture"]


class SpaceError(InputError):
    """An architecture or a space that cannot be built."""


class Range(NamedTuple):
    low: float
    high: float
    log: bool = False

    def check(self, what: str, value: float) -> None:
        if not self.low <= value <= self.high:
            raise SpaceError(f"{what} cannot be {value}: choose from {self.low} to {self.high}.")


Parameters = dict[str, tuple[Any, Range | tuple[str, ...]]]
"""Numbers and words by name, each with all that it could ever be."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Footprint:
    """What the cost model needs to know of an architecture."""

    blocks: int
    trained_blocks: int
    lowest_trained: int
    """The backward pass stops below this block."""
    streams: int = 1
    memory_tokens: int = 0
    softmaxes: int = 1
    """The head's cost, as a multiple of a plain one's."""
    added_parameters: int = 0
    weight_bytes: int = 4
    """For each of the blocks' own weights."""


def check_lists(choices: Any) -> None:
    for field in fields(choices):
        values = getattr(choices, field.name)
        if isinstance(values, tuple) and not 1 <= len(values) <= MAX_CHOICES:
            raise SpaceError(f"Give {field.name} from 1 to {MAX_CHOICES} values, or leave it out.")


class Coordinate(ABC):
    """`tests/spaces/test_coordinates.py` holds every registered coordinate to these promises."""

    name: ClassVar[str]
    """Of its rounds. Its flag and its Python keyword follow from this."""
    title: ClassVar[str]
    """On a model card and in the dashboard."""
    help: ClassVar[str]
    flag_type: ClassVar[Any]
    order: ClassVar[int]
    """The lower, the sooner its moves are tried. Those that gained most often come first."""
    is_recipe: ClassVar[bool] = False
    """Whether it says how to train, and so suits only one text and one budget."""
    is_searched: ClassVar[bool] = True
    """If not, it has no moves: it is settled before training, by a flag or to meet a limit."""
    serving_fields: ClassVar[tuple[str, ...]] = ()
    """Its fields that change the latency or the size. Under a limit, the shape fixes them."""

    @property
    def keyword(self) -> str:
        return self.name.replace(" ", "_")

    @property
    def flag(self) -> str:
        return "--" + self.name.replace(" ", "-")

    @abstractmethod
    def parse(self, given: Any) -> dict[str, Any]:
        """The fields of `Architecture` that its flag sets."""

    @abstractmethod
    def format(self, architecture: Architecture) -> Any:
        """The inverse of `parse`."""

    @abstractmethod
    def words(self, architecture: Architecture) -> list[str]:
        """What to type after its flag, once for each word. None where leaving it out will do."""

    @abstractmethod
    def describe(self, old: Architecture, new: Architecture) -> list[str]:
        """What has changed, in a few words."""

    @abstractmethod
    def parameters(self, architecture: Architecture) -> Parameters:
        """What queries filter by, and Optuna stores where it varies. A name has one range."""

    @abstractmethod
    def check(self, architecture: Architecture) -> None:
        """Refuse a value that no base could have."""

    def check_base(self, architecture: Architecture, traits: Traits) -> None:  # noqa: B027
        """Refuse a value that this base cannot have."""

    def check_space(self, space: Space, plain: Architecture) -> None:  # noqa: B027
        """Refuse choices that no architecture could have."""

    @abstractmethod
    def moves(self, at: Architecture, space: Space, traits: Traits, rng: Random) -> Moves:
        """Within `space`, the likeliest first. Repeats, and `at` itself, are dropped."""

    @abstractmethod
    def dimensions(self, start: Architecture, space: Space, traits: Traits) -> Dimensions:
        """For samplers, which apply one edit from each list, in order."""

    def nearest(self, architecture: Architecture, space: Space, traits: Traits) -> Architecture:
        """With this coordinate brought within `space`."""
        return architecture

    def cost(self, architecture: Architecture, traits: Traits, so_far: Footprint) -> Footprint:
        return so_far


class Scalar(Coordinate):
    """One number or word, in the field named `keyword`."""

    key: ClassVar[str] = ""
    """Its list in a space file, if it has one."""
    domain: ClassVar[Range | tuple[str, ...]]
    unsaid: ClassVar[Any] = None
    """A value that printed commands leave out."""

    def value(self, architecture: Architecture) -> Any:
        return getattr(architecture, self.keyword)

    def usual(self, value: Any, traits: Traits) -> Sequence[Any]:
        """The neighbours of `value`, likeliest first, where the space lists none."""
        return ()

    def distance(self, value: Any, other: Any) -> float:
        return value != other if isinstance(value, str) else abs(value - other)

    def allowed(self, at: Architecture, space: Space, traits: Traits) -> Sequence[Any]:
        """Nearest first."""
        value, listed = self.value(at), getattr(space, self.key)
        if listed is None:
            return [value, *self.usual(value, traits)]
        return sorted(listed, key=partial(self.distance, value))

    def set(self, value: Any, architecture: Architecture) -> Architecture:
        return replace(architecture, **{self.keyword: value})

    def parse(self, given: Any) -> dict[str, Any]:
        return {self.keyword: given}

    def format(self, architecture: Architecture) -> Any:
        return self.value(architecture)

    def words(self, architecture: Architecture) -> list[str]:
        value = self.format(architecture)
        return [] if value == self.unsaid else [value if isinstance(value, str) else f"{value:g}"]

    def describe(self, old: Architecture, new: Architecture) -> list[str]:
        return [f"{self.name} {self.format(new)}"] * (self.format(old) != self.format(new))

    def parameters(self, architecture: Architecture) -> Parameters:
        return {self.keyword: (self.value(architecture), self.domain)}

    def check(self, architecture: Architecture) -> None:
        if isinstance(self.domain, Range):
            self.domain.check(f"The {self.name}", self.value(architecture))

    def check_space(self, space: Space, plain: Architecture) -> None:
        for value in getattr(space, self.key, None) or ():
            self.set(value, plain)

    def moves(self, at: Architecture, space: Space, traits: Traits, rng: Random) -> Moves:
        return (self.set(value, at) for value in self.allowed(at, space, traits))

    def dimensions(self, start: Architecture, space: Space, traits: Traits) -> Dimensions:
        values = dict.fromkeys(self.allowed(start, space, traits))
        return {self.name: [partial(self.set, value) for value in values]}

    def nearest(self, architecture: Architecture, space: Space, traits: Traits) -> Architecture:
        return self.set(self.allowed(architecture, space, traits)[0], architecture)


class Settled(Scalar):
    """Its list in a space file bounds what a limit may choose."""

    is_searched = False

    def allowed(self, at: Architecture, space: Space, traits: Traits) -> Sequence[Any]:
        return [self.value(at)]


def read_blocks(parts: Iterable[str], flag: str, example: str) -> frozenset[int]:
    """Each part is a number or a rising range."""
    blocks: set[int] = set()
    for part in sorted(parts):
        match = _BLOCKS.fullmatch(part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not span:
            raise SpaceError(
                f"Cannot read {part[:40]!r} in {flag}: list blocks and rising ranges, as {example}."
            )
        blocks.update(span)
    return frozenset(blocks)


def block_ranges(blocks: Iterable[int]) -> list[str]:
    parts = []
    for _, pairs in groupby(enumerate(sorted(blocks)), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (block for _, block in pairs)
        parts.append(f"{first}-{rest[-1]}" if rest else str(first))
    return parts
