"""Batch-invariant arithmetic for quantised models.

A float32 kernel's last bit depends on the shape of its input: a sum is taken in another order, or
an element falls in the scalar tail of a vectorised loop. In float32 that is harmless. In a
quantised model it can move an activation to the next step, and the later layers amplify that to
the full quantisation noise, about half a nat for a sentence. So sums are taken in float64, whose
errors vanish when the result is rounded to float32, and activations run with no tail.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map, tree_map_only

_SUMS = frozenset({
    "addmm", "baddbmm", "bmm", "einsum", "gru", "linear", "lstm", "matmul", "mean",
    "scaled_dot_product_attention", "softmax",
})  # fmt: skip
_ACTIVATIONS = frozenset({"gelu", "sigmoid", "silu", "softplus"})
_VECTORS, _GRAIN = 64, 32768
"""No CPU's loop takes more elements a turn. PyTorch adds a thread for each so many elements."""


def scores_on_cpu(rows: Tensor) -> bool:
    """As opposed to training, being traced, or running on a GPU."""
    return rows.is_cpu and not (torch.is_grad_enabled() or torch.compiler.is_compiling())


def activate(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """`F.gelu`, `F.silu` or `torch.sigmoid`, with every thread's share in whole vectors."""
    if not scores_on_cpu(rows):
        return function(rows)  # A GPU and ONNX Runtime treat the tail of a loop like the rest.
    if function is F.gelu and not torch.backends.mkldnn.is_available():
        return function(rows.double()).to(rows.dtype)  # It shares out its work by another rule.
    size = rows.numel()
    if spare := -size % (_VECTORS * min(torch.get_num_threads(), -(-size // _GRAIN) or 1)):
        return function(F.pad(rows.flatten(), (0, spare)))[:size].view(rows.shape)
    return function(rows.contiguous())


class _Float64Kernels(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name in ("gelu", "sigmoid", "silu") and len(args) == 1 and not any(kwargs.values()):
            return activate(function, args[0])
        is_unstable = name in _SUMS or (name in _ACTIVATIONS and not torch.compiler.is_exporting())
        # A quantised matrix, which is no tensor, takes care of its own product.
        if is_unstable and all(issubclass(each, Tensor) for each in types):
            args, kwargs = tree_map(_widened, (args, kwargs))
            return tree_map_only(Tensor, Tensor.float, function(*args, **kwargs))
        if name == "_grouped_mm":  # With which transformers runs experts. It takes no float64.
            groups = zip(args[0].tensor_split(kwargs["offs"].tolist()[:-1]), args[1], strict=True)
            return torch.cat([(own.double() @ w.double()).float() for own, w in groups if len(own)])
        return function(*args, **kwargs)


def _widened(value: object) -> object:
    if value is torch.float32:  # As in `softmax(scores, dtype=torch.float32)`.
        return torch.float64
    return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value


def batch_invariant(is_needed: bool) -> AbstractContextManager[object]:
    """For code that was written with no thought of it. It slows every call to PyTorch."""
    return _Float64Kernels() if is_needed else nullcontext()
