"""Before any training: what each shape of a base would cost to serve, and writing those chosen."""

import logging
import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cas.controller.planning.limits import network_limits
from cas.controller.planning.recipe import make_recipe, plain_architecture
from cas.controller.planning.shapes import (
    ROUND_SHARE,
    Grain,
    ShapeFinder,
    keeping,
    widths_by_block,
    with_widths,
)
from cas.controller.planning.widths import part_way
from cas.data.lexicon import Lexicon, read_tokenizer
from cas.data.tokens import open_tokens
from cas.errors import InputError
from cas.exporting.folder import BLEND_FILE, export_bytes
from cas.files import atomic_folder, link_or_copy
from cas.model.backbones import empty_backbone
from cas.model.blend.blend import stand_in_blend
from cas.model.latency import SteadyTimer
from cas.model.model import LanguageModel, Loaded, Tensors
from cas.model.precision import mimic_precision
from cas.pretrained.pruning import (
    PrunedVocabulary,
    block_widths,
    head_group,
    prune,
    prune_vocabulary,
    write_pruned,
)
from cas.pretrained.weights import base_traits
from cas.records.metrics import ServingCost
from cas.records.studies import Shape
from cas_spaces.architecture import Architecture
from cas_spaces.coordinates.pruning import Width
from cas_spaces.space import Space
from cas_workers.jobs import Report, ShapeJob
from cas_workers.training.pruner import Pruner
from cas_workers.training.trainer import first_checkpoint, model_spec

_UNIT_STEP = 32
"""Integer kernels are slower on a matrix whose sides are no multiple of this."""


class Shaper:
    """It is its `ShapeFinder`'s workbench."""

    def __init__(self, job: ShapeJob, weights: Tensors, beat: Callable[[], None]) -> None:
        self._job, self._weights, self._beat = job, weights, beat
        self._base, self._traits = job.inputs.base, base_traits(job.inputs.base)
        self._train = open_tokens(job.inputs.tokens_folder, "train")
        recipe = make_recipe(self._traits, len(self._train), len(self._train), gpu=False)
        self._whole = model_spec(job.inputs, plain_architecture(self._traits, recipe), recipe)
        self._backbone = empty_backbone(self._whole.config)
        readout = self._traits.readouts[-1]
        self._pruner = Pruner(self._whole, weights, self._train, readout, job.seconds, beat)
        self.serving, self.best_blocks = cache(self._measure), self._pruner.best_blocks
        self._timed = SteadyTimer().latency_seconds
        self.value, self.loss = self._pruner.value, self._pruner.loss

    def run(self) -> Report:
        job, start, shapes = self._job, self._start(), list[Shape]()
        with tempfile.TemporaryDirectory() as self._scratch:
            if job.limits:
                finder = ShapeFinder(start, self._traits, self._space(), self, self._chosen_grain())
                if not job.folders:
                    cheapest = finder.cheapest(start, job.limits)
                    return Report(state="complete", serving=self.serving(cheapest))
                if not self.serving(least := finder.least(job.limits)).meets(job.limits):
                    return Report(state="complete", serving=self.serving(least))
                aim = self._network_limits(least)
                found = finder.shapes(
                    aim, job.searches, job.contenders, job.smaller, job.trains_long, job.races
                )
            else:
                found = self._as_given(start)
            for shape, folder in zip(found, job.folders, strict=False):
                with atomic_folder(folder) as scratch:
                    self._write(shape.architecture, scratch)
                shapes.append(replace(shape, whole_parameters=self._traits.parameters))
        if job.searches and not self._backbone.allows_widths and shapes[0].architecture.keep_blocks:
            logging.getLogger("cas").warning(
                "The blocks of %s cannot be sized one by one, so whole blocks are dropped.",
                self._traits.name,
            )
        return Report(state="complete", shapes=tuple(shapes))

    def _start(self) -> Architecture:
        traits, settled = self._traits, dict(self._job.settled)
        blocks = settled.pop("keep_blocks", ()) or range(traits.depth)
        if blocks[-1] >= traits.depth:
            raise InputError(
                f"Cannot keep block {blocks[-1]}: {traits.name} has blocks 0 to {traits.depth - 1}."
            )
        start = replace(keeping(self._whole.architecture, blocks), **settled)
        if start.vocabulary == "corpus" and traits.earlier:
            raise InputError(
                f"{traits.name} has a head and a blend over its vocabulary: leave out --vocabulary."
            )
        traits.check(start)
        return start

    def _as_given(self, shape: Architecture) -> Iterator[Shape]:
        """Its heads and units are chosen in rounds, as a search chooses them."""
        prune(self._whole, self._weights, replace(shape, vocabulary="whole"))  # It may be refused.
        if shape.widths:
            whole, step = self._grain.whole, self._grain.step
            kept = widths_by_block(shape)
            widths = [kept.get(number, Width(0, 0)) for number in range(len(whole))]
            share = np.sum(widths) / np.sum(whole)
            for done in range(rounds := math.ceil(math.log(share, ROUND_SHARE)) or 1):
                way = (1 - share ** (done / rounds)) / (1 - share) if done else 0
                self.value(
                    with_widths(self._whole.architecture, part_way(whole, widths, step, way))
                )
        elif shape.feed_forward < 1:
            self.value(replace(shape, feed_forward=1))
        yield Shape(architecture=shape)

    @cached_property
    def _grain(self) -> Grain:
        units = _UNIT_STEP if self._backbone.inner >= 16 * _UNIT_STEP else 8
        step = Width(head_group(self._whole.config), units)
        return Grain(block_widths(self._whole.config), step)

    def _chosen_grain(self) -> Grain | None:
        """None if the blocks are to stay alike."""
        job, space = self._job, self._job.space
        is_free = space.drop_blocks and min(space.feed_forwards) < 1 == max(space.feed_forwards)
        is_free &= job.searches and job.settled.get("target") != "transformers"
        return self._grain if is_free and self._backbone.allows_widths else None

    def _space(self) -> Space:
        """Less what cannot be done to this base."""
        space, traits = self._job.space, self._traits
        has_pieces = type(read_tokenizer(self._base.tokenizer_file).model).__name__ != "WordLevel"
        narrowed: dict[str, Any] = {}
        if traits.earlier or not has_pieces:
            narrowed["vocabularies"] = ("whole",)
        if not self._backbone.inner:
            narrowed["feed_forwards"] = (1.0,)
        if self._job.settled.get("target") == "transformers":
            held = tuple(each for each in space.precisions if each != "int8")
            narrowed |= {"precisions": held or ("float32",), "rnn": replace(space.rnn, most=0)}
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
            latency_seconds=self._job.limits.latency_seconds and self._timed(loaded.model),
            size_bytes=export_bytes(loaded) + self._job.seen_bytes,
        )

    def _network_limits(self, least: Architecture) -> ServingCost:
        job, alone, seconds = self._job, self.serving(least).latency_seconds or 0, 0.0
        if job.blend and job.limits.latency_seconds:
            model = self._stand_in(least).model
            model.blend = stand_in_blend(model.spec.vocabulary_size, model.backbone.feature_width)
            seconds = max(0, self._timed(model) - alone)
        return network_limits(job.limits, alone, seconds, len(self._train) * job.blend)

    def _write(self, shape: Architecture, folder: Path) -> None:
        manifest = self._base.manifest
        if not shape.is_pruned:
            for file in self._base.folder.iterdir():
                link_or_copy(file, folder / file.name)
            return
        if shape.feed_forward < 1 and self._job.limits:
            self.value(replace(shape, feed_forward=1))
        vocabulary, tokenizer_file = self._vocabulary_of(shape)
        link_or_copy(tokenizer_file, folder / "tokenizer.json")
        if BLEND_FILE in manifest.sizes:
            link_or_copy(self._base.folder / BLEND_FILE, folder / BLEND_FILE)
        write_pruned(
            folder,
            *self._pruner.pruned(shape, vocabulary),
            revision=manifest.revision,
            pretrained=manifest.pretrained,
            earlier=manifest.earlier
            and replace(keeping(manifest.earlier, range(shape.depth)), widths=()),
        )
