"""A trial's file: what differs from the base, and optionally what training needs to go on."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cas import clock
from cas.model.devices import waiter
from cas.model.model import ModelSpec
from cas.model.tensor_files import read_tensors, write_tensors
from cas.values import check_format, from_json, to_json

FORMAT = 4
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


class CheckpointWriter:
    """Writes one file at a time. A GPU only queues a copy to pinned memory, and trains on."""

    seconds = 0.0
    """What the last finished file took."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pending = device, list[Future[None]]()
        self._thread = ThreadPoolExecutor(1) if device.type == "cuda" else None

    def write(self, path: Path, checkpoint: Checkpoint) -> None:
        self.wait()
        if self._thread:
            copies: dict[str, Any] = {}
            for group in _GROUPS:
                own = getattr(checkpoint, group).items()
                copies[group] = {n: t.to("cpu", non_blocking=True, copy=True) for n, t in own}
            checkpoint = replace(checkpoint, **copies)
        copied = waiter(self._device)

        def finish() -> None:
            copied()
            began = clock.now()
            write_checkpoint(path, checkpoint)
            self.seconds = clock.now() - began

        if self._thread:
            self._pending.append(self._thread.submit(finish))
        else:
            finish()

    @property
    def is_behind(self) -> bool:
        """Whether the last file is not there: not yet, or not at all."""
        return any(not each.done() or each.exception() for each in self._pending)

    def wait(self) -> None:
        """Raises what the writing did."""
        while self._pending:
            self._pending.pop().result()
