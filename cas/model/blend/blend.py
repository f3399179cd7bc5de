"""A blend's probabilities, for given targets or for the whole vocabulary, and its file."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from cas.errors import DamagedFileError
from cas.model.blend.cache import CACHE_TOKENS, Cache, stand_in_cache
from cas.model.blend.counting import count_ngrams
from cas.model.blend.gate import Examples, Gate, folds_of
from cas.model.blend.ngrams import ORDER, Ngrams
from cas.model.blend.parts import Evidence, Text
from cas.model.tensor_files import read_tensors, write_tensors
from cas.values import check_format

FORMAT = 3
"""Format 2 gave the cache several views. Format 3 notes `private` and `backoff_scale`."""


class Scored(NamedTuple):
    """A run of the network's predictions. Runs come in order: a sequence may go on in the next."""

    places: NDArray[np.int64]
    """[rows]: where each belongs, among the targets of all the sequences."""
    ids: Tensor
    """[rows]: the token just read."""
    positions: Tensor
    """[rows]: its index in its sequence."""
    targets: Tensor
    features: Tensor
    """[rows, width], where the width is 0 if none were asked for."""
    nats: Tensor


class Blend(nn.Module):
    """Its distributions are, in order: the network's, one for each order, one for each view."""

    def __init__(self, gate: Gate, ngrams: Ngrams | None, cache: Cache | None) -> None:
        super().__init__()
        self.gate, self.ngrams, self.cache = gate, ngrams, cache

    @property
    def parts(self) -> tuple[str, ...]:
        """What is mixed with the network: "ngrams", "cache" or both."""
        return tuple(name for name in ("ngrams", "cache") if getattr(self, name) is not None)

    @property
    def private(self) -> bool:
        """Whether it holds no phrase that only one document or line of the training text has."""
        return self.ngrams is None or self.ngrams.private

    def read(self, text: Text | None, ids: Tensor, features: Tensor) -> Text:
        """`text`, or a fresh start, then `ids` [batch, tokens] with the network's `features`."""
        positions = torch.arange(ids.shape[1], device=ids.device)
        if text is not None:
            positions += text.positions[-1] + 1
        return _extended(text, ids, positions, features, self.cache)

    def log_probs(self, text: Text, network: Tensor) -> Tensor:
        """[batch, count, vocabulary] at the last positions of `text`, given the `network`'s own.

        An ONNX export traces this, so nothing here may branch on a shape or a value.
        """
        count, signals, views = network.shape[1], [], 0
        if self.ngrams is not None:
            contexts = self.ngrams.contexts(text, count)
            signals.append(self.ngrams.signals(contexts))
        if self.cache is not None:
            seen, shares = self.cache.shares(text, count)
            signals, views = [*signals, seen], len(shares)
        ids = text.ids[:, -count:]
        positions = text.positions[-count:].expand_as(ids).flatten()
        absent = _absent(positions, self.gate.outer.shape[1], views)
        folds = folds_of(ids.flatten(), positions)
        weights = self.gate.log_weights(torch.cat(signals, 1), folds, absent)
        if self.ngrams is not None:
            others = self.ngrams.distribution(contexts, weights[:, 1 : 1 + ORDER].exp())
        else:
            others = torch.zeros_like(network).flatten(0, 1)
        if self.cache is not None:
            followers = F.pad(text.ids[:, 1:], (0, 1))[:, None].expand(-1, count, -1)
            votes = (shares * weights.T[-views:, :, None].exp()).sum(0)
            others.scatter_add_(1, followers.flatten(0, 1), votes)
        return (network.flatten(0, 1) + weights[:, :1]).logaddexp(others.log_()).view_as(network)

    def nats(self, runs: Iterable[Scored]) -> Iterator[tuple[Scored, Tensor]]:
        """Each run, with the blend's nats [rows] for its targets."""
        for run, evidence in gather_evidence(runs, self.ngrams, self.cache):
            yield run, examples_of(run, evidence).nats(self.gate)


def gather_evidence(
    runs: Iterable[Scored], ngrams: Ngrams | None, cache: Cache | None
) -> Iterator[tuple[Scored, dict[str, Evidence]]]:
    text = None
    for run in runs:
        text = _extended(text, run.ids[None], run.positions, run.features[None], cache)
        evidence = {}
        if ngrams is not None:
            evidence["ngrams"] = ngrams.evidence(ngrams.contexts(text, len(run.ids)), run.targets)
        if cache is not None:
            evidence["cache"] = cache.evidence(text, run.targets[None])
        yield run, evidence


def examples_of(run: Scored, evidence: Mapping[str, Evidence]) -> Examples:
    views = evidence["cache"].probs.shape[1] if "cache" in evidence else 0
    log_probs = torch.cat(
        [-run.nats[:, None], *(each.probs.log() for each in evidence.values())], 1
    )
    return Examples(
        signals=torch.cat([each.signals for each in evidence.values()], 1),
        log_probs=log_probs,
        folds=folds_of(run.ids, run.positions),
        absent=_absent(run.positions, log_probs.shape[1], views),
    )


def _extended(
    text: Text | None, ids: Tensor, positions: Tensor, features: Tensor, cache: Cache | None
) -> Text:
    """As much of `text` as the blend can still use, and then these tokens."""
    keys = features[..., :0] if cache is None else cache.keys(features)
    if text is not None:
        old = text.part(-ORDER if cache is None else -CACHE_TOKENS)
        ids, keys = torch.cat([old.ids, ids], 1), torch.cat([old.keys, keys], 1)
        positions = torch.cat([old.positions, positions])
    return Text(ids, positions, keys)


def _absent(positions: Tensor, distributions: int, views: int) -> Tensor:
    """[rows, distributions]: at a fresh start the cache is empty, so its views get no weight."""
    is_cache = torch.arange(distributions, device=positions.device) >= distributions - views
    return (positions[:, None] == 0) & is_cache


def write_blend(path: Path, blend: Blend) -> None:
    scale = blend.ngrams.backoff_scale if blend.ngrams else 1
    note = {"format": FORMAT, "private": blend.private, "backoff_scale": scale}
    write_tensors(path, dict(blend.named_buffers()), note)


def read_blend(path: Path, device: str | torch.device = "cpu") -> Blend:
    """On the CPU the tables stay mapped from the file."""
    tensors, note = read_tensors(path)
    check_format(note.get("format") if isinstance(note, dict) else None, FORMAT, str(path))
    kinds = {"gate": Gate, "ngrams": Ngrams, "cache": Cache}
    groups: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        group, _, name = key.partition(".")
        groups.setdefault(group, {})[name] = tensor.to(device)
    if note["format"] == 1 and {"centre", "sharpness"} <= groups.get("cache", {}).keys():
        # Its one view does not fade, and it shows the gate no features.
        centre, sharpness = groups["cache"]["centre"], groups["cache"]["sharpness"].reshape(1)
        groups["cache"] |= {
            "sharpness": sharpness,
            "fading": 0 * sharpness,
            "axes": centre[None][:0],
        }
    whole = all(g in kinds and groups[g].keys() == kinds[g].__annotations__.keys() for g in groups)
    if not whole or "gate" not in groups or len(groups) < 2:
        raise DamagedFileError(f"{path} does not hold a blend. Restore it from a copy.")
    # Formats 1 and 2 kept every phrase, in a plain Kneser-Ney model.
    private, scale = note.get("private", False), note.get("backoff_scale", 1)
    return Blend(
        Gate(**groups["gate"]),
        Ngrams(groups["ngrams"], private, scale) if "ngrams" in groups else None,
        Cache(**groups["cache"]) if "cache" in groups else None,
    )


def stand_in_blend(vocabulary_size: int, width: int) -> Blend:
    """As slow as a fitted one, for a short text."""
    cache = stand_in_cache(width)
    limits = torch.zeros(2, 2 * (ORDER - 1) + 3 + len(cache.axes))
    gate = Gate.initial(limits, 32, 1 + ORDER + len(cache.sharpness), torch.Generator())
    ids = np.arange(2 * ORDER, dtype=np.int32) % vocabulary_size
    return Blend(gate, count_ngrams(ids, vocabulary_size, 0, public_text=True), cache)
