"""The parts that the families' blocks share."""

import math
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from cas.model.backbones.interface import ForwardOptions, Frame
from cas.model.invariance import activate, scores_on_cpu
from cas_spaces.coordinates.pruning import Width

Activation = Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu"]
Step = tuple[Tensor, Tensor | None]
"""The last `wanted` of `rows` [batch, rows, width] transformed, and the next `past`."""

_GELU_SLOPE = (8 / math.pi) ** 0.5


def _tanh_gelu(rows: Tensor) -> Tensor:
    """PyTorch's `tanh` is slow on a CPU, and a sigmoid gives the same curve."""
    if not (scores_on_cpu(rows) and rows.dtype == torch.float32):
        return F.gelu(rows, approximate="tanh")
    slopes = rows.new_tensor(_GELU_SLOPE).addcmul(rows, rows, value=0.044715 * _GELU_SLOPE)
    return activate(torch.sigmoid, slopes.mul_(rows)).mul_(rows)


ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": partial(activate, F.gelu),
    "gelu_new": _tanh_gelu,
    "gelu_pytorch_tanh": _tanh_gelu,
    "relu": F.relu,
    "silu": partial(activate, F.silu),
}
_POOL_SIZE = 1 << 22
_FLEX_SIZES = (16, 32, 64, 128)
_SPARE_ROWS = 16
_CACHED_VALUES = 1 << 17
"""Of a batch's keys and values become float64 at a time, to stay in the CPU's cache."""
_FEED_ROWS = 256
"""At a time in a quantised feed-forward layer, so that its units stay in the CPU's cache."""


@lru_cache(maxsize=4)
def _pool(rate: float, dtype: torch.dtype) -> Tensor:
    draws = torch.rand(_POOL_SIZE, generator=torch.Generator().manual_seed(0))
    return ((draws >= rate) / (1 - rate)).to(dtype)


class Dropout(nn.Module):
    """On a CPU, drawing a mask costs more than a small layer, so masks are slices of a pool."""

    rate = 0.0

    def forward(self, rows: Tensor) -> Tensor:
        if not self.training or not self.rate:
            return rows
        size = rows.numel()
        if rows.device.type != "cpu" or size > _POOL_SIZE // 2:
            return F.dropout(rows, self.rate)
        start = int(torch.randint(_POOL_SIZE - size, ()))
        return rows * _pool(self.rate, rows.dtype)[start : start + size].view(rows.shape)


def additive(visible: Tensor) -> Tensor:
    return torch.zeros_like(visible, dtype=torch.float32).masked_fill_(~visible, -torch.inf)


def causal_frame(
    vectors: Tensor,
    options: ForwardOptions,
    past: int,
    sinks: int = 0,
    geometry: tuple[Tensor, ...] = (),
) -> Frame:
    """Content sees content up to itself. A query sees what its input's content sees, and itself.

    The `sinks` rows all see each other. If [CLS] cannot see [SEP], bert-large gives every position
    the same state, and training may never get it out of that.
    """
    inputs = vectors.shape[1]
    content = past + sinks + inputs
    queries = inputs - options.skip if options.query else 0
    keys = torch.arange(content + queries, device=vectors.device)
    newest = torch.cat([keys[past:content], keys[content - queries : content]])
    newest = newest.clamp(min=past + sinks - 1)
    mask = additive((keys <= newest[:, None]) | (keys == keys[past:, None]))
    frame = Frame(options=options, inputs=inputs, sinks=sinks, mask=mask, geometry=geometry)
    if options.compiled and vectors.is_cuda and (sinks or queries) and not past:
        for rows in (content + queries, frame.outputs):
            frame.block_masks[rows] = _block_mask(sinks, content, queries, rows, vectors.device)
    return frame


@cache
def _block_mask(sinks: int, content: int, queries: int, rows: int, device: torch.device) -> Any:
    """The mask of `causal_frame` as a rule. It is never dropped: a CUDA graph may point to it."""
    first = content + queries - rows

    def sees(batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        row = row + first
        return (
            (key <= torch.where(row < content, row, row - queries)) | (key < sinks) | (key == row)
        )

    return create_block_mask(sees, None, None, rows, content + queries, device)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, causal: bool = False) -> Tensor:
    """Attention on [batch, heads, time, size]. `causal` promises that `mask` is triangular."""
    if query.is_cpu and query.dtype == torch.bfloat16:
        # PyTorch's fused CPU kernel is about three times slower than this in bfloat16.
        scores = (query * query.shape[-1] ** -0.5) @ key.mT
        return scores.add_(mask.to(scores.dtype)).softmax(-1) @ value
    bias = None if causal else mask.to(query.dtype)
    shared = query.shape[1] != key.shape[1]
    return F.scaled_dot_product_attention(query, key, value, bias, 0, causal, enable_gqa=shared)


def _attend_after(
    first_key: Tensor, first_value: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor
) -> Tensor:
    """As `attend`, where all texts start with the same keys and values [heads, time, size]."""
    scores = torch.cat([torch.einsum("bhqs,hks->bhqk", query, first_key), query @ key.mT], -1)
    weights = torch.add(mask, scores, alpha=query.shape[-1] ** -0.5).softmax(-1)
    first, own = weights.tensor_split([first_key.shape[1]], -1)
    return torch.einsum("bhqk,hks->bhqs", first, first_value) + own @ value


def split_heads(rows: Tensor, size: int) -> Tensor:
    return rows.unflatten(-1, (-1, size)).transpose(1, 2)


def join_heads(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).flatten(2)


def _appended(past: Tensor, new: Tensor, keep: int) -> tuple[Tensor, Tensor]:
    """`past` and then `new`, along time, and the same with only the first `keep` of `new`.

    The second has spare room after it. The first call to go on from it takes that room and copies
    nothing, and any other call makes a copy, so no `past` ever changes.
    """
    start, stop = past.shape[1], past.shape[1] + new.shape[1]
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return (both := torch.cat([past, new], 1)), both[:, : start + keep]
    room = vars(past).pop("room", None)
    if room is not None and room.is_inference() and not torch.is_inference_mode_enabled():
        room = None  # It may be written only in the mode that it was made in.
    if room is None or room.shape[1] < stop:
        room = new.new_empty(len(new), stop + stop // 4 + _SPARE_ROWS, new.shape[2])
        room[:, :start] = past
    room[:, start:stop] = new
    vars(kept := room[:, : start + keep])["room"] = room
    return room[:, :stop], kept


class Attention(nn.Module):
    """Self-attention with heads of this `size`. Its `past` is the earlier keys and values."""

    def __init__(self, width: int, heads: int, size: int, key_heads: int, bias: bool) -> None:
        super().__init__()
        self.size, self.group = size, heads // key_heads
        self.query = nn.Linear(width, heads * size, bias)
        self.key_value = nn.Linear(width, 2 * key_heads * size, bias)
        self.out = nn.Linear(heads * size, width, bias)

    def project(self, rows: Tensor, frame: Frame, wanted: int) -> tuple[Tensor, Tensor]:
        return frame.once(self.query, rows[:, -wanted:]), frame.once(self.key_value, rows)

    def forward(self, rows: Tensor, frame: Frame, past: Tensor | None, wanted: int) -> Step:
        query, key_value = self.project(rows, frame, wanted)
        kept = key_value[:, : frame.content_stop]
        if past is not None:
            key_value, kept = _appended(past, key_value, frame.content_stop)
        mix = self._from_start if past is None else self._go_on
        if frame.options.invariant and scores_on_cpu(query) and key_value.numel() > _CACHED_VALUES:
            texts = max(1, _CACHED_VALUES // key_value[0].numel())
            parts = zip(query.split(texts), key_value.split(texts), strict=True)
            mixed = torch.cat([mix(*each, frame) for each in parts])
        else:
            mixed = mix(query, key_value, frame)
        return frame.once(self.out, mixed), kept if frame.options.cache else None

    def _from_start(self, query: Tensor, key_value: Tensor, frame: Frame) -> Tensor:
        dtype, wanted = query.dtype, query.shape[1]
        if frame.options.invariant:
            query, key_value = query.double(), key_value.double()
        key, value = split_heads(key_value, self.size).chunk(2, 1)
        if self.group > 1 and not (frame.options.invariant and scores_on_cpu(key)):
            key, value = (part.repeat_interleave(self.group, 1) for part in (key, value))
        causal = not (frame.options.query or frame.sinks) and bool(wanted == key.shape[2])
        query = split_heads(query, self.size)
        if frame.block_masks and self.size in _FLEX_SIZES:
            mixed = flex_attention(query, key, value, block_mask=frame.block_masks[wanted])
        else:
            mixed = attend(query, key, value, frame.mask[-wanted:], causal)
        return join_heads(mixed).to(dtype)

    def _go_on(self, query: Tensor, key_value: Tensor, frame: Frame) -> Tensor:
        """After a past. The heads that share a key are further rows of one, so none is copied."""
        dtype = torch.float64 if frame.options.invariant else query.dtype
        key, value = split_heads(key_value.to(dtype), self.size).chunk(2, 1)
        heads = query.to(dtype).unflatten(-1, (-1, self.group, self.size)).permute(0, 2, 3, 1, 4)
        mask = frame.mask[-query.shape[1] :].repeat(self.group, 1)
        if frame.shared is None:
            mixed = attend(heads.flatten(2, 3), key, value, mask)
        else:
            first_key, first_value = split_heads(frame.shared.to(dtype), self.size)[0].chunk(2)
            mixed = _attend_after(first_key, first_value, heads.flatten(2, 3), key, value, mask)
        mixed = mixed.unflatten(2, (self.group, -1))
        return mixed.permute(0, 3, 1, 2, 4).flatten(2).to(query.dtype)


class FeedForward(nn.Module):
    def __init__(self, width: int, inner: int, activation: Activation) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, inner), nn.Linear(inner, width)
        self.activation = ACTIVATIONS[activation]

    def forward(self, rows: Tensor) -> Tensor:
        return self.down(self.activation(self.up(rows)))


class Block(nn.Module):
    """Attention and a feed-forward layer, each with a norm: before it if `pre_norm`, else after.

    A pruned block may lack either, with its norm.
    """

    def __init__(
        self, attention: nn.Module, feed: nn.Module, norm: Callable[[], nn.Module], pre_norm: bool
    ) -> None:
        super().__init__()
        self.attention: Any = attention
        self.attention_norm: Any = norm()
        self.feed: Any = feed
        self.feed_norm: Any = norm()
        self.dropout, self.pre_norm = Dropout(), pre_norm

    def forward(self, rows: Tensor, frame: Frame, past: Tensor | None, wanted: int) -> Step:
        """`past` is [batch, time, anything]: cached keys and values, or memory."""
        rows, past = self.after_attention(rows, frame, past, wanted)
        is_tiled = frame.options.invariant and scores_on_cpu(rows)
        is_tiled = is_tiled and rows.shape[:2].numel() > _FEED_ROWS
        return frame.once(self._in_tiles if is_tiled else self.after_feed, rows), past

    def _in_tiles(self, rows: Tensor) -> Tensor:
        parts = [self.after_feed(part) for part in rows.flatten(0, -2).split(_FEED_ROWS)]
        return torch.cat(parts).view_as(rows)

    def after_attention(self, rows: Tensor, frame: Frame, past: Tensor | None, wanted: int) -> Step:
        if self.attention is None:
            return rows[:, -wanted:], None
        read = self.attention_norm(rows) if self.pre_norm else rows
        mixed, past = self.attention(read, frame, past, wanted)
        rows = rows[:, -wanted:] + self.dropout(mixed)
        return rows if self.pre_norm else self.attention_norm(rows), past

    def after_feed(self, rows: Tensor) -> Tensor:
        if self.feed is None:
            return rows
        if self.pre_norm:
            return rows + self.dropout(self.feed(self.feed_norm(rows)))
        return self.feed_norm(rows + self.dropout(self.feed(rows)))

    @property
    def width(self) -> Width:
        attention, feed = self.attention, self.feed
        heads = attention.out.in_features // attention.size if attention else 0
        return Width(heads, feed.down.in_features if feed else 0)

    def narrow(self, width: Width) -> None:
        """Give a block that has no weights yet the shapes of so many heads and units."""
        whole = self.width
        if not width.heads:
            self.attention = self.attention_norm = None
        if not width.units:
            self.feed = self.feed_norm = None
        for part, kept, count in zip((self.attention, self.feed), width, whole, strict=True):
            for name, layer in list(part.named_children()) if part else ():
                if isinstance(layer, nn.Linear):
                    sides = [layer.in_features, layer.out_features]
                    inner = name not in ("out", "down")
                    sides[inner] = sides[inner] * kept // count
                    setattr(part, name, nn.Linear(sides[0], sides[1], layer.bias is not None))
