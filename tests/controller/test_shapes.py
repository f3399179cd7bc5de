import pytest
from hypothesis import given
from hypothesis import strategies as st

from cas.controller.planning.limits import ShapeFinder, format_serving, parse_limits
from cas.errors import InputError
from cas.records.metrics import ServingCost
from cas_spaces.architecture import Architecture, Traits
from cas_spaces.space import Space

TRAITS = Traits(name="b", depth=12, width=512, block_parameters=3, vocabulary_size=9, max_window=64)
START = Architecture(base="b", depth=12)


def weigh(at):
    work = (
        at.depth * (1 + 2 * at.feed_forward)
        + len(at.rnns)
        + (2 if at.vocabulary == "corpus" else 8)
    )
    bytes_each = {"float32": 4, "bfloat16": 2, "int8": 1}[at.precision]
    return ServingCost(
        latency_seconds=work * max(1, bytes_each / 2), size_bytes=int(100 * work * bytes_each)
    )


@given(st.floats(3.5, 100), st.none() | st.integers(350, 20_000))
def test_every_shape_meets_the_limits_and_is_cut_in_its_own_way(latency, size):
    limits = ServingCost(latency_seconds=latency, size_bytes=size)
    shapes = ShapeFinder(START, TRAITS, Space(), weigh).shapes(limits)
    assert 1 <= len(shapes) == len({each.source for each in shapes}) <= 4
    assert all(weigh(each).meets(limits) for each in shapes)


def test_nothing_is_given_up_that_need_not_be():
    def first(seconds):
        at = ShapeFinder(START, TRAITS, Space(), weigh).shapes(
            ServingCost(latency_seconds=seconds)
        )[0]
        return at.depth, at.vocabulary, at.precision

    assert first(88) == (12, "whole", "float32")
    assert first(80) == (12, "corpus", "float32")
    assert first(40)[0] == 12 and first(20)[0] == 6


def test_under_a_tight_limit_depth_races_width_and_an_rnn():
    shapes = ShapeFinder(START, TRAITS, Space(), weigh).shapes(ServingCost(latency_seconds=20))
    found = [(each.depth, each.feed_forward, len(each.rnns)) for each in shapes]
    assert found == [(6, 1, 0), (9, 0.5, 0), (5, 1, 1), (2, 1, 0)]


def test_a_space_bounds_what_may_be_cut():
    space = Space(drop_blocks=False, precisions=("float32",), feed_forwards=(1.0,))
    least = ShapeFinder(START, TRAITS, space, weigh).least(ServingCost(size_bytes=1))
    assert least == Architecture(base="b", depth=12, vocabulary="corpus")


@given(st.floats(1e-4, 99), st.integers(10**4, 10**11))
def test_the_least_that_is_shown_can_be_given_back(latency, size):
    serving = ServingCost(latency_seconds=latency, size_bytes=size)
    limits = parse_limits(*format_serving(serving, up=True).split(" and "))
    assert all(0.98 < share < 1 + 1e-9 for share in serving.against(limits))


@pytest.mark.parametrize("text", ["20", "0ms", "-5ms", "20MB", "fast", "", "1e999s"])
def test_a_limit_without_a_fitting_unit_is_refused(text):
    with pytest.raises(InputError, match=r"--max-latency.*20ms"):
        parse_limits(text, None)
