"""A moving average of the weights, which is what a run with several checks scores and keeps.

Until the learning rate has fallen the weights jitter, so early checks would look too poor.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from cas.model.model import LanguageModel


class MovingAverage:
    def __init__(self, model: LanguageModel, stored: Mapping[str, Tensor]) -> None:
        """`model` holds a stored average, and moves on to the weights that it was an average of."""
        parameters = dict(model.named_parameters())
        self._parameters = {name: p for name, p in parameters.items() if p.requires_grad}
        self.weights: dict[str, Tensor] = {}
        for name, parameter in self._parameters.items():
            difference, exact = stored.get(f"{name}/lead"), stored.get(f"{name}/latest")
            if difference is not None or exact is not None:
                self.weights[name] = parameter.detach().clone()
            if difference is not None:
                parameter.data += difference.to(parameter.device)
            if exact is not None:
                parameter.data.copy_(exact)

    @torch.no_grad()
    def update(self, count: int, recency: float) -> None:
        """Take in the `count`-th weights. About the last 1 / `recency` of them matter."""
        latest: Mapping[str, Tensor] = self._parameters
        if held := [latest[name] for name in self.weights]:
            torch._foreach_lerp_([*self.weights.values()], held, recency / (count - 1 + recency))
        self.weights |= {n: p.detach().clone() for n, p in latest.items() if n not in self.weights}

    @contextmanager
    def applied(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        # By copying, since cuDNN wants an RNN's weights to stay where they are.
        for name, average in self.weights.items():
            latest = self._parameters[name].detach().clone()
            self._parameters[name].data.copy_(average)
            average.copy_(latest)

    def differences(self, exact: bool) -> dict[str, Tensor]:
        """What `__init__` needs beside the average. A small difference rounds well to 16 bits."""
        latest = {name: self._parameters[name].detach() for name in self.weights}
        if exact:
            return {f"{name}/latest": weights for name, weights in latest.items()}
        return {
            f"{n}/lead": (weights - self.weights[n]).bfloat16() for n, weights in latest.items()
        }
