"""Reading ahead in a pipe, so that lines can be batched without ever waiting to fill a batch."""

import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator

_AHEAD_CHARACTERS = 1 << 20
_LINE_OVERHEAD = 64


class Arrivals:
    """Takes `lines` on a thread of its own, and holds a bounded amount of them."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._waiting: deque[str] = deque()
        self._characters, self._ended = 0, False
        self._error: Exception | None = None
        self._changed = threading.Condition()
        # Python aborts if it closes standard input on exit while the thread is waiting on it.
        self._keep_open = sys.stdin
        threading.Thread(target=self._read, args=(lines,), daemon=True).start()

    def bursts(self) -> Iterator[Iterator[str]]:
        """Each burst ends where the next line has not come yet. An error follows the last one."""
        while self._wait():
            yield self._burst()
        if self._error:
            raise self._error

    def _wait(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._ended)
            return bool(self._waiting)

    def _burst(self) -> Iterator[str]:
        while self._waiting:
            with self._changed:
                line = self._waiting.popleft()
                self._characters -= len(line) + _LINE_OVERHEAD
                self._changed.notify()
            yield line

    def _read(self, lines: Iterable[str]) -> None:
        try:
            for line in lines:
                with self._changed:
                    self._changed.wait_for(lambda: self._characters < _AHEAD_CHARACTERS)
                    self._waiting.append(line)
                    self._characters += len(line) + _LINE_OVERHEAD
                    self._changed.notify()
        except Exception as error:
            self._error = error
        with self._changed:
            self._ended = True
            self._changed.notify()
