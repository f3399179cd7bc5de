"""Before any training: which parts of a base to keep, and what each choice would cost to serve."""

import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cas import clock
from cas.controller.planning.limits import ShapeFinder, network_limits, shortened
from cas.controller.planning.recipe import make_recipe, plain_architecture
from cas.data.lexicon import Lexicon, read_tokenizer
from cas.data.tokens import open_tokens
from cas.errors import InputError
from cas.exporting.folder import BLEND_FILE, export_bytes
from cas.files import atomic_folder, link_or_copy
from cas.model.backbones import empty_backbone
from cas.model.blend.blend import stand_in_blend
from cas.model.latency import latency_seconds
from cas.model.model import EARLIER, LanguageModel, Loaded, Tensors
from cas.model.precision import mimic_precision
from cas.pretrained.pruning import PrunedVocabulary, prune, prune_vocabulary, write_pruned
from cas.pretrained.weights import base_traits
from cas.records.metrics import ServingCost
from cas.records.studies import Shape
from cas_spaces.architecture import Architecture
from cas_spaces.space import Space
from cas_workers.jobs import Report, ShapeJob
from cas_workers.training.trainer import first_checkpoint, model_spec

_RANKING_TEXTS, _RANKING_TOKENS = 6, 64


class Shaper:
    def __init__(self, job: ShapeJob, weights: Tensors, beat: Callable[[], None]) -> None:
        self._job, self._weights, self._beat = job, weights, beat
        self._base, self._traits = job.inputs.base, base_traits(job.inputs.base)
        self._train = open_tokens(job.inputs.tokens_folder, "train")
        recipe = make_recipe(self._traits, len(self._train), len(self._train), gpu=False)
        self._whole = model_spec(job.inputs, plain_architecture(self._traits, recipe), recipe)
        self._serving = cache(self._measure)

    def run(self) -> Report:
        start, limits = self._start(), self._job.limits
        with tempfile.TemporaryDirectory() as self._scratch:
            shapes = [Shape(architecture=start)]
            if limits:
                finder = ShapeFinder(start, self._traits, self._space(), self._serving)
                least = finder.least(limits)
                if not self._serving(least).meets(limits):
                    return Report(state="complete", serving=self._serving(least))
                found = finder.shapes(self._network_limits(least))[: len(self._job.folders)]
                order = self._block_order(min(each.depth for each in found))
                shapes = [
                    Shape(architecture=_keeping(each, order), serving=self._serving(each))
                    for each in found
                ]
            for shape, folder in zip(shapes, self._job.folders, strict=False):
                with atomic_folder(folder) as scratch:
                    self._write(shape.architecture, scratch)
                self._beat()
        return Report(state="complete", shapes=tuple(shapes))

    def _start(self) -> Architecture:
        traits, settled = self._traits, dict(self._job.settled)
        blocks = settled.pop("keep_blocks", ()) or range(traits.depth)
        if blocks[-1] >= traits.depth:
            raise InputError(
                f"Cannot keep block {blocks[-1]}: {traits.name} has blocks 0 to {traits.depth - 1}."
            )
        start = replace(shortened(self._whole.architecture, len(blocks)), **settled)
        if start.vocabulary == "corpus" and traits.earlier:
            raise InputError(
                f"{traits.name} has a head and a blend over its vocabulary: leave out --vocabulary."
            )
        traits.check(start)
        return _keeping(start, blocks)

    def _space(self) -> Space:
        """Less what cannot be done to this base."""
        space, traits = self._job.space, self._traits
        has_pieces = type(read_tokenizer(self._base.tokenizer_file).model).__name__ != "WordLevel"
        narrowed: dict[str, Any] = {}
        if traits.earlier or not has_pieces:
            narrowed["vocabularies"] = ("whole",)
        if not empty_backbone(self._whole.config).inner:
            narrowed["feed_forwards"] = (1.0,)
        if self._job.settled.get("target") == "transformers":
            held = tuple(each for each in space.precisions if each != "int8")
            narrowed["precisions"] = held or ("float32",)
        return replace(space, **narrowed)

    @cached_property
    def _pruned_vocabulary(self) -> PrunedVocabulary:
        tokenizer = read_tokenizer(self._base.tokenizer_file)
        used = np.flatnonzero(self._train.counts(self._whole.vocabulary_size))
        found = prune_vocabulary(tokenizer, set(used.tolist()), self._whole.conventions)
        found.tokenizer.save(str(Path(self._scratch, "tokenizer.json")), pretty=False)
        return found

    def _vocabulary_of(self, shape: Architecture) -> tuple[PrunedVocabulary | None, Path]:
        """And its tokenizer's file."""
        if shape.vocabulary == "whole":
            return None, self._base.tokenizer_file
        return self._pruned_vocabulary, Path(self._scratch, "tokenizer.json")

    def _stand_in(self, shape: Architecture) -> Loaded:
        vocabulary, tokenizer_file = self._vocabulary_of(shape)
        spec, tensors = prune(self._whole, self._weights, shape, None, vocabulary)
        kept = torch.arange(spec.vocabulary_size)
        if not shape.scores_every_id:
            kept = first_checkpoint(spec, self._train, self._weights).weights["kept"]
        model = LanguageModel(spec, {n: t.cpu() for n, t in tensors.items()}, {"kept": kept})
        mimic_precision(model)
        return Loaded(model, Lexicon(tokenizer_file, spec.conventions))

    def _measure(self, shape: Architecture) -> ServingCost:
        loaded = self._stand_in(shape)
        self._beat()
        return ServingCost(
            latency_seconds=latency_seconds(loaded.model),
            size_bytes=export_bytes(loaded) + self._job.seen_bytes,
        )

    def _network_limits(self, least: Architecture) -> ServingCost:
        job, seconds = self._job, 0.0
        if job.blend and job.limits.latency_seconds:
            model = self._stand_in(least).model
            model.blend = stand_in_blend(model.spec.vocabulary_size, model.backbone.feature_width)
            seconds = max(0, latency_seconds(model) - (self._serving(least).latency_seconds or 0))
        return network_limits(job.limits, seconds, len(self._train) * job.blend)

    @cached_property
    def _sample(self) -> Tensor:
        """[texts, tokens] of the training text, evenly spread."""
        ids, length = self._train.ids, min(_RANKING_TOKENS, self._whole.window, len(self._train))
        starts = np.linspace(0, len(ids) - length - 1, _RANKING_TEXTS).astype(np.int64)
        sample = torch.from_numpy(ids[starts[:, None] + np.arange(length + 1)]).long()
        return sample.to(next(iter(self._weights.values())).device)

    def _untuned(self, blocks: Iterable[int]) -> LanguageModel:
        """Its head knows only the sample's tokens, which makes it cheap."""
        whole, kept, blocks = self._whole.architecture, self._sample.unique(), sorted(blocks)
        if self._traits.earlier:
            kept = self._weights[f"{EARLIER}kept"]
        else:
            whole = replace(whole, readout=self._traits.readouts[-1])
        shape = _keeping(shortened(whole, len(blocks)), blocks)
        return LanguageModel(*prune(self._whole, self._weights, shape), {"kept": kept})

    @torch.no_grad()
    def _nats_with(self, blocks: Iterable[int]) -> float:
        """After moving the head's biases, as the first steps of training would."""
        model, targets = self._untuned(blocks), self._sample[:, 1:].flatten()
        features = model(self._sample[:, :-1])[0].flatten(0, 1)
        if not self._traits.earlier:
            model.softmax.calibrate(
                features, targets.bincount(minlength=model.spec.vocabulary_size)
            )
        self._beat()
        return float(model.softmax.nats(features, targets).sum())

    def _block_order(self, fewest: int) -> list[int]:
        """The most useful first: the one whose loss costs least goes, until `fewest` are left.

        Once the time is up, the rest go by the last losses.
        """
        left, gone = list(range(self._traits.depth)), list[int]()
        deadline = clock.now() + self._job.ranking_seconds
        # ModernBERT's first block lacks a norm, so no other can take its place.
        blocks = empty_backbone(self._whole.config).blocks
        is_odd = len({len(block.state_dict()) for block in blocks}) > 1
        while len(left) > fewest:
            if not gone or clock.now() < deadline:
                nats = {n: self._nats_with(set(left) - {n}) for n in left if n or not is_odd}
            for _ in range(min(max(1, len(left) // 8), len(left) - fewest)):
                gone.append(min(nats.keys() & left, key=lambda block: (nats[block], -block)))
                left.remove(gone[-1])
        return left + gone[::-1]

    @cached_property
    @torch.no_grad()
    def _units(self) -> dict[int, Tensor]:
        """Each block's feed-forward units, by the size of what they add to its output."""
        model = self._untuned(range(self._traits.depth))
        inner = model.backbone.inner
        ranked = dict.fromkeys(range(self._traits.depth), torch.arange(inner))
        for number, block in enumerate(model.backbone.blocks):

            def rank(layer: nn.Linear, args: tuple[Tensor], number: int = number) -> None:
                sizes = args[0].flatten(0, -2).norm(dim=0) * layer.weight.norm(dim=0)
                ranked[number] = sizes.argsort(descending=True)

            layers = (each for each in block.modules() if isinstance(each, nn.Linear))
            for down in [each for each in layers if each.in_features == inner][-1:]:
                down.register_forward_pre_hook(rank)
        model(self._sample[:, :-1])
        return ranked

    def _write(self, shape: Architecture, folder: Path) -> None:
        manifest = self._base.manifest
        if not shape.is_pruned:
            for file in self._base.folder.iterdir():
                link_or_copy(file, folder / file.name)
            return
        vocabulary, tokenizer_file = self._vocabulary_of(shape)
        units = self._units if shape.feed_forward < 1 else None
        link_or_copy(tokenizer_file, folder / "tokenizer.json")
        if BLEND_FILE in manifest.sizes:
            link_or_copy(self._base.folder / BLEND_FILE, folder / BLEND_FILE)
        write_pruned(
            folder,
            *prune(self._whole, self._weights, shape, units, vocabulary),
            revision=manifest.revision,
            pretrained=manifest.pretrained,
            earlier=manifest.earlier and shortened(manifest.earlier, shape.depth),
        )


def _keeping(shape: Architecture, order: Iterable[int]) -> Architecture:
    """With the first of these blocks, if it lacks any."""
    blocks = tuple(sorted(list(order)[: shape.depth]))
    return replace(shape, keep_blocks=blocks) if shape.keep_blocks else shape
