"""An LSTM or GRU between two blocks."""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from cas.model.backbones.interface import Frame, State
from cas.model.backbones.layers import Dropout
from cas.model.devices import autocast, training_precision
from cas_spaces.coordinates.rnn import Rnn

_ONNX_GATES = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2]}
"""PyTorch's gates, in the order that ONNX has them."""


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
        content, key = rows[:, frame.sinks : frame.content_stop], f"{self.name}.content"
        # The next window reads the overlap again, so it needs the state from before the overlap.
        stride = frame.options.stride
        new, after[key] = self._run(content[:, :stride], before.get(key))
        parts = [rows[:, : frame.sinks], new]
        if stride and frame.inputs > stride:
            parts.append(self._run(content[:, stride:], after[key])[0])
        if frame.options.query:
            parts.append(self.over_outputs(rows[:, frame.content_stop :], before, after))
        return torch.cat(parts, 1)

    def over_outputs(self, rows: Tensor, before: State, after: State) -> Tensor:
        """For rows that each predict a token, and so are never read twice."""
        key = f"{self.name}.outputs"
        rows, after[key] = self._run(rows, before.get(key))
        return rows

    def _run(self, rows: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """`state` is [batch, layers, width], with an LSTM's two vectors side by side."""
        cell, vectors = self.cell, 1 + (self.cell.mode == "LSTM")
        if state is None:
            size = rows.shape[0], cell.num_layers, vectors * cell.hidden_size
            state = rows.new_zeros(size, dtype=torch.float32)
        start = [part.contiguous() for part in state.transpose(0, 1).chunk(vectors, -1)]
        run = self._in_onnx if torch.compiler.is_exporting() else self._in_pytorch
        outputs, *end = run(rows, start)
        change = self.out(self.dropout(outputs)).to(rows.dtype)
        state = torch.cat(end, -1).detach().float().transpose(0, 1)
        return rows + change if self.residual else change, state

    def _in_pytorch(self, rows: Tensor, start: list[Tensor]) -> Sequence[Tensor]:
        cell, is_cast = self.cell, self.training and self.casts_itself
        # Under autocast cuDNN takes float16, whose gradients vanish unless the loss is scaled,
        # and oneDNN has no 16-bit LSTM for a CPU that lacks the instructions.
        is_full = training_precision(rows.device) == torch.float32
        is_full |= rows.is_cuda and torch.get_autocast_dtype("cuda") != torch.float16
        dtype = torch.bfloat16 if is_cast else torch.float32
        rows, start = rows.to(dtype), [each.to(dtype) for each in start]
        weights = [each.to(dtype) for each in cell.parameters()]
        # cuDNN has a backward pass only for what it is told is training, and pruning needs one.
        settings = True, cell.num_layers, 0.0, torch.is_grad_enabled(), False, True
        with ExitStack() as stack:
            if is_cast or is_full:
                stack.enter_context(autocast(rows.device, torch.float32))
            if is_cast:  # cuDNN warns that it has to pack the weights, which a cast does anyway.
                stack.enter_context(warnings.catch_warnings(action="ignore"))
            if rows.is_cuda and not self.training:  # By default, its float32 has 10 bits.
                stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
            if cell.mode == "LSTM":
                return torch.lstm(rows, start, weights, *settings)
            return torch.gru(rows, start[0], weights, *settings)

    def _in_onnx(self, rows: Tensor, start: list[Tensor]) -> Sequence[Tensor]:
        """With ONNX's own LSTM and GRU, which take any length."""
        kind, width, (batch, length, _) = self.cell.mode, self.cell.hidden_size, rows.shape
        order, outputs, ends = _ONNX_GATES[kind], rows.transpose(0, 1), []
        options: Any = {"hidden_size": width}
        if kind == "GRU":
            options["linear_before_reset"] = 1
        for layer, weights in enumerate(self.cell.all_weights):
            inner, recurrent, *biases = (
                torch.cat([each.chunk(len(order))[gate] for gate in order])[None]
                for each in weights
            )
            state = (part[None, layer] for part in start)
            every, *end = torch.onnx.ops.symbolic_multi_out(
                kind,
                [outputs, inner, recurrent, torch.cat(biases, 1), None, *state],
                options,
                dtypes=[torch.float32] * (1 + len(start)),
                shapes=[(length, 1, batch, width), *[(1, batch, width)] * len(start)],
            )
            outputs = every[:, 0]
            ends.append(torch.cat(end, -1))
        return outputs.transpose(0, 1), torch.cat(ends)
