"""Scoring token sequences of any length, window by window, in batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cas.data.tokens import Ids
from cas.model.backbones.interface import State, distinct
from cas.model.blend.blend import Blend, Scored
from cas.model.devices import is_out_of_memory
from cas.model.model import LanguageModel
from cas.records.metrics import Protocol

Nats = NDArray[np.float32]
OnWindow = Callable[[int], None]
"""Told how many more tokens have been scored. It may raise to stop the scoring."""

BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}
_CHUNK_TOKENS = 4096
_CHUNK_MEMORIES = 16
_RUN_TOKENS = {"cpu": 4096, "cuda": 32768}
_MOST_PADDING = 1 / 16
"""Of a full batch. With distilgpt2 on a CPU, so much costs as much as starting another batch."""
_FAMILY_TOKENS = 4
"""Sequences that open with the same so many tokens, the end mark included, share a batch."""
_WORTH_SHARING = 0.85
"""Distinct prefixes as a share of a padded batch, below which picking them out saves time."""


class Chunk(NamedTuple):
    """Consecutive windows, through which RNN state and memory are carried."""

    ids: Ids
    scored: range
    """Its last targets, by index in their sequence's. The chunk before scores any earlier ones."""
    offset: int
    """How many targets the sequences before its own have."""


def token_nats(
    model: LanguageModel, sequences: Sequence[Ids], protocol: Protocol | None = None
) -> list[Nats]:
    """For each sequence, the nats of every token but the first, which is only context.

    A prefix that several sequences have in common is computed once. The result does not depend
    on `BATCH_TOKENS`, or on which sequences are scored together.
    """
    bounds = np.cumsum([0, *(len(ids) - 1 for ids in sequences)])
    runs = network_runs(model, sequences, protocol, features=model.blend is not None)
    return np.split(collect_nats(runs, model.blend, bounds[-1]), bounds[1:])[:-1]


def collect_nats(runs: Iterable[Scored], blend: Blend | None, targets: int) -> Nats:
    """The nats of all `targets`, each in its place: the blend's, or without one the network's."""
    result = np.empty(targets, np.float32)
    for run, nats in ((run, run.nats) for run in runs) if blend is None else blend.nats(runs):
        result[run.places] = nats.cpu().numpy()
    return result


def network_runs(
    model: LanguageModel,
    sequences: Sequence[Ids],
    protocol: Protocol | None = None,
    on_window: OnWindow | None = None,
    *,
    features: bool,
) -> Iterator[Scored]:
    """The network's own scores, in an order that suits it, and with its `features` if asked."""
    protocol = protocol or model.spec.protocol
    # Sequences that begin alike go side by side, and such families from the longest down.
    families: dict[bytes, list[list[Chunk]]] = {}
    for own in sorted(split_into_chunks(sequences, protocol), key=lambda each: -len(each[0].ids)):
        families.setdefault(own[0].ids[:_FAMILY_TOKENS].tobytes(), []).append(own)
    ordered = (sorted(each, key=lambda own: own[0].ids.tobytes()) for each in families.values())
    chunks = [chunk for family in ordered for own in family for chunk in own]
    spans = np.array([min(len(chunk.ids) - 1, protocol.window) for chunk in chunks])
    batch_tokens = BATCH_TOKENS[model.device.type]
    if model.training:  # To tell every module anew takes as long as a short text does.
        model.eval()
    start = 0
    while start < len(chunks):
        ahead = spans[start : start + batch_tokens]
        slots = np.maximum.accumulate(ahead) * (rows := np.arange(1, len(ahead) + 1))
        fits = slots + protocol.memory // 2 * rows <= batch_tokens
        count = max(1, int((fits & (slots - ahead.cumsum() <= _MOST_PADDING * batch_tokens)).sum()))
        batch = chunks[start : start + count]
        try:
            with model.sparing_autograd():
                runs = _score_chunks(model, batch, protocol, on_window, features)
        except (RuntimeError, MemoryError) as error:
            if count == 1 or not is_out_of_memory(error):
                raise
            batch_tokens //= 2
            continue
        yield from runs
        start += count


def _prefixes(padded: NDArray[np.int64], lengths: NDArray[np.int64]) -> Tensor | None:
    """A number for each position, the same where the ids up to it are, and 0 for all padding.

    None if there is too little to gain.
    """
    columns = np.arange(padded.shape[1])
    is_real = columns <= lengths[:, None]
    padded = np.where(is_real, padded, -1)
    order = np.array(sorted(range(len(padded)), key=lambda row: padded[row].tobytes()))
    is_new = np.logical_or.accumulate(np.diff(padded[order], axis=0, prepend=-2) != 0, 1)
    if (is_new & is_real[order]).mean() > _WORTH_SHARING:
        return None
    owners = np.maximum.accumulate(is_new * np.arange(len(order))[:, None])[order.argsort()]
    return torch.from_numpy((owners * len(columns) + columns + 1) * is_real)


def split_into_chunks(sequences: Iterable[Ids], protocol: Protocol) -> Iterator[list[Chunk]]:
    """Split each long sequence on the window grid, so that its parts can be scored side by side.

    Each part first reads enough of the one before to fill its memory.
    """
    overlap = protocol.window - protocol.stride
    least = max(_CHUNK_TOKENS, _CHUNK_MEMORIES * protocol.memory)
    length, lead_in = (tokens + -tokens % protocol.stride for tokens in (least, protocol.memory))
    offset = 0
    for ids in (ids for ids in sequences if len(ids) > 1):
        targets, chunks = len(ids) - 1, []
        for start in range(0, max(targets - overlap, 1), length):
            scored = range(start + overlap if start else 0, min(start + length + overlap, targets))
            chunks.append(Chunk(ids[max(0, start - lead_in) : scored.stop + 1], scored, offset))
        yield chunks
        offset += targets


def read_windows(
    model: LanguageModel,
    ids: Tensor,
    lengths: Tensor,
    protocol: Protocol,
    prefixes: Tensor | None = None,
) -> Iterator[tuple[slice, Tensor]]:
    """For each window, the inputs that no earlier one has read, and their features.

    `ids` are padded rows from the longest down, and `lengths` counts each one's inputs. Features
    are [rows that have not ended, inputs, width]. No gradient flows between windows.
    """
    state: State = {}
    start = done = 0
    while going := int((lengths > done).sum()):
        stop = min(start + protocol.window, int(lengths[0]))
        options = model.options(skip=done - start, stride=protocol.stride, memory=protocol.memory)
        if prefixes is not None:
            options = replace(options, prefixes=prefixes[:going, start:stop])
        state = {key: value[:going].detach() for key, value in state.items()}
        features, state = model(ids[:going, start:stop], state, options)
        yield slice(done, stop), features
        start, done = start + protocol.stride, stop


@torch.no_grad()
def _score_chunks(
    model: LanguageModel,
    chunks: list[Chunk],
    protocol: Protocol,
    on_window: OnWindow | None,
    keep_features: bool,
) -> Iterator[Scored]:
    order = sorted(range(len(chunks)), key=lambda index: -len(chunks[index].ids))
    padded = np.zeros((len(chunks), len(chunks[order[0]].ids)), np.int64)
    for row, index in zip(padded, order, strict=True):
        row[: len(chunks[index].ids)] = chunks[index].ids
    ids = torch.from_numpy(padded).to(model.device)
    lengths = torch.tensor([len(chunks[index].ids) - 1 for index in order])
    real = (torch.arange(int(lengths[0])) < lengths[:, None]).to(model.device)
    nats = torch.zeros(real.shape, device=model.device)
    if (prefixes := _prefixes(padded, lengths.numpy())) is not None:
        prefixes = prefixes.to(model.device)
    read, kept = None if prefixes is None else prefixes[:, :-1] * real, None
    for new, features in read_windows(model, ids, lengths, protocol, read):
        part = slice(len(features)), new
        scored = real[part]
        rows, targets = features[scored], ids[:, 1:][part][scored]
        if prefixes is None:
            nats[part][scored] = model.softmax.nats(rows, targets)
        else:  # Positions with the same number after them have the same features and target.
            firsts, owners = distinct(prefixes[:, 1:][part][scored])
            nats[part][scored] = model.softmax.nats(rows[firsts], targets[firsts])[owners]
        if kept is None:
            kept = features.new_empty(*real.shape, features.shape[-1] if keep_features else 0)
        kept[part] = features[..., : kept.shape[-1]]
        if on_window:
            on_window(len(targets))
    assert kept is not None
    return as_runs(chunks, np.argsort(order).tolist(), ids, kept, nats)


def as_runs(
    chunks: list[Chunk], rows: Sequence[int], ids: Tensor, features: Tensor, nats: Tensor
) -> Iterator[Scored]:
    """The scored tokens of `chunks`, which are in these `rows` of tensors [chunks, time, ...]."""
    counts = np.array([len(chunk.scored) for chunk in chunks])
    owners = np.repeat(np.arange(len(chunks)), counts)
    from_end = np.arange(len(owners)) - counts.cumsum()[owners]
    positions = from_end + np.array([chunk.scored.stop for chunk in chunks])[owners]
    columns = from_end + np.array([len(chunk.ids) - 1 for chunk in chunks])[owners]
    places = positions + np.array([chunk.offset for chunk in chunks])[owners]
    indices = torch.from_numpy(np.stack([np.take(rows, owners), columns, positions])).to(ids.device)
    size = _RUN_TOKENS[ids.device.type]
    for start in range(0, len(places), size):
        row, column, position = indices[:, start : start + size]
        yield Scored(
            places=places[start : start + size],
            ids=ids[row, column],
            positions=position,
            targets=ids[row, column + 1],
            features=features[row, column],
            nats=nats[row, column],
        )
