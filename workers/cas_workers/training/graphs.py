"""CUDA graphs: a step's thousands of kernels are recorded once, and then launched as one."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from cas.model.backbones.interface import State
from cas_workers.training.step import Step

REHEARSALS = 2
"""Plain steps of one shape before it is recorded. The first lets libraries set themselves up,
and the second shows that nothing waits for the device, which would spoil the recording."""
_MOST_GRAPHS = 64


class GraphError(Exception):
    """The step works, but not as a graph. Its cause says why."""


class _Recorded(NamedTuple):
    graph: torch.cuda.CUDAGraph
    tensors: dict[str, Tensor]
    result: tuple[Tensor, State]
    gradients: list[tuple[Tensor, Tensor]]
    """Each parameter that gets one, and where the graph leaves it."""


class Graphs:
    """Calls `work`, which sets the gradients of `parameters` from none. All graphs share memory."""

    def __init__(
        self, work: Callable[[Step], tuple[Tensor, State]], parameters: Sequence[Tensor]
    ) -> None:
        self._work, self._parameters = work, parameters
        self._seen, self._graphs = Counter[Hashable](), dict[Hashable, _Recorded]()
        self._pool = torch.cuda.graph_pool_handle()
        self._gradients: dict[Tensor, Tensor] = {}

    def __call__(self, step: Step) -> tuple[Tensor, State]:
        key = step.layout, *((name, each.shape, each.dtype) for name, each in step.tensors.items())
        self._seen[key] += 1
        if key not in self._graphs:
            with _aside():
                if self._seen[key] == 1 or len(self._graphs) == _MOST_GRAPHS:
                    return self._work(step)
                try:
                    if self._seen[key] <= REHEARSALS:
                        with waiting_forbidden():
                            return self._work(step)
                    self._graphs[key] = self._record(step)
                except RuntimeError as error:
                    raise GraphError(str(error)) from error
        graph, tensors, (nats, state), gradients = self._graphs[key]
        for name, tensor in tensors.items():
            tensor.copy_(step.tensors[name])
        graph.replay()
        for parameter, gradient in gradients:
            parameter.grad = gradient
        return nats.clone(), {name: each.clone() for name, each in state.items()}

    def _record(self, step: Step) -> _Recorded:
        graph = torch.cuda.CUDAGraph()
        tensors = {name: each.clone() for name, each in step.tensors.items()}
        if not self._graphs:
            torch.cuda.empty_cache()  # The graphs' pool cannot take what plain steps have cached.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            result = self._work(Step(step.layout, tensors))
            return _Recorded(graph, tensors, result, list(self._gather_gradients()))
        finally:
            graph.capture_end()

    def _gather_gradients(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Later graphs copy theirs to where the first left them, so that only one set is held."""
        for parameter in self._parameters:
            if (own := parameter.grad) is not None:
                held = self._gradients.setdefault(parameter, own)
                yield parameter, held if held is own else held.copy_(own)


_side_stream = cache(torch.cuda.Stream)


@contextmanager
def _aside() -> Iterator[None]:
    """The default stream cannot be recorded."""
    usual, side = torch.cuda.current_stream(), _side_stream()
    side.wait_stream(usual)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        usual.wait_stream(side)


@contextmanager
def waiting_forbidden() -> Iterator[None]:
    """Any call that would wait for the device raises a `RuntimeError`."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
