"""Running the models' work so that a long request never holds up a short one.

Requests are sorted by size into lanes, each with a thread and a bounded queue. Before each of a
model's blocks, a lane gives way while a shorter one has work.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from cas.errors import BusyError

LANES = ((1000, 256), (30_000, 32), (float("inf"), 4))
"""The largest size that each takes, in characters, and how many requests may wait in it."""
_MOST_PAUSE_SECONDS = 1.0
"""At a time, so that a stream of short requests slows a long one, but cannot starve it."""
_running = threading.local()


@dataclass(slots=True, eq=False)
class Task:
    work: Callable[[Sequence[Any]], Sequence[Any]]
    """From some tasks' inputs to their results."""
    given: Any
    size: int
    batch: object = None
    """Tasks that have the same one may be done in one call."""
    batch_size: int = 4000
    """The most that the sizes in that call may add up to."""
    result: "Future[Any]" = field(default_factory=Future)


def give_way(*_: object) -> None:
    """A hook for a model's blocks. Outside a lane it does nothing."""
    if pause := getattr(_running, "pause", None):
        pause()


class Lanes:
    def __init__(self) -> None:
        self._waiting = [deque[Task]() for _ in LANES]
        self._working: list[list[Task]] = [[] for _ in LANES]
        self._changed = threading.Condition()
        for lane in range(len(LANES)):
            threading.Thread(target=self._serve, args=(lane,), daemon=True).start()

    async def run(self, task: Task, is_abandoned: Callable[[], Awaitable[bool]]) -> Any:
        """A task whose client has gone is dropped, even half way."""
        self._submit(task)
        result = asyncio.wrap_future(task.result)
        try:
            while not (await asyncio.wait([result], timeout=0.5))[0]:
                if await is_abandoned():
                    raise BusyError("The client has gone.")
            return result.result()
        finally:
            task.result.cancel()

    def _submit(self, task: Task) -> None:
        lane = next(index for index, (most, _) in enumerate(LANES) if task.size <= most)
        with self._changed:
            if sum(not each.result.done() for each in self._waiting[lane]) >= LANES[lane][1]:
                raise BusyError("Too many requests of this size are waiting. Try again shortly.")
            self._waiting[lane].append(task)
            self._changed.notify_all()

    def _serve(self, lane: int) -> None:
        _running.pause = lambda: self._pause(lane)
        while True:
            with self._changed:
                self._working[lane] = []
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._waiting[lane])
                self._working[lane] = _take(self._waiting[lane])
            _do([each for each in self._working[lane] if not each.result.done()])

    def _pause(self, lane: int) -> None:
        if all(each.result.cancelled() for each in self._working[lane]):
            raise CancelledError
        with self._changed:
            self._changed.wait_for(
                lambda: not any(self._waiting[:lane] + self._working[:lane]), _MOST_PAUSE_SECONDS
            )


def _take(waiting: deque[Task]) -> list[Task]:
    taken = [first := waiting.popleft()]
    size = first.size
    for other in [each for each in waiting if each.batch == first.batch is not None]:
        if (size := size + other.size) > first.batch_size:
            break
        waiting.remove(other)
        taken.append(other)
    return taken


def _do(tasks: list[Task]) -> None:
    """If a batch fails, each is tried alone, so that only the one at fault is refused."""
    outcomes: list[tuple[Callable[[Any], None], Any]] = []
    try:
        results = tasks[0].work([each.given for each in tasks]) if tasks else []
        outcomes = [(t.result.set_result, r) for t, r in zip(tasks, results, strict=True)]
    except Exception as error:
        if len(tasks) == 1:
            outcomes = [(tasks[0].result.set_exception, error)]
        else:
            for task in tasks:
                _do([task])
    for deliver, outcome in outcomes:
        with suppress(InvalidStateError):  # Its client has gone.
            deliver(outcome)
