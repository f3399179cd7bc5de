"""Fitting the winner's blend, and scoring the held-out splits with and without it."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from cas import clock
from cas.data.tokens import Tokens, joined
from cas.model.blend.blend import Blend, Scored
from cas.model.blend.cache import CACHE_TOKENS, MOST_AXES, stand_in_cache
from cas.model.blend.counting import MOST_NGRAMS, MOST_TOKENS, NGRAM_BYTES, count_ngrams
from cas.model.blend.fitting import enough_to_fit, fit_blend, fitting_seconds
from cas.model.blend.merging import merge_ngrams
from cas.model.blend.ngrams import Ngrams
from cas.model.blend.parts import Text
from cas.model.blend.privacy import Sharing
from cas.model.evaluation import Evaluation, Sample
from cas.model.latency import median_seconds
from cas.model.model import LanguageModel
from cas.model.windows import collect_nats
from cas.records.metrics import Blocks, Metrics, SplitMetrics
from cas.records.plans import BlendCost

_GATE_BYTES = 29_000
"""With the header of a blend's file."""
_COUNTED_TOKENS, _CACHED_TOKENS = 50_000, {"cpu": 1024, "cuda": 4096}
"""Enough to time counting and the cache."""
_REAL_WEIGHT = 0.5
"""Of the real text's n-gram model, against a teacher's. On bank queries, 0.5 to 0.7 were alike."""

Beat = Callable[[], None]


class BlendResult(NamedTuple):
    blend: Blend | None
    """None if it was not asked for, or does not help."""
    held_out: SplitMetrics
    """Validation's is cross-fitted, and yet what scoring that text again gives: see `Gate`."""
    network: SplitMetrics
    """Without the blend, on the same text."""
    blocks: Blocks


def blend_and_score(
    model: LanguageModel,
    train: Tokens | None,
    valid: Tokens,
    test: Tokens,
    *,
    written: Tokens | None = None,
    earlier: Ngrams | None = None,
    public_text: bool = False,
    blend_bytes: float = float("inf"),
    words: int | None = None,
    last_run: Callable[[], LanguageModel] | None = None,
    beat: Beat = lambda: None,
) -> BlendResult:
    """Fit a blend of `train`, if given, and score `words` of each split, reading each once.

    The n-grams of a teacher's `written` text are interpolated with those of `train`, and the counts
    of an `earlier` text are added. The blend keeps to `blend_bytes`. A `last_run` gives the network
    that has learnt `valid` too, which is the one that is tested.
    """
    room = blend_bytes - _GATE_BYTES - 4 * (1 + MOST_AXES) * model.backbone.feature_width
    most = int(min(MOST_NGRAMS, room / NGRAM_BYTES - model.spec.vocabulary_size))
    end_id = model.spec.conventions.end_id
    blends, blend = train is not None and room > 0, None

    def counted(real: Tokens) -> Ngrams:
        ngrams = _count(model, real, MOST_TOKENS, most, public_text or bool(written), beat)
        if written:
            added = _count(model, written, MOST_TOKENS, most, True, beat)
            ngrams = merge_ngrams(added, ngrams, weight=_REAL_WEIGHT, most=most, beat=beat)
        if written and not public_text:  # However often the teacher has repeated a phrase.
            sharing = Sharing(real.ids, model.spec.vocabulary_size, end_id, real.layout)
            ngrams = sharing.private_part(ngrams, real.ids)
        ngrams = merge_ngrams(earlier, ngrams, most=most, beat=beat) if earlier else ngrams
        return ngrams.to(model.device)

    ngrams = counted(train) if train is not None and most > 0 else None
    sample = Sample(valid, words, long=blends)
    runs = sample.runs(model, None, lambda _: beat(), features=blends)
    if blends:
        held = enough_to_fit(runs)
        blend = fit_blend(held, ngrams, end_id, beat)
        runs = chain(held, runs)
    on_valid, valid_alone = _with_and_without(blend, sample, runs, beat)
    if last_run:
        model = last_run()
        # In a stream, privacy rests on the distance between two lines, which joining would stretch.
        if blend and blend.ngrams and train and (public_text or train.layout == "documents"):
            blend.ngrams = counted(joined([train, valid])).rescaled(blend.ngrams.backoff_scale)
    sample = Sample(test, words, long=blends)
    runs = sample.runs(model, None, lambda _: beat(), features=blend is not None)
    on_test, test_alone = _with_and_without(blend, sample, runs, beat)
    return BlendResult(
        blend,
        SplitMetrics(valid=on_valid.metrics, test=on_test.metrics),
        SplitMetrics(valid=valid_alone, test=test_alone),
        {"valid": on_valid.blocks, "test": on_test.blocks},
    )


def _with_and_without(
    blend: Blend | None, sample: Sample, runs: Iterator[Scored], beat: Beat
) -> tuple[Evaluation, Metrics]:
    network = np.empty(sample.targets, np.float32)

    def noted() -> Iterator[Scored]:
        for run in runs:
            network[run.places] = run.nats.cpu().numpy()
            beat()
            yield run

    blended = collect_nats(noted(), blend, sample.targets)
    return sample.evaluation(blended), sample.evaluation(network).metrics


def _count(
    model: LanguageModel, train: Tokens, tokens: int, most: int, public_text: bool, beat: Beat
) -> Ngrams:
    size, end_id = model.spec.vocabulary_size, model.spec.conventions.end_id
    return count_ngrams(
        train.ids, size, end_id, tokens, most, beat, public_text=public_text, layout=train.layout
    )


def blend_cost(model: LanguageModel, train: Tokens, valid: Tokens) -> BlendCost:
    """From a small count, and a few places of the cache."""
    token_seconds, began = _cache_seconds(model, valid), clock.now()
    _count(model, train, _COUNTED_TOKENS, MOST_NGRAMS, False, lambda: None)
    each = (clock.now() - began) / min(len(train), _COUNTED_TOKENS)
    counting = each * min(len(train), MOST_TOKENS)
    return BlendCost(counting, fitting_seconds(len(valid), token_seconds), token_seconds)


def _cache_seconds(model: LanguageModel, tokens: Tokens) -> float:
    """What the cache, which is most of a blend's work, takes for one token of such a text."""
    device, width = model.device, model.backbone.feature_width
    lines = len(tokens.marks) - 1 if tokens.layout == "documents" else 1
    count, span = _CACHED_TOKENS[device.type], min(CACHE_TOKENS, len(tokens) // max(1, lines))
    places = torch.arange(span + count, device=device)
    keys = torch.zeros(1, len(places), width, device=device)
    text = Text(places[None], places.clamp(max=span), keys)
    cache = stand_in_cache(width, device)
    return median_seconds(lambda: cache.evidence(text, places[None, :count]).probs.cpu()) / count
