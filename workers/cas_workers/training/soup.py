"""One model from several runs, by averaging their weights (Wortsman et al. 2022).

Runs from one pretrained base stay in one basin, so their mean keeps what they agree on, and loses
much of what each has learnt by heart. It costs no more to score than one of them.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from cas import clock
from cas.data.tokens import open_tokens
from cas.errors import CasError, DamagedFileError
from cas.model.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from cas.model.devices import autocast, training_precision
from cas.model.evaluation import evaluate
from cas.model.model import LanguageModel, Tensors
from cas.records.trials import Progress
from cas.values import to_json
from cas_workers.jobs import AverageJob


def _member(path: Path) -> Checkpoint:
    try:
        return read_checkpoint(path)
    except DamagedFileError:
        raise CasError("Weights that it was to average are missing or damaged.") from None


def average_runs(
    job: AverageJob, base: Tensors, began: float, beat: Callable[[], None]
) -> Progress:
    (path, held), *others = job.members
    mean = _member(path)
    for path, runs in others:
        other, held = _member(path), held + runs
        weights = {
            name: own.lerp(other.weights[name], runs / held) if own.is_floating_point() else own
            for name, own in mean.weights.items()
            if name in other.weights
        }
        mean = replace(mean, weights=mean.weights | weights, tokens=mean.tokens + other.tokens)
        beat()
    model, started = LanguageModel(mean.spec, base, mean.weights), clock.now()
    low = job.recipe.low_precision_checks
    with autocast(model.device, training_precision(model.device) if low else torch.float32):
        valid = open_tokens(job.inputs.tokens_folder, "valid")
        result = evaluate(model, valid, job.sample_words, None, lambda _: beat())
    progress = Progress(
        fraction=1,
        evaluation_seconds=clock.now() - started,
        device_seconds=clock.now() - began,
        curve=(result.point(mean.tokens, 0),),
        metrics=result.metrics,
    )
    write_checkpoint(
        job.checkpoint, replace(mean, optimiser={}, state={}, progress=to_json(progress))
    )
    return progress
