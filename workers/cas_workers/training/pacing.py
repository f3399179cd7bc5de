"""When a trial must end, by the machine's speed now and not by its speed when the plan was made."""

import math
from statistics import median

from cas import clock
from cas.data.tokens import Tokens
from cas.model.evaluation import evaluate
from cas.model.model import LanguageModel
from cas.records import OFF_PACE, Progress
from cas_workers.jobs import TrainJob

_TIMING_SHARE = 0.003
_TIMED_WORDS = (250, 5000)
_FIRST_SHARE, _LAST_SHARE = 0.05, 0.08
"""Of the limit: scoring is first timed after so much, and last with so much left."""
_SUSPECT = 3
"""A timing this much slower is taken again: one stall in the first would end the training."""
_SETTLING_SECONDS = 3.0
_REPLANNING_SHARE = 0.4


def token_seconds(model: LanguageModel, tokens: Tokens, words: int) -> float:
    """To score one token of such a text in float32."""
    began = clock.now()
    scored = evaluate(model, tokens, words).metrics.tokens
    return (clock.now() - began) / scored


class Deadline:
    """Scoring is timed whenever the time left has halved, and sets what is left for the finish."""

    def __init__(self, job: TrainJob, began: float) -> None:
        self._job, self._began, self._timings = job, began, list[float]()
        self._end = began + job.limit_seconds
        self._due = began + _FIRST_SHARE * job.limit_seconds if job.pace else math.inf
        self._checked: float | None = None
        self.token_seconds = 0.0

    @property
    def seconds_left(self) -> float:
        return self._end - clock.now()

    @property
    def check_seconds(self) -> float:
        """As last timed, or else as planned, at the machine's present speed."""
        return self._checked or self._job.check_seconds * self._slowdown

    @check_seconds.setter
    def check_seconds(self, seconds: float) -> None:
        self._checked = seconds

    @property
    def _slowdown(self) -> float:
        pace = self._job.pace
        return self.token_seconds / pace.token_seconds if pace and self._timings else 1

    def follow(self, model: LanguageModel, valid: Tokens) -> None:
        job, pace = self._job, self._job.pace
        if not pace or clock.now() < self._due:
            return
        word_seconds = pace.token_seconds * self._slowdown * len(valid) / valid.words
        words = min(
            max(_TIMING_SHARE * job.limit_seconds / word_seconds, _TIMED_WORDS[0]), _TIMED_WORDS[1]
        )
        seconds = token_seconds(model, valid, int(words))
        if seconds > _SUSPECT * self._slowdown * pace.token_seconds:
            seconds = min(seconds, token_seconds(model, valid, int(words)))
        self.timed(seconds)

    def timed(self, seconds_for_a_token: float) -> None:
        job, pace = self._job, self._job.pace
        if not pace:
            return
        self._timings.append(seconds_for_a_token)
        # A timing is brief, so one alone may have met a passing load.
        self.token_seconds = median([pace.token_seconds, *self._timings][-3:])
        freed = pace.reserve.seconds() - pace.reserve.seconds(self._slowdown)
        self._end = self._began + job.limit_seconds + freed
        wait = self.seconds_left / 2
        self._due = clock.now() + wait if wait > _LAST_SHARE * job.limit_seconds else math.inf

    def off_pace(self, progress: Progress) -> str | None:
        """Why the plan must be made again, if it must and there is still time for that."""
        job, gone = self._job, clock.now() - self._began
        settled = progress.train_seconds > max(_SETTLING_SECONDS, _FIRST_SHARE * job.limit_seconds)
        if not (job.pace and settled) or gone > _REPLANNING_SHARE * job.limit_seconds:
            return None
        low, high = job.pace.training_seconds
        if low <= (each := progress.train_seconds / progress.tokens) <= high:
            return None
        return f"{OFF_PACE}, to {1 / each:,.0f} tokens a second, so the plan is made again."
