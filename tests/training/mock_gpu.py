"""What a GPU adds to training, played by the CPU, so that the GPU's tests always run."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from unittest.mock import Mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from cas.model.backbones import interface, layers
from cas.model.checkpoint import CheckpointWriter
from cas_workers.training import fast_paths, graphs

WAITS = ("nonzero", "unique", "masked_select", "masked_scatter", "_local_scalar_dense", "equal")


class Graph(TorchDispatchMode):
    """As a CUDA graph: the same operations again, on the same memory, and no Python between.

    It refuses what would wait for a GPU: reading a value, or sending it a new tensor.
    """

    def __init__(self):
        super().__init__()
        self._calls = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        indices = args[1] if name in ("index", "index_put", "index_put_") else ()
        by_mask = any(each is not None and each.dtype == torch.bool for each in indices)
        is_sent = name == "lift_fresh" and args[0].numel()
        if by_mask or is_sent or any(each in name for each in WAITS):
            raise RuntimeError(f"called a synchronizing CUDA operation: {name}")
        result = op(*args, **kwargs or {})
        if not (op.is_view or torch.Tag.inplace_view in op.tags):
            call = tree_map_only(torch.Tensor, lambda t: t.data, (args, kwargs or {}, result))
            self._calls.append((op, torch.is_grad_enabled(), *call))
        return result

    def replay(self):
        for op, has_grad, args, kwargs, result in self._calls:
            with torch.set_grad_enabled(has_grad):
                fresh = op(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if isinstance(old, torch.Tensor) and not old.is_set_to(new):
                    old.copy_(new)

    def pool(self):
        return None


def install(monkeypatch):
    wanted, make_writer = fast_paths.wanted_paths, CheckpointWriter.__init__

    def paths(model, precision, compiled):
        casts = precision == torch.bfloat16 and bool(model.rnns)
        return [fast_paths.RNNS] * casts + [*wanted(model, precision, compiled), fast_paths.GRAPHS]

    def writer(self, device):
        make_writer(self, device)
        self._thread = ThreadPoolExecutor(1)

    @contextmanager
    def capture(graph, *_, **__):
        with monkeypatch.context() as patched, graph:
            patched.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            yield

    for name, value in {"CUDAGraph": Graph, "graph": capture, "stream": nullcontext}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.cuda, "current_stream", Mock())
    monkeypatch.setattr(graphs, "_side_stream", Mock())
    monkeypatch.setattr(graphs, "waiting_forbidden", nullcontext)
    monkeypatch.setattr(fast_paths, "wanted_paths", paths)
    monkeypatch.setattr(CheckpointWriter, "__init__", writer)
    monkeypatch.setattr(layers, "_POOL_SIZE", 0)  # Masks are drawn, as on a GPU.
    trace_only(monkeypatch)


def trace_only(monkeypatch, seen=None):
    """Blocks are traced as for a GPU, but no kernels are built, which takes a minute."""

    def backend(graph, _, options):
        (seen if seen is not None else []).append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    monkeypatch.setattr(interface, "_compiled_call", cache(interface._compiled_call.__wrapped__))
