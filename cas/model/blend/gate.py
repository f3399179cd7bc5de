"""The small network that weighs a blend's distributions, and its fitting."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cas.model.blend.parts import Tables

FOLDS = 4

_BATCH_ROWS = 512
_STEPS = (60, 300)
_RATE = 0.03
_CONSTANTS_RATE = 0.15
_PRIOR_ROWS = 4.0
"""Weight decay: each squared weight costs as much as this many nats in the whole text."""


def folds_of(ids: Tensor, positions: Tensor) -> Tensor:
    """Which of a gate's copies serves each position. It follows from the context alone."""
    return (ids + positions) % FOLDS


class Gate(Tables):
    """`FOLDS` copies of a network with one hidden layer, each fitted without the tokens it serves.

    So the text that the gate was fitted on gets a cross-fitted perplexity from ordinary scoring.
    With no hidden units the weights are constants.
    """

    limits: Tensor
    """[2, signals]: the range met in fitting, beyond which the gate does not extrapolate."""
    inner: Tensor
    """[FOLDS, hidden, signals]"""
    inner_bias: Tensor
    """[FOLDS, hidden, 1]"""
    outer: Tensor
    """[FOLDS, distributions, hidden]"""
    outer_bias: Tensor
    """[FOLDS, distributions, 1]"""

    @classmethod
    def initial(cls, limits: Tensor, hidden: int, outputs: int, draws: torch.Generator) -> "Gate":
        """Most of the weight starts with the network, which is the first of the `outputs`."""
        inner = 0.2 * torch.randn(hidden, limits.shape[1], generator=draws)
        return cls(
            limits=limits,
            inner=inner.repeat(FOLDS, 1, 1),
            inner_bias=torch.zeros(FOLDS, hidden, 1),
            outer=torch.zeros(FOLDS, outputs, hidden),
            outer_bias=2 * torch.eye(outputs, 1).repeat(FOLDS, 1, 1),
        )

    def log_weights(self, signals: Tensor, folds: Tensor, absent: Tensor) -> Tensor:
        """[rows, distributions]. Those that are `absent`, of the same shape, get no weight."""
        logits = self.logits(signals)[folds, :, torch.arange(folds.shape[0], device=folds.device)]
        return logits.masked_fill(absent, -torch.inf).log_softmax(-1)

    def logits(self, signals: Tensor) -> Tensor:
        """[FOLDS, distributions, rows]: with the long axis last, fitting is faster."""
        low, high = self.limits
        scaled = (2 * signals.clamp(low, high) - low - high) * (2 / (high - low).clamp(min=1e-3))
        hidden = self.inner_bias.baddbmm(self.inner, scaled.T.expand(FOLDS, -1, -1)).tanh()
        return self.outer_bias.baddbmm(self.outer, hidden)


class Examples(NamedTuple):
    signals: Tensor
    """[rows, signals]"""
    log_probs: Tensor
    """[rows, distributions]: of the target, the network's first."""
    folds: Tensor
    """[rows]"""
    absent: Tensor
    """[rows, distributions]"""

    def nats(self, gate: Gate) -> Tensor:
        weights = gate.log_weights(self.signals, self.folds, self.absent)
        return -(weights + self.log_probs).logsumexp(-1)


@torch.enable_grad()
def fit_gate(examples: Examples, hidden: int, beat: Callable[[], None], length: float = 1) -> Gate:
    """By maximum likelihood. `examples` are on the CPU, and the same ones give the same gate.

    It takes `length` times the usual steps.
    """
    generator = torch.Generator().manual_seed(0)
    rows, outputs = examples.log_probs.shape
    limits = torch.stack(tuple(examples.signals.aminmax(dim=0)))
    gate = Gate.initial(limits, hidden, outputs, generator)
    # Scaling a row moves no gradient, and the floor keeps slow subnormal numbers out.
    probs = examples.log_probs.softmax(-1).clamp(min=1e-12)
    barred = examples.absent * -1e4
    unserved = examples.folds != torch.arange(FOLDS)[:, None]
    steps = min(max(rows // 50, _STEPS[0]), _STEPS[1]) if hidden else _STEPS[0]
    steps = round(length * steps)
    fitted = [tensor.requires_grad_() for tensor in gate.buffers() if tensor is not limits]
    optimiser = torch.optim.Adam(fitted, _RATE if hidden else _CONSTANTS_RATE, betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, total_iters=steps)
    for _ in range(steps):
        batch = torch.randint(rows, (_BATCH_ROWS,), generator=generator)
        shares = (gate.logits(examples.signals[batch]) + barred[batch].T).softmax(1)
        nats = -((shares * probs[batch].T).sum(1)).log()
        decay = _PRIOR_ROWS / rows * (gate.inner.square().sum() + gate.outer.square().sum())
        optimiser.zero_grad()
        ((nats * unserved[:, batch]).mean(1).sum() + decay).backward()
        optimiser.step()
        schedule.step()
        beat()
    return Gate(**{name: tensor.detach() for name, tensor in gate.named_buffers()})
