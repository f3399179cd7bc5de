"""The softmax loss that every head uses, in training and in scoring."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from cas.model.devices import BITS_PER_NAT
from cas.model.invariance import scores_on_cpu
from cas.model.matrix import TILE, Matrix

_SLICE_LOGITS = {"cpu": 1 << 21, "cuda": 1 << 26}
_MIN_SLICE_ROWS = 128
_TILE_ROWS, _TILE_COLUMNS, _TILE_LOGITS = 256, 512, 1 << 18
"""A float32 table's tile has 1 MB of logits, so they stay in the CPU's cache."""
_ALIGNED_CLASSES = 64
"""A GPU's fast matrix products need sizes that are multiples of this."""


def row_slices(rows: Tensor, classes: int) -> Iterator[slice]:
    """Slices of `rows` whose logits are few enough to hold at once."""
    size = max(_MIN_SLICE_ROWS, _SLICE_LOGITS[rows.device.type] // classes)
    return (slice(start, start + size) for start in range(0, len(rows), size))


def linear_logits(features: Tensor, table: Tensor, bias: Tensor, cap: float | None) -> Tensor:
    """With a `cap`, as in Gemma 2, the products are squashed to within that of zero."""
    if cap:
        return cap * (F.linear(features, table).float() / cap).tanh() + bias
    return F.linear(features, table, bias)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """[rows]: the nats of each target."""
    return F.cross_entropy(logits.float(), targets, reduction="none")


def linear_nats(
    features: Tensor, table: Tensor, bias: Tensor, targets: Tensor, cap: float | None = None
) -> Tensor:
    """The `cross_entropy` of `linear_logits`, for any number of rows."""
    if scores_on_cpu(features) and not (torch.is_autocast_enabled("cpu") or cap):
        pairs = zip(features.split(_TILE_ROWS), targets.split(_TILE_ROWS), strict=True)
        return torch.cat([_tiled_nats(rows, table, bias, own) for rows, own in pairs])
    if features.is_cuda and torch.is_grad_enabled() and (spare := -len(bias) % _ALIGNED_CLASSES):
        table, bias = F.pad(table, (0, 0, 0, spare)), F.pad(bias, (0, spare), value=-torch.inf)
    parts = [
        cross_entropy(linear_logits(features[rows], table, bias, cap), targets[rows])
        for rows in row_slices(features, len(bias))
    ]
    return torch.cat(parts)


def _tiled_nats(features: Tensor, table: Tensor | Matrix, bias: Tensor, targets: Tensor) -> Tensor:
    """An online softmax over a few classes at a time."""
    size = max(_TILE_COLUMNS, _TILE_LOGITS // len(features))
    if isinstance(table, Matrix):
        size, tiles = TILE, table.tiles(features, bias)
    else:
        pairs = zip(table.split(size), bias.split(size), strict=True)
        tiles = (F.linear(features, *pair) for pair in pairs)
    columns, wanted, peaks, sums = targets[:, None] % size, [], [], []
    for logits in tiles:
        wanted.append(logits.gather(1, columns.clamp(max=logits.shape[1] - 1)))
        peaks.append(logits.amax(1, keepdim=True))
        torch.add(peaks[-1] * -BITS_PER_NAT, logits, alpha=BITS_PER_NAT, out=logits)
        sums.append(logits.clamp_(min=-115).exp2_().sum(1, keepdim=True))  # Subnormals are slow.
    totals = (torch.cat(peaks, 1) + torch.cat(sums, 1).log()).logsumexp(1)
    return totals - torch.cat(wanted, 1).gather(1, targets[:, None] // size)[:, 0]


def draw_classes(shares: Tensor, count: int, targets: Tensor) -> tuple[Tensor, Tensor]:
    """For a sampled softmax: the `targets`, and other classes by their `shares`, up to `count`.

    Returns the classes, ascending, and what to add to their logits to stand for those left out.
    """
    # Priority sampling: class i is in the top k with probability weights[i] / threshold.
    weights = shares**0.75  # word2vec's exponent.
    priority = weights / torch.rand_like(weights).clamp(min=1e-12)
    top = priority.index_fill(0, targets, torch.inf).topk(count + 1)
    classes = top.indices[:-1].sort().values
    missed = (1 - weights[classes] / top.values[-1]).clamp(min=0)
    no_target = torch.exp(-len(targets) * shares[classes])
    return classes, -torch.log1p(-missed * no_target)
