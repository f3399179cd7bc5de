"""Which values a search may give each coordinate, read from a preset or the user's TOML file."""

import json
import tomllib
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from random import Random
from typing import Any

from cas.data.reading.decoding import detect
from cas.values import check_format, from_json, to_json
from cas_spaces.architecture import Architecture, Traits
from cas_spaces.coordinates import CHOICES, COORDINATES
from cas_spaces.coordinates.interface import SpaceError, check_lists

FORMAT = 3
PRESETS = ("default", "paper", "paper-freeze", "paper-lstm")
MAX_FILE_BYTES = 65536


@dataclass(frozen=True, kw_only=True)
class Space(*CHOICES):  # type: ignore[misc]
    """Every coordinate's `Choices`. A list left as None holds values near the planned one."""

    def __post_init__(self) -> None:
        check_lists(self)
        for coordinate in COORDINATES.values():
            coordinate.check_space(self, Architecture(base="", depth=1))

    def nearest(self, architecture: Architecture, traits: Traits) -> Architecture:
        """That this space allows."""
        for coordinate in COORDINATES.values():
            architecture = coordinate.nearest(architecture, self, traits)
        if traits.is_limited:
            fixed = (name for each in COORDINATES.values() for name in each.serving_fields)
            settled = {name: getattr(traits.shape, name) for name in fixed}
            if architecture.rnns in ((), *((rnn,) for rnn in traits.spare_rnns)):
                del settled["rnns"]
            return replace(architecture, **settled)
        return architecture

    def neighbours(
        self, coordinate: str, at: Architecture, traits: Traits, rng: Random
    ) -> list[Architecture]:
        """Distinct architectures one move from `at`, the likeliest first."""
        moves = COORDINATES[coordinate].moves(at, self, traits, rng)
        found = dict.fromkeys(self.nearest(other, traits) for other in moves)
        return [other for other in found if other != at]


def load_space(given: str | dict[str, Any]) -> Space:
    """A preset by name, or a TOML file or a dict whose missing keys take the default space's."""
    data, source = (dict(given), "space") if isinstance(given, dict) else (_toml(given), given)
    check_format(data.pop("format", FORMAT), FORMAT, source)
    return from_json(Space, data, source)


def as_toml(space: Space) -> str:
    """A file that `load_space` reads as `space`. TOML writes these values as JSON does."""
    keys: dict[str, Any] = {"format": FORMAT}
    for key, value in to_json(space).items():
        is_table = isinstance(value, dict)
        keys |= {f"{key}.{name}": own for name, own in value.items()} if is_table else {key: value}
    return "".join(f"{key} = {json.dumps(own)}\n" for key, own in keys.items() if own is not None)


def _toml(preset_or_path: str) -> dict[str, Any]:
    if preset_or_path in PRESETS:
        text = resources.files("cas_spaces").joinpath(f"presets/{preset_or_path}.toml").read_text()
    else:
        text = _read(Path(preset_or_path).expanduser())
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise SpaceError(f"{preset_or_path} is not valid TOML: {error}.") from None


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError):
        raise SpaceError(
            f"Cannot read the space {str(path)!r}: give {', '.join(PRESETS)} or a TOML file."
        ) from None
    if len(raw) > MAX_FILE_BYTES:
        raise SpaceError(f"{path} is over {MAX_FILE_BYTES} bytes, so it is not a space file.")
    return raw.decode(detect(raw), errors="replace")
