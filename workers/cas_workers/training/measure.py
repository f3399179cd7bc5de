"""The brief measurements that a base is chosen by, and that the plan is worked out from."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from cas.controller.costs import Cost
from cas.controller.planning.recipe import make_recipe, plain_architecture, usual_window
from cas.data.tokens import open_tokens
from cas.model.devices import autocast, memory_bytes, training_precision
from cas.model.evaluation import Sample, evaluate
from cas.model.latency import median_seconds
from cas.model.model import Tensors
from cas.pretrained.weights import base_traits, load_untuned
from cas.records.metrics import Metrics
from cas.records.plans import Machine, Workload
from cas_workers.jobs import JobInputs, UntunedJob
from cas_workers.training.blending import blend_cost
from cas_workers.training.trainer import Trainer, first_checkpoint, model_spec

_ADAPTER_RANK = 16
_GPU_STEPS = 5
"""Timed together, since one is sent while the last still runs."""


def measure(inputs: JobInputs, base: Tensors, blend: bool) -> Workload:
    """From a few steps of the plain architecture, with an adapter if it would not fit without."""
    traits = replace(base_traits(inputs.base), window=inputs.window, is_limited=inputs.is_limited)
    if shape := inputs.shape:
        share = traits.parameters / (shape.whole_parameters or traits.parameters)
        traits = replace(
            traits, shape=shape.architecture, spare_rnns=shape.spare_rnns, kept_share=share
        )
    train, valid, test = (open_tokens(inputs.tokens_folder, s) for s in ("train", "valid", "test"))
    gpu = next(iter(base.values())).is_cuda
    recipe = make_recipe(traits, len(train), 1e8 if gpu else 4e8 / traits.width, gpu)
    whole = plain_architecture(traits, recipe)
    start = first_checkpoint(model_spec(inputs, whole, recipe), train, base)
    workload = Workload(
        traits=traits,
        train_tokens=len(train),
        held_out_tokens=len(valid) + len(test),
        valid_words=valid.words,
        tokens_per_word=len(valid) / valid.words,
        classes=len(start.weights["kept"]) + 1,
        gpu=gpu,
        device_memory_bytes=memory_bytes("cuda" if gpu else "cpu"),
        longest_text_tokens=len(valid.longest_texts(1)[0]) - 1,
    )
    architecture = replace(
        whole, adapter=0 if Cost(workload, recipe, whole).fits else _ADAPTER_RANK
    )
    spec = model_spec(inputs, architecture, recipe)
    trainer = Trainer(spec, base, replace(start, step=1), train, recipe, seed=0)
    trainer.warm_up()
    steps = _GPU_STEPS if gpu else 1
    step_seconds = median_seconds(
        lambda: float([trainer.train_step(0) for _ in range(steps)][-1]), 1
    )
    score = partial(evaluate, trainer.model, valid, recipe.batch_tokens)
    token_seconds = median_seconds(score, 1) / Sample(valid, recipe.batch_tokens).targets
    price = Cost(workload, recipe, architecture)
    return replace(
        workload,
        training_speed=price.training_work * steps * recipe.batch_tokens / step_seconds,
        scoring_speed=price.scoring_work / token_seconds,
        blend=blend_cost(trainer.model, train, valid) if blend else None,
    )


def time_machine(device: str) -> Machine:
    """Enough to tell which bases are worth downloading."""
    gpu = device == "cuda"
    size = 4096 if gpu else 768

    def speed(precision: torch.dtype) -> float:
        square = torch.ones(size, size, dtype=precision, device=device)
        return size**3 / median_seconds(lambda: float((square @ square)[0, 0]))

    training = speed(training_precision(torch.device(device)))
    return Machine(training, speed(torch.float32), memory_bytes(device), gpu)


def untuned(job: UntunedJob, device: str, beat: Callable[[], None]) -> Metrics:
    base, valid = job.inputs.base, open_tokens(job.inputs.tokens_folder, "valid")
    model = load_untuned(base, *usual_window(base_traits(base)), device).model
    with autocast(model.device, training_precision(model.device)):
        return evaluate(model, valid, job.words, None, lambda _: beat()).metrics
