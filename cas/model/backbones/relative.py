"""Attention by relative position over a memory of earlier windows (Transformer-XL and XLNet)."""

from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from cas.model.backbones import layers
from cas.model.backbones.interface import Backbone, ForwardOptions, Frame
from cas.model.backbones.layers import Activation, Step, additive, attend, join_heads, split_heads
from cas.model.backbones.published import Config, Depth, Published, Size

C = TypeVar("C", bound="RelativeConfig")


class RelativeConfig(Config):
    d_model: Size
    d_inner: Size
    d_head: Size
    n_head: Size
    n_layer: Depth
    clamp_len: int = -1


class RelativeAttention(nn.Module):
    """Scores are (q + content_bias)·k + (q + distance_bias)·r. Queries are never keys.

    In training, memory holds the block's earlier inputs, so that the key and value weights learn
    from them. Otherwise the weights stand still, and it holds the keys and values themselves.
    """

    def __init__(self, config: RelativeConfig) -> None:
        super().__init__()
        width, inner = config.d_model, config.n_head * config.d_head
        self.size = config.d_head
        self.query = nn.Linear(width, inner, bias=False)
        self.key_value = nn.Linear(width, 2 * inner, bias=False)
        self.distance = nn.Linear(width, inner, bias=False)
        self.out = nn.Linear(inner, width, bias=False)
        self.content_bias = nn.Parameter(torch.zeros(inner))
        self.distance_bias = nn.Parameter(torch.zeros(inner))

    def forward(self, rows: Tensor, frame: Frame, past: Tensor | None, wanted: int) -> Step:
        content = rows[:, : frame.inputs]
        new = content if self.training else self.key_value(content)
        seen = new if past is None else torch.cat([past.to(new.dtype), new], 1)
        key_value = self.key_value(seen) if self.training else seen
        key, value = split_heads(key_value, self.size).chunk(2, 1)
        query = self.query(rows[:, -wanted:])
        by_content = split_heads(query + self.content_bias.to(query.dtype), self.size)
        mixed = attend(by_content, key, value, self._by_distance(query, frame))
        memory, options = seen.detach(), frame.options
        if options.order is not None:  # The memory keeps the text's own order.
            older, newer = memory.tensor_split([memory.shape[1] - frame.inputs], 1)
            memory = torch.cat([older, newer[:, options.order[:-1].argsort()]], 1)
        if not options.cache:
            memory = memory[:, -options.memory :]
        return self.out(join_heads(mixed)), memory if options.cache or options.memory else None

    def _by_distance(self, query: Tensor, frame: Frame) -> Tensor:
        """[batch, heads, rows, keys]: the position terms of the score, and the mask."""
        encodings, index = frame.geometry
        wanted = query.shape[1]
        query = (query + self.distance_bias.to(query.dtype)) * self.size**-0.5
        distances = split_heads(self.distance(encodings)[None], self.size)
        scores = split_heads(query, self.size) @ distances.mT
        scores = scores.gather(-1, index[-wanted:].expand(*scores.shape[:2], -1, -1))
        return scores + frame.mask[-wanted:].to(scores.dtype)


class Relative(Backbone[C]):
    depth_key, inner_key, max_window = "n_layer", "d_inner", 4096
    allows_widths = allows_sharing = keeps_invariance = False

    def __init__(self, config: C, window: int, activation: Activation, eps: float) -> None:
        super().__init__(config, window)
        self.width, self.inner, self.output = config.d_model, config.d_inner, nn.Identity()
        self.blocks = nn.ModuleList(
            layers.Block(
                RelativeAttention(config),
                layers.FeedForward(self.width, self.inner, activation),
                partial(nn.LayerNorm, self.width, eps),
                pre_norm=False,
            )
            for _ in range(config.n_layer)
        )

    def frame(self, vectors: Tensor, options: ForwardOptions, past: int, span: int = 0) -> Frame:
        """Each row sees the memory and the inputs up to its own, or only the last `span`."""
        inputs, arange = vectors.shape[1], partial(torch.arange, device=vectors.device)
        steps = arange(-past, inputs + 1)
        places = steps if options.order is None else torch.cat([steps[:past], options.order])
        row_steps, row_places = steps[past:-1], places[past:-1]
        if options.query:
            row_steps = torch.cat([row_steps, row_steps[options.skip :]])
            row_places = torch.cat([row_places, places[past + options.skip + 1 :]])
        ago = row_steps[:, None] - steps[:-1]
        mask = additive((ago >= 0) & (ago < span) if span else ago >= 0)

        limit = self.config.clamp_len if self.config.clamp_len > 0 else past + inputs
        nearest = 0 if options.order is None else -min(inputs, limit)
        farthest = min(past + inputs, limit)
        index = (row_places[:, None] - places[:-1]).clamp(nearest, farthest) - nearest
        rates = 1 / 10000 ** (arange(0, self.width, 2) / self.width)
        angles = arange(nearest, farthest + 1)[:, None] * rates
        encodings = torch.cat([angles.sin(), angles.cos()], -1)
        return Frame(options=options, inputs=inputs, mask=mask, geometry=(encodings, index))

    def _biases(self, published: Published, layer: str) -> dict[str, Tensor]:
        """`layer` is the published name of a block's attention, with {} for the block's number."""
        return {
            f"backbone.blocks.{n}.attention.{ours}": published.take(
                f"{layer.format(n)}.{key}"
            ).ravel()
            for n in range(len(self.blocks))
            for ours, key in (("content_bias", "r_w_bias"), ("distance_bias", "r_r_bias"))
        }
