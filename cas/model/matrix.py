"""A weight matrix quantised to int8 or bfloat16.

A transformer's activations have outliers in a few directions, above all at the first token, which
would swamp the rest. So each product projects those directions out of its input, and computes
their part unquantised (after Li et al. 2024). In int8 the channels' ranges are also balanced
between the input and the weights (SmoothQuant, Xiao et al. 2023), and every row of each has its own
scale. The input takes only 7 bits, since AVX2 adds its products in pairs that must fit in 16.

Sums that precede a rounding are taken in float64: `invariance.py` says why.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cas.model.devices import training_precision
from cas_spaces.coordinates.precision import Precision

_PARTS = ("values", "scales", "smoothing", "directions", "images")
_LARGEST = 127
_MOST_DIRECTIONS = 7
_ALIGNED_ROWS = 16
"""A bfloat16 product takes a multiple of this: oneDNN sums a lone row in another order."""
_ROWS = 256
"""In one product of a hidden layer, so that its float64 parts stay in the CPU's cache."""


@cache
def int8_kernel() -> Literal["plain", "packed"] | None:
    """Without AVX-512 VNNI, PyTorch's plain integer product is a loop."""
    abilities = torch.cpu.get_capabilities()
    if abilities.get("avx512_vnni"):
        return "plain"
    return "packed" if abilities.get("avx2") and torch.backends.mkldnn.is_available() else None


class Matrix(nn.Module):
    """Stands for a weight [outputs, inputs] in `F.linear` and `F.embedding`.

    Without a kernel for its type it multiplies a float32 copy, as on a GPU, whose bfloat16 kernels
    sum in an order that depends on the batch.
    """

    values: Tensor
    scales: Tensor
    """[outputs]"""
    smoothing: Tensor
    """[inputs]: divides the input, and has multiplied the weights."""
    directions: Tensor
    """[few, inputs], orthonormal. `values` hold only what is left without them."""
    images: Tensor
    """[outputs, few]: the unquantised weights' product with each direction."""
    sums: Tensor
    """[outputs, 1]: of each row of `values`, scaled."""
    dtype = torch.float32
    is_hidden = False
    """Whether its products go on to other layers, and are not logits."""

    def __init__(self, *parts: Tensor) -> None:
        super().__init__()
        for name, part in zip(_PARTS, parts, strict=True):
            self.register_buffer(name, part)
        self._wide: Tensor | None = None
        self._packed: dict[tuple[int, int], tuple[Tensor, Tensor, Tensor]] = {}
        sums = self.values.sum(1, dtype=torch.float32) * self.scales
        self.register_buffer("sums", sums[:, None], persistent=False)
        self.shape = self.values.shape

    @classmethod
    def of(cls, weight: Tensor, seen: Tensor | None, precision: Precision) -> "Matrix":
        """`seen` are rows that it has multiplied, unless it is only looked up."""
        found = [weight.mean(0, keepdim=True)]  # The mean row is most of a token table.
        if seen is not None:
            principal = torch.linalg.eigh(seen @ seen.T).eigenvectors.T
            found.append(principal[-_directions_of(weight.shape[1]) :] @ seen)
        directions = torch.linalg.qr(torch.cat(found).T).Q.T.contiguous()
        images, smoothing = weight @ directions.T, weight.new_ones(weight.shape[1])
        rest = weight.addmm(images, directions, alpha=-1)
        if precision == "bfloat16":
            return cls(rest.bfloat16(), weight.new_ones(len(weight)), smoothing, directions, images)
        if seen is not None:
            smoothing = (_spread(seen - seen @ directions.T @ directions) / _spread(rest)).sqrt()
        lowest, highest = rest.mul_(smoothing).aminmax(dim=1)
        scales = highest.maximum(-lowest).clamp(min=1e-12) / _LARGEST
        values = rest.mul_(1 / scales[:, None]).round_().to(torch.int8)
        return cls(values, scales, smoothing, directions, images)

    @classmethod
    def stand_in(cls, weight: Tensor, precision: Precision) -> "Matrix":
        """As large and as slow as `of` would give, and made at once."""
        (outputs, inputs), few = weight.shape, _directions_of(weight.shape[1]) + 1
        values = weight.new_ones(weight.shape, dtype=getattr(torch, precision))
        vectors = weight.new_full((outputs,), 1e-3), weight.new_ones(inputs)
        return cls(values, *vectors, weight.new_zeros(few, inputs), weight.new_zeros(outputs, few))

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.embedding:
            return args[1][args[0]]
        if function is F.linear:
            return args[1].linear(args[0], *args[2:], **kwargs or {})
        return NotImplemented

    def __getitem__(self, ids: Tensor | slice) -> Tensor:
        dtype = torch.float32 if isinstance(ids, slice) else torch.float64  # A slice may be huge.
        rest = (self.values[ids] * self.scales[ids][..., None] / self.smoothing).to(dtype)
        directions = self.directions.to(dtype)
        return (rest + (self.images[ids] - rest @ directions.T) @ directions).float()

    def linear(self, rows: Tensor, bias: Tensor | None = None) -> Tensor:
        flat, outputs = rows.reshape(-1, rows.shape[-1]), self.shape[0]
        if not self.is_hidden or torch.compiler.is_exporting():
            (result,) = self.tiles(flat, bias, outputs)
        else:
            result = flat.new_empty(len(flat), outputs)
            for part, out in zip(flat.split(_ROWS), result.split(_ROWS), strict=True):
                out.copy_(*self.tiles(part, bias, outputs))
        return result.float().view(*rows.shape[:-1], outputs)

    def tiles(self, rows: Tensor, bias: Tensor | None, size: int) -> Iterator[Tensor]:
        """The product with `rows` [count, inputs], `size` outputs at a time.

        A hidden layer's is in float64, since a later layer quantises it.
        """
        wide, directions = rows.double(), self.directions.double()
        along = (directions @ wide.T).T.float()  # Twice as fast this way round.
        rest, images = wide.addmm_(along.double(), directions, alpha=-1).float(), [self.images]
        if is_int8 := self.values.dtype == torch.int8:
            lows = rest.div_(self.smoothing).amin(-1, keepdim=True)
            scales = (rest.amax(-1, keepdim=True) - lows).clamp(min=1e-12) / _LARGEST
            rest = rest.sub_(lows).mul_(1 / scales).round_().to(torch.int8)
            along, images = torch.cat([along, lows], 1), [self.images, self.sums]
        # The outlier directions, the offset of the 7-bit range and the bias are one small product.
        dtype = torch.float64 if self.is_hidden else torch.float32
        last = torch.zeros_like(self.sums) if bias is None else bias[:, None]
        along, exact = (
            F.pad(along, (0, 1), value=1).to(dtype),
            torch.cat([*images, last], 1).to(dtype),
        )
        for part in (slice(start, start + size) for start in range(0, len(exact), size)):
            result = self._product(rest, part)
            if is_int8:
                result = result.mul_(scales).mul_(self.scales[part])
            yield result.to(dtype).addmm_(along, exact[part].T)

    def _product(self, rows: Tensor, outputs: slice) -> Tensor:
        """With `values`, in float32."""
        values = self.values[outputs].contiguous()
        if torch.compiler.is_exporting():
            return _onnx_product(rows, values)
        kernel = int8_kernel() if rows.dtype == torch.int8 and rows.is_cpu and len(rows) else None
        if kernel == "plain":
            whole = torch._int_mm(rows, values.T)
            return whole.view(torch.float32).copy_(whole)
        if kernel == "packed":
            if (key := (outputs.start, outputs.stop)) not in self._packed:
                neutral = torch.ones(len(values)), torch.zeros(len(values), dtype=torch.long)
                self._packed[key] = torch.ops.onednn.qlinear_prepack(values, None), *neutral
            unscaled: Any = None, 1.0, 0, torch.float32, "none", [], ""
            unsigned = rows.contiguous().view(torch.uint8), 1.0, 0
            return torch.ops.onednn.qlinear_pointwise(*unsigned, *self._packed[key], *unscaled)
        if rows.is_cpu and values.dtype == training_precision(rows.device):
            padded = F.pad(rows.to(values.dtype), (0, 0, 0, -len(rows) % _ALIGNED_ROWS))
            return F.linear(padded, values)[: len(rows)].float()
        if self._wide is None or self._wide.device != rows.device:
            self._wide = self.values.float()
        return F.linear(rows.float(), self._wide[outputs])


def _onnx_product(rows: Tensor, values: Tensor) -> Tensor:
    """Both sides unsigned: with signed weights, ONNX Runtime overflows on older processors."""
    if values.dtype != torch.int8:
        return F.linear(rows, values.float())
    zero, shape = torch.tensor(128, dtype=torch.uint8), (rows.shape[0], values.shape[0])
    sides = [(side.int() + 128).to(torch.uint8) for side in (rows, values.T)]
    return torch.onnx.ops.symbolic(
        "MatMulInteger", [*sides, zero, zero], dtype=torch.int32, shape=shape
    ).float()


def _directions_of(inputs: int) -> int:
    return min(_MOST_DIRECTIONS, 1 + inputs // 96)


def _spread(rows: Tensor) -> Tensor:
    """Of each column. One that was silent in calibration may not be so in use."""
    spread = torch.linalg.vector_norm(rows, dim=0)
    return (spread / spread.mean().clamp(min=1e-12)).clamp(min=0.1)


def take_matrices(tensors: dict[str, Tensor]) -> dict[str, Matrix]:
    """Remove the stored matrices from `tensors`, and leave a placeholder of each one's shape."""
    found = {}
    for name in [name.removesuffix(".values") for name in tensors if name.endswith(".values")]:
        found[name] = Matrix(*(tensors.pop(f"{name}.{part}") for part in _PARTS))
        tensors[name] = found[name].scales.new_zeros(()).expand(found[name].shape)
    return found
