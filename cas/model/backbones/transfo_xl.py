"""Transformer-XL (Dai et al. 2019), reading the layout of its published checkpoint."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import pairwise
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cas.model.backbones.interface import Between, ForwardOptions, Frame, State
from cas.model.backbones.published import Published, Size, in_blocks
from cas.model.backbones.relative import Relative, RelativeConfig
from cas.model.heads import BaseVocabulary, Side, Tail, Vocabulary
from cas.model.softmax import cross_entropy, linear_nats, row_slices

_BLOCK_NAMES = {
    "attention.qkv": ["dec_attn.qkv_net"],
    "attention.distance": ["dec_attn.r_net"],
    "attention.out": ["dec_attn.o_net"],
    "attention_norm": ["dec_attn.layer_norm"],
    "feed.up": ["pos_ff.CoreNet.0"],
    "feed.down": ["pos_ff.CoreNet.3"],
    "feed_norm": ["pos_ff.layer_norm"],
}


class Cluster(nn.Module):
    def __init__(self, start: int, stop: int, narrow: int, width: int) -> None:
        super().__init__()
        self.start, self.stop = start, stop
        self.table = nn.Parameter(torch.empty(stop - start, narrow))
        self.bias = nn.Parameter(torch.empty(stop - start))
        self.into = nn.Parameter(torch.empty(width, narrow))
        self.out = nn.Parameter(torch.empty(width, narrow))

    def holds(self, ids: Tensor) -> Tensor:
        return (ids >= self.start) & (ids < self.stop)

    def places(self, ids: Tensor) -> Tensor:
        """In its table. An id that it does not hold gets the nearest."""
        return ids.clamp(self.start, self.stop - 1) - self.start

    def nats(self, features: Tensor, targets: Tensor) -> Tensor:
        return linear_nats(features @ self.out, self.table, self.bias, self.places(targets))

    def logits(self, features: Tensor) -> Tensor:
        return F.linear(features @ self.out, self.table, self.bias).float()


class AdaptiveVocabulary(BaseVocabulary):
    """Rarer words get narrower vectors.

    The first softmax covers the first cluster's words, then one gate for each other cluster.
    """

    tied = False  # The two sides share their tables, but not every projection.

    def __init__(self, bounds: list[int], narrow_widths: list[int], width: int) -> None:
        super().__init__()
        self.size, self.width = bounds[-1], width
        self.clusters: Any = nn.ModuleList(
            Cluster(start, stop, narrow, width)
            for (start, stop), narrow in zip(pairwise(bounds), narrow_widths, strict=True)
        )
        self.gate = nn.Parameter(torch.empty(len(narrow_widths) - 1, narrow_widths[0]))
        self.gate_bias = nn.Parameter(torch.empty(len(narrow_widths) - 1))

    def embed(self, ids: Tensor) -> Tensor:
        return self._project(ids, "into")

    def output_rows(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        bias = torch.cat([cluster.bias for cluster in self.clusters])
        return self._project(ids, "out"), bias[ids]

    def _project(self, ids: Tensor, through: Literal["into", "out"]) -> Tensor:
        vectors = self.gate.new_zeros(*ids.shape, self.width)
        for cluster in self.clusters:
            narrow = F.embedding(cluster.places(ids), cluster.table)
            own = F.linear(narrow, getattr(cluster, through)).float()
            vectors = own.where(cluster.holds(ids)[..., None], vectors)
        return vectors

    def _first_logits(self, features: Tensor) -> Tensor:
        first = self.clusters[0]
        gates = F.linear(features @ first.out, self.gate, self.gate_bias).float()
        return torch.cat([first.logits(features), gates], -1)

    def log_probs(self, features: Tensor) -> Tensor:
        first, *others = self.clusters
        classes = self._first_logits(features).log_softmax(-1)
        tails = [
            classes[:, index, None] + cluster.logits(features).log_softmax(-1)
            for index, cluster in enumerate(others, first.stop)
        ]
        return torch.cat([classes[:, : first.stop], *tails], -1)

    def tails(self) -> list[Tail]:
        return [Tail(each.holds, each.nats, len(each.bias)) for each in self.clusters[1:]]

    def class_nats(self, features: Tensor, targets: Tensor) -> Tensor:
        first, *others = self.clusters
        classes = first.places(targets) + sum(targets >= cluster.start for cluster in others)
        parts = row_slices(features, first.stop)
        return torch.cat(
            [cross_entropy(self._first_logits(features[p]), classes[p]) for p in parts]
        )

    def tunable(self, kept: Tensor, side: Side) -> Vocabulary:
        """Already cheap, so it is trained whole, and one copy can serve both sides."""
        copy = deepcopy(self)
        copy.tied = True
        return copy


class TransfoXlConfig(RelativeConfig):
    d_embed: Size
    mem_len: int = 0
    cutoffs: Sequence[int] = ()
    div_val: int = 1
    tie_projs: Sequence[bool] = ()
    same_length: bool = False
    layer_norm_epsilon: float = 1e-5
    pre_lnorm: Literal[False] = False
    attn_type: Literal[0] = 0
    untie_r: Literal[True] = True
    tie_weight: Literal[True] = True


class TransfoXl(Relative[TransfoXlConfig]):
    config_type = TransfoXlConfig
    end_tokens = ("<eos>",)

    def __init__(self, config: TransfoXlConfig, window: int) -> None:
        super().__init__(config, window, "relu", config.layer_norm_epsilon)
        self.memory, self.embeddings = config.mem_len or 64, nn.Identity()
        self._projected = config.div_val > 1 or config.d_embed != config.d_model
        self._flat = not (config.cutoffs or self._projected)

    def vocabulary(self, size: int) -> BaseVocabulary:
        config = self.config
        if self._flat:
            return super().vocabulary(size)
        bounds = [0, *config.cutoffs, size]
        widths = [config.d_embed // config.div_val**i for i in range(len(bounds) - 1)]
        return AdaptiveVocabulary(bounds, widths, self.width)

    def forward(
        self, vectors: Tensor, options: ForwardOptions, before: State, between: Between
    ) -> tuple[Tensor, State]:
        """The published model starts from a memory of zeros, and attends to it."""
        size = self.width if self.training else 2 * self.config.n_head * self.config.d_head
        zeros = vectors.new_zeros(vectors.shape[0], options.memory, size)
        before = {f"block.{index}": zeros for index in range(len(self.blocks))} | before
        return super().forward(vectors, options, before, between)

    def open(self, vectors: Tensor, options: ForwardOptions, past: int) -> tuple[Tensor, Frame]:
        span = options.memory if self.config.same_length else 0
        return vectors * self.width**0.5, self.frame(vectors, options, past, span)

    def convert(self, published: Published) -> dict[str, Tensor]:
        published.rename(r"^transformer\.", "")
        published.ignore(r"\.inv_freq$")
        tensors = published.layers(in_blocks("layers", len(self.blocks), _BLOCK_NAMES))
        tensors |= self._biases(published, "layers.{}.dec_attn")
        if self._flat:
            table = published.take("word_emb.emb_layers.0.weight", "crit.out_layers.0.weight")
            bias = published.take("crit.out_layers.0.bias")
            return tensors | {"vocabulary.input": table, "vocabulary.bias": bias}
        config = self.config
        bounds = [0, *config.cutoffs, config.vocab_size]
        for index in range(len(bounds) - 1):
            # With div_val 1, all clusters are slices of one table and share its projection.
            own = index if config.div_val > 1 else 0
            rows = slice(None) if config.div_val > 1 else slice(bounds[index], bounds[index + 1])
            layer = f"crit.out_layers.{own}"
            table = published.take(f"word_emb.emb_layers.{own}.weight", f"{layer}.weight")
            bias = published.take(f"{layer}.bias")
            into = out = torch.eye(self.width)
            if self._projected:
                keys = [f"word_emb.emb_projs.{own}", f"crit.out_projs.{index}"]
                tied = index < len(config.tie_projs) and config.tie_projs[index]
                into = published.take(*keys[: 1 + tied])
                out = into if tied else published.take(keys[1])
            parts = {"table": table[rows], "bias": bias[rows], "into": into, "out": out}
            tensors |= {f"vocabulary.clusters.{index}.{k}": v.clone() for k, v in parts.items()}
        if config.cutoffs:
            tensors["vocabulary.gate"] = published.take("crit.cluster_weight")
            tensors["vocabulary.gate_bias"] = published.take("crit.cluster_bias")
        else:
            tensors["vocabulary.gate"] = torch.zeros(0, config.d_embed)
            tensors["vocabulary.gate_bias"] = torch.zeros(0)
        return tensors
