"""ModernBERT, read as BERT is. Its positions are rotary, and most blocks see only nearby ones."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from cas.model.backbones import layers
from cas.model.backbones.bert import SINKS, Bert, Embeddings, Transform, fresh_head, special_rows
from cas.model.backbones.interface import Backbone, ForwardOptions, Frame
from cas.model.backbones.llama import GatedFeedForward, RotaryAttention, rotation
from cas.model.backbones.published import Published, UsualConfig, in_blocks

_BLOCK_NAMES = {
    "attention.qkv": ["attn.Wqkv"],
    "attention_norm": ["attn_norm"],
    "attention.out": ["attn.Wo"],
    "feed.up": ["mlp.Wi"],
    "feed.down": ["mlp.Wo"],
    "feed_norm": ["mlp_norm"],
}


class ModernBertConfig(UsualConfig):
    max_position_embeddings: int = 8192
    hidden_activation: layers.Activation = "gelu"
    classifier_activation: layers.Activation = "gelu"
    norm_eps: float = 1e-5
    local_attention: int = 128
    global_attn_every_n_layers: int = 3
    layer_types: list[str] | None = None
    global_rope_theta: float = 160_000
    local_rope_theta: float = 10_000
    rope_parameters: dict[str, dict[str, Any]] | None = None
    rope_scaling: None = None
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    norm_bias: Literal[False] = False
    classifier_bias: bool = False
    decoder_bias: bool = True
    tie_word_embeddings: bool = True

    def is_local(self, block: int) -> bool:
        if self.layer_types:
            return self.layer_types[block] == "sliding_attention"
        return block % self.global_attn_every_n_layers > 0

    def theta(self, kind: str, otherwise: float) -> float:
        rope = (self.rope_parameters or {}).get(kind, {})
        if rope.get("rope_type", "default") != "default":
            raise ValueError(f"rope_type is {rope['rope_type']!r}")
        return rope.get("rope_theta", otherwise)


class LocalOrGlobalAttention(RotaryAttention):
    """A frame's geometry is the global rotation, the local rotation, and the local mask."""

    def __init__(self, width: int, heads: int, is_local: bool) -> None:
        super().__init__(width, heads, width // heads, heads, bias=False)
        self.is_local = is_local

    def forward(self, rows: Tensor, frame: Frame, past: Tensor | None, wanted: int) -> layers.Step:
        if self.is_local:
            local = frame.geometry[2:]
            frame = replace(frame, geometry=local, mask=local[2], block_masks={})
        return super().forward(rows, replace(frame, geometry=frame.geometry[:2]), past, wanted)


class ModernBert(Backbone[ModernBertConfig]):
    config_type = ModernBertConfig
    readouts, end_tokens = Bert.readouts, Bert.end_tokens

    embeddings: Embeddings

    def __init__(self, config: ModernBertConfig, window: int) -> None:
        super().__init__(config, window)
        width, heads = config.hidden_size, config.num_attention_heads
        make_norm = partial(nn.LayerNorm, width, config.norm_eps, bias=False)
        self.width, self.max_window = width, config.max_position_embeddings - 3
        self.inner = config.intermediate_size
        self._thetas = (
            config.theta("full_attention", config.global_rope_theta),
            config.theta("sliding_attention", config.local_rope_theta),
        )
        self.embeddings = Embeddings(width, make_norm())
        self.blocks = nn.ModuleList(
            layers.Block(
                LocalOrGlobalAttention(width, heads, config.is_local(block)),
                GatedFeedForward(width, self.inner, config.hidden_activation),
                make_norm,
                pre_norm=True,
            )
            for block in range(config.num_hidden_layers)
        )
        self.blocks[0].attention_norm = nn.Identity()
        dense = nn.Linear(width, width, config.classifier_bias)
        transform = Transform(dense, config.classifier_activation, make_norm())
        self.output, self.tied = nn.Sequential(make_norm(), transform), config.tie_word_embeddings

    def pruned_config(
        self, config: dict[str, Any], blocks: Sequence[int], inner: int
    ) -> dict[str, Any]:
        is_local = map(self.config.is_local, range(len(self.blocks)))
        kinds = ["sliding_attention" if each else "full_attention" for each in is_local]
        return super().pruned_config(config | {"layer_types": kinds}, blocks, inner)

    def open(self, vectors: Tensor, options: ForwardOptions, past: int) -> tuple[Tensor, Frame]:
        batch, inputs, _ = vectors.shape
        span = partial(torch.arange, device=vectors.device)
        stop = 1 + max(0, past - SINKS) + inputs
        rows, keys = [vectors], [span(SINKS) * (self.window + 2), span(1, stop)]
        if not past:
            rows.insert(0, self.embeddings.sinks.expand(batch, -1, -1))
        if options.query:
            rows.append(self.embeddings.mask.expand(batch, inputs - options.skip, -1))
            keys.append(span(stop - inputs + options.skip, stop) + 1)
        frame = layers.causal_frame(vectors, options, past, sinks=0 if past else SINKS)
        size, positions = self.width // self.config.num_attention_heads, torch.cat(keys)
        own = positions[past:, None]
        far, near = (own / theta ** (span(0, size, 2) / size) for theta in self._thetas)
        is_near = (own - positions).abs() <= self.config.local_attention // 2
        local = *rotation(near), frame.mask + layers.additive(is_near)
        frame = replace(frame, geometry=(*rotation(far), *local))
        return self.embeddings.norm(torch.cat(rows, 1)), frame

    def convert(self, published: Published) -> dict[str, Tensor]:
        published.rename(r"^model\.", "")
        published.ignore(r"^classifier\.")
        tensors = published.tables(self.tied, "embeddings.tok_embeddings.weight", "decoder.weight")
        tensors |= special_rows(published, tensors["vocabulary.input"], Bert.special_tokens)
        names = in_blocks("layers", len(self.blocks), _BLOCK_NAMES)
        del names["blocks.0.attention_norm"]
        names |= {"embeddings.norm": ["embeddings.norm"], "output.0": ["final_norm"]}
        if any(
            key in published for key in ("decoder.bias", "head.dense.weight", "head.norm.weight")
        ):
            if self.config.decoder_bias and "classifier.weight" not in published:
                tensors["vocabulary.bias"] = published.take("decoder.bias")
            names |= {"output.1.dense": ["head.dense"], "output.1.norm": ["head.norm"]}
        else:
            tensors |= fresh_head(self.output.get_submodule("1"), "output.1")
        return tensors | published.layers(names)
