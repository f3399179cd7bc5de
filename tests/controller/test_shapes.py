from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cas.controller.planning.bases import CANDIDATES, TextProfile, within_limits
from cas.controller.planning.limits import format_serving, network_limits, parse_limits
from cas.controller.planning.shapes import Grain, ShapeFinder
from cas.controller.planning.widths import Prices, allocate, part_way
from cas.controller.reporting.comparing import by_seeds
from cas.errors import InputError
from cas.records.metrics import ServingCost
from cas.records.studies import Hardware, Settings
from cas_spaces.architecture import Architecture, Traits
from cas_spaces.coordinates.pruning import Width
from cas_spaces.space import Space

TRAITS = Traits(name="b", depth=12, width=512, block_parameters=3, vocabulary_size=9, max_window=64)
START = Architecture(base="b", depth=12)
GRAIN = Grain((Width(4, 64),) * 12, Width(2, 8))


class Bench:
    """A block costs 3, and the lower it is, the more it is worth."""

    def serving(self, at):
        widths = at.widths or [(4, 64 * at.feed_forward)] * at.depth
        work = sum(h / 5 + u / 40 + 0.2 * bool(h) + 0.4 * bool(u) for h, u in widths)
        work *= 1 + (at.readout == "query")
        work += len(at.rnns) + (2 if at.vocabulary == "corpus" else 8)
        bytes_each = {"float32": 4, "bfloat16": 2, "int8": 1}[at.precision]
        return ServingCost(
            latency_seconds=work * max(1, bytes_each / 2), size_bytes=int(100 * work * bytes_each)
        )

    def best_blocks(self, count):
        return list(range(count))

    def loss(self, at):
        return -sum(worth.sum() for worth in self.value(at).values()) if at.widths else 0

    def value(self, at):
        blocks = zip(at.keep_blocks or range(at.depth), at.widths, strict=True)
        return {
            (block, part): 0.8**block / np.arange(1, count + 1)
            for block, width in blocks
            for part, count in enumerate((width.heads // 2, width.units))
            if count
        }


def shapes(limits, start=START, grain=GRAIN, searches=True):
    finder = ShapeFinder(start, TRAITS, Space(), Bench(), grain)
    return list(finder.shapes(limits, searches, 4, smaller=True))


@given(st.floats(4, 100), st.none() | st.integers(400, 20_000), st.sampled_from([GRAIN, None]))
def test_every_shape_meets_the_limits_and_is_pruned_in_its_own_way(latency, size, grain):
    limits = ServingCost(latency_seconds=latency, size_bytes=size)
    found = shapes(limits, grain=grain)
    assert found[0].role == "contender"
    assert len(found) == len({each.architecture.source for each in found})
    smaller = [max(each.serving.against(limits)) for each in found if each.role == "smaller"]
    assert all(later <= 0.85 * earlier for earlier, later in pairwise(smaller))
    for shape in found:
        assert shape.serving == Bench().serving(shape.architecture) and shape.serving.meets(limits)
        for rnn in shape.spare_rnns:
            assert Bench().serving(replace(shape.architecture, rnns=(rnn,))).meets(limits)


def test_nothing_is_given_up_that_need_not_be():
    def first(seconds):
        at = shapes(ServingCost(latency_seconds=seconds))[0].architecture
        return at.has_pruned_blocks, at.vocabulary, at.precision

    assert first(88.1) == (False, "whole", "float32")
    assert first(80) == (False, "corpus", "float32")
    assert not first(40)[0] and first(30)[0]


def test_chosen_widths_race_whole_blocks_an_rnn_and_the_other_readout():
    limits = ServingCost(latency_seconds=30)
    chosen, control, rnn, shift, half, quarter = shapes(limits, replace(START, readout="query"))
    assert 28 < chosen.serving.latency_seconds <= 30
    units = [width.units for width in chosen.architecture.widths]
    assert units == sorted(units, reverse=True) and units[0] > units[-1]
    assert (control.architecture.keep_blocks, control.architecture.widths) == ((0, 1, 2, 3), ())
    assert len(rnn.architecture.rnns) == 1 and shift.architecture.readout == "shift"
    assert (half.role, quarter.role) == ("smaller", "smaller")
    assert quarter.serving.latency_seconds <= 10.4 < half.serving.latency_seconds <= 17


@pytest.mark.parametrize(("sign", "chosen"), [(1, -1), (-1, 0)])
@pytest.mark.parametrize(
    ("seconds", "depths"), [(30, [12, 11, 10]), (20, [12, 8, 6]), (8.5, [5, 3])]
)
def test_the_loss_chooses_among_depths_whose_layers_leave_room(
    monkeypatch, sign, chosen, seconds, depths
):
    valued, asked, narrowed = [], [], ShapeFinder._narrowed
    monkeypatch.setattr(Bench, "loss", lambda _, at: valued.append(at) or -sign * len(valued))
    monkeypatch.setattr(
        ShapeFinder, "_narrowed", lambda *a: asked.append(len(a[-1])) or narrowed(*a)
    )
    finder = ShapeFinder(START, TRAITS, Space(), Bench(), GRAIN)
    (shape,) = finder.shapes(ServingCost(latency_seconds=seconds), False, 1, smaller=False)
    assert asked == depths and shape.architecture == valued[chosen]


@pytest.mark.parametrize(
    ("limits", "readouts"),
    [
        (ServingCost(latency_seconds=30), {"shift"}),
        (ServingCost(latency_seconds=50), {"query", "shift"}),
        (ServingCost(size_bytes=5000), {"query", "shift"}),
    ],
)
def test_a_long_run_of_a_base_that_is_too_slow_either_way_has_the_shift_readout(limits, readouts):
    finder = ShapeFinder(replace(START, readout="query"), TRAITS, Space(), Bench(), GRAIN)
    found = finder.shapes(limits, True, 4, smaller=False, trains_long=True)
    assert {each.architecture.readout for each in found} == readouts


def test_blocks_that_lose_nothing_are_whole_blocks():
    finder = ShapeFinder(START, TRAITS, Space(), Bench(), GRAIN)
    shape = finder._narrowed(START, ServingCost(latency_seconds=99), 1, {3: GRAIN.whole[3]})
    assert (shape.keep_blocks, shape.widths) == ((3,), ())


def test_a_smaller_model_has_whole_blocks_where_they_lose_less(monkeypatch):
    monkeypatch.setattr(Bench, "loss", lambda _, at: bool(at.widths))
    smaller = [each for each in shapes(ServingCost(latency_seconds=30)) if each.role == "smaller"]
    assert len(smaller) == 2 and not any(each.architecture.widths for each in smaller)


@pytest.mark.parametrize("sign", [1, -1])
def test_with_no_time_for_a_race_the_loss_chooses_widths_or_whole_blocks(monkeypatch, sign):
    monkeypatch.setattr(Bench, "loss", lambda _, at: sign * bool(at.widths))
    finder = ShapeFinder(START, TRAITS, Space(), Bench(), GRAIN)
    (only,) = finder.shapes(ServingCost(latency_seconds=30), True, 4, smaller=False, races=False)
    assert bool(only.architecture.widths) == (sign < 0) and not only.architecture.rnns


def test_the_control_has_whole_blocks_and_no_rnn():
    found = shapes(ServingCost(latency_seconds=20.1), grain=None, searches=False)
    assert [(each.architecture.depth, each.role) for each in found] == [
        (6, "contender"), (3, "smaller"), (1, "smaller"),
    ]  # fmt: skip
    assert not any(each.architecture.widths or each.spare_rnns for each in found)


def test_near_the_least_possible_the_blend_still_has_room():
    finder = ShapeFinder(START, TRAITS, Space(), Bench(), GRAIN)
    least = Bench().serving(finder.least(limits := ServingCost(latency_seconds=5)))
    aim = network_limits(limits, least.latency_seconds, 1, 0)
    (shape,) = finder.shapes(aim, False, 1, smaller=False)
    assert least.latency_seconds < shape.serving.latency_seconds < 5 - 1


def test_a_space_bounds_what_may_be_pruned():
    space = Space(drop_blocks=False, precisions=("float32",), feed_forwards=(1.0,))
    least = ShapeFinder(START, TRAITS, space, Bench(), None).least(ServingCost(size_bytes=1))
    assert least == Architecture(base="b", depth=12, vocabulary="corpus")


def test_prices_are_recovered_from_five_measurements():
    true = Prices(2, (0.2, 0.4), (0.2, 0.025))
    found = Prices.measured(GRAIN.whole, GRAIN.step, true.of)
    assert np.hstack(found) == pytest.approx(np.hstack(true))


def test_a_layer_that_is_worth_less_than_its_overhead_goes_whole():
    whole, prices = (Width(2, 16),) * 2, Prices(0, (0, 10), (1, 0.1))
    worths = {
        (0, 0): np.ones(1),
        (1, 0): np.full(1, 9.0),
        (0, 1): np.ones(16),
        (1, 1): np.full(16, 2.0),
    }
    assert allocate(whole, worths, GRAIN.step, prices, 20) == ((2, 0), (2, 16))
    assert allocate(whole, worths, GRAIN.step, prices, 0) == ((2, 0), (0, 0))


@given(st.floats(0, 1), st.integers(0, 2), st.integers(0, 64))
def test_the_way_to_given_widths_stays_between_the_two(share, groups, units):
    (width,) = part_way(GRAIN.whole[:1], [Width(2 * groups, units)], GRAIN.step, share)
    assert 2 * groups <= width.heads <= 4 and units <= width.units <= 64 and width.heads % 2 == 0


@pytest.mark.parametrize(
    ("milliseconds", "cased", "chosen"),
    [
        (0.5, False, ["tiny"]),
        (1.5, False, ["distilgpt2", "tiny"]),
        (1.5, True, ["distilgpt2"]),
        (10, False, ["distilgpt2", "tiny"]),
        (10, True, ["distilgpt2"]),
        (35, False, ["distilgpt2"]),
        (60, False, ["135M", "distilgpt2"]),
        (90, True, ["135M"]),
    ],
)
def test_a_larger_base_is_pruned_only_where_none_has_the_size(milliseconds, cased, chosen):
    costs = dict(zip(CANDIDATES, (1, 30, 80), strict=False))
    text, limits = TextProfile(english=True, cased=cased), parse_limits(f"{milliseconds}ms", None)
    found = within_limits([*costs], text, limits, lambda each: costs[each] / milliseconds)
    assert [each.name.rpartition("-")[2] for each in found] == chosen


@given(st.floats(1e-4, 99), st.integers(10**4, 10**11))
def test_the_least_that_is_shown_can_be_given_back(latency, size):
    serving = ServingCost(latency_seconds=latency, size_bytes=size)
    limits = parse_limits(*format_serving(serving, up=True).split(" and "))
    assert all(0.98 < share < 1 + 1e-9 for share in serving.against(limits))


@pytest.mark.parametrize("text", ["20", "0ms", "-5ms", "20MB", "fast", "", "1e999s"])
def test_a_limit_without_a_fitting_unit_is_refused(text):
    with pytest.raises(InputError, match=r"--max-latency.*20ms"):
        parse_limits(text, None)


def test_seeds_are_grouped_though_they_found_unequal_numbers_of_shapes():
    def study(seed, bases):
        asked = {"data": None, "corpus": "c", "strategy": "start", "space": Space(), "steps": None}
        settings = Settings(bases=bases, seed=seed, hardware=Hardware(), **asked)
        return SimpleNamespace(settings=settings, budget_kind="wall", total_seconds=60)

    one, other, apart = study(0, ("b",) * 3), study(1, ("b",) * 4), study(2, ("a",) * 3)
    assert by_seeds([one, other, apart]) == [[one, other], [apart]]
