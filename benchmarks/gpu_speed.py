"""A GPU's speed beside transformers: training BERT's shapes, and sampling from SmolLM2-135M's.

    python -m benchmarks gpu_speed base|large|decoder

The weights are random, and the text is drawn from a Zipf law over as many pieces as Penn Treebank
uses. Each loop has its own process. They start side by side, and then take turns. `ratios` are to
the first loop, turn by turn. `share_of_peak` counts each loop's own matrix products, against the
rate of one large product on this card. `tiny --device cpu` tries the script where there is no GPU.
"""

import argparse
import json
import multiprocessing
import sys
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from random import Random
from statistics import median

import numpy as np
import torch
import transformers

from benchmarks import stock
from cas.controller.planning.recipe import make_recipe, plain_architecture
from cas.data.lexicon import Conventions
from cas.data.tokens import SPAN, Tokens
from cas.model.backbones.published import Published
from cas.model.cursor import Reader
from cas.model.devices import autocast, choose_device, training_precision
from cas.model.latency import median_seconds
from cas.model.model import LanguageModel, ModelSpec
from cas.model.sampling import Draft, sample
from cas.pretrained.weights import convert, traits_of
from cas_spaces.architecture import Architecture
from cas_workers.training.fast_paths import COMPILED, GRAPHS
from cas_workers.training.trainer import Trainer, first_checkpoint

SHAPES = {"tiny": (2, 128), "base": (12, 768), "large": (24, 1024)}
SPECIAL = {"[UNK]": 100, "[CLS]": 101, "[SEP]": 102, "[MASK]": 103}
PIECES, LINE, LINES = 9580, 25, 40_000
TURNS = 3
DECODER = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
DECODER |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152}
SAMPLED_TOKENS = 32


def made_up_text():
    shares = 1 / np.arange(1, PIECES + 1)
    ids = 1000 + np.random.default_rng(0).choice(PIECES, LINE * LINES + 1, p=shares / shares.sum())
    spans = np.ones(LINES, SPAN)
    spans["stop"] = LINE * np.arange(1, LINES + 1)
    spans["stop"][:-1] += np.random.default_rng(0).integers(-9, 9, LINES - 1)
    ids[::5000] = 20_000 + np.arange(len(ids[::5000]))  # Pieces that occur only once.
    ids[[0, *spans["stop"]]] = SPECIAL["[SEP]"]
    return Tokens(ids.astype(np.int32), spans, "stream")


class Bench:
    """One random BERT, as transformers runs it and as CAS does."""

    def __init__(self, shape, device, batch_tokens):
        depth, width = SHAPES[shape]
        sizes = {"num_hidden_layers": depth, "num_attention_heads": width // 64}
        config = transformers.BertConfig(
            hidden_size=width,
            intermediate_size=4 * width,
            is_decoder=True,
            attention_probs_dropout_prob=0.0,  # CAS has none.
            **sizes,
        )
        self.peer, self.config = transformers.BertLMHeadModel(config), config.to_dict()
        published = Published(self.peer.state_dict(), SPECIAL.get, shape)
        self.weights = convert(self.config, published, config.vocab_size)
        self.traits = traits_of(shape, self.config, config.vocab_size)
        self.text, self.device = made_up_text(), torch.device(device)
        gpu = self.device.type == "cuda"
        self.recipe = make_recipe(self.traits, len(self.text), 1e8 if gpu else 1e5, gpu)
        self.recipe = replace(self.recipe, batch_tokens=batch_tokens)

    def trainer(self, path, **changes):
        """`path` is plain, graphs, or compiled, which has graphs too."""
        spec = ModelSpec(
            config=self.config,
            vocabulary_size=self.traits.vocabulary_size,
            conventions=Conventions(end_id=SPECIAL["[SEP]"], unknown_id=SPECIAL["[UNK]"]),
            architecture=replace(plain_architecture(self.traits, self.recipe), **changes),
            window=self.recipe.window,
            stride=self.recipe.stride,
        )
        base = {name: tensor.to(self.device, copy=True) for name, tensor in self.weights.items()}
        start = first_checkpoint(spec, self.text)
        recipe = replace(self.recipe, compiled=path == "compiled")
        trainer = Trainer(spec, base, start, self.text, recipe, 0)
        if path == "plain":
            trainer.fast.paths = []
        trainer.warm_up()
        return trainer


def cas_step(bench, path, **architecture):
    """All that a trial does in a step: L2-SP and the average of the weights too."""
    trainer = bench.trainer(path, dropout=0.1, **architecture)
    losses = [trainer.train_step(0.1)]
    wanted = {COMPILED} if path == "compiled" else set()
    wanted |= {GRAPHS} if path != "plain" and bench.device.type == "cuda" else set()

    def step():
        losses.append(trainer.train_step(0.1))
        trainer.average.update(trainer.step, recency=16)
        float(losses.pop(0))
        assert wanted <= set(trainer.fast.paths), "A fast path has been dropped."
        return bench.recipe.batch_tokens

    return step


def stock_step(bench, compiled=False):
    model, size = bench.peer.to(bench.device), bench.recipe.batch_tokens
    ids = torch.from_numpy(bench.text.ids[: len(bench.text) // size * size + 1]).long()
    optimiser = stock.make_optimiser(model, 1e-5)
    batches = stock.batches([ids], bench.recipe.window, size)
    loss_of = torch.compile(stock.loss_of) if compiled else stock.loss_of
    precision = training_precision(bench.device)
    return lambda: stock.step(model, optimiser, next(batches), precision, loss_of)


LOOPS = {
    "stock": stock_step,
    "stock-compiled": partial(stock_step, compiled=True),
    **{path: partial(cas_step, path=path) for path in ("plain", "graphs", "compiled")},
    **{
        f"query-{path}": partial(cas_step, path=path, readout="query")
        for path in ("plain", "graphs", "compiled")
    },
}


def sampling_step(loop, device, rows):
    """Both draw at temperature 1 from the whole vocabulary, as a teacher does."""
    peer = transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER, eos_token_id=0))
    precision, size = training_precision(device), peer.config.vocab_size
    if loop == "stock":
        peer, ids = peer.eval().to(device, precision), torch.zeros(rows, 1).long().to(device)
        asked = {"do_sample": True, "top_k": 0, "max_new_tokens": SAMPLED_TOKENS, "pad_token_id": 1}
        return lambda: peer.generate(ids, attention_mask=ids + 1, **asked)[:, 1:].numel()
    config = peer.config.to_dict()
    weights = convert(config, Published(peer.state_dict(), None, "decoder"), size)
    spec = ModelSpec(
        config=config,
        vocabulary_size=size,
        conventions=Conventions(end_id=0, unknown_id=1),
        architecture=Architecture(base="decoder", depth=DECODER["num_hidden_layers"]),
        window=256,
        stride=192,
    )
    model = LanguageModel(spec, {name: each.to(device) for name, each in weights.items()})

    def step():
        drafts = [Draft(max_tokens=SAMPLED_TOKENS, random=Random(seed)) for seed in range(rows)]
        with autocast(device, precision):
            return sum(1 for _ in sample(Reader(model), drafts, torch.ones(size, dtype=bool)))

    return step


def serve(loop, options, pipe):
    """Sends the seconds that its start took, and then its tokens a second whenever it is asked."""
    wait, began = torch.get_device_module(options.device).synchronize, time.perf_counter()
    if options.shape == "decoder":
        step, warming = sampling_step(loop, torch.device(options.device), options.rows), 1
    else:
        step = LOOPS[loop](Bench(options.shape, options.device, options.batch_tokens))
        warming = 3 if loop.startswith("stock") else options.warming_steps
    for _ in range(warming):
        step()
    wait()
    answer = time.perf_counter() - began
    while True:
        torch.cuda.empty_cache()  # The other loops need the room.
        pipe.send(answer)
        if not pipe.recv():
            return
        step()
        wait()
        began, tokens = time.perf_counter(), 0
        while time.perf_counter() < began + options.seconds:
            tokens += step()
        wait()
        answer = tokens / (time.perf_counter() - began)


def flops_per_token(shape, loop):
    """Of the matrix products, forward and back, with causal attention over a window of 128."""
    depth, width = SHAPES[shape]
    blocks = (2 * depth - 1 if loop.startswith("query") else depth) * (12 * width + 128) * width
    return 6 * (blocks + width * (width + (30_522 if loop.startswith("stock") else PIECES)))


def peak_flops(device):
    """On random numbers, since a card multiplies zeros faster."""
    size, count = (8192, 10) if device == "cuda" else (512, 1)
    square = torch.randn(size, size, device=device, dtype=training_precision(torch.device(device)))
    seconds = median_seconds(lambda: float([square @ square for _ in range(count)][-1][0, 0]))
    return 2 * size**3 * count / seconds


def speeds(options):
    shape, peak = options.shape, peak_flops(options.device)
    torch.cuda.empty_cache()
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, {}
    for loop in ["stock", "cas"] if shape == "decoder" else options.loops:
        pipes[loop], theirs = context.Pipe()
        processes[loop] = context.Process(target=serve, args=(loop, options, theirs))
        processes[loop].start()
        theirs.close()
    deadline, starts = time.monotonic() + options.start_seconds, {}
    for loop, pipe in pipes.items():
        with suppress(EOFError):
            if pipe.poll(max(0, deadline - time.monotonic())):
                starts[loop] = pipe.recv()
    for loop in pipes.keys() - starts.keys():
        processes[loop].kill()
        yield {"shape": shape, "loop": loop, "failed": "It ended, or took too long to start."}

    def turn(loop):
        pipes[loop].send(True)
        return pipes[loop].recv()

    turns = [{loop: turn(loop) for loop in starts} for _ in range(TURNS)]
    for loop, seconds in starts.items():
        pipes[loop].send(False)
        speed = median(each[loop] for each in turns)
        ratios = sorted(round(each[loop] / each[next(iter(starts))], 2) for each in turns)
        line = {"shape": shape, "loop": loop, "tokens_per_second": round(speed), "ratios": ratios}
        if shape in SHAPES:
            line["share_of_peak"] = round(speed * flops_per_token(shape, loop) / peak, 3)
        yield line | {"start_seconds": round(seconds)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=[*SHAPES, "decoder", "peak"])
    parser.add_argument("--device", default="cuda")
    usual = ["stock", "stock-compiled", "graphs", "compiled"]
    parser.add_argument("--loops", nargs="+", choices=LOOPS, default=usual, help="the peer first")
    parser.add_argument("--batch-tokens", type=int, default=8192)
    parser.add_argument("--rows", type=int, default=256, help="sampled at once")
    parser.add_argument("--seconds", type=float, default=1.5, help="for each turn")
    parser.add_argument("--start-seconds", type=float, default=130, help="for loops to compile")
    parser.add_argument("--warming-steps", type=int, default=60, help="past the last check")
    options = parser.parse_args()
    device = choose_device(options.device)
    if options.shape == "peak":
        name = torch.cuda.get_device_name() if device == "cuda" else device
        versions = {"torch": torch.__version__, "transformers": transformers.__version__}
        teraflops = round(peak_flops(options.device) / 1e12, 2)
        print(json.dumps({"device": name, "peak_teraflops": teraflops, **versions}))
        return
    lines = list(speeds(options))
    print(*map(json.dumps, lines), sep="\n")
    sys.exit(any("failed" in line for line in lines))


if __name__ == "__main__":
    main()
