"""As many threads as there are cores that no other program is using.

OpenMP's threads spin while they wait for each other, at the end of every operation. If one of them
has to share a core, all wait for its turn, and training becomes many times slower.
"""

import os
import time

import psutil
import torch

from cas.machine import usable_cores

ALL_THREADS = min(torch.get_num_threads(), usable_cores())
_LOOK_SECONDS = 0.25
"""Linux counts a core's time in hundredths of a second, so a much shorter look would be rough."""


class Threads:
    """For one job, which gets at most `most`. Its own thread must call `adjust`, and often."""

    def __init__(self, most: int, is_fixed: bool) -> None:
        """The count `is_fixed` where results must repeat exactly, since it changes rounding."""
        has_affinity = hasattr(os, "sched_getaffinity")
        self._cores = os.sched_getaffinity(0) if has_affinity else range(os.cpu_count() or 1)
        self._most, self._is_fixed = most, is_fixed or most == 1
        self._since, self._before = time.monotonic(), self._seconds_taken()
        torch.set_num_threads(most)
        time.sleep(0 if self._is_fixed else _LOOK_SECONDS)
        self.adjust()

    def adjust(self) -> None:
        if self._is_fixed or time.monotonic() < self._since + _LOOK_SECONDS:
            return
        now, taken = time.monotonic(), self._seconds_taken()
        free = round(len(self._cores) - (taken - self._before) / (now - self._since))
        self._since, self._before = now, taken
        if (count := max(1, min(self._most, free))) != torch.get_num_threads():
            torch.set_num_threads(count)

    def _seconds_taken(self) -> float:
        """By other processes, on this one's cores."""
        times = (each for n, each in enumerate(psutil.cpu_times(percpu=True)) if n in self._cores)
        return sum(each.user + each.system for each in times) - time.process_time()
