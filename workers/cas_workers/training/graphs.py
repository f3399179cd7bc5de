"""CUDA graphs: a step's thousands of kernels are recorded once, and then launched as one."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from cas_workers.training.step import Outcome, Step

_side_stream = cache(torch.cuda.Stream)
"""The default stream cannot be recorded."""


class Graphs:
    """One for each shape of step. They share memory, and set the gradients of `parameters`."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters, self._gradients = parameters, dict[Tensor, Tensor]()
        self._recorded: dict[Hashable, tuple[Any, Step, Outcome, list[Tensor]]] = {}

    def record(self, step: Step, work: Callable[[Step], Outcome]) -> None:
        """`work` sets the gradients from none. They are left as none."""
        pool = next((graph.pool() for graph, *_ in self._recorded.values()), None)
        step = step._replace(tensors={name: each.clone() for name, each in step.tensors.items()})
        graph, stream = torch.cuda.CUDAGraph(), _side_stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work(step)  # Libraries set themselves up for each stream.
            self._taken_gradients()
            capture = torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local")
            with capture, waiting_forbidden():
                outcome, gradients = work(step), self._taken_gradients()
                for parameter, own in gradients.items():  # Only the first graph's are held.
                    self._gradients.setdefault(parameter, own).copy_(own)
        self._recorded[step.shape] = graph, step, outcome, list(gradients)

    def _taken_gradients(self) -> dict[Tensor, Tensor]:
        gradients = {each: each.grad for each in self._parameters if each.grad is not None}
        for parameter in gradients:
            parameter.grad = None
        return gradients

    def replay(self, step: Step) -> Outcome:
        graph, own, (nats, state), parameters = self._recorded[step.shape]
        for name, tensor in own.tensors.items():
            tensor.copy_(step.tensors[name])
        graph.replay()
        for parameter in parameters:
            parameter.grad = self._gradients[parameter]
        return nats.clone(), {name: each.clone() for name, each in state.items()}


@contextmanager
def waiting_forbidden() -> Iterator[None]:
    """A call that would wait for the device raises, before it can spoil a recording."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
