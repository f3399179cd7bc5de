"""The job that finishes a study: its winner's precision, blend, figures, latency and size."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from statistics import median

from cas import clock
from cas.data.lexicon import Lexicon
from cas.data.tokens import open_tokens
from cas.export.folder import BLEND_FILE, export_bytes
from cas.model.blend.blend import read_blend, write_blend
from cas.model.checkpoint import read_checkpoint
from cas.model.devices import choose_device, memory_bytes
from cas.model.evaluation import evaluate
from cas.model.latency import latency_seconds
from cas.model.model import EARLIER, LanguageModel, Loaded, ModelSpec, Tensors
from cas.model.precision import set_precision
from cas.pretrained.weights import base_traits, untuned_architecture
from cas.records import Blended, OldText, Serving
from cas_workers.jobs import (
    Report,
    ScoreJob,
)
from cas_workers.training.finishing import finish
from cas_workers.training.measure import (
    OLD_TEXT_WORDS,
)

_TIMINGS = 3


def score_winner(
    job: ScoreJob, base: Tensors, began: float, beat: Callable[[], None]
) -> Iterator[Report]:
    loaded, serving = _finished_network(job, base), Serving()
    model, most_bytes = loaded.model, job.limits.size_bytes or math.inf
    train, valid, test = (
        open_tokens(job.inputs.tokens_folder, split) for split in ("train", "valid", "test")
    )
    old_folder, counted, before, old_seconds = job.inputs.old_tokens_folder, None, None, 0.0
    old = old_folder and open_tokens(old_folder, "valid")
    earlier = None
    if layers := job.inputs.base.manifest.earlier:
        spec, started = replace(model.spec, architecture=layers), clock.now()
        earlier = LanguageModel(spec, base, {"kept": base[f"{EARLIER}kept"]})
        if BLEND_FILE in job.inputs.base.manifest.sizes:
            earlier.blend = read_blend(job.inputs.base.folder / BLEND_FILE, model.device)
        counted = earlier.blend.ngrams if earlier.blend else None
        before = old and evaluate(earlier, old, OLD_TEXT_WORDS, None, lambda _: beat()).metrics
        old_seconds = clock.now() - started
    for done in finish(
        model,
        train if job.blend else None,
        valid,
        test,
        earlier=counted,
        public_text=job.public_text,
        seconds=began + job.limit_seconds - old_seconds - job.reserve_seconds - clock.now(),
        counting_seconds=job.counting_seconds,
        blend_bytes=most_bytes - export_bytes(loaded),
        words=job.words,
        least_words=job.least_words,
        beat=beat,
    ):
        if not serving:
            model.blend = done.blend
            serving = _serving(loaded, job.limits)
        blend, figures = None, done.network
        blocks = done.blocks if model.blend is done.blend else {}
        if job.blend and done.blend and model.blend:
            figures = done.figures
            if not job.blend.exists():
                write_blend(job.blend, done.blend)
            blend = Blended(file=job.blend.name, parts=done.blend.parts, network=done.network)
        yield (report := Report(figures=figures, blend=blend, serving=serving, blocks=blocks))
    if old and before:
        after = evaluate(model, old, OLD_TEXT_WORDS, None, lambda _: beat()).metrics
        yield (report := replace(report, old_text=OldText(before=before, after=after)))
    untuned = earlier or _untuned(job, model.spec, base)
    untuned.blend, deadline = None, began + job.limit_seconds

    def in_time(_: int) -> None:
        beat()
        if clock.now() > deadline:
            raise TimeoutError

    with suppress(TimeoutError):
        if clock.now() + 0.8 * job.untuned_seconds < deadline:
            sample = evaluate(untuned, valid, job.least_words, None, in_time).metrics
            yield replace(report, untuned=sample if math.isfinite(sample.nats) else None)


def _untuned(job: ScoreJob, spec: ModelSpec, base: Tensors) -> LanguageModel:
    architecture = untuned_architecture(base_traits(job.inputs.base))
    stride = spec.window if architecture.memory else spec.stride
    return LanguageModel(replace(spec, architecture=architecture, stride=stride), base)


def _finished_network(job: ScoreJob, base: Tensors) -> Loaded:
    """As it will be exported, unless the device has no room to merge its adapters."""
    checkpoint, device = read_checkpoint(job.checkpoint), choose_device(job.device)
    spec = checkpoint.spec
    has_room = 8 * base_traits(job.inputs.base).parameters < memory_bytes(device)
    if has_room or spec.architecture.precision != "float32":
        spec = replace(spec, architecture=replace(spec.architecture, adapter=0))
    set_precision(model := LanguageModel(spec, base, checkpoint.weights))
    return Loaded(model, Lexicon(job.inputs.base.tokenizer_file, spec.conventions))


def _serving(loaded: Loaded, limits: Serving) -> Serving:
    """The blend goes, if it is what takes the model past a limit."""

    def weigh() -> Serving:
        tries = (
            latency_seconds(loaded.model) for _ in range(_TIMINGS if limits.latency_seconds else 1)
        )
        return Serving(latency_seconds=median(tries), size_bytes=export_bytes(loaded))

    if (blended := weigh()).meets(limits) or loaded.model.blend is None:
        return blended
    blend, loaded.model.blend = loaded.model.blend, None
    if (alone := weigh()).meets(limits):
        return alone
    loaded.model.blend = blend
    return blended
