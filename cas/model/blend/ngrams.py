"""Looking up an interpolated n-gram model, which is a trie held in one sorted array."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from cas.model.blend.parts import Evidence, Tables, Text

ORDER = 5


class Ngrams(Tables):
    """p(token | context) = share(context, token) + backoff(context) × p(token | shorter context).

    Each n-gram is a node: unigrams first, at their ids, and last a node that stands for all that
    are missing. The model of each order from 1 to `ORDER` is a distribution of its own.
    """

    keys: Tensor
    """[nodes], ascending: the context's node × the vocabulary's size + the last token."""
    shares: Tensor
    """[nodes]: discounted probabilities. Those of unigrams are complete, and sum to one."""
    backoffs: Tensor
    """[nodes below the highest order + 1]"""
    log_counts: Tensor
    """As `backoffs`: log(1 + the counts of all that followed this context)."""

    def __init__(self, tables: dict[str, Tensor], private: bool, backoff_scale: float = 1) -> None:
        super().__init__(**tables)
        self.vocabulary_size = -int(self.keys[0])  # The context of a unigram is node -1.
        self.private = private
        """Whether it holds only phrases that different documents share: see `privacy.py`."""
        self.backoff_scale = backoff_scale
        """The odds of backing off, as a multiple of Kneser-Ney's."""

    @property
    def count(self) -> int:
        """Of n-grams of two tokens or more."""
        return len(self.keys) - self.vocabulary_size - 1

    def rescaled(self, backoff_scale: float) -> "Ngrams":
        """The same counts, with another `backoff_scale`. Each order still sums to one."""
        size, scaled = self.vocabulary_size, self.backoffs * (backoff_scale / self.backoff_scale)
        totals, shares = 1 - self.backoffs + scaled, self.shares.clone()
        shares[size:-1] /= totals[self.keys[size:-1] // size]
        tables = dict(self.named_buffers()) | {"shares": shares, "backoffs": scaled / totals}
        return Ngrams(tables, self.private, backoff_scale)

    def orders(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """From bigrams up: its nodes, and the nodes of each without its last and its first id."""
        size = start = self.vocabulary_size
        suffixes = torch.full_like(self.keys, -1)
        for _ in range(ORDER - 1):
            nodes = slice(start, start := int(torch.searchsorted(self.keys, start * size)))
            contexts = self.keys[nodes] // size
            suffixes[nodes] = self.find(suffixes[contexts], self.keys[nodes] % size)
            yield nodes, contexts, suffixes[nodes]

    def pruned(self, wanted: Tensor, private: bool) -> "Ngrams":
        """With the `wanted` [nodes] that contain no other. The rest pass their probability down."""
        size, kept = self.vocabulary_size, torch.arange(len(self.keys)) < self.vocabulary_size
        for nodes, contexts, suffixes in self.orders():
            kept[nodes] = wanted[nodes] & kept[contexts] & kept[suffixes]
        inner, kept[-1] = int(kept[: len(self.backoffs) - 1].sum()) + 1, True
        keys, shares = self.keys[kept], self.shares[kept]
        contexts = (kept.cumsum(0) - 1)[keys[size:-1] // size]
        keys[size:-1] = contexts * size + keys[size:-1] % size
        totals = torch.bincount(contexts, shares[size:-1].double(), inner)
        log_counts = self.log_counts[kept[: len(self.log_counts)].nonzero()[: inner - 1, 0]]
        tables = {"keys": keys, "shares": shares, "backoffs": (1 - totals).float()}
        tables["log_counts"] = F.pad(log_counts, (0, 1)) * (totals > 0)
        return Ngrams(tables, private, self.backoff_scale)

    def holds(self, text: Text, targets: Tensor) -> Tensor:
        """For each target of one row: whether the longest n-gram that ends in it is here."""
        longest = text.positions.clamp(max=ORDER - 2)[:, None]
        contexts = self.contexts(text, len(targets)).gather(1, longest)[:, 0]
        return self.find(contexts, targets) < len(self.keys) - 1

    def contexts(self, text: Text, count: int) -> Tensor:
        """[batch × count, ORDER - 1]: at the last positions, the nodes of the last 1, 2, … ids."""
        text = text.part(-count - ORDER)
        found, missing = [text.ids], len(self.keys) - 1
        for _ in range(ORDER - 2):  # Each extends the next shorter context of the position before.
            before = F.pad(found[-1], (1, 0), value=missing)[:, :-1]
            found.append(self.find(before.where(text.positions > 0, missing), text.ids))
        return torch.stack(found, -1)[:, -count:].flatten(0, 1)

    def signals(self, contexts: Tensor) -> Tensor:
        """[rows, 2 × (ORDER - 1)]: each context's log count, and its back-off weight."""
        rows = contexts.clamp(max=len(self.backoffs) - 1)
        return torch.cat([self.log_counts[rows].float(), self.backoffs[rows]], 1)

    def evidence(self, contexts: Tensor, targets: Tensor) -> Evidence:
        """The probs are [rows, ORDER], lowest order first."""
        shares = self.shares[self.find(contexts, targets[:, None])]
        probs = [self.shares[targets]]
        for share, backoff in zip(shares.T, self._backoffs(contexts).T, strict=True):
            probs.append(share + backoff * probs[-1])
        return Evidence(self.signals(contexts), torch.stack(probs, 1))

    def distribution(self, contexts: Tensor, weights: Tensor) -> Tensor:
        """[rows, vocabulary]: the sum of each order's model times its `weights` [rows, ORDER]."""
        size, weights, backoffs = self.vocabulary_size, weights.clone(), self._backoffs(contexts)
        for order in reversed(range(ORDER - 1)):
            weights[:, order] += weights[:, order + 1] * backoffs[:, order]
        result = (weights[:, :1] * self.shares[:size]).flatten()
        # The tokens that followed a context lie side by side.
        starts = torch.searchsorted(self.keys, contexts.flatten() * size)
        lengths = torch.searchsorted(self.keys, (contexts.flatten() + 1) * size) - starts
        owners = torch.repeat_interleave(lengths)
        nodes = torch.arange(owners.shape[0], device=owners.device)
        nodes += (starts + lengths - lengths.cumsum(0))[owners]
        places = owners // (ORDER - 1) * size + self.keys[nodes] % size
        result.scatter_add_(0, places, self.shares[nodes] * weights[:, 1:].flatten()[owners])
        return result.view(-1, size)

    def _backoffs(self, contexts: Tensor) -> Tensor:
        return self.backoffs[contexts.clamp(max=len(self.backoffs) - 1)]

    def find(self, contexts: Tensor, tokens: Tensor) -> Tensor:
        """The node of each context extended by its token, or the last node if there is none."""
        wanted = (contexts * self.vocabulary_size + tokens).contiguous()
        nodes = torch.searchsorted(self.keys, wanted)
        return nodes.where(self.keys[nodes] == wanted, len(self.keys) - 1)
