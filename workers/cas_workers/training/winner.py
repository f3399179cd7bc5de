"""The job that finishes a study: its winner's precision, blend, metrics, latency and size."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace

from cas import clock
from cas.controller.policy import POLICY
from cas.data.lexicon import Lexicon
from cas.data.text import take
from cas.data.tokens import Tokens, joined, open_tokens
from cas.exporting.folder import BLEND_FILE, export_bytes
from cas.model.blend.blend import read_blend, write_blend
from cas.model.checkpoint import read_checkpoint
from cas.model.devices import choose_device, memory_bytes
from cas.model.evaluation import evaluate
from cas.model.latency import latency_seconds
from cas.model.model import EARLIER, LanguageModel, Loaded, ModelSpec, Tensors
from cas.model.precision import set_precision
from cas.model.windows import collect_nats, network_runs
from cas.pretrained.weights import base_traits, untuned_architecture
from cas.records.metrics import Metrics, OldText, Protocol, ServingCost
from cas.records.studies import Best, Blended
from cas_workers.jobs import ScoreJob, WriteJob
from cas_workers.training.blending import blend_and_score
from cas_workers.training.trial import learn_valid

_OVERLAP_DIVISOR = 8
"""An eighth of a window that is four times as long is no less context than before, read twice."""
_PATIENCE_SECONDS = 10
"""To time again a model that seems too slow. A shared machine was seen to lose 40% for a moment."""


def score_winner(job: ScoreJob, base: Tensors, beat: Callable[[], None]) -> Best:
    loaded, earlier = finished_network(job, base), None
    model, trained = loaded.model, loaded.model.spec
    train, valid, test = (
        open_tokens(job.inputs.tokens_folder, split) for split in ("train", "valid", "test")
    )
    if layers := job.inputs.base.manifest.earlier:
        spec = replace(trained, architecture=layers)
        earlier = LanguageModel(spec, base, {"kept": base[f"{EARLIER}kept"]})
        if BLEND_FILE in job.inputs.base.manifest.sizes:
            earlier.blend = read_blend(job.inputs.base.folder / BLEND_FILE, model.device)
    protocol = _better_protocol(model, valid, job.longer_window, beat)
    model.spec = trained.reading(protocol)
    best = job.model

    def last_run() -> LanguageModel:
        nonlocal loaded, best
        if job.last_run and not best.taught:
            tokens = learn_valid(job.checkpoint, job.last_run, joined([train, valid]), base, beat)
            best = replace(best, weights_file=job.last_run.checkpoint.name, tokens_trained=tokens)
            loaded = finished_network(replace(job, checkpoint=job.last_run.checkpoint), base)
            loaded.model.spec = trained.reading(protocol)
        return loaded.model

    done = blend_and_score(
        model,
        train if job.blend else None,
        valid,
        test,
        written=job.inputs.written_tokens(),
        earlier=earlier.blend.ngrams if earlier and earlier.blend else None,
        public_text=job.public_text,
        blend_bytes=(job.limits.size_bytes or math.inf) - export_bytes(loaded) - job.seen_bytes,
        words=job.words,
        last_run=last_run if job.last_run else None,
        beat=beat,
    )
    (model := loaded.model).blend = done.blend
    best = replace(best, serving=_serving(loaded, job), protocol=protocol)
    if model.blend is done.blend:
        best = replace(best, valid=done.held_out.valid, test=done.held_out.test, blocks=done.blocks)
    else:
        best = replace(best, valid=done.network.valid, test=done.network.test)
    if job.blend and model.blend:
        write_blend(job.blend, model.blend)
        blended = Blended(file=job.blend.name, parts=model.blend.parts, network=done.network)
        best = replace(best, blend=blended)

    def metrics(scorer: LanguageModel, text: Tokens, words: int, read: Protocol | None) -> Metrics:
        return evaluate(scorer, text, words, read, lambda _: beat()).metrics

    if earlier and job.inputs.old_tokens_folder:
        old, words = open_tokens(job.inputs.old_tokens_folder, "valid"), POLICY.least_sample_words
        before, after = (metrics(each, old, words, protocol) for each in (earlier, model))
        best = replace(best, old_text=OldText(before=before, after=after))
    if job.untuned_words:
        untuned = earlier or _untuned(job, trained, base)
        untuned.blend = None
        sample = metrics(untuned, valid, job.untuned_words, None)
        best = replace(best, untuned=sample if math.isfinite(sample.nats) else None)
    return best


def _better_protocol(
    model: LanguageModel, valid: Tokens, window: int | None, beat: Callable[[], None]
) -> Protocol | None:
    """With the longer `window`, if that beats the trained one by two standard errors."""
    if not window:
        return None
    longer = Protocol(window=window, stride=window - window // _OVERLAP_DIVISOR)
    longest = valid.longest_texts(POLICY.window_tokens // model.spec.window)
    texts = take((ids[: POLICY.window_tokens + 1] for ids in longest), len, POLICY.window_tokens)
    nats = []
    for protocol in (model.spec.protocol, longer):
        runs = network_runs(model, texts, protocol, lambda _: beat(), features=False)
        nats.append(collect_nats(runs, None, sum(len(ids) - 1 for ids in texts)))
    gains = nats[0] - nats[1]
    return longer if gains.mean() > 2 * gains.std() / math.sqrt(len(gains)) else None


def _untuned(job: ScoreJob, spec: ModelSpec, base: Tensors) -> LanguageModel:
    architecture = untuned_architecture(base_traits(job.inputs.base))
    stride = spec.window if architecture.memory else spec.stride
    return LanguageModel(replace(spec, architecture=architecture, stride=stride), base)


def finished_network(job: ScoreJob | WriteJob, base: Tensors) -> Loaded:
    """As it will be exported, unless the device has no room to merge its adapters."""
    checkpoint, device = read_checkpoint(job.checkpoint), choose_device(job.device)
    spec = checkpoint.spec
    has_room = 8 * base_traits(job.inputs.base).parameters < memory_bytes(device)
    if has_room or spec.architecture.precision != "float32":
        spec = replace(spec, architecture=replace(spec.architecture, adapter=0))
    set_precision(model := LanguageModel(spec, base, checkpoint.weights))
    return Loaded(model, Lexicon(job.inputs.base.tokenizer_file, spec.conventions))


def _serving(loaded: Loaded, job: ScoreJob) -> ServingCost:
    """The blend goes, if it is what takes the model past a limit."""

    def measured() -> ServingCost:
        size = export_bytes(loaded) + job.seen_bytes
        return ServingCost(latency_seconds=latency_seconds(loaded.model), size_bytes=size)

    blended, deadline = measured(), clock.now() + _PATIENCE_SECONDS
    most = job.limits.latency_seconds or math.inf
    while (blended.latency_seconds or 0) > most and clock.now() < deadline:
        blended = min(blended, measured(), key=lambda each: each.latency_seconds or 0)
    if blended.meets(job.limits) or loaded.model.blend is None:
        return blended
    blend, loaded.model.blend = loaded.model.blend, None
    if (alone := measured()).meets(job.limits):
        logging.getLogger("cas").warning("The blend would pass the limit, so it is left out.")
        return alone
    loaded.model.blend = blend
    return blended
