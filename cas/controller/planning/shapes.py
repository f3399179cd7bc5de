"""Finding the shapes of one base that meet the limits: those that race, and smaller ones."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import Literal, Protocol

from cas.controller.planning.widths import Prices, Widths, Worths, allocate
from cas.records.metrics import ServingCost
from cas.records.studies import Shape
from cas_spaces.architecture import Architecture, Traits
from cas_spaces.coordinates.precision import Precision
from cas_spaces.coordinates.pruning import Width
from cas_spaces.coordinates.rnn import Rnn
from cas_spaces.space import Space

MOST_CONTENDERS = 4
SMALLER_SHARES = (0.5, 0.25)
"""Of the way from the least that is possible to the largest shape's cost, for the front."""
_LEAST_RANGE = 1.4
"""From the one to the other. With less, no smaller model would save enough to be wanted."""
_MOST_OF_THE_LAST = 0.85
"""Of a smaller model's cost, for the next. Timings cannot tell closer ones apart."""
ROUND_SHARE = 0.75
"""Of the blocks' cost, that a round of pruning leaves. What is left is then valued again."""
_MOST_OVERHEAD = 0.5
"""Of the blocks' cost, for merely having their layers. At 0.53, a shape of SmolLM2-135M was 12%
worse than one at 0.4, and at 0.57 one of bert-base was 19% worse than one at 0.29."""
_RNN_WIDTH = 256
"""At most. Such an LSTM has the weights of a few hundred units of a feed-forward layer."""
_RNN_SHARE = 0.2
"""Of a limit, at most, for a new RNN. What it replaces has been pretrained, and it has not."""


class Workbench(Protocol):
    """What needs the weights, and so is done by a worker."""

    def serving(self, shape: Architecture, /) -> ServingCost: ...

    def best_blocks(self, count: int, /) -> list[int]: ...

    def value(self, shape: Architecture, /) -> Worths: ...

    def loss(self, shape: Architecture, /) -> float: ...


@dataclass(frozen=True, slots=True)
class Grain:
    """Of a base whose blocks may differ."""

    whole: Widths
    step: Width


def keeping(architecture: Architecture, blocks: Iterable[int]) -> Architecture:
    """With only these of the base's blocks. RNNs keep their place, or come last."""
    kept = tuple(sorted(blocks))
    if len(kept) == architecture.depth and not architecture.keep_blocks:
        return architecture
    rnns = {min(rnn.position, len(kept)): rnn for rnn in architecture.rnns}
    moved = tuple(replace(rnn, position=position) for position, rnn in rnns.items())
    return replace(architecture, depth=len(kept), keep_blocks=kept, frozen=frozenset(), rnns=moved)


def with_widths(whole: Architecture, widths: Widths) -> Architecture:
    kept = {number: width for number, width in enumerate(widths) if any(width)}
    return replace(keeping(whole, kept), widths=tuple(kept.values()))


def widths_by_block(shape: Architecture) -> dict[int, Width]:
    """By the numbers that its blocks have in the base."""
    return dict(zip(shape.keep_blocks or range(shape.depth), shape.widths, strict=True))


class ShapeFinder:
    """`space` lists only what can be done to this base. With a `grain`, blocks are sized apart."""

    def __init__(
        self,
        start: Architecture,
        traits: Traits,
        space: Space,
        bench: Workbench,
        grain: Grain | None,
    ) -> None:
        self._start, self._traits, self._space, self._bench = start, traits, space, bench
        bare = replace(start, frozen_embeddings=False, readout="shift", rnns=(), head="pretrained")
        self._bare = start if traits.earlier else space.nearest(bare, traits)
        self._depths = range(1 if space.drop_blocks else start.depth, start.depth + 1)
        self._shares = sorted(space.feed_forwards, reverse=True)
        self._grain, self._prices = grain, cache(self._measure_prices)

    def least(self, limits: ServingCost) -> Architecture:
        if grain := self._grain:
            thinnest = Width(*map(min, grain.whole[0], grain.step))
            return self.cheapest(with_widths(self._bare, (thinnest,)), limits)
        smallest = keeping(self._bare, range(self._depths[0]))
        return self.cheapest(replace(smallest, feed_forward=self._shares[-1]), limits)

    def cheapest(self, shape: Architecture, limits: ServingCost) -> Architecture:
        """Of its vocabularies and precisions."""
        return min(self._compressions(shape)[-3:], key=partial(self._excess, limits))

    def _unpruned(self, limits: ServingCost) -> Architecture:
        """With all its blocks: the mildest form that meets the limits, or else the cheapest."""
        plain = replace(self._bare, readout=self._start.readout)
        forms = [form for each in (self._start, plain) for form in self._compressions(each)]
        fitting = (each for each in forms if self._excess(limits, each) <= 1)
        return next(fitting, None) or self.cheapest(plain, limits)

    def _top(self, limits: ServingCost, trains_long: bool) -> Architecture:
        """To prune from. The shift readout halves the work, but learns too slowly to win a race."""
        top, latency = self._unpruned(limits), ServingCost(latency_seconds=limits.latency_seconds)
        shifted = replace(top, readout=self._bare.readout)
        is_cut_anyway = trains_long and not self._bench.serving(shifted).meets(latency)
        return shifted if is_cut_anyway else top

    def shapes(
        self,
        limits: ServingCost,
        searches: bool,
        most: int,
        smaller: bool,
        trains_long: bool = False,
        races: bool = True,
    ) -> Iterator[Shape]:
        """Up to `most` contenders, then any `smaller` ones. Unless it `races`, losses pick widths.

        Each must be written before the next is asked for, which ranks the heads and units anew.
        """
        top, seen, largest = self._top(limits, trains_long), set[object](), None
        for shape in self._contenders(top, limits, searches, races or not self._grain):
            if shape and shape.source not in seen:
                seen.add(shape.source)
                largest = largest or shape
                rnns = self._rnns_that_fit(shape, limits) if searches else ()
                yield replace(self._measured(shape, "contender"), spare_rnns=rnns)
            if len(seen) == most:
                break
        if not largest:
            yield self._measured(self.least(limits), "contender")
        elif smaller:
            kind = self.cheapest(replace(self._bare, readout=largest.readout), limits)
            cost, floor = (self._excess(limits, each) for each in (largest, self.least(limits)))
            most_cost = cost
            for share in SMALLER_SHARES if cost > _LEAST_RANGE * floor else ():
                point = self._unraced(kind, limits, min(most_cost, floor + share * (cost - floor)))
                if point and point.source not in seen:
                    seen.add(point.source)
                    most_cost = _MOST_OF_THE_LAST * self._excess(limits, point)
                    yield self._measured(point, "smaller")

    def _measured(self, shape: Architecture, role: Literal["contender", "smaller"]) -> Shape:
        return Shape(architecture=shape, serving=self._bench.serving(shape), role=role)

    def _contenders(
        self, top: Architecture, limits: ServingCost, searches: bool, races: bool
    ) -> Iterator[Architecture | None]:
        """The likeliest first."""
        pruned = self._pruned if races else self._unraced
        yield (first := pruned(top, limits))
        if first == top:
            return
        if self._grain and races:  # The control, by which the choice of widths is credited.
            yield self._whole_blocks(top, limits, 1)
        elif searches and races and self._shares[1:]:
            yield self._whole_blocks(replace(top, feed_forward=self._shares[1]), limits, 1)
        if searches and races and first and (rnn := self._affordable_rnn(first, limits)):
            yield self._pruned(replace(top, rnns=(rnn,)), limits, origin=first)
        if top.readout != self._bare.readout:  # The query stream doubles the work of a block.
            yield pruned(replace(top, readout=self._bare.readout), limits)

    def _unraced(
        self, kind: Architecture, limits: ServingCost, share: float = 1
    ) -> Architecture | None:
        """The chosen widths or whole blocks, whichever have the lower loss."""
        if (shape := self._pruned(kind, limits, share)) and shape.widths:
            whole = self._whole_blocks(kind, limits, share)
            return min(filter(None, (shape, whole)), key=self._bench.loss)
        return shape

    def _pruned(
        self,
        kind: Architecture,
        limits: ServingCost,
        share: float = 1,
        origin: Architecture | None = None,
    ) -> Architecture | None:
        """`kind`, within a `share` of the limits. Pruning goes on from any larger `origin`."""
        if self._excess(limits, kind) <= share:
            return kind
        if not (grain := self._grain):
            return self._whole_blocks(kind, limits, share)
        if origin and origin.widths:
            return self._narrowed(kind, limits, share, widths_by_block(origin))
        depths = self._first_depths(kind, limits, share)
        starts = ({n: grain.whole[n] for n in self._bench.best_blocks(each)} for each in depths)
        shapes = filter(None, (self._narrowed(kind, limits, share, kept) for kept in starts))
        return min(shapes, key=self._bench.loss, default=None)

    def _first_depths(self, kind: Architecture, limits: ServingCost, share: float) -> list[int]:
        """To narrow from. Gradients misjudge what a whole block is worth, so some go by their loss.

        At a third of the latency, bert-base was 16% better from halfway than as whole blocks, and
        SmolLM2-135M 6% better from one block more than fits.
        """
        assert self._grain
        prices, depth = self._prices(replace(kind, rnns=()), limits), len(self._grain.whole)
        whole, room = self._whole_blocks(kind, limits, share), max(0, share - prices.fixed)
        fitting = whole.depth if whole and whole.feed_forward == kind.feed_forward else 0
        deepest = min(depth, int(_MOST_OVERHEAD * room / sum(prices.layer)))
        halfway = round(depth * (room / (prices.of(self._grain.whole) - prices.fixed)) ** 0.5)
        nearest = min(depth, fitting + 1)
        depths = {nearest, max(nearest, min(halfway, deepest))}
        return sorted(depths | {depth} if deepest == depth else depths, reverse=True)

    def _narrowed(
        self, kind: Architecture, limits: ServingCost, share: float, kept: dict[int, Width]
    ) -> Architecture | None:
        """From the `kept` blocks, in rounds."""
        grain = self._grain
        assert grain
        widths = tuple(kept.get(number, Width(0, 0)) for number in range(len(grain.whole)))
        prices = self._prices(replace(kind, rnns=()), limits)
        shape = self._placed(kind, widths)
        while (over := self._excess(limits, shape) - share) > 0:
            cost = prices.of(widths)
            most = max(cost - over, prices.fixed + ROUND_SHARE * (cost - prices.fixed))
            narrower = allocate(widths, self._bench.value(shape), grain.step, prices, most)
            if narrower == widths or prices.fixed > share:
                return None
            shape = self._placed(kind, widths := narrower)
        is_narrowed = any(w != grain.whole[n] for n, w in widths_by_block(shape).items())
        return shape if is_narrowed else replace(shape, widths=())

    def _placed(self, kind: Architecture, widths: Widths) -> Architecture:
        """A new RNN takes the place of the lowest attention or feed-forward layer that has gone."""
        shape = with_widths(kind, widths)
        if self._traits.earlier or not shape.rnns:
            return shape
        gaps = (n + bool(width.heads) for n, width in enumerate(shape.widths) if not all(width))
        allowed = self._space.rnn.positions(shape.depth)
        position = next((each for each in gaps if each in allowed), shape.rnns[0].position)
        return replace(shape, rnns=(replace(shape.rnns[0], position=position),))

    def _measure_prices(self, kind: Architecture, limits: ServingCost) -> Prices:
        assert self._grain
        return Prices.measured(
            self._grain.whole,
            self._grain.step,
            lambda widths: self._excess(limits, with_widths(kind, widths)),
        )

    def _whole_blocks(
        self, kind: Architecture, limits: ServingCost, share: float
    ) -> Architecture | None:
        """As many of the most useful as fit. All are narrowed alike if not even one would."""

        def is_over(shape: Architecture) -> bool:
            return self._excess(limits, shape) > share

        for narrowed in (each for each in self._shares if each <= kind.feed_forward):
            narrow = replace(kind, feed_forward=narrowed)
            ladder = [keeping(narrow, range(depth)) for depth in self._depths]
            # The first blocks stand for any so many, unless the base has been pruned before.
            for shape in reversed(ladder[: bisect_left(ladder, True, key=is_over)]):
                if not is_over(best := keeping(narrow, self._bench.best_blocks(shape.depth))):
                    return best
        return None

    def _narrow_rnns(self, position: int) -> list[Rnn]:
        """Of each kind, unless the space lists its own widths."""
        space = self._space.rnn
        if self._traits.earlier or not space.positions(position):
            return []
        if not space.widths:
            space = replace(space, widths=(min(_RNN_WIDTH, self._traits.width),))
        return space.choices(self._traits, space.positions(position)[0])

    def _affordable_rnn(self, shape: Architecture, limits: ServingCost) -> Rnn | None:
        """The space's first, halved in width until it takes no more than its share."""
        rnns, before = self._narrow_rnns(shape.depth)[:1], self._excess(limits, shape)
        divisors = (1,) if self._space.rnn.widths else (1, 2, 4)
        for rnn in (replace(r, width=max(1, r.width // n)) for r in rnns for n in divisors):
            if self._excess(limits, replace(shape, rnns=(rnn,))) - before <= _RNN_SHARE:
                return replace(rnn, position=self._space.rnn.positions(self._traits.depth)[0])
        return None

    def _rnns_that_fit(self, shape: Architecture, limits: ServingCost) -> tuple[Rnn, ...]:
        """Each in place of any that `shape` has: those to which a move may go."""
        allowed = self._space.rnn.positions(shape.depth)
        places = [n for n in dict.fromkeys((shape.depth, shape.depth // 2)) if n in allowed]
        fitting = list[Rnn]()
        for position, rnn in product(places, self._narrow_rnns(shape.depth)[:2]):
            moved = replace(shape, rnns=(replace(rnn, position=position),))
            if self._excess(limits, moved) > 1:
                break  # The rest cost about as much.
            fitting += moved.rnns
        return tuple(fitting)

    def _excess(self, limits: ServingCost, architecture: Architecture) -> float:
        return max(self._bench.serving(architecture).against(limits))

    def _compressions(self, architecture: Architecture) -> list[Architecture]:
        """Smaller vocabularies and precisions, which cost next to no perplexity, mildest first."""
        order: tuple[Precision, ...] = ("float32", "bfloat16", "int8")
        precisions = [each for each in order if each in self._space.precisions]
        vocabularies = sorted(self._space.vocabularies, reverse=True)
        pairs = [(vocabularies[0], precisions[0]), *product(vocabularies[-1:], precisions)]
        whole = replace(architecture, feed_forward=min(architecture.feed_forward, self._shares[0]))
        return [replace(whole, vocabulary=v, precision=p) for v, p in dict.fromkeys(pairs)]
