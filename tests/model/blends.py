"""Blends for tiny models."""

import numpy as np
import torch

from cas.model.blend.blend import Blend
from cas.model.blend.cache import Cache
from cas.model.blend.counting import count_ngrams
from cas.model.blend.gate import FOLDS, Gate
from cas.model.blend.ngrams import ORDER

PARTS = [("ngrams", "cache"), ("ngrams",), ("cache",)]


def repetitive(model, *shape, seed=0):
    """Ids from so few that n-grams and the cache both have something to say, end marks too."""
    end = model.spec.conventions.end_id
    few = np.array([end, 11, 12, 13, 14, model.spec.vocabulary_size - 1], np.int32)
    return np.random.default_rng(seed).choice(few, shape)


def phrases_of(ngrams):
    """All that the tables hold of two tokens or more, by walking them."""
    size = ngrams.vocabulary_size
    found = [(token,) for token in range(size)]
    for key in ngrams.keys[size:-1].tolist():
        found.append((*found[key // size], key % size))
    return set(found[size:])


def with_random_blend(model, parts=PARTS[0], train=None):
    """A gate that heeds every signal, so that no fault in a part can hide behind a small weight."""
    torch.manual_seed(0)
    spec, ngrams, cache = model.spec, None, None
    if "ngrams" in parts:
        end = spec.conventions.end_id
        train = (
            np.array([end, *repetitive(model, 500, seed=9)], np.int32) if train is None else train
        )
        ngrams = count_ngrams(train, spec.vocabulary_size, end, public_text=True)
    if "cache" in parts:
        centre, *axes = torch.randn(3, model.backbone.width)
        cache = Cache.around(0.1 * centre, 8, torch.stack(axes))
    signals = 2 * (ORDER - 1) * ("ngrams" in parts) + 5 * ("cache" in parts)
    outputs = 1 + ORDER * ("ngrams" in parts) + 2 * ("cache" in parts)
    gate = Gate(
        limits=torch.tensor([[-5.0], [5.0]]).repeat(1, signals),
        inner=torch.randn(FOLDS, 4, signals),
        inner_bias=torch.randn(FOLDS, 4, 1),
        outer=0.5 * torch.randn(FOLDS, outputs, 4),
        outer_bias=0.5 * torch.randn(FOLDS, outputs, 1),
    )
    model.blend = Blend(gate, ngrams, cache)
    return model.eval()
