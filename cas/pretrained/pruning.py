"""Pruning a base to fewer blocks, narrower feed-forward layers or a smaller vocabulary."""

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
from cas.model.model import EARLIER, ModelSpec, Tensors
from cas.model.tensor_files import write_tensors
from cas.pretrained.base import write_manifest
from cas.pretrained.weights import TABLES, blank_tensors
from cas_spaces.architecture import Architecture

_BLOCKS = "backbone.blocks."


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
    units: Mapping[int, Tensor] | None = None,
    vocabulary: PrunedVocabulary | None = None,
) -> tuple[ModelSpec, dict[str, Tensor]]:
    """A model of this `shape`, from one with all the base's blocks. Whole tensors are shared.

    `units` ranks each block's feed-forward units, the most useful first. Without it the first are
    kept. `vocabulary` is used if the shape asks for a pruned one.
    """
    backbone, spec = empty_backbone(whole.config), replace(whole, architecture=shape)
    blocks, inner = shape.keep_blocks or range(len(backbone.blocks)), backbone.inner
    narrow = min(inner, max(8, 8 * round(shape.feed_forward * inner / 8)))
    narrow = inner if shape.feed_forward == 1 else narrow
    if shape.feed_forward < 1 and not inner:
        raise _unprunable(shape)
    spec = replace(spec, config=backbone.pruned_config(whole.config, blocks, narrow))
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
        source, ranked = name, torch.arange(inner)
        if name.startswith(_BLOCKS):
            number, _, rest = name.removeprefix(_BLOCKS).partition(".")
            source = f"{_BLOCKS}{blocks[int(number)]}.{rest}"
            ranked = units[blocks[int(number)]] if units else ranked
        tensor = weights.get(source)
        if tensor is not None and tensor.shape != blank.shape:
            tensor = _narrowed(tensor, blank.shape, ranked[:narrow].sort().values, inner)
        if tensor is None or tensor.shape != blank.shape:
            raise _unprunable(shape)
        tensors[name] = tensor
    return spec, tensors


def _unprunable(shape: Architecture) -> InputError:
    return InputError(
        f"The layers of {shape.base} cannot be pruned in this way. Leave out --feed-forward or "
        "--keep-blocks, or choose another base."
    )


def _narrowed(tensor: Tensor, wanted: torch.Size, units: Tensor, inner: int) -> Tensor:
    """A gated layer holds two sets of units, one after the other."""
    for axis, (size, fewer) in enumerate(zip(tensor.shape, wanted, strict=True)):
        if size != fewer and inner and size % inner == 0:
            chosen = torch.arange(0, size, inner)[:, None] + units.cpu()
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
