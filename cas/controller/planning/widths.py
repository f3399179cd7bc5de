"""Sharing a limit among the blocks' heads and units: what each costs, and which are worth that."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from cas_spaces.coordinates.pruning import Width

Widths = tuple[Width, ...]
"""One for each block of the base. A block of 0/0 is dropped."""
Worths = Mapping[tuple[int, int], NDArray[np.float64]]
"""By block and part (0 for attention, 1 for the feed-forward layer): what the loss would rise by
without each group of heads or each unit, in descending order."""


class Prices(NamedTuple):
    """A shape's cost is taken to be linear. Each pair is for attention, then feed-forward."""

    fixed: float
    layer: tuple[float, float]
    """For having the layer at all, which in a deep, thin model is much of the latency."""
    each: tuple[float, float]
    """For a head, and for a unit."""

    @classmethod
    def measured(cls, whole: Widths, least: Width, cost: Callable[[Widths], float]) -> Self:
        """From five shapes, each with one kind of part fewer than the last."""
        thin = tuple(Width(min(w.heads, least.heads), min(w.units, least.units)) for w in whole)
        shapes = [
            whole,
            tuple(Width(own.heads, few.units) for own, few in zip(whole, thin, strict=True)),
            thin,
            tuple(Width(few.heads, 0) for few in thin),
            (Width(least.heads, 0), *[Width(0, 0)] * (len(whole) - 1)),
        ]
        found = np.linalg.lstsq([*map(_amounts, shapes)], [*map(cost, shapes)])[0]
        fixed, *rest = np.maximum(found, 1e-9 * found.max())  # Timings are noisy.
        return cls(fixed, (rest[0], rest[1]), (rest[2], rest[3]))

    def of(self, widths: Widths) -> float:
        return float(np.dot(_amounts(widths), [self.fixed, *self.layer, *self.each]))


def _amounts(widths: Widths) -> list[int]:
    return [1, *np.count_nonzero(widths, axis=0), *np.sum(widths, axis=0)]


def allocate(widths: Widths, worths: Worths, step: Width, prices: Prices, most: float) -> Widths:
    """Narrow `widths` until they cost at most `most`, or can be no narrower.

    Each time, the cut that loses least for what it saves is made: a `step` off one layer, or the
    whole layer. The first block keeps one step of heads.
    """
    now, cost = [list(width) for width in widths], prices.of(widths)

    def best_cut(block: int, part: int) -> tuple[float, int, float]:
        """Its loss for each unit of cost, the count that it leaves, and what it saves."""
        count, span = now[block][part], 1 if part else step.heads
        floor = step.heads if (block, part) == min(worths) else 0
        cuts = [(np.inf, count, 0.0)]
        for left in {floor, (count - 1) // step[part] * step[part]}:
            if floor <= left < count:
                saved = (count - left) * prices.each[part] + (not left) * prices.layer[part]
                loss = worths[block, part][left // span : count // span].sum()
                cuts.append((loss / saved, left, saved))
        return min(cuts)

    cuts = {key: best_cut(*key) for key in worths}
    while cost > most and cuts[key := min(cuts, key=cuts.__getitem__)][2]:
        _, now[key[0]][key[1]], saved = cuts[key]
        cost, cuts[key] = cost - saved, best_cut(*key)
    return tuple(Width(*width) for width in now)


def part_way(whole: Widths, narrow: Sequence[Width], step: Width, share: float) -> Widths:
    """So large a `share` of the way to `narrow`, in whole steps."""
    ends, steps = np.array(narrow), np.array(step)
    spare = (1 - share) * (np.array(whole) - ends) // steps * steps
    return tuple(Width(*map(int, width)) for width in ends + spare)
