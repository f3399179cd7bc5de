"""Which of a base's blocks, heads and units matter on the user's text, and pruning the rest."""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cas import clock
from cas.controller.planning.shapes import keeping
from cas.controller.planning.widths import Worths
from cas.data.tokens import Tokens
from cas.model.backbones import empty_backbone
from cas.model.backbones.layers import Block
from cas.model.devices import autocast, training_precision
from cas.model.model import EARLIER, LanguageModel, ModelSpec, Tensors
from cas.pretrained.pruning import PrunedVocabulary, Ranks, first_ranks, prune
from cas_spaces.architecture import Architecture
from cas_spaces.coordinates.prediction import Readout
from cas_workers.training.refit import refit, residual_streams

_TEXT_TOKENS = 128
_FEWEST_TOKENS, _MOST_TOKENS = 1024, 8192
"""To refit on. The most are several for each input of the widest matrix."""
_PASSES = 20
"""All of a search's pruning takes about as long as so many passes of the base over those tokens."""
_GRADIENT_TOKENS, _ORDER_TOKENS = 1536, 384
"""For valuing heads and units once, and for scoring the base without one block."""
_ORDER_SHARE = 0.25
"""Of the time for pruning, at most, for ranking whole blocks again after each one goes."""


class Pruner:
    """It reads only training text: as much as `seconds` allow."""

    def __init__(
        self,
        whole: ModelSpec,
        weights: Tensors,
        train: Tokens,
        readout: Readout,
        seconds: float,
        beat: Callable[[], None],
    ) -> None:
        """`readout` is the one with which the base, untuned, is a language model."""
        self._whole, self._weights, self._train = whole, weights, train
        self._readout, self._seconds, self._beat = readout, seconds, beat
        self._ranks, self._valuations = first_ranks(whole.config), 0
        self._fitted: dict[object, tuple[dict[int, Ranks], dict[str, Tensor]]] = {}
        self._order = list(range(whole.architecture.depth))
        self._ranked_down_to = whole.architecture.depth

    def _texts(self, tokens: float) -> Tensor:
        """[texts, length + 1], evenly spread. Each starts a line, if one starts nearby."""
        train = self._train
        length = min(_TEXT_TOKENS, self._whole.window, len(train))
        count = max(1, int(min(tokens, len(train))) // length)
        starts = np.linspace(0, len(train) - length, count).astype(np.int64)
        lines = train.marks[np.searchsorted(train.marks, starts, side="right") - 1]
        starts = np.where(starts - lines < length, lines, starts)
        ids = torch.from_numpy(train.ids[starts[:, None] + np.arange(length + 1)]).long()
        return ids.to(next(iter(self._weights.values())).device)

    @cached_property
    def _sample(self) -> Tensor:
        texts = self._texts(2 * _TEXT_TOKENS)
        model, seconds = self._untuned(self._whole.architecture, texts), math.inf
        for _ in range(2):  # The first pass pays for warming up.
            began = clock.now()
            self._features(model, texts).sum().item()
            seconds = (clock.now() - began) / texts.numel()
        tokens = self._seconds / _PASSES / max(seconds, 1e-12)
        return self._texts(min(_MOST_TOKENS, max(_FEWEST_TOKENS, tokens)))

    def _untuned(self, shape: Architecture, texts: Tensor) -> LanguageModel:
        """Its head knows only the tokens of `texts`, which makes it cheap."""
        whole, kept = self._whole.architecture, self._weights.get(f"{EARLIER}kept")
        if kept is None:
            whole, kept = replace(whole, readout=self._readout), texts.unique()
        pruned = keeping(whole, shape.keep_blocks or range(shape.depth))
        pruned = replace(pruned, widths=shape.widths, feed_forward=shape.feed_forward)
        return LanguageModel(
            *prune(self._whole, self._weights, pruned, self._ranks), {"kept": kept}
        )

    def _features(self, model: LanguageModel, texts: Tensor) -> Tensor:
        with autocast(model.device, training_precision(model.device)):
            return model(texts[:, :-1])[0].flatten(0, 1).float()

    def _nats(self, model: LanguageModel, texts: Tensor) -> Tensor:
        """After moving the head's biases, as the first steps of training would."""
        features, targets = self._features(model, texts), texts[:, 1:].flatten()
        if not model.earlier:
            counts = targets.bincount(minlength=model.spec.vocabulary_size)
            model.softmax.calibrate(features.detach(), counts)
        self._beat()
        return model.softmax.class_nats(features, targets).sum()

    def value(self, shape: Architecture) -> Worths:
        """Rank the heads and units that `shape` has, so that a narrower one keeps the best.

        Each is given a gate, and is worth its gate's squared gradient, summed over the tokens: the
        rise in loss without it, to second order (Theis et al. 2018). Each call reads other text.
        """
        count = min(len(self._sample), max(1, _GRADIENT_TOKENS // self._sample.shape[1]))
        every = len(self._sample) // count
        texts, self._valuations = (
            self._sample[self._valuations % every :: every],
            self._valuations + 1,
        )
        model, gated = self._untuned(shape, texts), dict[tuple[int, int], Tensor]()
        numbers = shape.keep_blocks or range(shape.depth)
        blocks: dict[int, Any] = dict(zip(numbers, model.backbone.blocks, strict=True))
        for number, block in blocks.items():
            for part, layer in _output_layers(block, model.backbone).items():

                def gate(_: nn.Module, args: Any, key: tuple[int, int] = (number, part)) -> None:
                    gated[key] = args[0].requires_grad_()

                layer.register_forward_pre_hook(gate)
        gradients = torch.autograd.grad(self._nats(model, texts), list(gated.values()))
        worths = {}
        for (number, part), gradient in zip(list(gated), gradients, strict=True):
            by_token = (gated.pop((number, part)).detach().float() * gradient).flatten(0, -2)
            ranked = self._ranks[number][part]
            if not part:
                attention = blocks[number].attention
                by_token = by_token.unflatten(1, (-1, attention.size * attention.group)).sum(-1)
            worth, order = by_token.square().sum(0).cpu().sort(descending=True, stable=True)
            ranked[: len(order)] = ranked[: len(order)].sort().values[order]
            worths[number, part] = worth.double().numpy()
        return worths

    @torch.no_grad()
    def best_blocks(self, count: int) -> list[int]:
        """The block whose loss costs least goes, and the rest are ranked again while time lasts."""
        left, gone = self._order[: self._ranked_down_to], self._order[self._ranked_down_to :]
        deadline, texts = clock.now() + _ORDER_SHARE * self._seconds, self._texts(_ORDER_TOKENS)
        # Where norms come before the layers, no refit makes up for the first block. One or two of
        # SmolLM2-135M's were 30% better with it. Three of bert-base's were 5% worse.
        keeps_first = getattr(empty_backbone(self._whole.config).blocks[0], "pre_norm", True)
        nats = dict[int, float]()
        while len(left) > count:
            # The last rounds matter most, and together cost less than the first.
            if not nats or clock.now() < deadline or 3 * len(left) <= len(self._order):
                whole = self._whole.architecture
                others = {n: keeping(whole, set(left) - {n}) for n in left if n or not keeps_first}
                nats = {
                    n: float(self._nats(self._untuned(e, texts), texts)) for n, e in others.items()
                }
            for _ in range(min(max(1, len(left) // 8), len(left) - count)):
                gone.insert(0, min(nats.keys() & left, key=lambda block: (nats[block], -block)))
                left.remove(gone[0])
        self._order, self._ranked_down_to = left + gone, len(left)
        return self._order[:count]

    @cached_property
    def _streams(self) -> list[Tensor]:
        base = self._untuned(self._whole.architecture, self._sample)
        return residual_streams(base, self._sample[:, :-1])

    def _fit(self, shape: Architecture) -> dict[str, Tensor]:
        """Its blocks' tensors, refitted. The ranks go back to those with which that was done."""
        if (key := (shape.keep_blocks, shape.widths, shape.feed_forward)) not in self._fitted:
            model, numbers = self._untuned(shape, self._sample), shape.keep_blocks
            refit(model, self._sample[:, :-1], self._streams, numbers or range(shape.depth))
            self._fitted[key] = deepcopy(self._ranks), model.backbone.blocks.state_dict()
        self._ranks = deepcopy(self._fitted[key][0])
        return self._fitted[key][1]

    @torch.no_grad()
    def loss(self, shape: Architecture) -> float:
        """Once it is refitted, on other training text."""
        model = self._untuned(shape, texts := self._texts(_GRADIENT_TOKENS + _TEXT_TOKENS))
        model.backbone.blocks.load_state_dict(self._fit(shape), assign=True)
        return float(self._nats(model, texts))

    def pruned(
        self, shape: Architecture, vocabulary: PrunedVocabulary | None
    ) -> tuple[ModelSpec, dict[str, Tensor]]:
        """By the latest ranks. It is refitted, unless it runs on transformers' own code."""
        spec, tensors = prune(self._whole, self._weights, shape, self._ranks, vocabulary)
        if shape.has_pruned_blocks and isinstance(empty_backbone(spec.config).blocks[0], Block):
            tensors |= {f"backbone.blocks.{name}": each for name, each in self._fit(shape).items()}
        self._fitted.clear()
        self._beat()
        return spec, tensors


def _output_layers(block: Any, backbone: Any) -> dict[int, nn.Module]:
    """Those that read the heads (0) and the units (1), where these can be pruned."""
    if backbone.allows_widths:
        parts = block.attention and block.attention.out, block.feed and block.feed.down
        return {part: layer for part, layer in enumerate(parts) if layer}
    layers = (each for each in block.modules() if isinstance(each, nn.Linear))
    return dict(enumerate([each for each in layers if each.in_features == backbone.inner][-1:], 1))
