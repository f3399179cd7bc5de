"""Limits on latency and size: reading them, the shapes that might meet them, and the trade-off."""

import math
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from cas.controller.search.state import best_trial
from cas.errors import InputError
from cas.records.metrics import ServingCost
from cas.records.studies import Best, Settings
from cas.records.trials import Trial
from cas_spaces.architecture import Architecture, Traits
from cas_spaces.coordinates.precision import Precision
from cas_spaces.space import Space

MOST_SHAPES = 4

_AMOUNT = re.compile(r"(\d{1,12}\.?\d{0,9}|\.\d{1,9})\s*([a-zµ]+)", re.ASCII)
_SECONDS = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0}
_BYTES = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_LATENCY_SHARE = 0.9
"""Of the limit, which a shape aims for: the next timing will differ."""
_BLEND_SHARE = 0.25
"""Of a limit on size, at most, that is kept from the network for the n-gram tables."""
_BLEND_BYTES_PER_TOKEN = 40
_RNN_WIDTH = 256

Measure = Callable[[Architecture], ServingCost]


def parse_limits(latency: str | None, size: str | None) -> ServingCost:
    return ServingCost(
        latency_seconds=None if latency is None else _amount(latency, _SECONDS, "latency", "20ms"),
        size_bytes=None if size is None else math.ceil(_amount(size, _BYTES, "size", "100MB")),
    )


def _amount(text: str, units: dict[str, float] | dict[str, int], kind: str, usual: str) -> float:
    match = _AMOUNT.fullmatch(text.strip().lower())
    if not (match and match[2] in units and float(match[1])):
        raise InputError(
            f"Cannot read {text[:40]!r} as --max-{kind}: give a number above 0 with its unit, "
            f"as {usual}."
        )
    return float(match[1]) * units[match[2]]


def format_serving(serving: ServingCost, up: bool = False) -> str:
    """As the flags take it. Rounded `up`, it is a limit that this would meet."""

    def shown(value: float) -> str:
        step = 10 ** (math.floor(math.log10(value)) - 2)
        return f"{(math.ceil if up else round)(value / step) * step:g}"

    latency, size, parts = serving.latency_seconds, serving.size_bytes, []
    if latency:
        parts.append(f"{shown(1e3 * latency)}ms")
    if size:
        parts.append(f"{shown(size / 1e6)}MB" if size >= 1e6 else f"{shown(size / 1e3)}kB")
    return " and ".join(parts)


def limited(serving: ServingCost, limits: ServingCost) -> ServingCost:
    """Only the measures that have a limit."""
    return ServingCost(
        latency_seconds=limits.latency_seconds and serving.latency_seconds,
        size_bytes=limits.size_bytes and serving.size_bytes,
    )


def network_limits(limits: ServingCost, blend_seconds: float, blended_tokens: int) -> ServingCost:
    """What a network should keep to, so that a blend of so many tokens has room beside it."""
    latency, size = limits.latency_seconds, limits.size_bytes
    return ServingCost(
        latency_seconds=latency and max(_LATENCY_SHARE * latency - blend_seconds, latency / 2),
        size_bytes=size
        and size - int(min(_BLEND_SHARE * size, _BLEND_BYTES_PER_TOKEN * blended_tokens)),
    )


def shortened(architecture: Architecture, depth: int) -> Architecture:
    """With its first blocks, which stand for any so many. RNNs keep their place, or come last."""
    if depth == architecture.depth:
        return architecture
    rnns = {min(rnn.position, depth): rnn for rnn in architecture.rnns}
    return replace(
        architecture,
        depth=depth,
        keep_blocks=tuple(range(depth)),
        frozen=frozenset(),
        rnns=tuple(replace(rnn, position=position) for position, rnn in rnns.items()),
    )


class ShapeFinder:
    """Finds the largest shapes of one base that meet the limits, measuring as few as it can."""

    def __init__(self, start: Architecture, traits: Traits, space: Space, measure: Measure) -> None:
        """`space` lists only what can be done to this base."""
        self._start, self._traits, self._space, self._measure = start, traits, space, measure
        bare = replace(start, frozen_embeddings=False, readout="shift", rnns=(), head="pretrained")
        self._bare = start if traits.earlier else space.nearest(bare, traits)
        self._depths = range(1 if space.drop_blocks else start.depth, start.depth + 1)
        self._shares = sorted(space.feed_forwards, reverse=True)

    def least(self, limits: ServingCost) -> Architecture:
        smallest = replace(shortened(self._bare, self._depths[0]), feed_forward=self._shares[-1])
        return min(self._compressions(smallest)[-3:], key=partial(self._excess, limits))

    def shapes(self, limits: ServingCost) -> list[Architecture]:
        """The likeliest first. The last is a smaller one, to show what that would cost."""
        whole = self._compressions(replace(self._start, feed_forward=self._shares[0]))
        if fitting := next((each for each in whole if self._excess(limits, each) <= 1), None):
            found = [fitting]
        else:
            found = list(self._deepest(min(whole, key=partial(self._excess, limits)), limits))
        found = found[: MOST_SHAPES - 1] or [self.least(limits)]
        half = shortened(found[0], max(self._depths[0], min(each.depth for each in found) // 2))
        distinct: dict[object, Architecture] = {}
        for each in (*found, half):
            distinct.setdefault(each.source, each)
        return list(distinct.values())

    def _excess(self, limits: ServingCost, architecture: Architecture) -> float:
        return max(self._measure(architecture).against(limits))

    def _compressions(self, architecture: Architecture) -> list[Architecture]:
        """Smaller vocabularies and precisions, which cost next to no perplexity, mildest first."""
        order: tuple[Precision, ...] = ("float32", "bfloat16", "int8")
        precisions = [each for each in order if each in self._space.precisions]
        vocabularies = sorted(self._space.vocabularies, reverse=True)
        pairs = [(vocabularies[0], precisions[0]), *product(vocabularies[-1:], precisions)]
        return [replace(architecture, vocabulary=v, precision=p) for v, p in dict.fromkeys(pairs)]

    def _deepest(self, compressed: Architecture, limits: ServingCost) -> Iterator[Architecture]:
        """Of each kind: as the start is, narrower, with an RNN in place of blocks, and bare."""
        kept = {
            key: getattr(compressed, key) for key in ("vocabulary", "precision", "feed_forward")
        }
        bare, rnns, seen = replace(self._bare, **kept), self._space.rnn, set[object]()
        kinds = [compressed, *(replace(bare, feed_forward=share) for share in self._shares[1:2])]
        if rnns.most and not self._traits.earlier:
            rnn = rnns.choices(self._traits, bare.depth)[0]
            narrow = rnn if rnns.widths else replace(rnn, width=min(rnn.width, _RNN_WIDTH))
            kinds.append(self._space.nearest(replace(bare, rnns=(narrow,)), self._traits))
        kinds += [bare, *(replace(bare, feed_forward=share) for share in self._shares[2:])]
        for kind in kinds:
            if len(seen) == MOST_SHAPES - 1 or (seen and kind.feed_forward in self._shares[2:]):
                return
            ladder = [shortened(kind, depth) for depth in self._depths]
            fitting = bisect_left(ladder, True, key=lambda each: self._excess(limits, each) > 1)
            # Each pruning of a base is used once, so an RNN must replace at least one block.
            unseen = (
                e for e in ladder[:fitting][::-1][: 1 + bool(kind.rnns)] if e.source not in seen
            )
            if deepest := next(unseen, None):
                seen.add(deepest.source)
                yield deepest


def front(trials: Sequence[Trial], settings: Settings, winner: Best | None) -> list[int]:
    """The trials that no other beats on both perplexity and what is limited, cheapest first."""
    every, groups = frozenset(trial.number for trial in trials), dict[object, list[Trial]]()
    for trial in trials:
        groups.setdefault(trial.architecture.source, []).append(trial)
    if winner:
        groups[winner.architecture.source] = [trials[winner.trial]]
    points = {
        best.number: (
            *settings.serving_of(best.architecture).against(settings.limits),
            *best.rank,
        )
        for group in groups.values()
        if (best := best_trial(group, every))
    }

    def is_beaten(own: tuple[float, ...]) -> bool:
        rivals = (other for other in points.values() if other != own)
        return any(all(a <= b for a, b in zip(other, own, strict=True)) for other in rivals)

    return sorted((n for n in points if not is_beaten(points[n])), key=points.__getitem__)
