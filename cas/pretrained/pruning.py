"""Pruning a base to fewer blocks, fewer heads and units in each, or a smaller vocabulary."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer
from torch import Tensor

from cas.data.lexicon import Conventions
from cas.errors import InputError
from cas.model.backbones import empty_backbone
from cas.model.backbones.interface import WIDTHS_KEY
from cas.model.model import EARLIER, ModelSpec, Tensors
from cas.model.tensor_files import write_tensors
from cas.pretrained.base import write_manifest
from cas.pretrained.weights import TABLES, blank_tensors
from cas_spaces.architecture import Architecture
from cas_spaces.coordinates.pruning import Width

_BLOCKS = "backbone.blocks."


class Ranks(NamedTuple):
    """Indices into one block of the base, the most useful first."""

    head_groups: Tensor
    units: Tensor


class PrunedVocabulary(NamedTuple):
    tokenizer: Tokenizer
    ids: Tensor
    """The base's id for each of its own, ascending."""


def prune_vocabulary(
    tokenizer: Tokenizer, used: set[int], conventions: Conventions
) -> PrunedVocabulary:
    """Text made of the `used` pieces is tokenised as before, and any other can still be spelled."""
    data, pieces = json.loads(tokenizer.to_str()), tokenizer.get_vocab()
    model = data["model"]
    if model["type"] not in ("BPE", "WordPiece", "Unigram"):
        raise InputError("A list of whole words cannot be pruned: leave out --vocabulary.")
    used = used | {conventions.end_id, conventions.unknown_id, conventions.first_id}
    used |= {each["id"] for each in data["added_tokens"]}
    joint = model.get("continuing_subword_prefix") or ""
    kept = {
        piece
        for piece, index in pieces.items()
        if index in used or len(piece.removeprefix(joint)) <= 1 or piece.startswith("<0x")
    }
    merges = [
        (left, right, left + right.removeprefix(joint)) for left, right in model.get("merges", ())
    ]
    while parts := {part for *pair, whole in merges if whole in kept for part in pair} - kept:
        kept |= parts
    ids = sorted({pieces[piece] for piece in kept} | used)
    renumbered = {old: new for new, old in enumerate(ids)}
    if model["type"] == "Unigram":
        model["vocab"] = [entry for entry in model["vocab"] if entry[0] in kept]
        model["unk_id"] = renumbered.get(model["unk_id"])
    else:
        model["vocab"] = {p: renumbered[n] for p, n in model["vocab"].items() if p in kept}
    if merges:
        model["merges"] = [pair for *pair, whole in merges if whole in kept]
    for token in data["added_tokens"]:
        token["id"] = renumbered[token["id"]]
    data["post_processor"] = data["padding"] = None  # They hold ids, and CAS uses neither.
    return PrunedVocabulary(Tokenizer.from_str(json.dumps(data)), torch.tensor(ids))


def prune(
    whole: ModelSpec,
    weights: Tensors,
    shape: Architecture,
    ranks: Mapping[int, Ranks] | None = None,
    vocabulary: PrunedVocabulary | None = None,
) -> tuple[ModelSpec, dict[str, Tensor]]:
    """A model of this `shape`, from one with all the base's blocks. Whole tensors are shared.

    Without `ranks`, a block keeps its first heads and units. `vocabulary` is used if the shape
    asks for a pruned one.
    """
    backbone, ranks = empty_backbone(whole.config), ranks or first_ranks(whole.config)
    blocks = shape.keep_blocks or range(len(backbone.blocks))
    spec = replace(whole, architecture=shape, config=_pruned_config(whole.config, shape))
    if shape.vocabulary == "corpus":
        assert vocabulary
        spec = _with_vocabulary(spec, vocabulary.ids.tolist())
        ids = vocabulary.ids.to(weights["vocabulary.bias"].device)
        weights = {**weights, **{name: weights[name][ids] for name in TABLES if name in weights}}
    # A trained base keeps its head, and its RNNs under the names of their new positions.
    rnns = whole.architecture.rnns
    moved = {str(rnn): str(replace(rnn, position=min(rnn.position, shape.depth))) for rnn in rnns}
    tensors = {
        ".".join(moved.get(part, part) for part in name.split(".")): tensor
        for name, tensor in weights.items()
        if name.startswith(EARLIER)
    }
    for name, blank in blank_tensors(spec.config, spec.vocabulary_size).items():
        tensor = weights.get(name)
        if name.startswith(_BLOCKS):
            number, _, rest = name.removeprefix(_BLOCKS).partition(".")
            block = blocks[int(number)]
            if (tensor := weights.get(f"{_BLOCKS}{block}.{rest}")) is not None:
                tensor = _narrowed(rest, tensor, blank.shape, ranks[block])
        if tensor is None or tensor.shape != blank.shape:
            raise _unprunable(shape)
        tensors[name] = tensor
    return spec, tensors


def block_widths(config: dict[str, Any]) -> tuple[Width, ...]:
    """Empty for a family whose blocks cannot differ."""
    backbone: Any = empty_backbone(config)
    return tuple(block.width for block in backbone.blocks if backbone.allows_widths)


def first_ranks(config: dict[str, Any]) -> dict[int, Ranks]:
    """In the base's own order."""
    backbone, group = empty_backbone(config), head_group(config)
    widths = block_widths(config) or [Width(0, backbone.inner)] * len(backbone.blocks)
    ranks = (Ranks(torch.arange(heads // group), torch.arange(units)) for heads, units in widths)
    return dict(enumerate(ranks))


def head_group(config: dict[str, Any]) -> int:
    """How many heads share their keys and values, and so stay or go together."""
    shared = config.get("num_key_value_heads")
    return config.get("num_attention_heads", shared) // shared if shared else 1


def _pruned_config(config: dict[str, Any], shape: Architecture) -> dict[str, Any]:
    backbone = empty_backbone(config)
    blocks, widths = shape.keep_blocks or range(len(backbone.blocks)), shape.widths

    def narrowed(units: int) -> int:
        share = shape.feed_forward
        return units if share == 1 else min(units, max(8, 8 * round(share * units / 8)))

    if (widths and not backbone.allows_widths) or (shape.feed_forward < 1 and not backbone.inner):
        raise _unprunable(shape)
    own = [width for block, width in enumerate(block_widths(config)) if block in blocks]
    if WIDTHS_KEY in config and not widths:
        widths = tuple(Width(heads, narrowed(units)) for heads, units in own)
    for block, (heads, units), most in zip(blocks, widths, own, strict=False):
        if heads > most.heads or units > most.units or heads % head_group(config):
            raise InputError(
                f"Block {block} of {shape.base} cannot be {heads}/{units}: it has {most.units} "
                f"units and {most.heads} heads, which go {head_group(config)} at a time."
            )
    if not widths:
        return backbone.pruned_config(config, blocks, narrowed(backbone.inner))
    if not widths[0].heads:
        raise InputError(f"Block {blocks[0]} of {shape.base} has no heads, so it cannot be first.")
    listed = {WIDTHS_KEY: [list(width) for width in widths]}
    return backbone.pruned_config(config, blocks, backbone.inner) | listed


def _unprunable(shape: Architecture) -> InputError:
    return InputError(
        f"The layers of {shape.base} cannot be pruned in this way. Leave out --widths, "
        "--feed-forward or --keep-blocks, or choose another base."
    )


def _narrowed(name: str, tensor: Tensor, wanted: torch.Size, ranks: Ranks) -> Tensor:
    """Keys and values are two sets of heads, and a gated layer two sets of units, end to end."""
    is_attention = name.startswith("attention.")
    ranked = ranks.head_groups if is_attention else ranks.units
    for axis, (size, fewer) in enumerate(zip(tensor.shape, wanted, strict=True)):
        if size != fewer and len(ranked) and size % len(ranked) == 0:
            sets = 1 + ("key_value" in name) if is_attention else size // len(ranked)
            places = torch.arange(size).view(sets, len(ranked), -1)
            chosen = places[:, ranked[: len(ranked) * fewer // size].sort().values]
            tensor = tensor.index_select(axis, chosen.flatten().to(tensor.device))
    return tensor


def _with_vocabulary(spec: ModelSpec, ids: list[int]) -> ModelSpec:
    renumbered: dict[Any, int] = {old: new for new, old in enumerate(ids)}
    marks = {
        key: [renumbered[n] for n in old if n in renumbered]
        if isinstance(old, list)
        else renumbered.get(old)
        for key, old in spec.config.items()
        if key.endswith("_token_id")
    }
    own = spec.conventions
    return replace(
        spec,
        config=spec.config | marks | {"vocab_size": len(ids)},
        vocabulary_size=len(ids),
        conventions=replace(
            own,
            end_id=renumbered[own.end_id],
            unknown_id=renumbered[own.unknown_id],
            begin_id=renumbered.get(own.begin_id),
        ),
    )


def write_pruned(folder: Path, spec: ModelSpec, tensors: Tensors, **facts: Any) -> None:
    """As a pinned base. Its tokenizer and any blend are in `folder` already."""
    named = {name.removeprefix(EARLIER): tensor for name, tensor in tensors.items()}
    write_tensors(folder / "weights-0.safetensors", named)
    write_manifest(
        folder, spec.config, spec.vocabulary_size, spec.conventions, **facts, is_cut=True
    )
