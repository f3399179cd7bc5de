"""An LSTM or GRU between two blocks."""

import warnings
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from cas.model.backbones.interface import Frame, State
from cas.model.backbones.layers import Dropout
from cas.model.devices import autocast, training_precision
from cas_spaces.coordinates.rnn import Rnn


class Recurrence(nn.Module):
    """Each stream has a state of its own: over the two joined, queries would see the future."""

    casts_itself = False
    """Whether it trains in bfloat16, which autocast cannot ask of cuDNN."""

    def __init__(self, rnn: Rnn, width: int) -> None:
        super().__init__()
        self.name, self.residual = str(rnn), rnn.residual
        cell = nn.LSTM if rnn.kind == "lstm" else nn.GRU
        self.cell = cell(width, rnn.width, rnn.layers, batch_first=True)
        self.out = nn.Linear(rnn.width, width)
        self.dropout = Dropout()
        if rnn.residual:
            nn.init.zeros_(self.out.weight)
            nn.init.zeros_(self.out.bias)

    def between_blocks(self, rows: Tensor, frame: Frame, before: State, after: State) -> Tensor:
        lead, content, query = rows.tensor_split([frame.lead, frame.content_stop], 1)
        # The next window reads the overlap again, so it needs the state from before the overlap.
        new, overlap = content.tensor_split([frame.options.stride or frame.inputs], 1)
        key = f"{self.name}.content"
        new, after[key] = self._run(new, before.get(key))
        if overlap.shape[1]:
            overlap, _ = self._run(overlap, after[key])
        if query.shape[1]:
            query = self.over_outputs(query, before, after)
        return torch.cat([lead, new, overlap, query], 1)

    def over_outputs(self, rows: Tensor, before: State, after: State) -> Tensor:
        """For rows that each predict a token, and so are never read twice."""
        key = f"{self.name}.outputs"
        rows, after[key] = self._run(rows, before.get(key))
        return rows

    def _run(self, rows: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """`state` is [batch, layers, width], with an LSTM's two vectors side by side."""
        paired = isinstance(self.cell, nn.LSTM)
        start = None
        if state is not None:
            parts = [part.contiguous() for part in state.transpose(0, 1).chunk(1 + paired, -1)]
            start = tuple(parts) if paired else parts[0]
        if self.training and self.casts_itself:
            outputs, end = self._in_bfloat16(rows, start)
        else:
            # Under autocast cuDNN takes float16, whose gradients vanish unless the loss is scaled,
            # and oneDNN has no 16-bit LSTM for a CPU that lacks the instructions.
            full = training_precision(rows.device) == torch.float32
            full |= rows.is_cuda and torch.get_autocast_dtype("cuda") != torch.float16
            with autocast(rows.device, torch.float32) if full else nullcontext():
                outputs, end = self.cell(rows.float() if full else rows, start)
        change = self.out(self.dropout(outputs)).to(rows.dtype)
        state = (torch.cat(end, -1) if paired else end).detach().float().transpose(0, 1)
        return rows + change if self.residual else change, state

    def _in_bfloat16(self, rows: Tensor, start: Any) -> tuple[Tensor, Any]:
        """The weights and their gradients stay in float32."""
        cell, paired = self.cell, isinstance(self.cell, nn.LSTM)
        zeros = rows.new_zeros(cell.num_layers, len(rows), cell.hidden_size)
        parts = [zeros] * (1 + paired) if start is None else start if paired else [start]
        state = [part.bfloat16() for part in parts]
        weights = [each.bfloat16() for each in cell.parameters()]
        settings = True, cell.num_layers, 0.0, True, False, True  # As `cell` would pass them.
        # cuDNN warns that it has to pack the weights, which a cast has to do anyway.
        with autocast(rows.device, torch.float32), warnings.catch_warnings(action="ignore"):
            if not paired:
                return torch.gru(rows.bfloat16(), state[0], weights, *settings)
            outputs, *end = torch.lstm(rows.bfloat16(), state, weights, *settings)
        return outputs, end
