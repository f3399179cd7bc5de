"""Choosing a blend's parts, and fitting its gate, on the network's scores of held-out text."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from cas.model.blend.blend import Blend, Scored, examples_of, gather_evidence
from cas.model.blend.cache import MOST_AXES, Cache
from cas.model.blend.gate import Examples, Gate, fit_gate, folds_of
from cas.model.blend.ngrams import Ngrams

_MIN_TOKENS = 100
_MIN_GATED_TOKENS = 1000
_MOST_TOKENS = 1 << 16
_MOST_FEATURES = 1 << 26
_HIDDEN = 16
_AMPLE_TOKENS, _MOST_LENGTH = 15_000, 3
"""On more text than this, the chosen parts get a gate twice as wide, which is fitted for longer."""
_SHARPNESSES = (4.0, 8.0, 12.0, 16.0, 24.0, 32.0)
_SHARPNESS_TOKENS = 8192
_FADING = 0.3
_TOKENS_AN_AXIS = 500
"""Each gives the gate more weights, which less text would not settle."""
_BACKOFF_SCALE = 0.25
"""Kneser-Ney keeps much of its probability for unseen phrases, which the network predicts better.
Against 1, scales of 0.2 and 0.4 both gain 1% to 7% on the validation text of queries and news."""
_LINE_TOKENS = 64
_PAGE_TOKENS = 512
_MIN_GAIN = 0.002
"""Nats a token, for which it is worth carrying a part."""

Beat = Callable[[], None]


class _Fit(NamedTuple):
    total: float
    parts: tuple[str, ...]
    hidden: int
    gate: Gate
    nats: Tensor
    """[tokens], cross-fitted."""


def fitting_seconds(tokens: int, token_seconds: float) -> float:
    """About how long `fit_blend` takes, where the cache takes `token_seconds` for a token."""
    gates = 0.5 + min(tokens, 15_000) * 1.1e-4  # Measured on two slow cores, with room to spare.
    gates += (tokens > _AMPLE_TOKENS) * 0.5 * min(_MOST_LENGTH, tokens / _AMPLE_TOKENS)
    voting = 1.5 * min(tokens, _MOST_TOKENS) + 4 * min(tokens, _SHARPNESS_TOKENS)
    return gates + voting * token_seconds


def enough_to_fit(runs: Iterable[Scored]) -> list[Scored]:
    """The first of `runs`: as many as a gate can use, and as memory allows."""
    held, tokens = [], 0
    for run in runs:
        held.append(run)
        tokens += len(run.ids)
        if tokens >= _MOST_TOKENS or tokens * run.features.shape[1] >= _MOST_FEATURES:
            break
    return held


def fit_blend(
    runs: Sequence[Scored], ngrams: Ngrams | None, end_id: int, beat: Beat = lambda: None
) -> Blend | None:
    """The best blend by cross-fitted nats, or None if none clearly beats the network alone."""
    if (tokens := sum(len(run.ids) for run in runs)) < _MIN_TOKENS:
        return None
    ngrams, cache = ngrams and ngrams.rescaled(_BACKOFF_SCALE), _fit_cache(runs, beat)
    everything = ("cache",) if ngrams is None else ("ngrams", "cache")
    # The gate sees every token as it was read, and then some as if from a fresh start.
    gathered = []
    for view in (runs, _with_fresh_starts(runs[: -(-len(runs) // 2)], end_id)):
        for whole, (run, evidence) in zip(runs, gather_evidence(view, ngrams, cache), strict=False):
            # A token keeps its fold, or the gate that serves it would have been fitted on it.
            gathered.append((run, evidence, folds_of(whole.ids, whole.positions)))
            beat()

    def fit(parts: tuple[str, ...], hidden: int, length: float = 1) -> _Fit:
        pieces = (
            examples_of(run, {part: evidence[part] for part in parts})._replace(folds=folds)
            for run, evidence, folds in gathered
        )
        examples = Examples(*(torch.cat(field).cpu() for field in zip(*pieces, strict=True)))
        gate = fit_gate(examples, hidden, beat, length)
        nats = examples.nats(gate)[:tokens]
        return _Fit(float(nats.sum()), parts, hidden, gate, nats)

    total, sizes = attrgetter("total"), (0, _HIDDEN) if tokens >= _MIN_GATED_TOKENS else (0,)
    best = min((fit(everything, hidden) for hidden in sizes), key=total)
    if ngrams is not None:
        single = min((fit((part,), best.hidden) for part in everything), key=total)
        best = best if _helps(best.nats, single.nats) else single
    if tokens > _AMPLE_TOKENS:
        length = min(_MOST_LENGTH, tokens / _AMPLE_TOKENS)
        best = min(best, fit(best.parts, 2 * _HIDDEN, length), key=total)
    if not _helps(best.nats, torch.cat([run.nats for run in runs]).cpu()):
        return None
    return Blend(
        best.gate.to(runs[0].ids.device),
        ngrams if "ngrams" in best.parts else None,
        cache if "cache" in best.parts else None,
    )


def _helps(nats: Tensor, without: Tensor) -> bool:
    """By enough to matter, and by more than the standard error."""
    gains = without - nats
    return float(gains.mean()) > max(_MIN_GAIN, float(gains.std()) / len(gains) ** 0.5)


def _fit_cache(runs: Sequence[Scored], beat: Beat) -> Cache:
    """With the sharpness that best helps the network, at the best of some fixed weights."""
    tokens = sum(len(run.ids) for run in runs)
    centre = torch.stack([run.features.sum(0) for run in runs]).sum(0) / tokens
    sample = runs[: -(-_SHARPNESS_TOKENS // len(runs[0].ids))]
    shares = torch.tensor([0.02, 0.05, 0.1, 0.2, 0.4], device=centre.device)

    def one_view(sharpness: float) -> Cache:
        own = {"sharpness": centre.new_tensor([sharpness]), "fading": centre.new_tensor([_FADING])}
        return Cache(centre=centre, axes=centre[None][:0], **own)

    def nats(sharpness: float) -> float:
        totals = torch.zeros_like(shares)
        for run, evidence in gather_evidence(sample, None, one_view(sharpness)):
            network = (1 - shares).log() - run.nats[:, None]
            totals -= network.logaddexp((shares * evidence["cache"].probs).log()).sum(0)
            beat()
        return float(totals.min())

    keys = one_view(1).keys(torch.cat([run.features for run in sample]))
    axes = torch.linalg.eigh(keys.T @ keys).eigenvectors.T.flip(0)
    count = min(MOST_AXES, tokens // _TOKENS_AN_AXIS)
    return Cache.around(centre, min(_SHARPNESSES, key=nats), axes[:count].contiguous())


def _with_fresh_starts(runs: Sequence[Scored], end_id: int) -> list[Scored]:
    """The same scores with fresh starts put in: half by line, half by page. Empty if not needed.

    A stream has one fresh start, but `cas score` makes one for each text. A gate that has never
    met a nearly empty cache trusts it, and on single lines loses half of the blend's gain.
    """
    ids, positions = torch.cat([r.ids for r in runs]), torch.cat([r.positions for r in runs])
    places = torch.arange(len(ids), device=ids.device)
    by_line = (ids == end_id) | (positions % _LINE_TOKENS == 0)
    opens = (positions % _PAGE_TOKENS == 0) | (by_line & (places < len(ids) // 2))
    if opens.sum() < 2 * (positions == 0).sum():
        return []
    shortened = (places - (places * opens).cummax(0).values).split([len(run.ids) for run in runs])
    return [run._replace(positions=each) for run, each in zip(runs, shortened, strict=True)]
