"""How much may be spent, and the meter that counts it."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from cas import clock
from cas.errors import InputError
from cas.records.plans import Budget

_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_BUDGET = re.compile(r"(\d{1,12}(?:\.\d{0,12})?|\.\d{1,12}) ?(gpu[- ]?)?([a-z]+)", re.ASCII)
_MAX_SECONDS = 3650 * 86400


def parse_budget(text: str) -> Budget:
    match = _BUDGET.fullmatch(text.strip().lower())
    if not match or match[3] not in _SECONDS:
        raise InputError(
            f"Cannot read the budget {text[:40]!r}. Give wall time as 45s, 10min, 2h or 1d, "
            "or device time as 3gpu-hours or 0.5gpu-days."
        )
    seconds = float(match[1]) * _SECONDS[match[3]]
    if not 0 < seconds <= _MAX_SECONDS:
        raise InputError(f"The budget {text!r} must be above zero and at most ten years.")
    return Budget(seconds, "device" if match[2] else "wall")


def format_seconds(seconds: float) -> str:
    """A duration that `parse_budget` reads."""
    if seconds < 120:
        return f"{seconds:.0f}s" if seconds >= 9.5 else f"{seconds:.1f}s"
    value, unit = (seconds / 60, "min") if seconds < 7200 else (seconds / 3600, "h")
    return f"{value:.1f}".removesuffix(".0") + unit


def format_budget(budget: Budget) -> str:
    """The inverse of `parse_budget`."""
    if budget.kind == "wall":
        return format_seconds(budget.seconds)
    return f"{budget.seconds / 3600:.4f}".rstrip("0").rstrip(".") + "gpu-hours"


class TimeLeft(NamedTuple):
    """Wall time. Under a device budget, it is less the more workers run."""

    alone_seconds: float
    together_seconds: float
    workers: int = 1

    def less(self, seconds: float) -> "TimeLeft":
        """After one worker has had so much. A moment is always left."""
        alone = max(1e-3, self.alone_seconds - seconds)
        together = alone * self.together_seconds / self.alone_seconds
        return TimeLeft(alone, together, self.workers)


class Meter:
    """Counts from `already_seconds` upwards, faster when more devices are held."""

    def __init__(
        self, budget: Budget, already_seconds: float = 0, now: Callable[[], float] = clock.now
    ) -> None:
        self.budget, self._now = budget, now
        self._spent, self._since, self._devices = already_seconds, now(), 1
        self._lock, self._group = threading.RLock(), 1
        self.reserved_seconds = 0.0
        """Kept back for what follows the last job, such as an export."""

    def _rate(self, devices: int) -> int:
        return devices * self._group if self.budget.kind == "device" else min(devices, 1)

    @property
    def spent_seconds(self) -> float:
        with self._lock:
            return self._spent + (self._now() - self._since) * self._rate(self._devices)

    def wall_seconds_left(self, devices: int = 1) -> float:
        """If `devices` were held from now on."""
        left = self.budget.seconds - self.reserved_seconds - self.spent_seconds
        return left / max(1, self._rate(devices))

    def hold(self, devices: int, group: int | None = None) -> None:
        """From now on, each counts as a `group` of so many, which stay held through every job."""
        with self._lock:
            self._spent, self._since, self._devices = self.spent_seconds, self._now(), devices
            self._group = group or self._group

    @contextmanager
    def paused(self) -> Iterator[None]:
        devices = self._devices
        self.hold(0)
        try:
            yield
        finally:
            self.hold(devices)
