"""Studies whose jobs run in a thread of the driver, where a child process would only cost time.

python -m tests.without_ray search ...
"""

import os
import threading
from contextlib import contextmanager
from unittest.mock import patch

from cas.cli.main import main
from cas.run import study
from cas.run.driver import Driver
from cas_workers.executors import local
from cas_workers.executors.interface import Executor
from cas_workers.executors.link import Link

PROGRAM = ("-m", __name__)


class InThread(Executor):
    """The local executor, less its process. So a test can patch what a job calls."""

    def _spawn(self):
        (orders, our_orders), (our_answers, answers) = os.pipe(), os.pipe()
        self._pipes = os.fdopen(orders, "rb"), os.fdopen(answers, "wb")
        threading.Thread(target=self._serve, daemon=True).start()
        return os.fdopen(our_orders, "wb"), os.fdopen(our_answers, "rb")

    def _serve(self):
        link = Link(*self._pipes, on_close=lambda _: None)
        try:
            local.serve(link)
        except Exception as error:
            link.send(error)

    def become(self, kind):
        pass

    def _descendants(self):
        return set()

    def _end(self):
        if not self._orders.closed:
            self.stop_jobs()
            while self.running:
                self.poll()
            self._orders.close()


def in_this_process():
    return patch.object(study, "Executor", InThread)


@contextmanager
def stopping_after(count):
    """The search is asked to stop once `count` trials have finished, before it starts another."""
    start = Driver._start

    def start_or_stop(driver, *more):
        if sum(trial.finished for trial in driver._log.trials) < count:
            start(driver, *more)
        else:
            driver._supervisor.stops = 1

    with patch.object(Driver, "_start", start_or_stop):
        yield


if __name__ == "__main__":
    with in_this_process():
        main()
