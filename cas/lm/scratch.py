"""Small bases that start from random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from cas.corpus.text import Corpus
from cas.corpus.vocabulary import learn_pieces, learn_words
from cas.lm.base import blank_tensors


@dataclass(frozen=True, slots=True)
class Scratch:
    config: dict[str, Any]
    learn_vocabulary: Callable[[Corpus], Tokenizer]


_SHAPE = {"d_model": 192, "d_inner": 768, "d_head": 48, "n_head": 4, "n_layer": 4, "mem_len": 64}

SCRATCH = {
    "transfo-xl-small": Scratch(_SHAPE | {"model_type": "transfo-xl", "d_embed": 192}, learn_words),
    "xlnet-small": Scratch(_SHAPE | {"model_type": "xlnet"}, learn_pieces),
}


def random_tensors(config: dict[str, Any], seed: int) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(seed)

    def fill(name: str, shape: torch.Size) -> Tensor:
        # Each block starts by adding nothing, or XLNet's small embeddings would be drowned.
        if name.endswith(("bias", "attention.out.weight", "feed.down.weight")):
            return torch.zeros(shape)
        if name.endswith("norm.weight"):
            return torch.ones(shape)
        return 0.02 * torch.randn(shape, generator=generator)

    blanks = blank_tensors(config, config["vocab_size"])
    return {name: fill(name, blank.shape) for name, blank in blanks.items()}
