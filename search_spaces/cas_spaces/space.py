"""Which values a search may give each coordinate, read from a preset or the user's TOML file."""

import tomllib
from dataclasses import dataclass, fields
from importlib import resources
from pathlib import Path
from typing import Literal

from cas.values import check_format, from_json
from cas_spaces.architecture import (
    MAX_RNN_WIDTH,
    Architecture,
    HeadKind,
    Objective,
    Readout,
    Rnn,
    RnnKind,
    SpaceError,
    Traits,
    check_range,
)

FORMAT = 1
PRESETS = ("default", "paper")
MAX_FILE_BYTES = 65536
MAX_CHOICES = 32

Place = Literal["first", "between", "last"]


def _check_lists(space: "Space | RnnSpace") -> None:
    for field in fields(space):
        values = getattr(space, field.name)
        if isinstance(values, tuple) and not 1 <= len(values) <= MAX_CHOICES:
            raise SpaceError(f"Give {field.name} from 1 to {MAX_CHOICES} values, or leave it out.")


@dataclass(frozen=True, slots=True, kw_only=True)
class FreezeSpace:
    blocks: bool = True
    embeddings: bool = True


@dataclass(frozen=True, slots=True, kw_only=True)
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
        _check_lists(self)
        check_range("rnn.most", self.most, 0, 16)
        for width in self.widths or (1,):
            for layers in self.layers:
                Rnn(kind="lstm", width=width, layers=layers, position=0)

    def positions(self, depth: int) -> list[int]:
        places = {"first": [0], "between": list(range(1, depth)), "last": [depth]}
        return list(dict.fromkeys(at for place in self.places for at in places[place]))

    def widths_for(self, traits: Traits) -> tuple[int, ...]:
        return self.widths or tuple(min(MAX_RNN_WIDTH, n * traits.width) for n in (1, 2))

    def choices(self, traits: Traits, position: int) -> list[Rnn]:
        """Every RNN allowed at `position`, the first-listed values first."""
        return [
            Rnn(kind=kind, width=width, layers=layers, position=position, residual=self.residual)
            for layers in self.layers
            for kind in self.kinds
            for width in self.widths_for(traits)
        ]


@dataclass(frozen=True, slots=True, kw_only=True)
class Space:
    """A list left as None holds the planned value and its neighbours."""

    freeze: FreezeSpace = FreezeSpace()
    rnn: RnnSpace = RnnSpace()
    readouts: tuple[Readout, ...] = ("shift", "query")
    heads: tuple[HeadKind, ...] = ("pretrained", "mixture", "linear")
    objectives: tuple[Objective, ...] = ("causal", "permutation")
    memories: tuple[int, ...] | None = None
    learning_rates: tuple[float, ...] | None = None
    dropouts: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        _check_lists(self)
        for name, values in (
            ("memory", self.memories),
            ("learning_rate", self.learning_rates),
            ("dropout", self.dropouts),
        ):
            for value in values or ():
                Architecture(base="", depth=1, **{name: value})  # type: ignore[arg-type]

    def readouts_for(self, traits: Traits) -> list[Readout]:
        allowed = [readout for readout in self.readouts if readout in traits.readouts]
        if not allowed:
            raise SpaceError(
                f"{traits.name} has none of the space's readouts: add {traits.readouts[0]!r}."
            )
        return allowed

    def objectives_for(self, traits: Traits, readout: Readout) -> list[Objective]:
        offered = traits.objectives if readout == "query" else ("causal",)
        return [objective for objective in self.objectives if objective in offered] or ["causal"]


def load_space(preset_or_path: str) -> Space:
    """A preset by name, or a TOML file whose missing keys take the default space's values."""
    if preset_or_path in PRESETS:
        text = resources.files("cas_spaces").joinpath(f"presets/{preset_or_path}.toml").read_text()
    else:
        text = _read(Path(preset_or_path).expanduser())
    try:
        data = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise SpaceError(f"{preset_or_path} is not valid TOML: {error}.") from None
    check_format(data.pop("format", FORMAT), FORMAT, preset_or_path)
    return from_json(Space, data, preset_or_path)


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError):
        raise SpaceError(
            f"Cannot read the space {str(path)!r}: give {' or '.join(PRESETS)}, or a TOML file."
        ) from None
    if len(raw) > MAX_FILE_BYTES:
        raise SpaceError(f"{path} is over {MAX_FILE_BYTES} bytes, so it is not a space file.")
    utf16 = raw.startswith((b"\xff\xfe", b"\xfe\xff"))
    return raw.decode("utf-16" if utf16 else "utf-8-sig", errors="replace")
