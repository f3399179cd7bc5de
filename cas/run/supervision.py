"""What goes on beside a study: storing the spending, keeping the lock, and listening for a stop."""

import _thread
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

import sqlalchemy as sa

from cas.controller.budget import Meter
from cas.records.studies import Study
from cas.store.locks import Held
from cas.store.studies import Studies

_BEAT_SECONDS = 1.0
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StoppedError(BaseException):
    """Not an `Exception`, which libraries would catch."""


class Supervisor:
    def __init__(self, studies: Studies, study: Study, held: Held, meter: Meter) -> None:
        self._studies, self._study, self._held, self._meter = studies, study, held, meter
        self.stops = 0
        """How often Ctrl-C, SIGTERM or `cas stop` has asked for one."""
        self.lost_lock = False
        self.charging = False
        """A start that is refused spends nothing."""
        self._done, self._interruptible = threading.Event(), False
        self._thread = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
        self._previous = {number: signal.signal(number, self._on_signal) for number in numbers}
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """For work that has nothing to save, and may be long: a stop raises `StoppedError`."""
        self._interruptible = True
        try:
            if self.stops:
                raise StoppedError
            yield
        finally:
            self._interruptible = False

    def _on_signal(self, *_: object) -> None:
        self.stops += 1
        if self._interruptible:
            self._interruptible = False
            raise StoppedError

    def _beat(self) -> None:
        while not self.lost_lock and not self._done.wait(_BEAT_SECONDS):
            # The database may be restarting: the trial log decides how long to wait for it.
            with suppress(sa.exc.SQLAlchemyError):
                self.lost_lock = not self._held.renew()
                spent = self._meter.spent_seconds if self.charging else self._study.spent_seconds
                if not self.lost_lock and self._studies.beat(self._study, spent) and not self.stops:
                    if self._previous:
                        _thread.interrupt_main(signal.SIGTERM)
                    else:
                        self.stops += 1
