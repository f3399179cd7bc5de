from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cas.controller.budget import Meter, format_seconds, parse_budget
from cas.errors import InputError
from cas.records.plans import Budget
from cas_workers.executors.link import Pool


@pytest.mark.parametrize(
    ("text", "budget"),
    [
        ("45s", Budget(45)),
        ("10min", Budget(600)),
        (" 2 H ", Budget(7200)),
        ("1d", Budget(86400)),
        ("0.5gpu-days", Budget(43200, "device")),
        ("3gpu-hours", Budget(10800, "device")),
        ("1 GPU-day", Budget(86400, "device")),
    ],
)
def test_budgets_are_read(text, budget):
    assert parse_budget(text) == budget


@pytest.mark.parametrize("text", ["", "10", "-1h", "0s", "nanh", "1e9s", "5parsecs", "99999d"])
def test_a_bad_budget_is_refused(text):
    with pytest.raises(InputError, match="budget"):
        parse_budget(text)


@given(st.text("0123456789.smhd gpu-²٣", max_size=20))
def test_any_text_gives_a_budget_or_a_clear_error(text):
    with suppress(InputError):
        assert parse_budget(text).seconds > 0


@given(st.floats(1, 1e7))
def test_a_printed_duration_can_be_typed_back(seconds):
    assert parse_budget(format_seconds(seconds)).seconds == pytest.approx(seconds, rel=0.06)


@pytest.mark.parametrize(("kind", "spent", "left"), [("wall", 35, 965), ("device", 65, 935 / 4)])
def test_device_time_sums_over_devices_and_downloads_are_free(kind, spent, left):
    clock = [0]
    meter = Meter(Budget(1000, kind), already_seconds=5, now=lambda: clock[0])
    meter.hold(4)
    clock[0] += 10
    with meter.paused():
        clock[0] += 500
    meter.hold(1)
    clock[0] += 20
    assert (meter.spent_seconds, meter.wall_seconds_left(4)) == (spent, left)


@pytest.mark.parametrize(("kind", "seconds"), [("wall", 640), ("device", 80)])
def test_time_set_aside_for_one_device_is_charged_once(kind, seconds):
    left = Pool(workers=8, gpus=True).time_left(Meter(Budget(800, kind), now=lambda: 0))
    assert left.less(160).together_seconds == seconds
