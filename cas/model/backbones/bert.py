"""BERT and its close kin under a causal mask, with attention sinks and an optional query stream."""

import logging
from functools import partial
from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from cas.model.backbones import layers
from cas.model.backbones.interface import Backbone, ForwardOptions, Frame
from cas.model.backbones.published import Depth, LayerNames, Published, Size, UsualConfig, in_blocks

_BLOCK_NAMES = {
    "attention.query": ["attention.self.query"],
    "attention.key_value": ["attention.self.key", "attention.self.value"],
    "attention.out": ["attention.output.dense"],
    "attention_norm": ["attention.output.LayerNorm"],
    "feed.up": ["intermediate.dense"],
    "feed.down": ["output.dense"],
    "feed_norm": ["output.LayerNorm"],
}
SINKS = 2


class BertConfig(UsualConfig):
    max_position_embeddings: int = 512
    hidden_act: layers.Activation = "gelu"
    layer_norm_eps: float = 1e-12
    position_embedding_type: Literal["absolute"] = "absolute"
    tie_word_embeddings: bool = True


class Embeddings(nn.Module):
    """The vectors of the two sinks and of the mask train apart from the vocabulary's."""

    def __init__(self, width: int, norm: nn.Module, positions: int = 0) -> None:
        super().__init__()
        if positions:
            self.positions = nn.Parameter(torch.empty(positions, width))
        self.sinks = nn.Parameter(torch.empty(SINKS, width))
        self.mask = nn.Parameter(torch.empty(width))
        self.norm = norm


class Transform(nn.Module):
    """The masked-language-model head, up to its output table."""

    def __init__(self, dense: nn.Module, activation: layers.Activation, norm: nn.Module) -> None:
        super().__init__()
        self.dense, self.activation, self.norm = dense, layers.ACTIVATIONS[activation], norm

    def forward(self, rows: Tensor) -> Tensor:
        return self.norm(self.activation(self.dense(rows)).float())


def special_rows(published: Published, words: Tensor, tokens: tuple[str, ...]) -> dict[str, Tensor]:
    special = words[[published.token_id(token) for token in tokens]]
    return {
        "backbone.embeddings.sinks": special[:SINKS].clone(),
        "backbone.embeddings.mask": special[SINKS].clone(),
    }


def fresh_head(transform: nn.Module, prefix: str) -> dict[str, Tensor]:
    """Weights that change nothing, for a base that was saved without its own."""
    logging.getLogger("cas").warning(
        "This base was saved without its language-model head, so one is learned from scratch."
    )
    return {
        name: torch.eye(len(t)) if t.ndim == 2 else torch.full(t.shape, float("weight" in name))
        for name, t in transform.state_dict(prefix=f"backbone.{prefix}.").items()
    }


class Bert(Backbone[BertConfig]):
    """Positions: [CLS] is 0, the inputs follow, and [SEP] comes after the last possible query."""

    config_type = BertConfig
    readouts = ("shift", "query")
    end_tokens: ClassVar[tuple[str, ...]] = ("[SEP]",)
    special_tokens: ClassVar[tuple[str, str, str]] = ("[CLS]", "[SEP]", "[MASK]")
    first_position, has_segments = 0, True
    block_names: ClassVar[LayerNames] = _BLOCK_NAMES

    embeddings: Embeddings

    def __init__(self, config: BertConfig, window: int) -> None:
        super().__init__(config, window)
        width, heads = config.hidden_size, config.num_attention_heads
        positions = config.max_position_embeddings - self.first_position
        self.width, self.inner, self.max_window = width, config.intermediate_size, positions - 3
        make_norm = partial(nn.LayerNorm, width, config.layer_norm_eps)
        self.embeddings = Embeddings(width, make_norm(), positions)
        self.blocks = nn.ModuleList(
            layers.Block(
                layers.Attention(width, heads, width // heads, heads, bias=True),
                layers.FeedForward(width, self.inner, config.hidden_act),
                make_norm,
                pre_norm=False,
            )
            for _ in range(config.num_hidden_layers)
        )
        self.output = Transform(nn.Linear(width, width), config.hidden_act, make_norm())
        self.tied = config.tie_word_embeddings

    def open(self, vectors: Tensor, options: ForwardOptions, past: int) -> tuple[Tensor, Frame]:
        batch, inputs, _ = vectors.shape
        positions = self.embeddings.positions
        first = 1 + max(0, past - SINKS)
        rows = [vectors + positions[first : first + inputs] if options.positions else vectors]
        if not past:
            sinks = self.embeddings.sinks + torch.stack([positions[0], positions[self.window + 2]])
            rows.insert(0, sinks.expand(batch, -1, -1))
        if options.query:
            queries = positions[first + options.skip + 1 : first + inputs + 1]
            rows.append((self.embeddings.mask + queries).expand(batch, -1, -1))
        frame = layers.causal_frame(vectors, options, past, sinks=0 if past else SINKS)
        return self.embeddings.norm(torch.cat(rows, 1)), frame

    def convert(self, published: Published) -> dict[str, Tensor]:
        published.rename(r"^(bert|roberta)\.", "")
        published.rename(r"\.gamma$", ".weight")
        published.rename(r"\.beta$", ".bias")
        published.rename(r"^lm_head\.layer_norm", "head.LayerNorm")
        published.rename(r"^(cls\.predictions(\.transform)?|lm_head)\.", "head.")
        published.ignore(r"^(?!encoder|embeddings)|_ids$")
        words = "embeddings.word_embeddings.weight"
        tensors = published.tables(self.tied, words, "head.decoder.weight")
        tensors |= special_rows(published, tensors["vocabulary.input"], self.special_tokens)
        positions = published.take("embeddings.position_embeddings.weight").float()
        if self.has_segments:  # Every token is in the first.
            positions = positions + published.take("embeddings.token_type_embeddings.weight")[0]
        tensors["backbone.embeddings.positions"] = positions[self.first_position :]
        names = in_blocks("encoder.layer", len(self.blocks), self.block_names)
        names["embeddings.norm"] = ["embeddings.LayerNorm"]
        if "head.dense.weight" in published or "head.LayerNorm.weight" in published:
            tensors["vocabulary.bias"] = published.take("head.decoder.bias", "head.bias")
            names |= {"output.dense": ["head.dense"], "output.norm": ["head.LayerNorm"]}
        else:
            tensors |= fresh_head(self.output, "output")
        return tensors | published.layers(names)


class Roberta(Bert):
    end_tokens = ("</s>",)
    special_tokens = ("<s>", "</s>", "<mask>")
    first_position = 2


class DistilBertConfig(BertConfig):
    hidden_size: Size = Field(validation_alias="dim")
    num_hidden_layers: Depth = Field(validation_alias="n_layers")
    num_attention_heads: Size = Field(validation_alias="n_heads")
    intermediate_size: Size = Field(validation_alias="hidden_dim")
    hidden_act: layers.Activation = Field(default="gelu", validation_alias="activation")


class DistilBert(Bert):
    """BERT under other names, and without segments."""

    config_type = DistilBertConfig
    depth_key, inner_key, has_segments = "n_layers", "hidden_dim", False
    block_names: ClassVar[LayerNames] = {
        "attention.query": ["attention.q_lin"],
        "attention.key_value": ["attention.k_lin", "attention.v_lin"],
        "attention.out": ["attention.out_lin"],
        "attention_norm": ["sa_layer_norm"],
        "feed.up": ["ffn.lin1"],
        "feed.down": ["ffn.lin2"],
        "feed_norm": ["output_layer_norm"],
    }

    def convert(self, published: Published) -> dict[str, Tensor]:
        published.rename(r"^distilbert\.", "")
        published.rename(r"^transformer\.", "encoder.")
        published.rename(r"^vocab_transform", "head.dense")
        published.rename(r"^vocab_layer_norm", "head.LayerNorm")
        published.rename(r"^vocab_projector", "head.decoder")
        return super().convert(published)
