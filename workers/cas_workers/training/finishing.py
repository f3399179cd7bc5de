"""The winner's blend and its full figures, or as much of them as there is time for."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from cas import clock
from cas.data.tokens import Tokens
from cas.model.blend.blend import Blend, Scored
from cas.model.blend.cache import CACHE_TOKENS, MOST_AXES, stand_in_cache
from cas.model.blend.counting import MOST_NGRAMS, MOST_TOKENS, NGRAM_BYTES, count_ngrams
from cas.model.blend.fitting import enough_to_fit, fit_blend, fitting_seconds
from cas.model.blend.merging import merge_ngrams
from cas.model.blend.ngrams import Ngrams
from cas.model.blend.parts import Text
from cas.model.evaluation import Evaluation, Sample
from cas.model.model import LanguageModel
from cas.model.windows import collect_nats
from cas.records import BlendCost, Blocks, Figures, Metrics

_SETTLING_SHARE = 0.15
"""Of the time, before the speed so far is trusted to foretell the end."""
_SURE_SHARE = 0.85
"""Of the spare time, for more of the test split: running late would mean starting again."""
_PROBE_TOKENS = 50_000
_GATE_BYTES = 29_000
"""With the header of a blend's file."""

_TIMED_TOKENS = {"cpu": 1024, "cuda": 4096}
_LAST_BATCH_TOKENS = 1 << 18
"""The blend follows the network a batch behind, and a batch of a stream is about this long."""

Beat = Callable[[], None]
T = TypeVar("T")


class Finished(NamedTuple):
    blend: Blend | None
    """None if it was not asked for, or does not help."""
    figures: Figures
    """Validation's is cross-fitted, and yet what scoring that text again gives: see `Gate`."""
    network: Figures
    """Without the blend, on the same text."""
    blocks: Blocks


class _TooSlowError(Exception):
    def __init__(self, words: int) -> None:
        self.words = words


class _Pacer:
    """Told of each window that the network scores; raises if `words` will not be done in time."""

    def __init__(self, tokens: Tokens, words: int, least: int, deadline: float, beat: Beat) -> None:
        self.words, self._least, self._deadline, self._beat = words, least, deadline, beat
        self._words_per_token = tokens.words / len(tokens)
        self._began, self._done, self._reserved = clock.now(), 0.0, 0.0

    def reserve(self, seconds: float, paused: float = 0) -> None:
        """Leave `seconds` for after the last window. `paused` seconds went on other work."""
        self._began += paused
        self._reserved = seconds

    @property
    def word_seconds(self) -> float:
        """Once all of `words` are scored."""
        return max(clock.now() - self._began, 1e-6) / self.words

    def __call__(self, scored: int) -> None:
        self._beat()
        self._done += scored * self._words_per_token
        now, done, words = clock.now(), self._done, self.words
        spent, left = now - self._began, self._deadline - now
        settled = spent > _SETTLING_SHARE * (self._deadline - self._began)
        if settled and words > self._least and 0 < done < 0.9 * words:
            whole = spent / done * words + self._reserved
            if whole - spent > left:
                raise _TooSlowError(int(0.7 * words * left / max(whole, 1e-6)))


def finish(
    model: LanguageModel,
    train: Tokens | None,
    valid: Tokens,
    test: Tokens,
    *,
    earlier: Ngrams | None = None,
    public_text: bool = False,
    seconds: float = math.inf,
    counting_seconds: float = math.inf,
    blend_bytes: float = math.inf,
    words: int | None = None,
    least_words: int = 1,
    beat: Beat = lambda: None,
) -> Iterator[Finished]:
    """Fit a blend of `train`, if given, and score `words` of each split: first valid, then both.

    The network reads each split once, unless it proves too slow and starts again on less. It
    overruns `seconds` rather than score under `least_words`, and spends what is spare of them on
    more of the test split. Any blend of `model` is ignored.
    The counts of an `earlier` text are added to those of `train`. The blend keeps to `blend_bytes`.
    """
    room = blend_bytes - _GATE_BYTES - 4 * (1 + MOST_AXES) * model.backbone.feature_width
    most = int(min(MOST_NGRAMS, room / NGRAM_BYTES - model.spec.vocabulary_size))
    deadline, blend, ngrams = clock.now() + seconds, train is not None and room > 0, None
    if train is not None and most > 0:
        ngrams = _count_within(model, train, counting_seconds, most, beat, public_text)
    if ngrams and earlier:
        ngrams = merge_ngrams(earlier, ngrams, most=most, beat=beat).to(model.device)
    token_seconds = _cache_seconds(model, valid) if blend else 0

    def fit_and_score(pacer: _Pacer) -> tuple[Blend | None, Evaluation, Metrics, float]:
        sample = Sample(valid, pacer.words, long=blend)
        runs = sample.runs(model, None, pacer, features=blend)
        if not blend:
            return None, *_figures(sample, runs, None, beat), pacer.word_seconds
        blending = min(sample.targets, _LAST_BATCH_TOKENS) * token_seconds
        pacer.reserve(blending + fitting_seconds(sample.targets, token_seconds))
        held = enough_to_fit(runs)
        began = clock.now()
        fitted = fit_blend(held, ngrams, model.spec.conventions.end_id, beat)
        pacer.reserve(blending, paused=clock.now() - began)
        return fitted, *_figures(sample, chain(held, runs), fitted, beat), pacer.word_seconds

    def score(pacer: _Pacer) -> tuple[Evaluation, Metrics]:
        sample = Sample(test, pacer.words, long=blend)
        pacer.reserve(min(sample.targets, _LAST_BATCH_TOKENS) * token_seconds)
        runs = sample.runs(model, None, pacer, features=fitted is not None)
        return _figures(sample, runs, fitted, beat)

    sizes = [min(words or split.words, split.words) for split in (valid, test)]
    began = clock.now()
    fitting = min(fitting_seconds(sizes[0], token_seconds), (deadline - began) / 3) if blend else 0
    share = fitting + (deadline - began - fitting) * sizes[0] / sum(sizes)
    scored = _paced(fit_and_score, sizes[0], least_words, share, beat, valid)
    fitted, blended, network, word_seconds = scored
    figures, blocks = Figures(valid=blended.metrics), {"valid": blended.blocks}
    yield Finished(fitted, figures, Figures(valid=network), blocks)
    if (left := deadline - clock.now()) < math.inf:
        sizes[1] = min(test.words, max(sizes[1], int(_SURE_SHARE * left / word_seconds)))
    tested, alone = _paced(score, sizes[1], least_words, left, beat, test)
    figures, blocks = replace(figures, test=tested.metrics), blocks | {"test": tested.blocks}
    yield Finished(fitted, figures, Figures(valid=network, test=alone), blocks)


def blend_cost(model: LanguageModel, train: Tokens, valid: Tokens) -> BlendCost:
    """From a small count, and a few places of the cache."""
    began, token_seconds = clock.now(), _cache_seconds(model, valid)
    _count(model, train, _PROBE_TOKENS)
    each = (clock.now() - began) / min(len(train), _PROBE_TOKENS)
    counting = each * min(len(train), MOST_TOKENS)
    return BlendCost(counting, fitting_seconds(len(valid), token_seconds), token_seconds)


def _count(
    model: LanguageModel,
    train: Tokens,
    tokens: int,
    most: int = MOST_NGRAMS,
    beat: Beat = lambda: None,
    public_text: bool = False,
) -> Ngrams:
    size, end_id = model.spec.vocabulary_size, model.spec.conventions.end_id
    return count_ngrams(
        train.ids, size, end_id, tokens, most, beat, public_text=public_text, layout=train.layout
    )


def _count_within(
    model: LanguageModel, train: Tokens, seconds: float, most: int, beat: Beat, public_text: bool
) -> Ngrams:
    """Of as much of the text as a first small count shows there is time for."""
    began = clock.now()
    ngrams = _count(model, train, _PROBE_TOKENS, most, beat, public_text)
    spent = max(clock.now() - began, 1e-3)
    affordable = min(len(train), _PROBE_TOKENS * (seconds - spent) / spent)
    if affordable > _PROBE_TOKENS:
        ngrams = _count(model, train, int(affordable), most, beat, public_text)
    return ngrams.to(model.device)


def _cache_seconds(model: LanguageModel, tokens: Tokens) -> float:
    """What the cache, which is most of a blend's work, takes for one token of such a text."""
    device, width, count = (
        model.device,
        model.backbone.feature_width,
        _TIMED_TOKENS[model.device.type],
    )
    lines = len(tokens.marks) - 1 if tokens.layout == "documents" else 1
    reach = min(CACHE_TOKENS, len(tokens) // max(1, lines))
    places = torch.arange(reach + count, device=device)
    keys = torch.zeros(1, len(places), width, device=device)
    text = Text(places[None], places.clamp(max=reach), keys)
    cache, times = stand_in_cache(width, device), []
    for _ in range(2):  # The first call is slow for reasons of its own.
        began = clock.now()
        cache.evidence(text, places[None, :count]).chances.cpu()
        times.append(clock.now() - began)
    return min(times) / count


def _figures(
    sample: Sample, runs: Iterator[Scored], blend: Blend | None, beat: Beat
) -> tuple[Evaluation, Metrics]:
    """With the blend and without."""
    network = np.empty(sample.targets, np.float32)

    def noted() -> Iterator[Scored]:
        for run in runs:
            network[run.places] = run.nats.cpu().numpy()
            beat()
            yield run

    blended = collect_nats(noted(), blend, sample.targets)
    return sample.evaluation(blended), sample.evaluation(network).metrics


def _paced(
    score: Callable[[_Pacer], T], words: int, least: int, seconds: float, beat: Beat, tokens: Tokens
) -> T:
    deadline = clock.now() + seconds
    while True:
        try:
            return score(_Pacer(tokens, words, least, deadline, beat))
        except _TooSlowError as error:
            words = max(least, min(error.words, words * 4 // 5))
