"""A pinned base as tensors, and as a model ready to score."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from cas.data.lexicon import Lexicon, read_tokenizer
from cas.errors import DamagedFileError
from cas.files import check_sums
from cas.model.backbones import empty_backbone
from cas.model.backbones.published import Published
from cas.model.checkpoint import Checkpoint
from cas.model.model import EARLIER, LanguageModel, Loaded, ModelSpec
from cas.model.tensor_files import read_tensors
from cas.pretrained.base import Base
from cas_spaces.architecture import Architecture, Traits

TABLES = ("vocabulary.input", "vocabulary.output", "vocabulary.bias")
_ADDED_TOKEN_PROBABILITY = 1e-5


def load_weights(base: Base, device: torch.device | str = "cpu") -> dict[str, Tensor]:
    """Checked against the configuration, and named as `LanguageModel` takes them.

    The blocks' matrices keep the precision that they were published in. All else is float32.
    """
    manifest = base.manifest
    check_sums(base.folder, manifest.checksums)
    tensors: dict[str, Tensor] = {}
    for name in manifest.sizes:
        if name.startswith(("weights-", "model.")):
            tensors |= read_tensors(base.folder / name)[0]
    if manifest.earlier or manifest.is_cut:
        own = ("backbone.", "vocabulary.")
        tensors = {n if n.startswith(own) else EARLIER + n: t for n, t in tensors.items()}
        for name, blank in blank_tensors(manifest.config, manifest.vocabulary_size).items():
            if name.startswith("vocabulary."):  # Left out where a head has taken their place.
                tensors.setdefault(name, torch.zeros(blank.shape))
    elif manifest.pretrained:
        token_id = read_tokenizer(base.tokenizer_file).token_to_id
        published = Published(tensors, token_id, base.name)
        tensors = convert(manifest.config, published, manifest.vocabulary_size)
    return {name: tensor.to(device).contiguous() for name, tensor in tensors.items()}


def load_checkpoint(base: Base, checkpoint: Checkpoint, device: str = "cpu") -> Loaded:
    """With any adapters merged."""
    spec = checkpoint.spec
    spec = replace(spec, architecture=replace(spec.architecture, adapter=0))
    model = LanguageModel(spec, load_weights(base, device), checkpoint.weights)
    if model.fresh:
        raise DamagedFileError(f"The checkpoint lacks the weight {min(model.fresh)}. Restore it.")
    return Loaded(model, Lexicon(base.tokenizer_file, checkpoint.spec.conventions))


def untuned_architecture(traits: Traits) -> Architecture:
    """A masked model reads through its queries."""
    readout = traits.readouts[-1]
    return Architecture(base=traits.name, depth=traits.depth, readout=readout, memory=traits.memory)


def load_untuned(base: Base, window: int, stride: int, device: str = "cpu") -> Loaded:
    """The base as published, with its full softmax."""
    manifest, traits = base.manifest, base_traits(base)
    spec = ModelSpec(
        config=manifest.config,
        vocabulary_size=manifest.vocabulary_size,
        conventions=replace(manifest.conventions, leading_space=False),
        architecture=untuned_architecture(traits),
        window=window,
        stride=stride,
    )
    model = LanguageModel(spec, load_weights(base, device))
    return Loaded(model, Lexicon(base.tokenizer_file, spec.conventions))


def base_traits(base: Base) -> Traits:
    manifest = base.manifest
    traits = traits_of(base.name, manifest.config, manifest.vocabulary_size, manifest.pretrained)
    return replace(traits, earlier=manifest.earlier, weight_bytes=4) if manifest.earlier else traits


def traits_of(
    name: str, config: dict[str, Any], vocabulary_size: int, pretrained: bool = True
) -> Traits:
    backbone = empty_backbone(config)
    blocks = backbone.blocks
    layers = [each for each in blocks.modules() if isinstance(each, nn.Linear)]
    rates = (value for key, value in config.items() if "dropout" in key or "pdrop" in key)
    return Traits(
        name=name,
        depth=len(blocks),
        width=backbone.width,
        block_parameters=sum(p.numel() for p in blocks.parameters()) // len(blocks),
        vocabulary_size=vocabulary_size,
        max_window=backbone.max_window,
        readouts=backbone.readouts,
        objectives=backbone.objectives,
        memory=backbone.memory,
        pretrained=pretrained,
        takes_dropout=any(rates) or not pretrained,
        is_decoder=backbone.is_decoder,
        block_sides=sum(sum(layer.weight.shape) for layer in layers) // len(blocks),
        weight_bytes=2 if "16" in str(config.get("dtype", config.get("torch_dtype"))) else 4,
    )


def blank_tensors(config: dict[str, Any], vocabulary_size: int) -> dict[str, Tensor]:
    """The names and shapes of a base's tensors, on the meta device."""
    backbone = empty_backbone(config)
    with torch.device("meta"):
        vocabulary = backbone.vocabulary(vocabulary_size)
    return backbone.state_dict(prefix="backbone.") | vocabulary.state_dict(prefix="vocabulary.")


def convert(config: dict[str, Any], published: Published, size: int) -> dict[str, Tensor]:
    """Published weights under our names. No weight may be missing, stray or of another shape."""
    backbone = empty_backbone(config)
    try:
        tensors = backbone.convert(published)
    except (RuntimeError, IndexError):  # What torch raises on joining or slicing a wrong shape.
        raise published.mismatch("has a weight of the wrong shape") from None
    published.check_all_taken()
    wanted = blank_tensors(config, backbone.config.vocab_size)
    for name in sorted(wanted.keys() | tensors.keys()):
        if name not in wanted or name not in tensors or wanted[name].shape != tensors[name].shape:
            raise published.mismatch(f"has no fitting weight for {name}")
        if not (name.startswith("backbone.blocks.") and tensors[name].ndim == 2):
            tensors[name] = tensors[name].to(wanted[name].dtype)
    if size > backbone.config.vocab_size:
        # `<unk>` is added as the average token, too unlikely to move the other tokens' scores.
        for name in tensors.keys() & set(TABLES):
            tensors[name] = torch.cat([tensors[name], tensors[name].mean(0, keepdim=True)])
        # The average of n logits never gets more than 1/n of the probability.
        tensors["vocabulary.bias"][-1] += min(0, math.log(_ADDED_TOKEN_PROBABILITY * size))
    return tensors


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
