"""A trial's file: what differs from the base, and optionally what training needs to go on."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from cas.model.model import ModelSpec
from cas.model.tensor_files import read_tensors, write_tensors
from cas.values import check_format, from_json, to_json

FORMAT = 3
_GROUPS = ("weights", "optimiser", "state")
_NOTED = ("step", "tokens", "progress")


@dataclass(frozen=True, slots=True, kw_only=True)
class Checkpoint:
    spec: ModelSpec
    weights: dict[str, Tensor]
    optimiser: dict[str, Tensor] = field(default_factory=dict)
    state: dict[str, Tensor] = field(default_factory=dict)
    """RNN state and memory, as of `step`, for each interleaved stream: `STREAM/KEY`."""
    step: int = 0
    """Steps since the pretrained weights, which also fixes the place in the text."""
    tokens: int = 0
    progress: Any = None
    """The trial's own record when this was written, as JSON."""


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    tensors = {
        f"{group}/{name}": tensor
        for group in _GROUPS
        for name, tensor in getattr(checkpoint, group).items()
    }
    note = {name: getattr(checkpoint, name) for name in _NOTED}
    write_tensors(path, tensors, note | {"format": FORMAT, "spec": to_json(checkpoint.spec)})


def read_checkpoint(path: Path) -> Checkpoint:
    tensors, note = read_tensors(path)
    check_format(note.get("format") if isinstance(note, dict) else None, FORMAT, str(path))
    groups: dict[str, dict[str, Tensor]] = {group: {} for group in _GROUPS}
    for key, tensor in tensors.items():
        group, _, name = key.partition("/")
        groups[group][name] = tensor
    facts: dict[str, Any] = {name: note[name] for name in _NOTED} | groups
    return Checkpoint(spec=from_json(ModelSpec, note["spec"], str(path)), **facts)
