"""How a command tells of its progress. Notices go to the `cas` logger."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from cas.data.summary import Summary
from cas.records.studies import Study
from cas.records.trials import Trial
from cas.schemas.plans import Plan

T = TypeVar("T")
_PROGRESS_EVERY = 500


class Observer:
    """This one says nothing."""

    def doing(self, what: str) -> None:
        """A step of preparing or finishing has begun."""

    def downloading(self, label: str, done_bytes: int, total_bytes: int) -> None:
        """`total_bytes` is 0 if it is not known."""

    def chose(self, reason: str) -> None:
        """`--base auto` has been settled."""

    def corpus(self, base: str, summary: Summary) -> None:
        """The text has been tokenised for one base."""

    def planned(self, plan: Plan) -> None:
        """A new plan has been made."""

    def studying(self, study: Study) -> None:
        """The study has been marked as running."""

    def scoring(self, done_tokens: int, total_tokens: int) -> None:
        """A text is being evaluated."""

    def trials(self, trials: Sequence[Trial], spent_seconds: float, total_seconds: float) -> None:
        """About once a second, and whenever a trial begins or ends."""

    def counting(self, items: Iterable[T], what: str) -> Iterator[T]:
        for done, item in enumerate(items):
            if done % _PROGRESS_EVERY == 0:
                self.doing(f"Scoring: {done:,} {what} read")
            yield item
