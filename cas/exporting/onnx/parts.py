"""The two graphs in ONNX's text form, and the modules whose traced nodes fill them in.

Both read as `Cursor` does. One starts afresh and predicts at every position. The other goes on from
a state, each of whose tensors is [batch, time, ...] with a time of 0 at a fresh start.
"""

from dataclasses import asdict
from string import Template
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cas.model.backbones.interface import State
from cas.model.blend.cache import CACHE_TOKENS
from cas.model.model import LanguageModel
from cas.model.precision import synthetic_ids

_SCORING = """
cas (int64[batch, length] input_ids) => (float[batch, length, $size] log_probs)
<$constants, int64[2] no_keys = {0, $keys}, int64[2] no_rnn = {0, $rnn},
 int64[2] no_features = {0, $width}>
{
    ids = Slice(input_ids, zero, zero, one)
    rows = Shape<end = 1>(input_ids)
    keys_shape = Concat<axis = 0>(rows, no_keys)
    keys = ConstantOfShape(keys_shape)
    rnn_shape = Concat<axis = 0>(rows, no_rnn)
    rnn = ConstantOfShape(rnn_shape)
    features_shape = Concat<axis = 0>(rows, no_features)
    features = ConstantOfShape(features_shape)
    $read
    log_probs = Every(input_ids, all_features, total)
}
"""
_STEPPING = """
step (int64[batch, new] input_ids, int64[batch, read] ids, float[batch, cached, $keys] keys,
      float[batch, held, $rnn] rnn, float[batch, recent, $width] features)
=> (float[batch, $size] log_probs, int64[batch, ?] next_ids, float[batch, ?, $keys] next_keys,
    float[batch, 2, $rnn] next_rnn, float[batch, ?, $width] next_features)
<$constants, int64[1] oldest = {$oldest}>
{
    $read
    next_features = Slice(all_features, oldest, end, one)
    recent_ids = Slice(next_ids, oldest, end, one)
    log_probs = Last(recent_ids, next_features, total)
}
"""
_CONSTANTS = """
    int64[1] zero = {0}, int64[1] one = {1}, int64[1] end = {$end}, bool yes = {1},
    int64[1] window = {$window}, int64[1] stride = {$stride}, int64[1] memory = {$memory},
    int64[1] uncounted = {$uncounted}, int64[2] bounds = {$overlap, $stride}
"""
_READ = """
    next_ids = Concat<axis = 1>(ids, input_ids)
    known = Shape<start = 1>(ids)
    total = Shape<start = 1>(next_ids)
    beyond = Sub(known, uncounted)
    windows = Div(beyond, stride)
    turns = Max(windows, zero)
    first_start = Mul(turns, stride)
    first_length = Sub(known, first_start)
    last_start, last_length, next_keys, next_rnn, all_features = Loop(
        "", yes, first_start, first_length, keys, rnn, features
    ) <
        body = piece (
            int64 turn, bool going, int64[1] old_start, int64[1] old_length,
            float[?, ?, ?] old_keys, float[?, ?, ?] old_rnn, float[?, ?, ?] old_features
        ) => (
            bool still_going, int64[1] start, int64[1] length,
            float[?, ?, ?] new_keys, float[?, ?, ?] new_rnn, float[?, ?, ?] new_features
        ) {
            is_full = Equal(old_length, window)
            later = Add(old_start, stride)
            start = Where(is_full, later, old_start)
            first_key = Where(is_full, memory, zero)
            past = Slice(old_keys, first_key, end, one)
            offset = Mod(old_length, window)
            is_ahead = Greater(bounds, offset)
            stops = Where(is_ahead, bounds, window)
            stop = ReduceMin(stops)
            left = Sub(total, start)
            length = Min(stop, left)
            window_ids = Slice(next_ids, start, end, one)
            piece_ids = Slice(window_ids, offset, length, one)
            piece_features, is_again, new_keys, new_rnn = Piece(
                piece_ids, past, old_rnn, start, offset
            )
            first_new = Where(is_again, end, zero)
            unread = Slice(piece_features, first_new, end, one)
            new_features = Concat<axis = 1>(old_features, unread)
            is_short = Less(length, left)
            still_going = Squeeze(is_short)
        }
    >
"""
"""The loop that reads `input_ids`. The open window begins at `start`, and has `length` tokens.

Each turn reads one piece of it, which stops at the end of the overlap, at the stride, or at the end
of the window or the text. A full window gives way to the next, whose overlap is read again.
"""
_END = 1 << 62


class _Piece(nn.Module):
    """Reads some ids at `offset` in the window at `start`, with the model's state in two tensors.

    `keys` holds all blocks' keys and values side by side. `rnn` holds all RNNs' states side by
    side: as they are, and as they were at the stride, where the next window starts.
    """

    def __init__(self, model: LanguageModel, state: State) -> None:
        """`state` is the cache after one token, which follows any sinks."""
        super().__init__()
        self.model = model
        self.blocks = {name: each for name, each in state.items() if name.startswith("block.")}
        self.rnns = {name: each for name, each in state.items() if name not in self.blocks}
        self.sinks = self._keys(state)[:, :-1]
        outputs = {n: torch.full_like(s, n.endswith(".outputs")) for n, s in self.rnns.items()}
        self.is_output = self._rnn(outputs, self.sinks).bool()

    def _keys(self, state: State) -> Tensor:
        return torch.cat([state[name].movedim(-2, 1).flatten(2) for name in self.blocks], 2)

    def _rnn(self, state: State, like: Tensor) -> Tensor:
        """With a last column of zeros, since a graph cannot pad a tensor that has no columns."""
        parts = (state[name].flatten(1) for name in self.rnns)
        return torch.cat([*parts, like.new_zeros(like.shape[0], 1)], 1)

    def forward(
        self, ids: Tensor, keys: Tensor, rnn: Tensor, start: Tensor, offset: Tensor
    ) -> tuple[Tensor, ...]:
        spec, before = self.model.spec, State()
        now, at_stride = F.pad(rnn, (0, 0, 0, 2))[:, :2].unbind(1)
        now = now.where((offset > 0) | self.is_output, at_stride)
        if sinks := self.sinks.shape[1]:
            keys = torch.cat([self.sinks.expand(ids.shape[0], -1, -1), keys], 1)
        widths = [each[0].select(-2, 0).numel() for each in self.blocks.values()]
        for (name, like), part in zip(self.blocks.items(), keys.split(widths, 2), strict=True):
            before[name] = part.unflatten(2, like[0].select(-2, 0).shape).movedim(1, -2)
        parts = now.split([*(each.numel() for each in self.rnns.values()), 1], 1)
        for (name, like), part in zip(self.rnns.items(), parts, strict=False):
            before[name] = part.unflatten(1, like.shape[1:])
        if (begin := spec.conventions.begin_id) is not None:
            ids = ids.where(offset + torch.arange(ids.shape[1]) > 0, begin)
        features, after = self.model(ids, before, self.model.options(cache=True))
        # An RNN over the outputs never reads the overlap twice.
        is_again = (start > 0) & (offset < spec.window - spec.stride)
        now = now.where(is_again & self.is_output, self._rnn(after, now))
        at_stride = now.where(offset + ids.shape[1] == spec.stride, at_stride)
        return features, is_again, self._keys(after)[:, sinks:], torch.stack([now, at_stride], 1)


class _Output(nn.Module):
    """The head and any blend, from the end of a text of `total` tokens."""

    def __init__(self, model: LanguageModel, last_only: bool) -> None:
        super().__init__()
        self.model, self.last_only = model, last_only

    def forward(self, ids: Tensor, features: Tensor, total: Tensor) -> Tensor:
        if (text := self.model.remember(None, ids, features)) is not None:
            text = text._replace(positions=text.positions + total - ids.shape[1])
        log_probs = self.model.log_probs(features[:, -1:] if self.last_only else features, text)
        return log_probs[:, 0] if self.last_only else log_probs


def graphs_and_parts(model: LanguageModel) -> tuple[list[str], dict[str, Any]]:
    """The scoring and the stepping graph, and each part's module, example and free sizes."""
    spec, ids = model.spec, synthetic_ids(model, 3, 9)
    features, state = model(ids[:1, :1], None, model.options(cache=True))
    piece, free = _Piece(model, state), dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    widths = {"keys": piece.sinks.shape[2], "rnn": piece.is_output.shape[1]}
    states = torch.zeros(3, 4, widths["keys"]), torch.zeros(3, 2, widths["rnn"])
    places = torch.tensor([0]), torch.tensor([4])
    text = (ids, features.repeat(3, 9, 1), torch.tensor([9])), (free, free, None)
    parts = {
        "Piece": (piece, (ids[:, :2].clone(), *states, *places), (free, free, free, None, None)),
        "Every": (_Output(model, last_only=False), *text),
        "Last": (_Output(model, last_only=True), *text),
    }
    names = asdict(spec.protocol) | widths | {"end": _END, "size": spec.vocabulary_size}
    names |= {"overlap": spec.window - spec.stride, "uncounted": spec.window - spec.stride + 1}
    names |= {"width": features.shape[2], "memory": -spec.architecture.memory or _END}
    names |= {"oldest": -1 - CACHE_TOKENS * (model.blend is not None), "read": _READ}
    names |= {"constants": Template(_CONSTANTS).substitute(names)}
    return [Template(each).substitute(names) for each in (_SCORING, _STEPPING)], parts
