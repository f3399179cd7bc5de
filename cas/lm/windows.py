"""Scoring token sequences of any length, window by window, in batches."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cas.corpus.tokens import Ids
from cas.lm.devices import is_out_of_memory
from cas.lm.model import LanguageModel
from cas.lm.rnn import State
from cas.lm.vocabulary import chunks
from cas.metrics import Protocol

Nats = NDArray[np.float32]
OnWindow = Callable[[int], None]
"""Told how many more tokens have been scored. It may raise to stop the scoring."""

BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}
_LANE_TOKENS = 4096
_LANE_MEMORIES = 16


class _Lane(NamedTuple):
    """Consecutive windows, through which RNN state and memory are carried."""

    ids: Ids
    nats: Nats
    """Where the scores go. Any targets before these are context, scored by the lane before."""


def token_nats(
    model: LanguageModel,
    sequences: Sequence[Ids],
    protocol: Protocol | None = None,
    batch_tokens: int | None = None,
    on_window: OnWindow | None = None,
) -> list[Nats]:
    """For each sequence, the nats of every token but the first, which is only context.

    The result does not depend on `batch_tokens`, or on which sequences are scored together.
    """
    protocol = protocol or model.spec.protocol
    results = [np.empty(len(ids) - 1, np.float32) for ids in sequences]
    pairs = zip(sequences, results, strict=True)
    lanes = [lane for ids, nats in pairs for lane in _lanes(ids, nats, protocol)]
    lanes.sort(key=lambda lane: -len(lane.ids))
    batch_tokens = batch_tokens or BATCH_TOKENS[model.device.type]
    model.eval()
    start = 0
    while start < len(lanes):
        span = min(len(lanes[start].ids) - 1, protocol.window) + protocol.memory // 2
        count = max(1, batch_tokens // span)
        try:
            _score_lanes(model, lanes[start : start + count], protocol, on_window)
            start += count
        except (RuntimeError, MemoryError) as error:
            if count == 1 or not is_out_of_memory(error):
                raise
            batch_tokens //= 2
    return results


def _lanes(ids: Ids, nats: Nats, protocol: Protocol) -> Iterator[_Lane]:
    """Cut a long sequence on the window grid, so that its parts can be scored side by side.

    Each part first reads enough of the one before to fill its memory.
    """
    overlap = protocol.window - protocol.stride
    length = _round_up(max(_LANE_TOKENS, _LANE_MEMORIES * protocol.memory), protocol.stride)
    lead_in = _round_up(protocol.memory, protocol.stride)
    for start in range(0, max(len(nats) - overlap, min(len(nats), 1)), length):
        stop, first_scored = start + length + overlap, start + overlap if start else 0
        yield _Lane(ids[max(0, start - lead_in) : stop + 1], nats[first_scored:stop])


def _round_up(tokens: int, stride: int) -> int:
    return -(-tokens // stride) * stride


@torch.no_grad()
def _score_lanes(
    model: LanguageModel, lanes: list[_Lane], protocol: Protocol, on_window: OnWindow | None
) -> None:
    """`lanes` come longest first, so those still going are always the first rows."""
    padded = np.zeros((len(lanes), len(lanes[0].ids)), np.int64)
    for row, lane in zip(padded, lanes, strict=True):
        row[: len(lane.ids)] = lane.ids
    ids = torch.from_numpy(padded).to(model.device)
    lengths = torch.tensor([len(lane.ids) - 1 for lane in lanes])
    real = (torch.arange(int(lengths[0])) < lengths[:, None]).to(model.device)
    nats = torch.zeros(real.shape, device=model.device)
    state: State = {}
    start = done = 0
    while going := int((lengths > done).sum()):
        stop = min(start + protocol.window, real.shape[1])
        reading = model.reading(skip=done - start, stride=protocol.stride, memory=protocol.memory)
        state = {key: value[:going] for key, value in state.items()}
        features, state = model(ids[:going, start:stop], state, reading)
        scored = real[:going, done:stop]
        targets = ids[:going, done + 1 : stop + 1][scored]
        nats[:going, done:stop][scored] = _head_nats(model, features[scored], targets)
        start, done = start + protocol.stride, stop
        if on_window:
            on_window(len(targets))
    for row, lane in zip(nats.cpu().numpy(), lanes, strict=True):
        lane.nats[:] = row[len(lane.ids) - 1 - len(lane.nats) : len(lane.ids) - 1]


def _head_nats(model: LanguageModel, features: Tensor, targets: Tensor) -> Tensor:
    head = model.softmax
    return torch.cat([head.nats(features[r], targets[r]) for r in chunks(features, head.size)])
