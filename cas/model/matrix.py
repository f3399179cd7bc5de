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

    def __init__(self, **parts: Tensor) -> None:
        super().__init__()
        for name in _PARTS:
            self.register_buffer(name, parts[name])
        self._wide: Tensor | None = None
        self._packed: dict[tuple[int, int], tuple[Tensor, Tensor, Tensor]] = {}
        sums = self.values.sum(1, dtype=torch.float32) * self.scales
        self.register_buffer("sums", sums[:, None], persistent=False)

    @classmethod
    def of(cls, weight: Tensor, seen: Tensor | None, precision: Precision) -> "Matrix":
        """`seen` are rows that it has multiplied, unless it is only looked up."""
        directions = _main_directions(weight, seen)
        images, smoothing = weight @ directions.T, weight.new_ones(weight.shape[1])
        rest, scales = weight.addmm(images, directions, alpha=-1), weight.new_ones(len(weight), 1)
        if precision == "bfloat16":
            values = rest.bfloat16()
        else:
            if seen is not None:
                smoothing = (
                    _spread(seen - seen @ directions.T @ directions) / _spread(rest)
                ).sqrt()
            values, scales = to_int8(rest.mul_(smoothing))
        parts = values, scales[:, 0], smoothing, directions, images
        return cls(**dict(zip(_PARTS, parts, strict=True)))

    @classmethod
    def stand_in(cls, weight: Tensor, precision: Precision) -> "Matrix":
        """As large and as slow as `of` would give, and made at once."""
        outputs, inputs = weight.shape
        few = _directions_of(inputs) + 1
        values = weight.new_ones(weight.shape, dtype=getattr(torch, precision))
        vectors = weight.new_full((outputs,), 1e-3), weight.new_ones(inputs)
        parts = values, *vectors, weight.new_zeros(few, inputs), weight.new_zeros(outputs, few)
        return cls(**dict(zip(_PARTS, parts, strict=True)))

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.embedding:
            return args[1][args[0]]
        if function is F.linear:
            return args[1].linear(args[0], *args[2:], **kwargs or {})
        return NotImplemented

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def device(self) -> torch.device:
        return self.values.device

    def __getitem__(self, ids: Tensor | slice) -> Tensor:
        dtype = torch.float32 if isinstance(ids, slice) else torch.float64  # A slice may be huge.
        rest = (self.values[ids] * self.scales[ids][..., None] / self.smoothing).to(dtype)
        directions = self.directions.to(dtype)
        return (rest + (self.images[ids] - rest @ directions.T) @ directions).float()

    def linear(self, rows: Tensor, bias: Tensor | None = None) -> Tensor:
        flat, outputs = rows.reshape(-1, rows.shape[-1]), self.shape[0]
        if not self.is_hidden:
            (result,) = self.tiles(flat, bias, outputs)
        elif torch.compiler.is_exporting():
            result = self._hidden_linear(flat, self._images(bias).double()).float()
        else:
            result, images = flat.new_empty(len(flat), outputs), self._images(bias).double()
            for part, out in zip(flat.split(_ROWS), result.split(_ROWS), strict=True):
                out.copy_(self._hidden_linear(part, images))
        return result.view(*rows.shape[:-1], outputs)

    def _hidden_linear(self, rows: Tensor, images: Tensor) -> Tensor:
        """As one of `tiles`, but in float64, since a later layer quantises the result."""
        rest, scales, along = self._quantise(rows)
        result = self.product(rest, slice(0, self.shape[0]))
        if scales is not None:
            result = result.mul_(scales).mul_(self.scales)
        return result.double().addmm_(along.double(), images.T)

    def tiles(self, rows: Tensor, bias: Tensor | None, size: int) -> Iterator[Tensor]:
        """The product with `rows` [count, inputs], `size` outputs at a time."""
        (rest, scales, along), images = self._quantise(rows), self._images(bias)
        for part in (slice(start, start + size) for start in range(0, len(images), size)):
            result = self.product(rest, part)
            if scales is not None:
                result = result.mul_(scales).mul_(self.scales[part])
            yield result.addmm_(along, images[part].T)

    def _quantise(self, rows: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """The rows less their outlier directions, any scales, and the weights of `_images`."""
        wide, directions = rows.double(), self.directions.double()
        along = (directions @ wide.T).T.float()  # Twice as fast this way round.
        rest, scales = wide.addmm_(along.double(), directions, alpha=-1).float(), None
        if self.values.dtype == torch.int8:
            rest, scales, lows = _to_7_bits(rest.div_(self.smoothing))
            along = torch.cat([along, lows], 1)
        return rest, scales, F.pad(along, (0, 1), value=1)

    def _images(self, bias: Tensor | None) -> Tensor:
        """[outputs, few]: of each direction, of the 7-bit range's offset, and the bias."""
        sums = [self.sums] if self.values.dtype == torch.int8 else []
        last = torch.zeros_like(self.sums) if bias is None else bias[:, None]
        return torch.cat([self.images, *sums, last], 1)

    def product(self, rows: Tensor, outputs: slice) -> Tensor:
        """With `values`, in float32."""
        if torch.compiler.is_exporting():
            return _onnx_product(rows, self.values[outputs])
        kernel = int8_kernel() if rows.dtype == torch.int8 and rows.is_cpu and len(rows) else None
        if kernel == "packed":
            return self._packed_product(rows, outputs)
        if kernel:
            whole = torch._int_mm(rows, self.values[outputs].T)
            return whole.view(torch.float32).copy_(whole)
        if rows.is_cpu and self.values.dtype == training_precision(rows.device):
            padded = F.pad(rows.to(self.values.dtype), (0, 0, 0, -len(rows) % _ALIGNED_ROWS))
            return F.linear(padded, self.values[outputs])[: len(rows)].float()
        if self._wide is None or self._wide.device != rows.device:
            self._wide = self.values.float()
        return F.linear(rows.float(), self._wide[outputs])

    def _packed_product(self, rows: Tensor, outputs: slice) -> Tensor:
        if (key := (outputs.start, outputs.stop)) not in self._packed:
            values = self.values[outputs].contiguous()
            neutral = torch.ones(len(values)), torch.zeros(len(values), dtype=torch.long)
            self._packed[key] = torch.ops.onednn.qlinear_prepack(values, None), *neutral
        unscaled: Any = None, 1.0, 0, torch.float32, "none", [], ""
        unsigned = rows.contiguous().view(torch.uint8)
        return torch.ops.onednn.qlinear_pointwise(unsigned, 1.0, 0, *self._packed[key], *unscaled)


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


def _main_directions(weight: Tensor, seen: Tensor | None) -> Tensor:
    """The inputs' principal ones, and the weights' mean row, which is most of a token table."""
    found = [weight.mean(0, keepdim=True)]
    if seen is not None:
        count = _directions_of(weight.shape[1])
        found.append(torch.linalg.eigh(seen @ seen.T).eigenvectors[:, -count:].T @ seen)
    return torch.linalg.qr(torch.cat(found).T).Q.T.contiguous()


def to_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Overwrites `rows`. The scales are [rows, 1]."""
    largest = rows.amax(-1, keepdim=True).maximum(-rows.amin(-1, keepdim=True))
    scales = largest.clamp(min=1e-12) / _LARGEST
    return rows.mul_(1 / scales).round_().to(torch.int8), scales


def _to_7_bits(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Overwrites `rows`, which are about the first result times the second, plus the third."""
    lows = rows.amin(-1, keepdim=True)
    scales = (rows.amax(-1, keepdim=True) - lows).clamp(min=1e-12) / _LARGEST
    return rows.sub_(lows).mul_(1 / scales).round_().to(torch.int8), scales, lows


def _spread(rows: Tensor) -> Tensor:
    """Of each column. One that was silent in calibration may not be so in use."""
    spread = torch.linalg.vector_norm(rows, dim=0)
    return (spread / spread.mean().clamp(min=1e-12)).clamp(min=0.1)


def take_matrices(tensors: dict[str, Tensor]) -> dict[str, Matrix]:
    """Those that are stored among `tensors`, where each leaves a blank of its shape."""
    found = {}
    for name in [name.removesuffix(".values") for name in tensors if name.endswith(".values")]:
        found[name] = Matrix(**{part: tensors.pop(f"{name}.{part}") for part in _PARTS})
        tensors[name] = found[name].scales.new_zeros(()).expand(found[name].shape)
    return found
