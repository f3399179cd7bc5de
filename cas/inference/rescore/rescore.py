"""Tuning how far to trust the language model on one set of lists, then choosing from another."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from cas.data.text import UNSPACED, clean_line
from cas.errors import InputError
from cas.inference.rescore.lists import Hypothesis, Lists, NBest, read_lists, units
from cas.inference.scoring import score_texts
from cas.model.model import Loaded
from cas.progress import Observer
from cas.records.metrics import students_t
from cas.schemas.requests import RescoreOptions
from cas.schemas.results import ErrorRates, RescoreSummary

Column = NDArray[np.float64]

_RELATIVE_WEIGHTS = np.geomspace(0.01, 100, 57)
"""At 1, both kinds of score vary equally within a list."""
_RELATIVE_BONUSES = np.linspace(-2, 2, 41)
"""At 1, the bonus pays back the model's charge for an average word, and also outweighs a usual
difference in the recogniser's scores, which may have a bias of their own about length."""


class Weights(NamedTuple):
    weight: float
    length_bonus: float


FIRST_PASS = Weights(0.0, 0.0)


class _Scored:
    """The hypotheses of many lists end to end, with one entry for each in every column."""

    def __init__(self, loaded: Loaded, lists: Sequence[NBest], observer: Observer) -> None:
        hyps = [hyp for nbest in lists for hyp in nbest.hyps]
        texts = (clean_line(hyp.text) for hyp in observer.counting(hyps, "hypotheses"))
        self.lists = lists
        self.logprob = np.array([score.logprob for score in score_texts(loaded, texts)])
        self._first_pass = np.array([hyp.score for hyp in hyps])
        self._words = np.array([len(units(hyp.text)) for hyp in hyps])
        self._errors = np.concatenate([nbest.word_errors() for nbest in lists])
        self._sizes = np.array([len(nbest.hyps) for nbest in lists])
        self.starts = self._sizes.cumsum() - self._sizes

    def totals(self, weights: Weights) -> Column:
        return self._first_pass + weights.weight * self.logprob + weights.length_bonus * self._words

    def errors(self, weights: Weights) -> Column:
        """Of each list's choice. A tie goes to the earlier hypothesis."""
        totals = self.totals(weights)
        highest = np.maximum.reduceat(totals, self.starts).repeat(self._sizes)
        winners = np.flatnonzero(totals == highest)
        return self._errors[winners[winners.searchsorted(self.starts)]]

    def _spread(self, column: Column) -> float:
        """The mean distance from the mean of a value's own list, or 1 where nothing varies."""
        means = np.add.reduceat(column, self.starts) / self._sizes
        spread = float(np.abs(column - means.repeat(self._sizes)).mean())
        return spread if spread > 1e-9 else 1.0

    def tune(self) -> Weights:
        """The weights on a grid with the fewest errors, or zeros if none beats the first pass.

        The grid follows the scale of the recogniser's scores. Each point's errors are averaged
        with its neighbours', so that a broad valley wins over a point that is low by chance.
        """
        spread = self._spread(self._first_pass)
        nats_per_word = -self.logprob.sum() / (self._words + 1).sum()
        grid = [
            Weights(float(f"{weight:.4g}"), float(f"{bonus:.4g}"))
            for weight in spread / self._spread(self.logprob) * _RELATIVE_WEIGHTS
            for bonus in (spread + weight * nats_per_word) * _RELATIVE_BONUSES
        ]
        counts = np.array([self.errors(weights).sum() for weights in grid])
        padded = np.pad(counts.reshape(len(_RELATIVE_WEIGHTS), -1), 1, "edge")
        smooth = sliding_window_view(padded, (3, 3)).mean((2, 3)).ravel()
        helpful = np.flatnonzero(counts < self.errors(FIRST_PASS).sum())
        return grid[helpful[smooth[helpful].argmin()]] if len(helpful) else FIRST_PASS

    def error_rates(self, weights: Weights) -> ErrorRates:
        known = np.array([nbest.ref is not None for nbest in self.lists])
        references = [units(nbest.ref) for nbest in self.lists if nbest.ref is not None]
        words = np.array([len(each) for each in references])
        if not (total := int(words.sum())):
            return ErrorRates()
        before, after = self.errors(FIRST_PASS)[known], self.errors(weights)[known]
        gain, interval = (before - after).sum() / total, None
        if (count := len(words)) > 1:  # A ratio estimator, with lists as the samples.
            standard_error = (before - after - gain * words).std(ddof=1) * count**0.5 / total
            margin = students_t(count) * standard_error
            interval = gain - margin, gain + margin
        every = {unit for each in references for unit in each}
        has_characters, has_words = any(map(UNSPACED.search, every)), max(map(len, every)) > 1
        return ErrorRates(
            wer_before=before.sum() / total,
            wer_after=after.sum() / total,
            wer_oracle=np.minimum.reduceat(self._errors, self.starts)[known].sum() / total,
            wer_gain=gain,
            wer_gain_interval=interval,
            reference_words=total,
            unit=("mixed" if has_words else "character") if has_characters else "word",
        )


def tuned_error_rate(loaded: Loaded, lists: Sequence[NBest]) -> float | None:
    """After rescoring, with the weights that suit these very lists."""
    scored = _Scored(loaded, lists, Observer())
    return scored.error_rates(scored.tune()).wer_after


class Rescoring:
    """Making one reads the lists, so that a mistake in them does not wait for the model."""

    def __init__(self, lists: Lists, tune_on: Lists | None, options: RescoreOptions) -> None:
        is_tuned = tune_on is not None
        if is_tuned == (options.weight is not None) or (is_tuned and options.length_bonus):
            raise InputError("Give either --tune-on, or the --weight and --length-bonus it found.")
        self.lists, self._options = read_lists(lists, options, options.refs), options
        self._tuning = (
            [] if tune_on is None else read_lists(tune_on, options, options.tune_refs, True)
        )

    def run(self, loaded: Loaded, observer: Observer) -> tuple[list[Any], RescoreSummary]:
        """Each list as `--write` asks for it, and the error rates."""
        weights, tuning = Weights(self._options.weight or 0, self._options.length_bonus or 0), None
        if self._tuning:
            known = _Scored(loaded, self._tuning, observer)
            tuning = known.error_rates(weights := known.tune())
        scored = _Scored(loaded, self.lists, observer)
        columns = zip(scored.logprob.tolist(), scored.totals(weights).tolist(), strict=True)
        written = [self._written(nbest, n, columns) for n, nbest in enumerate(self.lists)]
        rates = dict(scored.error_rates(weights)) | weights._asdict()
        return written, RescoreSummary(**rates, lists=len(written), tuning=tuning)

    def _written(self, nbest: NBest, number: int, columns: Iterator[tuple[float, float]]) -> Any:
        """Takes its log-probabilities and totals from `columns`. Its `number` stands for no id."""
        logprobs, totals = zip(*islice(columns, len(nbest.hyps)), strict=True)
        order = sorted(range(len(totals)), key=lambda index: -totals[index])
        best, form = nbest.hyps[order[0]], self._options.write
        if form == "jsonl":
            own = {"id": nbest.id, "text": best.text, "index": order[0]}
            return _with_user_keys(
                own | ({"hyp": best.model_extra} if best.model_extra else {}), nbest
            )
        if form == "nbest":  # Fit to be read again.
            hyps = []
            for index in order:
                hyp = nbest.hyps[index]
                added = {"logprob": logprobs[index], "total": totals[index], "index": index}
                hyps.append(_with_user_keys({"text": hyp.text, "score": hyp.score} | added, hyp))
            ref = {} if nbest.ref is None else {"ref": nbest.ref}
            return _with_user_keys({"id": nbest.id, **ref, "hyps": hyps}, nbest)
        key = "_".join(str(number if nbest.id is None else nbest.id).split())
        words = best.text.split()
        return " ".join([key, *words] if form == "kaldi" else [*words, f"({key})"])


def _with_user_keys(own: dict[str, Any], given: Hypothesis | NBest) -> dict[str, Any]:
    users = (given.model_extra or {}).items()
    return own | {f"input_{key}" if key in own else key: value for key, value in users}
