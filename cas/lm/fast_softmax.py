"""Two ways to make a softmax cheap to train: a hand-written gradient, and sampled classes."""

from typing import NamedTuple

import torch
from torch import Tensor

from cas.lm.vocabulary import chunks


class Gradients(NamedTuple):
    features: Tensor
    rows: Tensor
    bias: Tensor


@torch.no_grad()
def softmax_gradients(
    features: Tensor, rows: Tensor, bias: Tensor, targets: Tensor
) -> tuple[Tensor, Gradients]:
    """Total cross-entropy of `features @ rows.T + bias` and its gradients, a chunk at a time."""
    total = bias.new_zeros(())
    result = Gradients(torch.empty_like(features), torch.zeros_like(rows), torch.zeros_like(bias))
    if torch.is_autocast_enabled(features.device.type):
        low = torch.get_autocast_dtype(features.device.type)
        features, rows, bias = features.to(low), rows.to(low), bias.to(low)
    for part in chunks(features, len(rows)):
        errors = torch.addmm(bias, features[part], rows.T).softmax(-1)
        right = targets[part, None]
        chance = errors.gather(-1, right)
        total -= chance.float().clamp(min=1e-30).log().sum()
        errors = errors.scatter_(-1, right, chance - 1).to(rows.dtype)
        result.features[part] = errors @ rows
        result.rows.add_(errors.T @ features[part])
        result.bias.add_(errors.sum(0))
    return total, result


class Drawn(NamedTuple):
    classes: Tensor
    """Ascending."""
    correction: Tensor
    """Added to each one's logit, so that it also stands for the classes that were not drawn."""


class ClassSampler:
    """Draws a batch's own targets, and other classes by frequency up to a fixed number."""

    def __init__(self, shares: Tensor, most: int) -> None:
        self._shares, self._most = shares, most
        self._weights = shares**0.75

    def draw(self, targets: Tensor) -> Drawn | None:
        """None where sampling would save too little, or the targets might not fit."""
        if 2 * self._most > len(self._shares) or len(targets.unique()) > 0.75 * self._most:
            return None
        # Priority sampling: class i is in the top k with probability weight[i] / threshold.
        priority = self._weights / torch.rand_like(self._weights).clamp(min=1e-12)
        top = priority.index_fill(0, targets, torch.inf).topk(self._most + 1)
        classes = top.indices[:-1].sort().values
        missed = (1 - self._weights[classes] / top.values[-1]).clamp(min=0)
        no_target = torch.exp(-len(targets) * self._shares[classes])
        return Drawn(classes, -torch.log1p(-missed * no_target))
