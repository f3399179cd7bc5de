"""Ranking a model's own training text fairly beside text that it has not seen.

A network finds what it was trained on easier than other text of the same kind. Left alone, that
sorts a corpus by its hidden split: on 1,200 queries only 27% of the held-out rows made the better
half, even without the blend.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from cas.data.shingles import in_batches
from cas.model.blend.parts import Text
from cas.model.model import Loaded

_FEWEST_ROWS = 10
"""Of each kind, for their medians to be compared."""
_MOST_FACTOR = 1.5
"""It was 1.2 to 1.3 for bert-tiny at its best validation score on 15,000 to 40,000 words."""
_FOREIGN_FACTOR = 2
"""Of the median training row's cost. Nine held-out queries in ten cost less, and books more."""


def were_trained_on(loaded: Loaded, texts: Iterable[str]) -> Iterator[bool]:
    """For each text. A model with neither a record of its text nor every phrase of it says no."""
    for batch in in_batches(texts):
        yield from loaded.seen.overlaps(batch) if loaded.seen else _in_tables(loaded, batch)


def _in_tables(loaded: Loaded, texts: Sequence[str]) -> Sequence[bool]:
    """Models from before `SeenText` have a blend that holds all of a training row's n-grams."""
    model, lexicon = loaded.model, loaded.lexicon
    if model.blend is None or model.blend.ngrams is None or model.blend.private:
        return [False] * len(texts)
    rows = [[*lexicon.spell(lexicon.split(text)).ids, lexicon.conventions.end_id] for text in texts]
    targets = torch.tensor([token for row in rows for token in row], device=model.device)
    positions = torch.tensor([at for row in rows for at in range(len(row))], device=model.device)
    ids = targets.roll(1)[None]  # Each row then opens with the end mark of the one before.
    held = model.blend.ngrams.holds(Text(ids, positions, ids[..., None][..., :0]), targets)
    return [bool(each.all()) for each in held.cpu().split([len(row) for row in rows])]


def levelled(costs: NDArray[np.float64], is_trained: NDArray[np.bool_]) -> NDArray[np.float64]:
    """`costs`, with those of training rows multiplied so that their median is the held-out rows'.

    The held-out rows are taken to be the cheapest of the others, up to half as many as the
    training rows, since CAS holds out no more. So foreign text in the mix hardly moves the factor.
    """
    is_ranked = np.isfinite(costs)
    trained, others = costs[is_ranked & is_trained], costs[is_ranked & ~is_trained]
    if len(trained) < _FEWEST_ROWS:
        return costs
    usual = np.median(trained)
    held_out = np.sort(others[others < _FOREIGN_FACTOR * usual])[: len(trained) // 2]
    if len(held_out) < _FEWEST_ROWS:
        return costs
    return np.where(is_trained, np.clip(np.median(held_out) / usual, 1, _MOST_FACTOR), 1) * costs
