"""How a command tells of its progress. Notices go to the `cas` logger."""

import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from tqdm import tqdm

from cas.controller.budget import format_seconds
from cas.data.summary import Summary
from cas.records.studies import Study
from cas.records.trials import Trial
from cas.schemas.plans import Plan

T = TypeVar("T")
_PROGRESS_EVERY = 500


class Observer:
    """This one says nothing."""

    asks_to_stop = False
    """Once this is set, the study stops as it would on Ctrl-C."""

    def doing(self, what: str) -> None:
        """A step of preparing or finishing has begun."""

    def downloading(self, label: str, done_bytes: int, total_bytes: int) -> None:
        """`total_bytes` is 0 if it is not known."""
        self.advanced(f"Downloading {label}: {done_bytes / 1e6:.1f} MB", done_bytes, total_bytes)

    def chose(self, reason: str) -> None:
        """`--base auto` has been settled."""

    def corpus(self, base: str, summary: Summary) -> None:
        """The text has been tokenised for one base."""

    def planned(self, plan: Plan) -> None:
        """A new plan has been made."""

    def studying(self, study: Study) -> None:
        """The study has been marked as running."""

    def scoring(self, done_tokens: int, total_tokens: int) -> None:
        label = f"Scored {done_tokens:,} of {total_tokens:,} tokens"
        self.advanced(label, done_tokens, total_tokens)

    def trials(self, trials: Sequence[Trial], spent_seconds: float, total_seconds: float) -> None:
        """About once a second, and whenever a trial begins or ends."""
        best = min(filter(None, (trial.word_perplexity for trial in trials)), default=None)
        label = f"Budget {format_seconds(spent_seconds)} of {format_seconds(total_seconds)}"
        label += f", best perplexity so far {best:,.2f}" if best else ""
        self.advanced(label, spent_seconds, total_seconds)

    def advanced(self, label: str, done: float, total: float) -> None:
        """How far a download, an evaluation or the budget has got."""

    def counting(self, items: Iterable[T], what: str) -> Iterator[T]:
        for done, item in enumerate(items):
            if done % _PROGRESS_EVERY == 0:
                self.doing(f"Scoring: {done:,} {what} read")
            yield item


class Bar(Observer):
    """One line of text, redrawn. A notebook shows it too, and needs no widgets for that."""

    def __init__(self, is_shown: bool | None = None) -> None:
        if is_shown is None:
            is_shown = sys.stderr.isatty() or "ipykernel" in sys.modules
        layout = "{percentage:3.0f}%|{bar:20}| {desc}"
        self._bar = tqdm(total=1, disable=not is_shown, leave=False, bar_format=layout, miniters=0)
        logging.getLogger("cas").addFilter(self._make_way)

    def _make_way(self, _: logging.LogRecord) -> bool:
        """A note gets a line of its own."""
        self._bar.clear()
        return True

    def close(self) -> None:
        logging.getLogger("cas").removeFilter(self._make_way)
        self._bar.close()

    def doing(self, what: str) -> None:
        self._bar.set_description_str(what)

    def advanced(self, label: str, done: float, total: float) -> None:
        self._bar.set_description_str(label, refresh=False)
        self._bar.n = min(1, done / total) if total else 0
        self._bar.update(0)  # It redraws at most ten times a second.
