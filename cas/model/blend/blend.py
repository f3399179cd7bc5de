"""A blend's probabilities, for given targets or for the whole vocabulary, and its file."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from cas.errors import DamagedFileError
from cas.model.blend.cache import CACHE_TOKENS, Cache, stand_in_cache
from cas.model.blend.counting import count_ngrams
from cas.model.blend.gate import FOLDS, Examples, Gate, folds_of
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

    @property
    def views(self) -> int:
        return 0 if self.cache is None else self.cache.views

    @property
    def ngram_count(self) -> int:
        return 0 if self.ngrams is None else self.ngrams.count

    def fits(self, vocabulary_size: int, width: int) -> bool:
        """Whether it could belong to a network of this shape."""
        ngrams_fit = self.ngrams is None or self.ngrams.vocabulary_size == vocabulary_size
        return ngrams_fit and (self.cache is None or len(self.cache.centre) == width)

    def read(self, text: Text | None, ids: Tensor, features: Tensor) -> Text:
        """`text`, or a fresh start, then `ids` [batch, tokens] with the network's `features`."""
        positions = torch.arange(ids.shape[1], device=ids.device)
        if text is not None:
            positions += text.positions[-1] + 1
        return _extended(text, ids, positions, features, self.cache)

    def log_probs(self, text: Text, network: Tensor) -> Tensor:
        """[batch, count, vocabulary] at the last places of `text`, given the `network`'s own."""
        _, count, size = network.shape
        signals = []
        if self.ngrams is not None:
            contexts = self.ngrams.contexts(text, count)
            signals.append(self.ngrams.signals(contexts))
        if self.cache is not None:
            recalled, views = self.cache.distribution(text, count, size)
            signals.append(recalled)
        ids = text.ids[:, -count:]
        positions = text.positions[-count:].expand_as(ids).flatten()
        absent = absent_at(positions, self.gate.outer.shape[1], self.views)
        folds = folds_of(ids.flatten(), positions)
        weights = self.gate.log_weights(torch.cat(signals, 1), folds, absent)
        if self.cache is not None:
            others = views.mul_(weights.T[-self.views :, :, None].exp()).sum(0)
        if self.ngrams is not None:
            counted = self.ngrams.distribution(contexts, weights[:, 1 : 1 + ORDER].exp())
            others = counted if self.cache is None else others.add_(counted)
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
    parts, views = (
        evidence.values(),
        evidence["cache"].chances.shape[1] if "cache" in evidence else 0,
    )
    log_chances = torch.cat([-run.nats[:, None], *(part.chances.log() for part in parts)], 1)
    return Examples(
        signals=torch.cat([part.signals for part in parts], 1),
        log_chances=log_chances,
        folds=folds_of(run.ids, run.positions),
        absent=absent_at(run.positions, log_chances.shape[1], views),
    )


def _extended(
    text: Text | None, ids: Tensor, positions: Tensor, features: Tensor, cache: Cache | None
) -> Text:
    new = Text(ids, positions, features[..., :0] if cache is None else cache.keys(features))
    return new if text is None else text.last(ORDER if cache is None else CACHE_TOKENS).then(new)


def absent_at(positions: Tensor, distributions: int, views: int) -> Tensor:
    """At a fresh start the cache is empty, and so its `views` are no distributions."""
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
        groups["cache"] = _one_view(groups["cache"])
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


def _one_view(cache: dict[str, Tensor]) -> dict[str, Tensor]:
    """The cache of format 1 does not fade, and shows the gate no features."""
    centre, sharpness = cache["centre"], cache["sharpness"].reshape(1)
    return cache | {"sharpness": sharpness, "fading": 0 * sharpness, "axes": centre[None][:0]}


def stand_in_blend(vocabulary_size: int, width: int) -> Blend:
    """As slow as a fitted one, for a short text."""
    cache, hidden = stand_in_cache(width), 32
    signals, distributions = 2 * (ORDER - 1) + 3 + len(cache.axes), 1 + ORDER + cache.views
    gate = Gate(
        limits=torch.zeros(2, signals),
        inner=torch.zeros(FOLDS, hidden, signals),
        inner_bias=torch.zeros(FOLDS, hidden, 1),
        outer=torch.zeros(FOLDS, distributions, hidden),
        outer_bias=torch.zeros(FOLDS, distributions, 1),
    )
    ids = np.arange(2 * ORDER, dtype=np.int32) % vocabulary_size
    ngrams = count_ngrams(ids, vocabulary_size, 0, public_text=True)
    return Blend(gate, ngrams, cache)
