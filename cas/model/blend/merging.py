"""One n-gram model from those of two texts, without the texts."""

from collections.abc import Callable

import numpy as np
import torch

from cas.model.blend.counting import MOST_NGRAMS, Array
from cas.model.blend.ngrams import ORDER, Ngrams


class _Source:
    """One of the two models, read an order at a time."""

    def __init__(self, ngrams: Ngrams, weight: float | None) -> None:
        self._weight = weight
        self._keys, self.shares = ngrams.keys.cpu().numpy(), ngrams.shares.cpu().numpy()
        self.totals = np.expm1(ngrams.log_counts.cpu().numpy()[:-1], dtype=np.float64)
        self._size = size = ngrams.vocabulary_size
        self.level = slice(0, size)
        """The nodes of the order that was read last."""
        self.places = np.concatenate([np.arange(size), np.full(ngrams.count, -1)])
        """Each node's in the merged model, or -1 if it has none."""
        self.bigrams = int(self._keys.searchsorted(size * size)) - size

    def next_order(self) -> tuple[Array, Array]:
        """Its n-grams' keys in the merged model, negative where the context is gone, and counts."""
        start = self.level.stop
        self.level = slice(start, int(self._keys.searchsorted(start * self._size)))
        contexts, tokens = np.divmod(self._keys[self.level], self._size)
        counts = self.shares[self.level] * (self._weight or self.totals[contexts])
        return self.places[contexts] * self._size + tokens, counts


def merge_ngrams(
    earlier: Ngrams,
    new: Ngrams,
    *,
    most: int = MOST_NGRAMS,
    weight: float | None = None,
    beat: Callable[[], None] = lambda: None,
) -> Ngrams:
    """Adds their discounted counts, or else interpolates them, with this `weight` for `new`.

    Past `most` n-grams, the rarest of the highest orders go, and pass their probability down.

    The result is private if `new` is. So it takes nothing from an `earlier` model that is not,
    whose counts do not tell a phrase of several documents from one that a single document repeats.
    """
    if new.private and not earlier.private:
        return new
    size, other = new.vocabulary_size, weight and 1 - weight
    sources = [_Source(earlier.rescaled(1), other), _Source(new.rescaled(1), weight)]
    keys, counts, nodes = [np.arange(-size, 0)], [], size
    for _ in range(ORDER - 1):
        own_keys, own_counts = zip(*(source.next_order() for source in sources), strict=True)
        merged, owners = np.unique(np.concatenate(own_keys), return_inverse=True)
        summed = np.bincount(owners, np.concatenate(own_counts), len(merged))
        kept = np.flatnonzero(merged >= 0)
        if len(kept) > (room := most + size - nodes):
            kept = np.sort(kept[np.argsort(-summed[kept])[:room]])
        places = np.full(len(merged), -1)
        places[kept] = nodes + np.arange(len(kept))
        for source, own in zip(sources, np.split(owners, [len(own_keys[0])]), strict=True):
            source.places[source.level] = places[own]
        keys.append(merged[kept])
        counts.append(summed[kept])
        nodes += len(kept)
        beat()
    totals = np.zeros(nodes - len(keys[-1]) + 1)
    for source in sources:
        places = source.places[: len(source.totals)]
        totals[places[places >= 0]] += source.totals[places >= 0]
    contexts = np.concatenate(keys[1:]) // size
    shares = np.concatenate(counts) / (1 if weight else totals[contexts])
    weights = [1 - weight, weight] if weight else [1 + source.bigrams for source in sources]
    unigrams = np.average([source.shares[:size] for source in sources], 0, weights)
    tables = {
        "keys": np.concatenate([*keys, [np.iinfo(np.int64).max]]),
        "shares": np.concatenate([unigrams, shares, [0]], dtype=np.float32),
        "backoffs": (1 - np.bincount(contexts, shares, len(totals))).astype(np.float32),
        "log_counts": np.log1p(totals).astype(np.float16),
    }
    return Ngrams({name: torch.from_numpy(table) for name, table in tables.items()}, new.private)
