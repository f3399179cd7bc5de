"""The vocabulary of most families: a table of embeddings and a plain softmax."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cas.lm.heads import Shortlist
from cas.lm.vocabulary import BaseVocabulary, Side, Vocabulary


class FlatVocabulary(BaseVocabulary):
    """One row for each id, and a full softmax."""

    def __init__(self, size: int, width: int, tied: bool) -> None:
        super().__init__()
        self.size, self.tied = size, tied
        self.input = nn.Parameter(torch.empty(size, width))
        self.output = None if tied else nn.Parameter(torch.empty(size, width))
        self.bias = nn.Parameter(torch.empty(size))

    def _table(self) -> Tensor:
        return self.input if self.output is None else self.output

    def embed(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.input)

    def log_probs(self, features: Tensor) -> Tensor:
        return F.linear(features, self._table(), self.bias).float().log_softmax(-1)

    def output_rows(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        return self._table()[ids], self.bias[ids]

    def tunable(self, kept: Tensor, side: Side) -> Vocabulary:
        head = Shortlist(self, kept)
        if side == "input":
            head.rows.data[: len(kept)] = self.input[kept]
        return head
