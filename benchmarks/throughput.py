"""Training tokens per second, CAS beside the stock loop, taking turns in one run.

    python -m benchmarks throughput

Both train every weight, with the shift readout, no RNN, dropout 0.1 and 16 windows of 64 a step.
CAS is also timed in float32, which is what a CPU without bfloat16 instructions gets.
"""

import argparse
import json
import time
from dataclasses import replace
from statistics import median

import torch

from benchmarks import stock
from cas.controller.planning.recipe import make_recipe, plain_architecture
from cas.data.tokens import open_tokens
from cas.pretrained.weights import base_traits
from cas_workers.training.trainer import Trainer, first_checkpoint, model_spec
from cas_workers.training.worker import set_up
from tests.training.prepared import job_inputs


def cas_trainer(inputs, precision=None, recipe=None, **changes):
    train = open_tokens(inputs.tokens_folder, "train")
    traits = base_traits(inputs.base)
    sizes = recipe or {"window": stock.WINDOW, "batch_tokens": stock.BATCH_TOKENS}
    recipe = replace(make_recipe(traits, len(train), 3e6, gpu=False), **sizes)
    architecture = replace(plain_architecture(traits, recipe), dropout=0.1, **changes)
    spec = model_spec(inputs, architecture, recipe)
    base = set_up(inputs, "cpu")
    return Trainer(spec, base, first_checkpoint(spec, train), train, recipe, 0, precision)


def cas_speed(trainer, seconds):
    began, tokens = time.perf_counter(), trainer.tokens
    while time.perf_counter() < began + seconds:
        trainer.train_step(0.5)
        trainer.average.update(trainer.step, recency=4)
    return (trainer.tokens - tokens) / (time.perf_counter() - began)


def stock_speed(model, text, seconds):
    (tokens,) = stock.train(model, text, seconds, 2e-3)
    return tokens / seconds


def make_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--base", default="bert-tiny")
    parser.add_argument("--seconds", type=float, default=5, help="for each turn")
    parser.add_argument("--turns", type=int, default=5)
    return parser


def main():
    options = make_parser(__doc__).parse_args()
    inputs = job_inputs(options.base, "ptb")
    model, tokenizer = stock.load(options.base)
    text, _ = stock.read(tokenizer, stock.open_data("ptb"), "train")
    usual, full = (cas_trainer(inputs, kind) for kind in (None, torch.float32))
    loops = {
        "stock": lambda: stock_speed(model, text, options.seconds),
        "cas": lambda: cas_speed(usual, options.seconds),
        "cas_float32": lambda: cas_speed(full, options.seconds),
    }
    turns = [{name: loop() for name, loop in loops.items()} for _ in range(options.turns)]
    for name in loops:
        ratios = sorted(turn[name] / turn["stock"] for turn in turns)
        figures = {
            "tokens_per_second": round(median(turn[name] for turn in turns)),
            "times_stock": round(median(ratios), 1),
            "range": [round(ratios[0], 1), round(ratios[-1], 1)],
        }
        print(json.dumps({"loop": name} | figures))


if __name__ == "__main__":
    main()
