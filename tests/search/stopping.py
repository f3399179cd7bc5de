"""Stopping a search at a known place."""

from contextlib import contextmanager
from unittest.mock import patch

from cas.app.driver import Driver


@contextmanager
def stopping_after(count):
    """For jobs run without Ray: the search stops once `count` trials have finished."""
    take = Driver.take

    def take_or_stop(driver):
        if sum(trial.finished for trial in driver._ledger.trials) < count:
            return take(driver)
        return None

    with patch.object(Driver, "take", take_or_stop):
        yield
