"""What the parts of a blend read, and what they give the gate."""

from typing import NamedTuple

from torch import Tensor, nn


class Tables(nn.Module):
    """Named tensors that move with a model to its device, but stay out of its `state_dict`."""

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)


class Text(NamedTuple):
    """Tokens that the network has read. A row may hold several sequences, one after another."""

    ids: Tensor
    """[batch, time]"""
    positions: Tensor
    """[time]: how many tokens of its own sequence come before each."""
    keys: Tensor
    """[batch, time, width]: the cache's form of the features at each token."""

    def part(self, start: int, stop: int | None = None) -> "Text":
        return Text(self.ids[:, start:stop], self.positions[start:stop], self.keys[:, start:stop])

    def select(self, rows: Tensor) -> "Text":
        return Text(self.ids[rows], self.positions, self.keys[rows])


class Evidence(NamedTuple):
    """One part's view of some predictions."""

    signals: Tensor
    """[rows, signals], for the gate. They never depend on the target: that keeps the sum at one."""
    probs: Tensor
    """[rows, distributions]: the probability that each of the part's own gives the target."""
