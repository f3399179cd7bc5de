"""One model from several runs, by averaging their weights (Wortsman et al. 2022).

Runs from one pretrained base stay in one basin, so their mean keeps what they agree on, and loses
much of what each has learnt by heart. It costs no more to score than one of them.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import accumulate

import torch

from cas import clock
from cas.data.tokens import open_tokens
from cas.errors import CasError, DamagedFileError
from cas.model.checkpoint import read_checkpoint, write_checkpoint
from cas.model.devices import autocast, training_precision
from cas.model.evaluation import evaluate
from cas.model.model import LanguageModel, Tensors
from cas.records.trials import Progress
from cas.values import to_json
from cas_workers.jobs import AverageJob


def average_runs(
    job: AverageJob, base: Tensors, began: float, beat: Callable[[], None]
) -> Progress:
    """The files are checked side by side, and averaged on the device."""
    device, (paths, counts) = next(iter(base.values())).device, zip(*job.members, strict=True)
    try:
        with ThreadPoolExecutor() as pool:
            members = list(pool.map(read_checkpoint, paths))
    except DamagedFileError:
        raise CasError("Weights that it was to average are missing or damaged.") from None
    weights = {name: each.to(device, copy=True) for name, each in members[0].weights.items()}
    for other, runs, held in [*zip(members, counts, accumulate(counts), strict=True)][1:]:
        for name, own in weights.items():
            if own.is_floating_point() and name in other.weights:
                own.lerp_(other.weights[name].to(device), runs / held)
        beat()
    mean = replace(members[0], weights=weights, tokens=sum(each.tokens for each in members))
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
