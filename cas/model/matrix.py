"""A weight matrix quantised to int8 or bfloat16.

A transformer's activations are far larger in a few channels than in the rest. So a product first
centres its input. In int8, it then balances the channels' ranges between the input and the weights
(SmoothQuant, Xiao et al. 2023), and gives every row of each its own scale. The massive channels of
an attention sink (Sun et al. 2024) are multiplied in float32, as in LLM.int8().

A hidden layer's only sums are of integers, so no bit of a row depends on the other rows:
`invariance.py` says why that matters.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cas.model.devices import training_precision
from cas_spaces.coordinates.precision import Precision

TILE = 4096
"""A token table is multiplied so many outputs at a time."""
_PARTS = ("values", "scales", "gains", "centre", "image", "outliers", "columns", "mean")
_MOST_OUTLIERS, _OUTLIER_NORMS = 4, 3
"""An outlier channel reaches so many times a usual row's whole norm. SmolLM2-135M's reach 480,
and without them its first prediction is off by 8 nats."""
_ALIGNED_ROWS = 16
"""A bfloat16 product takes a multiple of this: oneDNN sums a lone row in another order."""
_SMALL_PRODUCT = 1 << 21
"""Multiply-adds up to which, as for one row, oneDNN's 16 µs a call cost more than packing saves."""
_FEW_ROWS = 64
"""Without VNNI, oneDNN lays out the weights anew in every call, and FBGEMM does so once. FBGEMM
was 2.2 times as fast for one row, 1.2 times for 32, and 0.9 times for 256."""
_UNSCALED: Any = None, 1.0, 0, torch.float32, "none", [], ""
"""What oneDNN is to do after a product: nothing."""
_Product = Callable[[Tensor], Tensor]
_Kernel = Callable[[Tensor, Tensor], _Product]
"""From a tile's values and scales, which it packs in its own layout."""
_packed = WeakKeyDictionary["Matrix", dict[_Kernel, list[_Product]]]()
"""Packed tiles can be neither copied nor stored."""


@cache
def int8_instructions() -> Literal["vnni", "avx2"] | None:
    abilities = torch.cpu.get_capabilities()
    if not (abilities.get("avx2") and torch.backends.mkldnn.is_available()):
        return None
    return "vnni" if abilities.get("avx512_vnni") else "avx2"


def _onednn(values: Tensor, scales: Tensor) -> _Product:
    tile = torch.ops.onednn.qlinear_prepack(values.contiguous(), None), scales, scales.long() * 0
    return lambda rows: torch.ops.onednn.qlinear_pointwise.default(rows, 1.0, 0, *tile, *_UNSCALED)


def _fbgemm(values: Tensor, scales: Tensor) -> _Product:
    """It takes the bytes as floats."""
    with warnings.catch_warnings(action="ignore"):  # PyTorch has deprecated such tensors.
        weight = torch._make_per_channel_quantized_tensor(values, scales, scales.long() * 0, 0)
    tile = torch.ops.quantized.linear_prepack(weight, None)
    product = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default
    return lambda rows: product(rows, 1.0, 0, tile)


class Matrix(nn.Module):
    """Stands for a weight [outputs, inputs] in `F.linear` and `F.embedding`.

    Without a kernel for its type it multiplies a float32 copy, as on a GPU, whose bfloat16 kernels
    sum in an order that depends on the batch.
    """

    values: Tensor
    scales: Tensor
    """[outputs]"""
    gains: Tensor
    """[inputs]: multiplies the input, and has divided the weights. An outlier's is 0."""
    centre: Tensor
    """[inputs]: the usual input, which is subtracted from each."""
    image: Tensor
    """[outputs]: the unquantised weights' product with `centre`."""
    outliers: Tensor
    """[few]: channels, or -1 for a place that is not needed."""
    columns: Tensor
    """[few, outputs]: their unquantised weights."""
    mean: Tensor
    """[inputs]: a token table's mean row, which is most of it, and is taken out of all the above.
    A hidden layer's is empty."""
    sums: Tensor
    """[outputs]: of each row of `values`, scaled."""
    shifts: Tensor
    """[inputs]: `centre`, as it is added after `gains`."""
    dtype = torch.float32

    def __init__(self, *parts: Tensor) -> None:
        super().__init__()
        for name, part in zip(_PARTS, parts, strict=True):
            self.register_buffer(name, part)
        sums = torch.cat([rows.sum(1, dtype=torch.float32) for rows in self.values.split(TILE)])
        self.register_buffer("sums", sums * self.scales, persistent=False)
        self.register_buffer("shifts", -self.centre * self.gains, persistent=False)
        self._channels: list[int] = self.outliers[self.outliers >= 0].tolist()
        self._wide: Tensor | None = None
        self.shape, self._is_int8 = self.values.shape, self.values.dtype == torch.int8
        self._is_table = bool(len(self.mean))

    @classmethod
    def of(
        cls, weight: Tensor, seen: Tensor | None, precision: Precision, is_table: bool = True
    ) -> "Matrix":
        """`seen` are rows that it has multiplied, unless it is only looked up."""
        mean = weight.mean(0) if is_table else weight.new_empty(0)
        gains = torch.ones_like(weight[0])
        rest = weight - mean if is_table else weight.clone()
        centre = torch.zeros_like(gains) if seen is None else seen.quantile(0.5, 0)
        outliers = torch.full((_MOST_OUTLIERS,), -1, device=weight.device)
        if seen is not None and precision == "int8":
            seen = seen - centre
            peaks = seen.abs().amax(0).topk(min(_MOST_OUTLIERS, len(centre)))
            found = peaks.indices[peaks.values > _OUTLIER_NORMS * seen.norm(dim=1).median()]
            outliers[: len(found)] = found
            # Each row has its own scale, so all count alike. Its range follows from its peaks, and
            # the fourth norm has 40% less error than the second on SmolLM2-135M.
            seen = F.normalize(seen.index_fill(1, found, 0), dim=1)
            gains = (_spread(rest, 2) / _spread(seen, 4)).sqrt().index_fill(0, found, 0)
        others = gains, centre, rest @ centre, outliers, rest.T[outliers], mean
        if precision == "bfloat16":
            return cls(rest.bfloat16(), weight.new_ones(len(weight)), *others)
        rest = rest.mul_(gains.reciprocal().nan_to_num(posinf=0))
        scales = torch.cat([_peaks(rows) for rows in rest.split(TILE)]).clamp(min=1e-12) / 127
        return cls(rest.mul_(1 / scales[:, None]).round_().to(torch.int8), scales, *others)

    @classmethod
    def stand_in(cls, weight: Tensor, precision: Precision, is_table: bool) -> "Matrix":
        """As large and as slow as `of` would give, and made at once."""
        one = cls.of(torch.zeros_like(weight[:1]), None, precision, is_table)
        parts, outputs = one.state_dict(), len(weight)
        for name, axis in {"values": 0, "scales": 0, "image": 0, "columns": 1}.items():
            parts[name] = parts[name].repeat_interleave(outputs, axis)
        return cls(*parts.values())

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
        rows = self.values[ids] * self.scales[ids][..., None] * self.gains
        for column, channel in zip(self.columns, self._channels, strict=False):
            rows[..., channel] = column[ids]
        return rows + self.mean if self._is_table else rows

    def linear(self, rows: Tensor, bias: Tensor | None = None) -> Tensor:
        (result,) = self.tiles(rows, bias, whole=True)
        if self._is_table:
            result = result.add_((rows.double() @ self.mean.double()[:, None]).float())
        return result

    def tiles(self, rows: Tensor, bias: Tensor | None, whole: bool = False) -> Iterator[Tensor]:
        """The product with `rows` [..., inputs], a table's in tiles of outputs unless `whole`.

        It leaves out `mean`, which adds the same to all outputs, and so changes no softmax.
        """
        is_traced = torch.compiler.is_exporting()
        is_fast = rows.is_cpu and int8_instructions() and not is_traced and rows.numel() > 0
        rounded = torch.addcmul(self.shifts, rows, self.gains)
        # Each of these vectors [outputs] is added, after the first times its factors [..., 1].
        vectors, factors = [self.image if bias is None else self.image + bias], []
        for place, channel in enumerate(self._channels):
            vectors.append(self.columns[place])
            factors.append(rows[..., channel, None] - self.centre[channel])
        if self._is_int8:
            rounded, steps, lows = (_fused_bytes if is_fast else _bytes)(rounded)
            vectors, factors = [*vectors, self.sums], [*factors, lows]
        if is_traced:
            products: Iterable[Tensor] = [_onnx_product(rounded, self.values) * self.scales]
        elif is_fast and self._is_int8:
            products = self._integer_products(rounded, whole)
        else:
            products = self._plain_products(rounded)
        if whole and self._is_table:
            products = [torch.cat([*products], -1)]
        tiled = [vectors] if whole else zip(*map(self._split, vectors), strict=True)
        for result, (offsets, *columns) in zip(products, tiled, strict=True):
            if self._is_int8:
                result = torch.addcmul(offsets, result, steps, out=result if is_fast else None)
            else:
                result = result.add_(offsets)
            for pair in zip(factors, columns, strict=True):
                result = result.addcmul_(*pair)
            yield result

    def _split(self, by_output: Tensor) -> Sequence[Tensor]:
        return by_output.split(TILE) if self._is_table else [by_output]

    def _integer_products(self, rows: Tensor, whole: bool) -> Iterator[Tensor]:
        (outputs, inputs), size = self.shape, rows.numel()
        is_small = size == inputs or size * outputs <= _SMALL_PRODUCT
        if whole and is_small and int8_instructions() == "vnni":  # Without VNNI this is a loop.
            sums = torch._int_mm(rows.reshape(-1, inputs), self.values.T)
            yield (sums * self.scales).view(*rows.shape[:-1], outputs)
            return
        kernel: _Kernel = _onednn
        has_fbgemm = torch.backends.quantized.engine in ("x86", "fbgemm")
        if size <= _FEW_ROWS * inputs and int8_instructions() == "avx2" and has_fbgemm:
            kernel, rows = _fbgemm, rows.float()
        if kernel not in (packed := _packed.setdefault(self, {})):
            packed[kernel] = [*map(kernel, self._split(self.values), self._split(self.scales))]
        for product in packed[kernel]:
            yield product(rows)

    def _plain_products(self, rows: Tensor) -> Iterator[Tensor]:
        if rows.is_cpu and self.values.dtype == training_precision(rows.device):
            count, shape = rows.shape[:-1].numel(), rows.shape[:-1]
            padded = F.pad(rows.flatten(0, -2).bfloat16(), (0, 0, 0, -count % _ALIGNED_ROWS))
            for values in self._split(self.values):
                yield F.linear(padded, values)[:count].float().view(*shape, len(values))
            return
        if self._wide is None or self._wide.device != rows.device:
            self._wide = self.values.float()
        for values, scales in zip(self._split(self._wide), self._split(self.scales), strict=True):
            yield F.linear(rows.float(), values).mul_(scales)


def _bytes(rows: Tensor) -> tuple[Tensor, ...]:
    """Bytes, and each row's step and lowest value [..., 1]: rows ≈ bytes × step + lowest."""
    lows = rows.amin(-1, keepdim=True)
    spans = rows.amax(-1, keepdim=True) - lows
    inverses = torch.full_like(spans, 255) / (spans + 1e-8)
    return ((rows - lows) * inverses).round().to(torch.uint8), spans / 255, lows


def _fused_bytes(rows: Tensor) -> tuple[Tensor, ...]:
    """The same bits from FBGEMM, in one pass. It puts the two floats after each row's bytes."""
    fused = torch.ops.quantized.embedding_bag_byte_prepack.default(rows.contiguous())
    own, *ends = fused.split_with_sizes([width := rows.shape[-1], 4, 4], -1)
    if width % 4:
        ends = [each.clone(memory_format=torch.contiguous_format) for each in ends]
    return own, *(each.view(torch.float32) for each in ends)


def _onnx_product(rows: Tensor, values: Tensor) -> Tensor:
    if values.dtype != torch.int8:
        return F.linear(rows, values.float())
    shape = *rows.shape[:-1], values.shape[0]
    return torch.onnx.ops.symbolic(
        "MatMulInteger", [rows, values.T], dtype=torch.int32, shape=shape
    ).float()


def _peaks(weight: Tensor) -> Tensor:
    """Of each row, and of its pairs' sums: AVX2 adds two neighbours' products in 16 bits."""
    pairs = weight[:, 1::2] + weight[:, :-1:2]
    return torch.cat([weight, pairs], 1).abs_().amax(1)


def _spread(rows: Tensor, order: int) -> Tensor:
    """Of each column. One that was silent in calibration may not be so in use."""
    spread = sum(part.pow(order).sum(0) for part in rows.split(TILE)) ** (1 / order)
    return (spread / spread.mean().clamp(min=1e-12)).clamp(min=0.1)


def take_matrices(tensors: dict[str, Tensor]) -> dict[str, Matrix]:
    """Remove the stored matrices from `tensors`, and leave a placeholder of each one's shape."""
    found = {}
    for name in [name.removesuffix(".values") for name in tensors if name.endswith(".values")]:
        found[name] = Matrix(*(tensors.pop(f"{name}.{part}") for part in _PARTS))
        tensors[name] = found[name].scales.new_zeros(()).expand(found[name].shape)
    return found


def widen_projected(tensors: dict[str, Tensor]) -> bool:
    """Turn the matrices of exports up to format 4 into float32, and say whether there were any.

    They held the weights' products with a few outlier directions, and the quantised remainder.
    """
    names = [name.removesuffix(".directions") for name in tensors if name.endswith(".directions")]
    for name in names:
        parts = "values", "scales", "smoothing", "directions", "images"
        values, scales, smoothing, directions, images = (tensors.pop(f"{name}.{p}") for p in parts)
        rest = values * scales[:, None] / smoothing
        tensors[name] = rest.addmm_(images - rest @ directions.T, directions)
    return bool(names)
