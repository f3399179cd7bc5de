"""Refitting a pruned model by least squares, so that its residual stream follows the base's."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cas.model.backbones.interface import Frame
from cas.model.devices import autocast, training_precision
from cas.model.model import LanguageModel

_RIDGE = 0.1
"""Of each input's own sum of squares. For distilgpt2 at 40% of its work, fitted on 4,096 tokens of
LibriTTS, 0.003, 0.03 and 0.2 gave held-out perplexities of 366, 329 and 321, from 587."""


def _opened(model: LanguageModel, ids: Tensor) -> tuple[Tensor, Frame]:
    return model.backbone.open(model.softmax.embed(ids), model.options(), 0)


def _after(block: Any, is_feed: bool, rows: Tensor, frame: Frame) -> Tensor:
    with autocast(rows.device, training_precision(rows.device)):
        if is_feed:
            return block.after_feed(rows).float()
        return block.after_attention(rows, frame, None, rows.shape[1])[0].float()


@torch.no_grad()
def residual_streams(base: LanguageModel, ids: Tensor) -> list[Tensor]:
    """[texts, rows, width] after each block's attention, and after its feed-forward layer."""
    (rows, frame), streams = _opened(base, ids), []
    for block in base.backbone.blocks:
        for is_feed in (False, True):
            streams.append(rows := _after(block, is_feed, rows, frame))
    return streams


@torch.no_grad()
def refit(
    model: LanguageModel, ids: Tensor, streams: Sequence[Tensor], numbers: Sequence[int]
) -> None:
    """From the input up. `numbers` are those that the model's blocks have in the base.

    Each layer's output matrix is solved for the stream that the next layer saw in the base, so it
    also stands in for any layers between the two, which are gone.
    """
    (rows, frame), seen = _opened(model, ids), dict[str, Tensor]()
    blocks: Any = model.backbone.blocks
    parts = {
        2 * number + is_feed: (block, bool(is_feed))
        for number, block in zip(numbers, blocks, strict=True)
        for is_feed, part in enumerate((block.attention, block.feed))
        if part
    }
    for (block, is_feed), following in zip(parts.values(), [*parts, len(streams)][1:], strict=True):
        target = wanted = streams[following - 1]
        layer = block.feed.down if is_feed else block.attention.out
        norm = block.feed_norm if is_feed else block.attention_norm
        with layer.register_forward_hook(lambda _, args, out: seen.update(read=args[0], added=out)):
            _after(block, is_feed, rows, frame)
        rows = rows + seen["added"]
        if not block.pre_norm:  # What the norm would have to be given.
            spread, mean = torch.std_mean(rows, -1, correction=0, keepdim=True)
            target = mean + spread * ((wanted - norm.bias) / norm.weight).nan_to_num(0, 0, 0)
        # A few rows, such as the first, are a hundred times as long as the rest.
        weights = 1 / target.norm(dim=-1, keepdim=True).clamp(min=1e-6)
        rows += _correct(layer, seen["read"].float(), target - rows, weights)
        if not block.pre_norm:
            _rescale(norm, norm(rows), wanted)
            rows = norm(rows)


def _correct(layer: nn.Linear, read: Tensor, error: Tensor, weights: Tensor) -> Tensor:
    """Add a ridge regression of `error` on what the layer has `read`. Returns its prediction."""
    read = read if layer.bias is None else F.pad(read, (0, 1), value=1)
    weighted = (read * weights).flatten(0, 1)
    gram = weighted.T @ weighted
    squares = gram.diagonal()
    squares += _RIDGE * (squares + 0.1 * squares.mean()) + 1e-20  # An input may never fire.
    change = torch.linalg.solve(gram, weighted.T @ (error * weights).flatten(0, 1))
    layer.weight.data = layer.weight + change[: layer.in_features].T  # The old is the base's own.
    if layer.bias is not None:
        layer.bias.data = layer.bias + change[-1]
    return read @ change


def _rescale(norm: nn.LayerNorm, rows: Tensor, wanted: Tensor) -> None:
    """Each channel of the `rows` that a norm gives is regressed on its own."""
    rows, wanted = rows.flatten(0, 1), wanted.flatten(0, 1)
    centred = rows - rows.mean(0)
    slope = (centred * wanted).sum(0) / centred.square().sum(0).clamp(min=1e-12)
    norm.weight.data = norm.weight * slope
    norm.bias.data = (norm.bias - rows.mean(0)) * slope + wanted.mean(0)
