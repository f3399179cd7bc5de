"""GPT-2 and its distilled versions."""

from collections.abc import Mapping
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from cas.model.backbones.interface import Backbone, ForwardOptions, Frame
from cas.model.backbones.layers import Activation, Attention, Block, FeedForward, causal_frame
from cas.model.backbones.published import Config, Depth, Published, Size, in_blocks, publish_layers

_BLOCK_NAMES = {
    "attention.qkv": ["attn.c_attn"],
    "attention.out": ["attn.c_proj"],
    "attention_norm": ["ln_1"],
    "feed.up": ["mlp.c_fc"],
    "feed.down": ["mlp.c_proj"],
    "feed_norm": ["ln_2"],
}


class Gpt2Config(Config):
    n_embd: Size
    n_layer: Depth
    n_head: Size
    n_inner: int | None = None
    n_positions: int = 1024
    activation_function: Activation = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: Literal[True] = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False
    tie_word_embeddings: bool = True


class Gpt2(Backbone[Gpt2Config]):
    config_type = Gpt2Config
    end_tokens = ("<|endoftext|>",)
    is_decoder, depth_key, inner_key = True, "n_layer", "n_inner"

    embeddings: nn.ParameterDict

    def __init__(self, config: Gpt2Config, window: int) -> None:
        super().__init__(config, window)
        width, heads = config.n_embd, config.n_head
        make_norm = partial(nn.LayerNorm, width, config.layer_norm_epsilon)
        self.width, self.max_window = width, config.n_positions
        self.inner = config.n_inner or 4 * width
        self.embeddings = nn.ParameterDict({"positions": torch.empty(config.n_positions, width)})
        self.blocks = nn.ModuleList(
            Block(
                Attention(width, heads, width // heads, heads, bias=True),
                FeedForward(width, self.inner, config.activation_function),
                make_norm,
                pre_norm=True,
            )
            for _ in range(config.n_layer)
        )
        self.output, self.tied = make_norm(), config.tie_word_embeddings
        self._names = in_blocks("h", config.n_layer, _BLOCK_NAMES) | {"output": ["ln_f"]}

    def open(self, vectors: Tensor, options: ForwardOptions, past: int) -> tuple[Tensor, Frame]:
        if options.positions:
            vectors = vectors + self.embeddings["positions"][past : past + vectors.shape[1]]
        return vectors, causal_frame(vectors, options, past)

    def convert(self, published: Published) -> dict[str, Tensor]:
        published.rename(r"^transformer\.", "")
        published.ignore(r"\.attn\.(masked_)?bias$")
        return {
            **published.tables(self.tied, "wte.weight", "lm_head.weight"),
            **published.layers(self._names, transposed=True),
            "backbone.embeddings.positions": published.take("wpe.weight"),
        }

    def publish(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        found = publish_layers(tensors, self._names, transposed=True)
        found["wte.weight"] = tensors["vocabulary.input"]
        found["wpe.weight"] = tensors["backbone.embeddings.positions"]
        head = {"lm_head.weight": tensors["vocabulary.output"]}
        return {f"transformer.{name}": tensor for name, tensor in found.items()} | head
