"""Tuning how far to trust the language model on one set of lists, then choosing from another."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, tee
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from cas.data.text import UNSPACED, clean_line
from cas.errors import InputError
from cas.inference.rescore.lists import Form, NBest, units
from cas.inference.scoring import score_texts
from cas.model.model import Loaded
from cas.progress import Observer
from cas.records.metrics import students_t

Column = NDArray[np.float64]

_MOST_WEIGHT = 1e100
_RELATIVE_WEIGHTS = np.geomspace(0.01, 100, 57)
"""At 1, both kinds of score vary equally within a list."""
_RELATIVE_BONUSES = np.linspace(-2, 2, 41)
"""At 1, the bonus pays back the model's charge for an average word, and also outweighs a usual
difference in the recogniser's scores, which may have a bias of their own about length."""


class Features(NamedTuple):
    """One entry for each hypothesis."""

    first_pass: Column
    logprob: Column
    words: Column


class Weights(NamedTuple):
    weight: float
    length_bonus: float

    def totals(self, features: Features) -> Column:
        first_pass, logprob, words = features
        return first_pass + self.weight * logprob + self.length_bonus * words


class _Lists:
    """Many lists of any lengths, end to end."""

    def __init__(self, lists: Sequence[Features], errors: Sequence[Sequence[int]]) -> None:
        self.features = Features(*map(np.concatenate, zip(*lists, strict=True)))
        self._errors = np.concatenate(errors)
        self._sizes = np.array([len(each) for each in errors])
        self._starts = self._sizes.cumsum() - self._sizes

    def errors_with(self, weights: Weights) -> int:
        totals = weights.totals(self.features)
        highest = np.maximum.reduceat(totals, self._starts).repeat(self._sizes)
        winners = np.flatnonzero(totals == highest)
        return int(self._errors[winners[winners.searchsorted(self._starts)]].sum())

    def spread(self, column: Column) -> float:
        """The mean distance from the mean of a value's own list, or 1 where nothing varies."""
        means = np.add.reduceat(column, self._starts) / self._sizes
        spread = float(np.abs(column - means.repeat(self._sizes)).mean())
        return spread if spread > 1e-9 else 1.0


def tune(lists: Sequence[Features], errors: Sequence[Sequence[int]]) -> Weights:
    """The weights on a grid with the fewest word errors, or zeros if none beats the first pass.

    The grid follows the scale of the recogniser's scores. Each point's errors are averaged with
    its neighbours', so that a broad valley wins over a lucky point.
    """
    joined = _Lists(lists, errors)
    first_pass, logprob, words = joined.features
    spread, nats_per_word = joined.spread(first_pass), -logprob.sum() / (words + 1).sum()
    grid = [
        Weights(
            *(float(f"{each:.4g}") for each in (weight, bonus * (spread + weight * nats_per_word)))
        )
        for weight in spread / joined.spread(logprob) * _RELATIVE_WEIGHTS
        for bonus in _RELATIVE_BONUSES
    ]
    counts = np.array([joined.errors_with(weights) for weights in grid])
    padded = np.pad(counts.reshape(len(_RELATIVE_WEIGHTS), -1), 1, "edge")
    smooth = sliding_window_view(padded, (3, 3)).mean((2, 3)).ravel()
    first_pass_only = Weights(0.0, 0.0)
    helpful = np.flatnonzero(counts < joined.errors_with(first_pass_only))
    return grid[helpful[smooth[helpful].argmin()]] if len(helpful) else first_pass_only


class _ErrorRates:
    """Over the lists that have a reference."""

    def __init__(self) -> None:
        self._rows: list[tuple[int, int, int, int]] = []
        self._has_characters = self._has_words = False

    def add(self, nbest: NBest, errors: list[int], features: Features, chosen: int) -> None:
        self._rows.append(
            (
                nbest.reference_words,
                errors[features.first_pass.argmax()],
                errors[chosen],
                min(errors),
            )
        )
        self._has_characters |= bool(UNSPACED.search(nbest.ref or ""))
        self._has_words |= any(len(unit) > 1 for unit in units(nbest.ref or ""))

    def report(self) -> dict[str, Any]:
        words, *errors = np.array(self._rows, np.int64).reshape(-1, 4).T
        total = int(words.sum())
        names = ("wer_before", "wer_after", "wer_oracle")
        found: dict[str, Any] = {
            name: int(each.sum()) / total if total else None
            for name, each in zip(names, errors, strict=True)
        }
        gain = interval = None
        if total:
            gains, count = errors[0] - errors[1], len(words)
            gain = int(gains.sum()) / total
        if gain is not None and count > 1:  # A ratio estimator, with lists as the samples.
            standard_error = float((gains - gain * words).std(ddof=1)) * count**0.5 / total
            margin = students_t(count) * standard_error
            interval = [gain - margin, gain + margin]
        unit = ("mixed" if self._has_words else "character") if self._has_characters else "word"
        return found | {
            "wer_gain": gain,
            "wer_gain_interval": interval,
            "reference_words": total,
            "unit": unit,
        }


@dataclass(frozen=True, slots=True)
class Rescored:
    nbest: NBest
    features: Features
    totals: Column

    @property
    def index(self) -> int:
        return int(self.totals.argmax())

    def choice(self) -> dict[str, Any]:
        hyp = self.nbest.hyps[self.index]
        own = {"id": self.nbest.id, "text": hyp.text, "index": self.index}
        return _with_user_keys(
            own | ({"hyp": hyp.model_extra} if hyp.model_extra else {}), self.nbest.model_extra
        )

    def reranked(self) -> dict[str, Any]:
        """Best first, and fit to be read again."""
        hyps = []
        for index in map(int, (-self.totals).argsort(kind="stable")):
            hyp, logprob = self.nbest.hyps[index], float(self.features.logprob[index])
            own = {
                "text": hyp.text,
                "score": hyp.score,
                "logprob": logprob,
                "total": float(self.totals[index]),
                "index": index,
            }
            hyps.append(_with_user_keys(own, hyp.model_extra))
        ref = {} if self.nbest.ref is None else {"ref": self.nbest.ref}
        return _with_user_keys({"id": self.nbest.id, **ref, "hyps": hyps}, self.nbest.model_extra)

    def line(self, form: Form, number: int) -> str:
        """A list without an id goes by its `number`."""
        if form in ("jsonl", "nbest"):
            return json.dumps(
                self.choice() if form == "jsonl" else self.reranked(), ensure_ascii=False
            )
        key = "_".join(str(number if self.nbest.id is None else self.nbest.id).split())
        words = self.nbest.hyps[self.index].text.split()
        return " ".join([key, *words] if form == "kaldi" else [*words, f"({key})"])


def _with_user_keys(own: dict[str, Any], users: dict[str, Any] | None) -> dict[str, Any]:
    return own | {
        f"input_{key}" if key in own else key: value for key, value in (users or {}).items()
    }


def given_weights(tuned: bool, weight: float | None, length_bonus: float | None) -> Weights | None:
    """None if they are to be `tuned`."""
    if tuned == (weight is not None) or (tuned and length_bonus is not None):
        raise InputError(
            "Give either --tune-on, or the --weight and --length-bonus that tuning gave."
        )
    if weight is None:
        return None
    if not all(abs(each) < _MOST_WEIGHT for each in (weight, length_bonus or 0)):
        raise InputError(f"--weight and --length-bonus must be numbers below {_MOST_WEIGHT:g}.")
    return Weights(weight, length_bonus or 0.0)


def rescore(
    loaded: Loaded,
    lists: Iterable[NBest],
    tuning: Iterable[NBest] | Weights,
    emit: Callable[[Rescored], object],
    observer: Observer,
) -> dict[str, Any]:
    """Give `emit` each of `lists`, in order, and return the error rates."""
    weights, tuned = (
        (tuning, None) if isinstance(tuning, Weights) else _tuned(loaded, tuning, observer)
    )
    rates, count = _ErrorRates(), 0
    for nbest, features in _with_features(loaded, observer.counting(lists, "lists")):
        emit(done := Rescored(nbest, features, weights.totals(features)))
        count += 1
        if nbest.ref is not None:
            rates.add(nbest, nbest.word_errors(), features, done.index)
    return {"lists": count} | rates.report() | weights._asdict() | {"tuning": tuned}


def _tuned(
    loaded: Loaded, lists: Iterable[NBest], observer: Observer
) -> tuple[Weights, dict[str, Any]]:
    scored = _with_features(loaded, observer.counting(lists, "lists to tune on"))
    known = [(nbest, nbest.word_errors(), features) for nbest, features in scored]
    weights = tune([features for *_, features in known], [errors for _, errors, _ in known])
    rates = _ErrorRates()
    for nbest, errors, features in known:
        rates.add(nbest, errors, features, int(weights.totals(features).argmax()))
    return weights, rates.report()


def _with_features(loaded: Loaded, lists: Iterable[NBest]) -> Iterator[tuple[NBest, Features]]:
    ahead, behind = tee(lists)
    scores = score_texts(loaded, (clean_line(hyp.text) for nbest in ahead for hyp in nbest.hyps))
    for nbest in behind:
        own = list(islice(scores, len(nbest.hyps)))
        features = Features(
            first_pass=np.array([hyp.score for hyp in nbest.hyps]),
            logprob=np.array([score.logprob for score in own]),
            words=np.array([len(units(hyp.text)) for hyp in nbest.hyps], np.float64),
        )
        yield nbest, features
