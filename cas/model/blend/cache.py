"""A neural cache (Grave et al. 2017): like places in the text vote for what followed them."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cas.model.blend.parts import Evidence, Tables, Text
from cas.model.devices import BITS_PER_NAT

CACHE_TOKENS = 2000
MOST_AXES = 32

_BLOCK_ROWS = {"cpu": 64, "cuda": 2048}
_RECENT_TOKENS = 20
_MOST_AGEING = 5
"""No less than `_ageing(CACHE_TOKENS)`."""


class Votes(NamedTuple):
    """For a block of places. One that opens its sequence has no votes at all."""

    weights: Tensor
    """[views, batch, places, voters], not yet divided by `totals`."""
    tokens: Tensor
    """[batch, 1, voters]"""
    totals: Tensor
    """[views, batch, places, 1]"""
    signals: Tensor
    """[batch, places, signals]"""


def _ageing(ages: Tensor) -> Tensor:
    return (1 + ages.clamp(min=0) / _RECENT_TOKENS).log()


class Cache(Tables):
    """Softmaxes over the cosine similarity of the present features to the last `CACHE_TOKENS`.

    Each is a view. A sharp one finds a phrase again, and a soft one that fades finds the topic.
    """

    centre: Tensor
    """[width]: the mean of the features, without which all would look alike."""
    sharpness: Tensor
    """[views]: multiplies the similarities. At most 64, so that the weights fit in float32."""
    fading: Tensor
    """[views]: the power of its age by which a vote is divided."""
    axes: Tensor
    """[few, width]: the keys' principal directions, along which the gate sees a place's own."""

    @classmethod
    def around(cls, centre: Tensor, sharpness: float, axes: Tensor) -> "Cache":
        """With two views, on either side of the `sharpness` that would suit one alone."""
        both = centre.new_tensor([1.25, 0.5]) * sharpness
        return cls(centre=centre, sharpness=both, fading=centre.new_tensor([0.25, 1]), axes=axes)

    @property
    def views(self) -> int:
        return len(self.sharpness)

    def keys(self, features: Tensor) -> Tensor:
        return F.normalize(features.float() - self.centre, dim=-1)

    def evidence(self, text: Text, targets: Tensor) -> Evidence:
        """For the last places of `text`, whose `targets` are [batch, count]."""
        signals, chances, done = [], [], 0
        for votes in self._votes(text, targets.shape[1]):
            wanted = targets[:, done : (done := done + votes.weights.shape[2]), None]
            # Ids are exact as floats, and a comparison that gives floats is far faster.
            right = torch.eq(
                votes.tokens.float(), wanted.float(), out=torch.empty_like(votes.weights[0])
            )
            chances.append(votes.weights.mul_(right).sum(-1, keepdim=True) / votes.totals)
            signals.append(votes.signals)
        return Evidence(torch.cat(signals, 1).flatten(0, 1), torch.cat(chances, 2).flatten(1).T)

    def distribution(self, text: Text, count: int, size: int) -> tuple[Tensor, Tensor]:
        """Signals, and probabilities [views, batch × count, size], at the last places of `text`."""
        result, signals, done = text.keys.new_zeros(self.views, len(text.ids), count, size), [], 0
        for votes in self._votes(text, count):
            rows = result[:, :, done : (done := done + votes.weights.shape[2])]
            rows.scatter_add_(
                3, votes.tokens.expand_as(votes.weights), votes.weights / votes.totals
            )
            signals.append(votes.signals)
        return torch.cat(signals, 1).flatten(0, 1), result.flatten(1, 2)

    def log_fades(self, ages: Tensor) -> Tensor:
        """[views, 1, places, voters], from the votes' `ages` [places, voters]."""
        return -self.fading[:, None, None, None] * _ageing(ages)

    def tally(self, weights: Tensor, keys: Tensor, voters: Tensor) -> tuple[Tensor, Tensor]:
        """The totals and the signals of `Votes`, for places with these keys and so many voters."""
        floors = (-self.sharpness - _MOST_AGEING * self.fading).exp()
        totals = weights.sum(-1, keepdim=True).maximum(floors[:, None, None, None])
        best = weights[0].amax(-1, keepdim=True).maximum(floors[0])
        heard = (voters[:, None] + 1.0).log().expand_as(best)
        signals = [best.log() / self.sharpness[0], (best / totals[0]).log(), heard]
        return totals, torch.cat([*signals, keys @ self.axes.T] if len(self.axes) else signals, -1)

    def _votes(self, text: Text, count: int) -> Iterator[Votes]:
        length, device = len(text.positions), text.ids.device
        places = torch.arange(length, device=device)
        voters = text.positions.clamp(max=CACHE_TOKENS)
        oldest = places - voters
        bounds, rows = oldest.tolist(), min(count, _BLOCK_ROWS[device.type])
        followers = text.ids.roll(-1, 1)[:, None]  # The last is wrong, but never gets a vote.
        reach = int(voters[-count:].max())
        ages = places[:rows, None] + reach - torch.arange(reach + rows, device=device)
        fades = self.log_fades(ages) * BITS_PER_NAT
        sharpness = self.sharpness[:, None, None, None] * BITS_PER_NAT
        for start in range(length - count, length, rows):
            stop, first = min(length, start + rows), bounds[start]
            keys = text.keys[:, start:stop]
            own = fades[..., : stop - start, reach + first - start : reach + stop - start]
            weights = own.addcmul(keys @ text.keys[:, first:stop].mT, sharpness).exp2_()
            # Only the two edges hold voters that some of these places must not hear.
            left, right = slice(first, bounds[stop - 1]), slice(start, stop)
            weights[..., : left.stop - first].mul_(places[left] >= oldest[right, None])
            weights[..., start - first :].tril_(-1)
            yield Votes(
                weights, followers[..., first:stop], *self.tally(weights, keys, voters[right])
            )


def stand_in_cache(width: int, device: str | torch.device = "cpu") -> Cache:
    """As large and as slow as a fitted one."""
    axes = torch.zeros(min(MOST_AXES, width), width, device=device)
    return Cache.around(axes[0].clone(), 1, axes)
