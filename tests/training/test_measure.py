"""From the timing of a base's first blocks to the speed of all of it."""

import pytest

from cas_workers.training.measure import whole_speed


@pytest.mark.parametrize("tail_seconds", [0, 0.002, 0.006])
def test_the_time_of_rare_tokens_is_not_multiplied_by_the_depth(tail_seconds):
    block_seconds, block_work = 0.001, 7e6
    speed = whole_speed(
        3 * block_seconds + tail_seconds, tail_seconds, 3 * block_work, 12 * block_work
    )
    assert 12 * block_work / speed == pytest.approx(12 * block_seconds + tail_seconds)


def test_a_tail_that_was_timed_at_a_slow_moment_leaves_the_blocks_some_time():
    assert 4 / whole_speed(1.0, 5.0, 1, 4) > 1.5
