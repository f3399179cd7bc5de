"""XLNet (Yang et al. 2019), read left to right in one two-stream pass."""

from typing import Literal

import torch
from torch import Tensor, nn

from cas.model.backbones.interface import ForwardOptions, Frame
from cas.model.backbones.layers import Activation
from cas.model.backbones.published import Published, in_blocks
from cas.model.backbones.relative import Relative, RelativeConfig

_BLOCK_NAMES = {
    "attention_norm": ["rel_attn.layer_norm"],
    "feed.up": ["ff.layer_1"],
    "feed.down": ["ff.layer_2"],
    "feed_norm": ["ff.layer_norm"],
}
_USUAL_MEMORY = 128
"""Published configurations leave the memory unbounded, which a long text cannot afford."""


class XlnetConfig(RelativeConfig):
    mem_len: int | None = None
    ff_activation: Activation = "gelu"
    layer_norm_eps: float = 1e-12
    attn_type: Literal["bi"] = "bi"
    tie_word_embeddings: Literal[True] = True


class Xlnet(Relative[XlnetConfig]):
    config_type = XlnetConfig
    readouts = ("shift", "query")
    objectives = ("causal", "permutation")
    end_tokens = ("</s>", "<eos>")

    embeddings: nn.ParameterDict

    def __init__(self, config: XlnetConfig, window: int) -> None:
        super().__init__(config, window, config.ff_activation, config.layer_norm_eps)
        self.memory = config.mem_len or _USUAL_MEMORY
        self.embeddings = nn.ParameterDict({"mask": torch.zeros(config.d_model)})

    def open(self, vectors: Tensor, options: ForwardOptions, past: int) -> tuple[Tensor, Frame]:
        frame = self.frame(vectors, options, past)
        if not options.query:
            return vectors, frame
        queries = self.embeddings["mask"].expand(vectors.shape[0], frame.outputs, -1)
        return torch.cat([vectors, queries], 1), frame

    def convert(self, published: Published) -> dict[str, Tensor]:
        published.rename(r"^transformer\.", "")
        # One text is one segment, so the segment terms play no part.
        published.ignore(r"\.(seg_embed|r_s_bias)$")
        tensors = {
            "vocabulary.input": published.take("word_embedding.weight", "lm_loss.weight"),
            "vocabulary.bias": published.take("lm_loss.bias"),
            "backbone.embeddings.mask": published.take("mask_emb").flatten(),
            **published.layers(in_blocks("layer", len(self.blocks), _BLOCK_NAMES)),
            **self._biases(published, "layer.{}.rel_attn"),
        }
        for block in range(len(self.blocks)):
            ours, theirs = f"backbone.blocks.{block}.attention", f"layer.{block}.rel_attn"
            q, k, v, r, o = (published.take(f"{theirs}.{key}").flatten(1) for key in "qkvro")
            tensors |= {
                f"{ours}.query.weight": q.T,
                f"{ours}.key_value.weight": torch.cat([k.T, v.T]),
                f"{ours}.distance.weight": r.T,
                f"{ours}.out.weight": o,
            }
        return tensors
