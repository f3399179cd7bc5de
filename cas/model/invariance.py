"""Batch-invariant arithmetic for quantised models.

A float32 kernel's last bit depends on the shape of its input: a sum is taken in another order, or
an element falls in the scalar tail of a vectorised loop. In float32 that is harmless. In a
quantised model it can move an activation to the next step, and the later layers amplify that to
the full quantisation noise, about half a nat for a sentence. So those kernels run in float64,
whose errors vanish when the result is rounded to float32.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from cas_spaces.coordinates.precision import Precision

_SUMS = frozenset({
    "addmm", "baddbmm", "bmm", "einsum", "gru", "linear", "lstm", "matmul", "mean",
    "scaled_dot_product_attention", "softmax",
})  # fmt: skip
_ACTIVATIONS = frozenset({"gelu", "sigmoid", "sigmoid_", "silu", "softplus"})
_CHUNK_ROWS = 64
"""Of an activation at a time, so that the float64 copy stays in the CPU's cache."""


class _Float64Kernels(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        # A quantised matrix, which is no tensor, takes care of its own product.
        if name in _SUMS and all(issubclass(each, Tensor) for each in types):
            args, kwargs = tree_map_only(_is_float, Tensor.double, (args, kwargs))
            return tree_map_only(Tensor, Tensor.float, function(*args, **kwargs))
        if name == "_grouped_mm":  # With which transformers runs experts. It takes no float64.
            groups = zip(args[0].tensor_split(kwargs["offs"].tolist()[:-1]), args[1], strict=True)
            return torch.cat([(own.double() @ w.double()).float() for own, w in groups if len(own)])
        # ONNX Runtime treats the tail of a loop like the rest.
        if name in _ACTIVATIONS and args[0].ndim > 1 and not torch.compiler.is_exporting():
            rows, *others = args
            result = rows if name.endswith("_") else rows.new_empty(rows.shape)
            parts = (each.flatten(0, -2).split(_CHUNK_ROWS) for each in (rows, result))
            for part, out in zip(*parts, strict=True):
                out.copy_(function(part.double(), *others, **kwargs))
            return result
        return function(*args, **kwargs)


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def batch_invariant(precision: Precision) -> AbstractContextManager[object]:
    """For the forward pass of a model whose matrices have this precision."""
    return nullcontext() if precision == "float32" else _Float64Kernels()
