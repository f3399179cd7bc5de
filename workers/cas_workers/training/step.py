"""A step's gradients, from tensors whose shapes the host has settled.

Nothing here waits for the device, or sends it data, so a step can be recorded and replayed.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cas.model.backbones.interface import State
from cas.model.devices import autocast, waiter
from cas.model.heads import LossShape
from cas.model.model import LanguageModel
from cas_workers.training.batches import Batch

_LEAST_TAIL_ROWS = 64
_STATE = "state/"
Outcome = tuple[Tensor, State]
"""The total nats, and the state that the next window starts from."""


class Step(NamedTuple):
    loss_shape: LossShape
    skip: int
    tensors: dict[str, Tensor]
    """`ids`, `targets`, the loss's `weight`, and any carried state. With padding, either the
    `places` of the real targets or whether each is `real`. Out of order, the `order`."""

    @property
    def shape(self) -> Hashable:
        """All that decides its work."""
        return self.loss_shape, self.skip, *((n, t.shape, t.dtype) for n, t in self.tensors.items())


def make_step(
    model: LanguageModel,
    batch: Batch,
    state: State,
    weight: Tensor,
    order: Tensor | None = None,
    skip: int = 0,
    static: bool = False,
) -> Step:
    """A `static` step has some work to spare, so that many batches share its shapes."""
    ids = torch.from_numpy(batch.ids)
    host = {"ids": ids} if order is None else {"ids": ids[:, order], "order": order}
    host["targets"] = targets = host["ids"][:, skip + 1 :].flatten()
    real = (np.arange(skip, ids.shape[1] - 1) < batch.lengths[:, None]).flatten()
    if static and (batch.is_ragged or not real.all()):
        host["real"] = torch.from_numpy(real)
    elif not real.all():
        host["places"] = torch.from_numpy(np.flatnonzero(real))
        host["targets"] = targets = targets[host["places"]]
    loss_shape = model.softmax.loss_shape(targets)
    if static:
        rows = (max(_LEAST_TAIL_ROWS, 1 << (count - 1).bit_length()) for count in loss_shape.tails)
        loss_shape = loss_shape._replace(tails=tuple(rows))
    tensors = {name: _sent(tensor, weight.device) for name, tensor in host.items()}
    carried = {_STATE + key: value for key, value in state.items()}
    return Step(loss_shape, skip, tensors | carried | {"weight": weight})


def _sent(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from memory that is not pinned would wait for all earlier work."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def add_gradients(
    model: LanguageModel, precision: torch.dtype, step: Step, compiled: bool = False
) -> Outcome:
    loss_shape, skip, tensors = step
    state = {k.removeprefix(_STATE): v for k, v in tensors.items() if k.startswith(_STATE)}
    options = model.options(order=tensors.get("order"), skip=skip, compiled=compiled)
    with autocast(model.device, precision):
        features, state = model(tensors["ids"][:, :-1], state, options)
        features = features.flatten(0, 1)
        if "places" in tensors:
            features = features.index_select(0, tensors["places"])
        nats, gradient = model.softmax.learn(
            features.detach(),
            tensors["targets"],
            tensors["weight"],
            loss_shape,
            tensors.get("real"),
        )
    if features.requires_grad:
        features.backward(gradient.to(features.dtype))
    return nats, state


class Loss:
    """A step's nats per token. Reading it waits for that step, but not for any sent after it."""

    def __init__(self, nats: Tensor) -> None:
        self._nats, self._wait = nats.to("cpu", non_blocking=True), waiter(nats.device)

    def __float__(self) -> float:
        self._wait()
        return float(self._nats)
