"""A model in three parts that `torch.export` can trace for any batch and length."""

from copy import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cas.model.backbones.interface import Frame, State
from cas.model.blend.blend import Blend, absent_at
from cas.model.blend.cache import CACHE_TOKENS, Cache
from cas.model.blend.gate import folds_of
from cas.model.blend.ngrams import ORDER, Ngrams
from cas.model.model import LanguageModel
from cas.model.rnn import Recurrence

_GATES = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2]}
"""PyTorch's, in the order that ONNX has them."""


class Window(nn.Module):
    """The first window, of any length, or with `keys` for the state that it takes, a later one."""

    def __init__(self, model: LanguageModel, keys: list[str] | None = None) -> None:
        super().__init__()
        self.model, self.keys = model, keys

    def read(self, ids: Tensor, *state: Tensor) -> tuple[Tensor, State]:
        spec = self.model.spec
        skip = 0 if self.keys is None else spec.window - spec.stride
        before = dict(zip(self.keys or (), state, strict=True))
        return self.model(ids, before, self.model.options(skip=skip, stride=spec.stride))

    def forward(self, ids: Tensor, state: list[Tensor]) -> tuple[Tensor, ...]:
        features, after = self.read(ids, *state)
        return features, *after.values()


class _Recurrence(Recurrence):
    """With ONNX's own LSTM and GRU, which take any length."""

    def between_blocks(self, rows: Tensor, frame: Frame, before: State, after: State) -> Tensor:
        content, key = rows[:, frame.lead : frame.content_stop], f"{self.name}.content"
        _, after[key] = self._run(content[:, : frame.options.stride], before.get(key))
        parts = [rows[:, : frame.lead], self._run(content, before.get(key))[0]]
        if frame.options.query:
            parts.append(self.over_outputs(rows[:, frame.content_stop :], before, after))
        return torch.cat(parts, 1)

    def _run(self, rows: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        if not torch.compiler.is_exporting():
            return super()._run(rows, state)
        kind, width, (batch, length, _) = self.cell.mode, self.cell.hidden_size, rows.shape
        vectors, outputs, ends = 1 + (kind == "LSTM"), rows.transpose(0, 1), []
        if state is None:
            state = rows.new_zeros(batch, self.cell.num_layers, vectors * width)
        for layer in range(self.cell.num_layers):
            inner, recurrent, *biases = (
                _in_onnx_order(getattr(self.cell, f"{name}_l{layer}"), kind)
                for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
            )
            start = state[None, :, layer].split(width, -1)
            attributes: Any = {"hidden_size": width} | (
                {} if vectors > 1 else {"linear_before_reset": 1}
            )
            every, *end = torch.onnx.ops.symbolic_multi_out(
                kind,
                [outputs, inner, recurrent, torch.cat(biases, 1), None, *start],
                attributes,
                dtypes=[torch.float32] * (1 + vectors),
                shapes=[(length, 1, batch, width), *[(1, batch, width)] * vectors],
            )
            outputs = every[:, 0]
            ends.append(torch.cat(end, -1)[0])
        change = self.out(outputs.transpose(0, 1))
        return rows + change if self.residual else change, torch.stack(ends, 1)


def _in_onnx_order(weight: Tensor, kind: str) -> Tensor:
    gates = weight.chunk(len(_GATES[kind]))
    return torch.cat([gates[index] for index in _GATES[kind]])[None]


def traceable(model: LanguageModel) -> LanguageModel:
    """A view of it, which shares its weights."""
    view = copy(model)
    view._modules = dict(model._modules)
    view.rnns = nn.ModuleDict({name: copy(rnn) for name, rnn in model.rnns.items()})
    for rnn in view.rnns.values():
        rnn.__class__ = _Recurrence
    return view


class Output(nn.Module):
    """The head and any blend, on a whole text's features."""

    def __init__(self, model: LanguageModel) -> None:
        super().__init__()
        self.model = model
        ngrams = model.blend.ngrams if model.blend else None
        self._size, self._widths = model.spec.vocabulary_size, _widths(ngrams) if ngrams else []

    def forward(self, ids: Tensor, features: Tensor) -> Tensor:
        result = self.model.softmax.log_probs(features.flatten(0, 1))
        if self.model.blend is not None:
            result = self._blended(self.model.blend, ids, features, result)
        return result.reshape(*ids.shape, self._size)

    def _blended(self, blend: Blend, ids: Tensor, features: Tensor, network: Tensor) -> Tensor:
        positions, signals = torch.arange(ids.shape[1]).expand_as(ids).flatten(), []
        if ngrams := blend.ngrams:
            contexts = self._contexts(ngrams, ids)
            signals.append(ngrams.signals(contexts))
        if blend.cache:
            votes, recalled = _votes(blend.cache, features)
            signals.append(recalled)
        absent = absent_at(positions, blend.gate.outer.shape[1], blend.views)
        weights = blend.gate.log_weights(
            torch.cat(signals, 1), folds_of(ids.flatten(), positions), absent
        )
        others = torch.zeros_like(network)
        if ngrams:
            others = self._counted(ngrams, contexts, weights[:, 1 : 1 + ORDER].exp())
        if blend.cache:
            followers = F.pad(ids[:, 1:], (0, 1))[:, None].expand_as(votes[0]).flatten(0, 1)
            mixed = (votes.flatten(1, 2) * weights.T[-blend.views :, :, None].exp()).sum(0)
            others = others.scatter_add(1, followers, mixed)
        one, other = network + weights[:, :1], others.log()
        return one.maximum(other) + (1 + (-(one - other).abs()).exp()).log()

    def _contexts(self, ngrams: Ngrams, ids: Tensor) -> Tensor:
        """Each order's node extends the order below's at the place before."""
        missing, found = len(ngrams.keys) - 1, [ids]
        for _ in range(ORDER - 2):
            wanted = F.pad(found[-1], (1, 0), value=missing)[:, :-1] * self._size + ids
            nodes = _search(ngrams.keys, wanted)
            found.append(nodes.where(ngrams.keys[nodes] == wanted, missing))
        return torch.stack(found, -1).flatten(0, 1)

    def _counted(self, ngrams: Ngrams, contexts: Tensor, weights: Tensor) -> Tensor:
        """As `Ngrams.distribution`, with room for the most tokens that any context has."""
        backoffs = ngrams.backoffs[contexts.clamp(max=len(ngrams.backoffs) - 1)]
        totals = list(weights.split(1, 1))
        for order in reversed(range(ORDER - 1)):
            totals[order] = totals[order] + totals[order + 1] * backoffs[:, order, None]
        result, starts = (
            totals[0] * ngrams.shares[: self._size],
            _search(ngrams.keys, contexts * self._size),
        )
        for order, width in enumerate(self._widths):
            nodes = (starts[:, order, None] + torch.arange(width)).clamp(max=len(ngrams.keys) - 1)
            tokens = ngrams.keys[nodes] - contexts[:, order, None] * self._size
            is_own = tokens < self._size
            shares = ngrams.shares[nodes] * is_own * totals[order + 1]
            result = result.scatter_add(1, tokens * is_own, shares)
        return result


def _widths(ngrams: Ngrams) -> list[int]:
    """For each length of context, the most different tokens that have followed one."""
    size, start, widths = ngrams.vocabulary_size, ngrams.vocabulary_size, []
    for _ in range(ORDER - 1):
        stop = int(torch.searchsorted(ngrams.keys, start * size))
        counts = (ngrams.keys[start:stop] // size).unique_consecutive(return_counts=True)[1]
        widths.append(int(counts.max()) if stop > start else 1)
        start = stop
    return widths


def _search(keys: Tensor, wanted: Tensor) -> Tensor:
    """`torch.searchsorted`, which ONNX lacks. The last key is larger than any that is wanted."""
    found, size = torch.zeros_like(wanted), len(keys)
    while size > 1:
        half = size // 2
        found = found + half * (keys[found + (half - 1)] < wanted)
        size -= half
    return found


def _votes(cache: Cache, features: Tensor) -> tuple[Tensor, Tensor]:
    """Each place's shares [views, batch, places, voters], and its signals."""
    keys, places = cache.keys(features), torch.arange(features.shape[1])
    ages = places[:, None] - places
    logits = cache.sharpness[:, None, None, None] * (keys @ keys.mT) + cache.log_fades(ages)
    weights = logits.exp() * ((ages > 0) & (ages <= CACHE_TOKENS))
    totals, signals = cache.tally(weights, keys, places.clamp(max=CACHE_TOKENS))
    return weights / totals, signals.flatten(0, 1)
