"""The registry of coordinates.

Each module has a `Value`, which holds its fields of `Architecture`; `Choices`, which holds its keys
in a space file; and a `COORDINATE`, which does the rest.
"""

import sys
from dataclasses import dataclass

from cas_spaces.coordinates import (
    adapter,
    dropout,
    feed_forward,
    freeze,
    head,
    keep_blocks,
    l2sp,
    memory,
    objective,
    precision,
    rate,
    readout,
    rnn,
    target,
    vocabulary,
    widths,
)
from cas_spaces.coordinates.interface import Coordinate


@dataclass(frozen=True, kw_only=True)
class Values(
    freeze.Value,
    adapter.Value,
    rnn.Value,
    readout.Value,
    head.Value,
    memory.Value,
    objective.Value,
    rate.Value,
    dropout.Value,
    l2sp.Value,
    keep_blocks.Value,
    feed_forward.Value,
    widths.Value,
    vocabulary.Value,
    precision.Value,
    target.Value,
):
    """Listing a module here registers it. It may depend on the values of those above it."""


_MODULES = [sys.modules[value.__module__] for value in Values.__bases__]
COORDINATES: dict[str, Coordinate] = {each.COORDINATE.name: each.COORDINATE for each in _MODULES}
CHOICES: list[type] = [each.Choices for each in _MODULES]
