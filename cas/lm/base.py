"""A base pinned in a folder of our own, which no later download or edit changes."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cas.corpus.lexicon import Conventions, read_tokenizer
from cas.lm.backbones import outline
from cas.lm.backbones.published import Published
from cas.lm.hub import read_json
from cas.lm.tensor_files import read_tensors
from cas.values import check_format, from_json
from cas_spaces.architecture import Traits

FORMAT = 1
MANIFEST = "base.json"

_ADDED_TOKEN_CHANCE = 1e-5


@dataclass(frozen=True, slots=True, kw_only=True)
class Manifest:
    format: int = FORMAT
    revision: str | None
    pretrained: bool
    """If not, the weights are already under our own names."""
    config: dict[str, Any]
    vocabulary_size: int
    conventions: Conventions
    sizes: dict[str, int]
    """Every other file in the folder, with its length in bytes."""


@dataclass(frozen=True)
class Base:
    name: str
    folder: Path

    @cached_property
    def manifest(self) -> Manifest:
        path = self.folder / MANIFEST
        data = read_json(path)
        check_format(data.get("format"), FORMAT, str(path))
        return from_json(Manifest, data, str(path))

    @property
    def tokenizer_file(self) -> Path:
        return self.folder / "tokenizer.json"

    @cached_property
    def traits(self) -> Traits:
        manifest = self.manifest
        return traits_of(self.name, manifest.config, manifest.vocabulary_size, manifest.pretrained)

    def load(self, device: torch.device | str = "cpu") -> dict[str, Tensor]:
        """The weights, checked against the configuration, as `LanguageModel` takes them."""
        tensors: dict[str, Tensor] = {}
        for name in self.manifest.sizes:
            if name.endswith(".safetensors"):
                tensors |= read_tensors(self.folder / name)[0]
        if self.manifest.pretrained:
            token_id = read_tokenizer(self.tokenizer_file).token_to_id
            published = Published(tensors, token_id, self.name)
            tensors = convert(self.manifest.config, published, self.manifest.vocabulary_size)
        return {name: tensor.to(device).contiguous() for name, tensor in tensors.items()}


def traits_of(
    name: str, config: dict[str, Any], vocabulary_size: int, pretrained: bool = True
) -> Traits:
    backbone = outline(config)
    return Traits(
        name=name,
        depth=len(backbone.blocks),
        width=backbone.width,
        block_parameters=sum(p.numel() for p in backbone.blocks[0].parameters()),
        vocabulary_size=vocabulary_size,
        max_window=backbone.max_window,
        readouts=backbone.readouts,
        objectives=backbone.objectives,
        memory=backbone.memory,
        pretrained=pretrained,
    )


def blank_tensors(config: dict[str, Any], vocabulary_size: int) -> dict[str, Tensor]:
    """The names and shapes of a base's tensors, on the meta device."""
    backbone = outline(config)
    with torch.device("meta"):
        vocabulary = backbone.vocabulary(vocabulary_size)
    return backbone.state_dict(prefix="backbone.") | vocabulary.state_dict(prefix="vocabulary.")


def convert(config: dict[str, Any], published: Published, size: int) -> dict[str, Tensor]:
    """Published weights under our names. No weight may be missing, stray or of another shape."""
    backbone = outline(config)
    try:
        tensors = backbone.convert(published)
    except (RuntimeError, IndexError):  # What torch raises on joining or slicing a wrong shape.
        raise published.mismatch("has a weight of the wrong shape") from None
    published.check_all_taken()
    wanted = blank_tensors(config, backbone.config.vocab_size)
    for name in sorted(wanted.keys() | tensors.keys()):
        if name not in wanted or name not in tensors or wanted[name].shape != tensors[name].shape:
            raise published.mismatch(f"has no fitting weight for {name}")
    return _with_unknown(tensors) if size > backbone.config.vocab_size else tensors


def _with_unknown(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Add `<unk>` as the average token, too unlikely to move the other tokens' scores."""
    grown = {
        name: torch.cat([tensors[name], tensors[name].mean(0, keepdim=True)])
        for name in tensors.keys() & {"vocabulary.input", "vocabulary.output", "vocabulary.bias"}
    }
    bias = grown["vocabulary.bias"]
    # The average of n logits never gets more than 1/n of the probability.
    bias[-1] += min(0, math.log(_ADDED_TOKEN_CHANCE * len(bias)))
    return tensors | grown
