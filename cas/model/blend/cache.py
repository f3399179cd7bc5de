"""A neural cache (Grave et al. 2017): similar earlier positions vote for what followed them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cas.model.blend.parts import Evidence, Tables, Text
from cas.model.devices import BITS_PER_NAT

CACHE_TOKENS = 2000
MOST_AXES = 32

_BLOCK_ROWS = {"cpu": 64, "cuda": 2048}
_RECENT_TOKENS = 20
"""A vote of age t is divided by (1 + t / this) ** fading."""
_MOST_AGEING = 5
"""No less than log(1 + CACHE_TOKENS / _RECENT_TOKENS)."""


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
    """[few, width]: the keys' principal directions. The gate sees a key's part along each."""

    @classmethod
    def around(cls, centre: Tensor, sharpness: float, axes: Tensor) -> "Cache":
        """With two views, on either side of the `sharpness` that would suit one alone."""
        both = centre.new_tensor([1.25, 0.5]) * sharpness
        return cls(centre=centre, sharpness=both, fading=centre.new_tensor([0.25, 1]), axes=axes)

    def keys(self, features: Tensor) -> Tensor:
        return F.normalize(features.float() - self.centre, dim=-1)

    def evidence(self, text: Text, targets: Tensor) -> Evidence:
        """For the last positions of `text`, which is one row, and their `targets` [1, count]."""
        length, rows = len(text.positions), _BLOCK_ROWS[text.ids.device.type]
        places = torch.arange(length, device=text.ids.device)
        openings = places - text.positions
        bounds, begin = openings.tolist(), length - targets.shape[1]
        fades = self._fades(rows, rows + min(CACHE_TOKENS, int(text.positions.max())))
        # Ids are exact as floats, and a comparison that gives floats is far faster.
        followers, wanted = text.ids.roll(-1, 1).float(), targets[..., None].float()
        signals, probs = [], []
        for start in range(begin, length, rows):
            stop, first = min(length, start + rows), max(0, bounds[start], start - CACHE_TOKENS)
            own = fades[..., start - stop :, first - stop :]
            if bounds[stop - 1] > first:  # A sequence opens here, and hears nothing before it.
                own = own.masked_fill(places[first:stop] < openings[start:stop, None], -torch.inf)
            weights, totals, seen = self._votes(text.part(first, stop), own)
            right = torch.empty_like(weights[0])
            torch.eq(
                followers[:, None, first:stop], wanted[:, start - begin : stop - begin], out=right
            )
            probs.append(weights.mul_(right).sum(-1, keepdim=True) / totals)
            signals.append(seen)
        return Evidence(torch.cat(signals), torch.cat(probs, 2).flatten(1).T)

    def shares(self, text: Text, count: int) -> tuple[Tensor, Tensor]:
        """Signals, and each voter's share [views, batch × count, time], at the last positions.

        Each row of `text` is one sequence.
        """
        weights, totals, signals = self._votes(text, self._fades(count, text.ids.shape[1]))
        return signals, (weights / totals).flatten(1, 2)

    def _fades(self, count: int, length: int) -> Tensor:
        """[views, 1, count, length]: log2 of each vote's weight by age, at the last positions."""
        places = torch.arange(length, device=self.fading.device)
        ages = places[length - count :, None] - places
        ageing = (1 + ages.clamp(min=0) / _RECENT_TOKENS).log2()
        fades = -self.fading[:, None, None, None] * ageing
        return fades.masked_fill((ages <= 0) | (ages > CACHE_TOKENS), -torch.inf)

    def _votes(self, text: Text, fades: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Weights [views, batch, count, time], their totals, and signals [batch × count, few]."""
        count, sharpness = fades.shape[2], self.sharpness[:, None, None, None]
        keys, voters = text.keys[:, -count:], text.positions[-count:].clamp(max=CACHE_TOKENS)
        weights = fades.addcmul(keys @ text.keys.mT, sharpness * BITS_PER_NAT).exp2_()
        # The least that one vote can weigh. It stands in where there are no voters.
        floors = (-sharpness - _MOST_AGEING * self.fading[:, None, None, None]).exp()
        totals = weights.sum(-1, keepdim=True).maximum(floors)
        best = weights[0].amax(-1, keepdim=True).maximum(floors[0])
        fullness = (voters[:, None] + 1.0).log().expand_as(best)
        signals = [best.log() / self.sharpness[0], (best / totals[0]).log(), fullness]
        if len(self.axes):
            signals.append(keys @ self.axes.T)
        return weights, totals, torch.cat(signals, -1).flatten(0, 1)


def stand_in_cache(width: int, device: str | torch.device = "cpu") -> Cache:
    """As large and as slow as a fitted one."""
    axes = torch.zeros(min(MOST_AXES, width), width, device=device)
    return Cache.around(axes[0].clone(), 1, axes)
