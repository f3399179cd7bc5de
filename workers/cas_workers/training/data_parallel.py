"""Data-parallel training: each worker takes some rows of the batch that one alone would read.

Their gradients are summed, so a step and its checkpoint are the same for any number of workers.
The first worker runs the trial. It alone looks at the clock, and it tells the others what to do.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from cas.model.backbones.interface import State
from cas.model.checkpoint import Checkpoint, read_checkpoint
from cas.model.model import Tensors
from cas_workers.jobs import TrainJob
from cas_workers.training.step import Loss
from cas_workers.training.trainer import (
    Trainer,
    first_checkpoint,
    join_states,
    model_spec,
    training_text,
)

_PATIENCE = timedelta(days=20)
"""The others wait through the first one's scoring. It is the driver that notices a hang."""
_STATES, _END = "states", "end"


class Assignment(NamedTuple):
    job: TrainJob
    start: Path | None
    """The checkpoint to go on from, if not the base."""


def join_group(rendezvous: Path, rank: int, size: int) -> None:
    """Through a file, since torch's own server for this would listen on every address."""
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    os.environ.setdefault("TORCH_NCCL_BLOCKING_WAIT", "1")  # Or an error aborts the process.
    dist.init_process_group(backend, rendezvous.as_uri(), _PATIENCE, size, rank)
    _orders()


def is_in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


@cache
def _orders() -> Any:
    """A group apart, on the CPU, so that an order never waits for a GPU."""
    return dist.new_group(backend="gloo", timeout=_PATIENCE)


def hear() -> Any:
    dist.broadcast_object_list(box := [None], 0, _orders())
    return box[0]


class Replica(Trainer):
    def __init__(
        self, assignment: Assignment, base: Tensors, start: Checkpoint | None = None
    ) -> None:
        job, self._rank, self._size = assignment.job, dist.get_rank(), dist.get_world_size()
        spec = model_spec(job.inputs, job.architecture, job.recipe)
        train, counted = training_text(job)
        if not start:
            path = assignment.start
            start = read_checkpoint(path) if path else first_checkpoint(spec, counted, base)
        super().__init__(spec, base, start, train, job.recipe, job.seed, None, job.shuffle)
        self._seed += self._rank << 48  # Dropout differs, though the order of the text does not.
        self._trained = [each for each in self.model.parameters() if each.requires_grad]
        for parameter in self._trained:  # Two devices may round the head's biases differently.
            dist.broadcast(first := parameter.detach().contiguous(), 0)
            parameter.data.copy_(first)

    def follow(self) -> None:
        self.warm_up()
        while (order := hear()) != _END:
            if order == _STATES:
                self._gathered_states()
            else:
                self.train_step(order)

    def _own_rows(self, count: int) -> slice:
        return slice(*(-(-count * rank // self._size) for rank in (self._rank, self._rank + 1)))

    def _pooled(self, nats: Tensor) -> Tensor:
        for parameter in self._trained:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        parts = [nats, *(each.grad for each in self._trained if each.grad is not None)]
        flat = torch.cat([each.flatten() for each in parts])
        dist.all_reduce(flat)
        sums = flat.split([each.numel() for each in parts])
        torch._foreach_copy_(parts, [s.view(p.shape) for s, p in zip(sums, parts, strict=True)])
        return nats

    def _gathered_states(self) -> dict[int, State]:
        own = {n: {k: v.cpu() for k, v in state.items()} for n, state in self._states.items()}
        every: list[Any] = [{}] * self._size
        dist.all_gather_object(every, own, _orders())
        return {n: join_states([each[n] for each in every if each.get(n)]) for n in own}


class Leader(Replica):
    is_stranded = False
    """Whether an error here has left the others waiting in the middle of something."""

    def __init__(self, assignment: Assignment, base: Tensors, start: Checkpoint) -> None:
        with self._leading(assignment):
            super().__init__(assignment, base, start)

    def train_step(self, share_of_peak_rate: float) -> Loss:
        with self._leading(share_of_peak_rate):
            return super().train_step(share_of_peak_rate)

    def _all_states(self) -> dict[int, State]:
        with self._leading(_STATES):
            return self._gathered_states()

    def close(self) -> None:
        if not Leader.is_stranded:
            with self._leading(_END):
                pass

    @contextmanager
    def _leading(self, order: object) -> Iterator[None]:
        Leader.is_stranded = True
        dist.broadcast_object_list([order], 0, _orders())
        yield
        Leader.is_stranded = False
