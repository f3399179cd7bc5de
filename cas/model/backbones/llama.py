"""Llama-style decoders: rotary positions, grouped keys, RMS norm and a gated feed-forward layer."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from cas.model.backbones.interface import Backbone, ForwardOptions, Frame
from cas.model.backbones.layers import ACTIVATIONS, Activation, Attention, Block, causal_frame
from cas.model.backbones.published import Published, Section, UsualConfig, in_blocks, publish_layers

_BLOCK_NAMES = {
    "attention.query": ["self_attn.q_proj"],
    "attention.key_value": ["self_attn.k_proj", "self_attn.v_proj"],
    "attention.out": ["self_attn.o_proj"],
    "attention_norm": ["input_layernorm"],
    "feed.up": ["mlp.gate_proj", "mlp.up_proj"],
    "feed.down": ["mlp.down_proj"],
    "feed_norm": ["post_attention_layernorm"],
}


class Rope(Section):
    rope_type: Literal["default", "linear", "llama3"] = "default"
    rope_theta: float | None = None
    factor: float = 1
    low_freq_factor: float = 1
    high_freq_factor: float = 4
    original_max_position_embeddings: int = 8192


class LlamaConfig(UsualConfig):
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: int = 2048
    sliding_window: int | None = None
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    hidden_act: Literal["silu"] = "silu"
    attention_bias: bool = False
    mlp_bias: Literal[False] = False
    tie_word_embeddings: bool = False

    @classmethod
    def corrected(cls, data: dict[str, Any]) -> dict[str, Any]:
        """The older section wins over the newer, and plain rotation has no factor."""
        rope = data.get("rope_scaling") or data.get("rope_parameters")
        if not isinstance(rope, dict):
            return data
        if rope.get("rope_type", rope.get("type", "default")) == "default":
            rope = {key: value for key, value in rope.items() if key != "factor"}
        return {k: v for k, v in data.items() if k != "rope_scaling"} | {"rope_parameters": rope}


def rotation(angles: Tensor) -> tuple[Tensor, Tensor]:
    """From [rows, pairs], what multiplies each half of a head, and what multiplies the other."""
    sines = angles.sin()
    return angles.cos()[:, None, None], torch.stack([-sines, sines], 1)[:, None]


class RotaryAttention(Attention):
    """A frame's geometry is the `rotation` for its rows."""

    def __init__(self, width: int, heads: int, size: int, key_heads: int, bias: bool) -> None:
        super().__init__(width, heads, size, key_heads, bias)
        self.query_norm: nn.Module | None = None
        self.key_norm: nn.Module | None = None

    def project(self, rows: Tensor, frame: Frame, wanted: int) -> tuple[Tensor, Tensor]:
        query, key_value = super().project(rows, frame, wanted)
        key, value = key_value.chunk(2, -1)
        key = self._rotate(key, self.key_norm, frame)
        return self._rotate(query, self.query_norm, frame), torch.cat([key, value], -1)

    def _rotate(self, rows: Tensor, norm: nn.Module | None, frame: Frame) -> Tensor:
        cos, sin = (part[-rows.shape[1] :].to(rows.dtype) for part in frame.geometry)
        if norm is not None:
            rows = norm(rows.unflatten(-1, (-1, self.size)).float()).to(rows.dtype).flatten(2)
        halves = rows.unflatten(-1, (-1, 2, self.size // 2))
        return (halves * cos + halves.flip(-2) * sin).flatten(2)


class GatedFeedForward(nn.Module):
    def __init__(self, width: int, inner: int, activation: Activation = "silu") -> None:
        super().__init__()
        self.activation = ACTIVATIONS[activation]
        self.up = nn.Linear(width, 2 * inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, rows: Tensor) -> Tensor:
        gate, signal = self.up(rows).chunk(2, -1)
        return self.down(self.activation(gate) * signal)


class Llama(Backbone[LlamaConfig]):
    config_type, is_decoder = LlamaConfig, True

    def __init__(self, config: LlamaConfig, window: int) -> None:
        super().__init__(config, window)
        width, heads = config.hidden_size, config.num_attention_heads
        make_norm = partial(nn.RMSNorm, width, config.rms_norm_eps)
        self.width, self.inner = width, config.intermediate_size
        self.head_size = config.head_dim or width // heads
        # Within a sliding window's span, attention is plainly causal.
        self.max_window = min(config.max_position_embeddings, config.sliding_window or 1 << 30)
        # transformers has renamed both the section and its type key.
        rope = config.rope_parameters or config.rope_scaling or {}
        self._rope = Rope.read({"rope_type": rope.get("type", "default")} | rope)
        self.embeddings = nn.Identity()
        self.blocks = nn.ModuleList(
            Block(
                self._attention(heads, config.num_key_value_heads or heads),
                GatedFeedForward(width, self.inner),
                make_norm,
                pre_norm=True,
            )
            for _ in range(config.num_hidden_layers)
        )
        self.output, self.tied = make_norm(), config.tie_word_embeddings
        self._names = in_blocks("layers", len(self.blocks), _BLOCK_NAMES) | {"output": ["norm"]}

    def _attention(self, heads: int, key_heads: int) -> RotaryAttention:
        return RotaryAttention(
            self.width, heads, self.head_size, key_heads, self.config.attention_bias
        )

    def open(self, vectors: Tensor, options: ForwardOptions, past: int) -> tuple[Tensor, Frame]:
        positions = torch.arange(past, past + vectors.shape[1], device=vectors.device)
        angles = positions[:, None] * self._frequencies(vectors.device)
        return vectors, causal_frame(vectors, options, past, geometry=rotation(angles))

    def _frequencies(self, device: torch.device) -> Tensor:
        rope = self._rope
        exponents = torch.arange(0, self.head_size, 2, device=device) / self.head_size
        plain = 1 / (rope.rope_theta or self.config.rope_theta) ** exponents
        if rope.rope_type != "llama3":
            return plain / rope.factor
        turns = rope.original_max_position_embeddings * plain / (2 * math.pi)
        fast = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
        return torch.lerp(plain / rope.factor, plain, fast.clamp(0, 1))

    def convert(self, published: Published) -> dict[str, Tensor]:
        published.rename(r"^model\.", "")
        published.ignore(r"\.inv_freq$")
        tables = published.tables(self.tied, "embed_tokens.weight", "lm_head.weight")
        return tables | published.layers(self._names)

    def publish(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        found = publish_layers(tensors, self._names)
        found["embed_tokens.weight"] = tensors["vocabulary.input"]
        head = {"lm_head.weight": tensors["vocabulary.output"]}
        return {f"model.{name}": tensor for name, tensor in found.items()} | head


class Qwen2(Llama):
    """Llama, with biases on its queries, keys and values."""

    def _attention(self, heads: int, key_heads: int) -> RotaryAttention:
        attention = RotaryAttention(self.width, heads, self.head_size, key_heads, bias=True)
        attention.out.register_parameter("bias", None)
        return attention


class Qwen3(Llama):
    """Llama, with a norm on each head's queries and keys."""

    def __init__(self, config: LlamaConfig, window: int) -> None:
        super().__init__(config, window)
        for ours, theirs in (("query_norm", "q_norm"), ("key_norm", "k_norm")):
            names = {f"attention.{ours}": [f"self_attn.{theirs}"]}
            self._names |= in_blocks("layers", len(self.blocks), names)
            for block in self.blocks:
                setattr(block.attention, ours, nn.RMSNorm(self.head_size, config.rms_norm_eps))
