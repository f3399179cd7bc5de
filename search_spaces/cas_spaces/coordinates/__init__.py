"""The registry of coordinates.

Each module has a `Value`, which holds its fields of `Architecture`; `Choices`, which holds its keys
in a space file; and `COORDINATES`, which do the rest.
"""

import sys
from dataclasses import dataclass

from cas_spaces.coordinates import (
    adapter,
    freeze,
    precision,
    prediction,
    pruning,
    recipe,
    rnn,
    target,
)
from cas_spaces.coordinates.interface import Coordinate


@dataclass(frozen=True, kw_only=True)
class Values(
    freeze.Value,
    adapter.Value,
    rnn.Value,
    prediction.Value,
    recipe.Value,
    pruning.Value,
    precision.Value,
    target.Value,
):
    """Listing a module here registers it. It may depend on the values of those above it."""


_MODULES = [sys.modules[value.__module__] for value in Values.__bases__]
COORDINATES: dict[str, Coordinate] = {c.name: c for each in _MODULES for c in each.COORDINATES}
CHOICES: list[type] = [each.Choices for each in _MODULES]
