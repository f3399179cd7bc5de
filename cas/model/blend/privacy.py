"""Which phrases a private n-gram model may hold: those that different documents share.

A line here is whatever lies between two end marks: a row of a table, or a line of running text.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from cas.data.text import Layout
from cas.data.tokens import Ids
from cas.model.blend.ngrams import ORDER, Ngrams

PASSAGE_TOKENS = 1000
"""Running text does not say where its documents end, so what lies this close counts as one: about
two pages. On 15,000 words of queries and 40,000 of news it costs 0.4% and 0.9% in perplexity."""
_RAREST_TOKENS = 3
"""Lines with the same three rarest tokens count as copies. Those are a secret's own, and so a copy
with another greeting or last mark is caught too. It costs 0.1% more than exact copies alone."""

_Array = NDArray[Any]


class Sharing:
    """Tells a phrase that several documents have from one that a document or its copies repeat."""

    def __init__(self, ids: Ids, vocabulary_size: int, end_id: int, layout: Layout) -> None:
        self._distance = PASSAGE_TOKENS if layout == "stream" else 0
        marks = np.flatnonzero(ids == end_id)
        lengths = np.diff(marks, append=len(ids))
        by_rarity = np.bincount(ids, minlength=vocabulary_size).argsort(kind="stable")
        ranks, keys = by_rarity.argsort().astype(np.int32)[ids], np.zeros(len(marks), np.int64)
        for _ in range(_RAREST_TOKENS):
            rarest = np.minimum.reduceat(ranks, marks)
            keys = keys * (vocabulary_size + 1) + rarest
            ranks[ranks == rarest.repeat(lengths)] = vocabulary_size
        _, originals, copies = np.unique(keys, return_index=True, return_inverse=True)
        self._origins = marks[originals][copies].astype(np.int32).repeat(lengths)
        """For each token, where the first copy of its line starts."""

    def are_shared(self, starts: _Array, firsts: _Array) -> NDArray[np.bool_]:
        """For each phrase. Its occurrences are the `starts` from its entry in `firsts` on."""

        def spread(places: _Array) -> _Array:
            return np.maximum.reduceat(places, firsts) - np.minimum.reduceat(places, firsts)

        return np.minimum(spread(starts), spread(self._origins[starts])) > self._distance

    def unshared(self, labels: _Array, places: _Array) -> _Array:
        """Those of the `labels` that are not shared. Each occurs at its entry of `places`."""
        ranks = labels.argsort()
        found, firsts = np.unique(labels[ranks], return_index=True)
        return found[~self.are_shared(places[ranks], firsts)]

    def private_part(self, ngrams: Ngrams, ids: Ids, places: _Array | None = None) -> Ngrams:
        """Without any n-gram that contains a phrase of `ids` which is not shared.

        This is for counts that include a model's writing, which may repeat a secret many times.
        If `ids` are this text in other tokens, `places` says where each lies among its own.
        """
        places = np.arange(len(ids)) if places is None else places
        wanted = torch.ones(len(ngrams.keys), dtype=torch.bool)
        nodes = tokens = torch.from_numpy(ids.astype(np.int64))
        for before in range(1, min(ORDER, len(ids))):
            nodes = ngrams.find(nodes[:-1], tokens[before:])
            wanted[self.unshared(nodes.numpy(), places)] = False
        return ngrams.pruned(wanted, private=True)
