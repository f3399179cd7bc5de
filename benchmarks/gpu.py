"""The CUDA checks, then training speed beside the stock loop, for BERT's base and large shapes.

    python -m benchmarks gpu

It needs only torch and transformers, and downloads nothing: the weights are random, and the text
is drawn from a Zipf law over as many pieces as Penn Treebank uses. Each loop has its own process.
They start side by side, and then take turns. `--device cpu --shapes tiny --loops stock plain` tries
the script where there is no GPU.
"""

import argparse
import json
import multiprocessing
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

sys.path += [str(Path(__file__).parents[1] / name) for name in ("search_spaces", "workers")]

from benchmarks import stock
from cas.controller.planning.recipe import make_recipe, plain_architecture
from cas.data.lexicon import Conventions
from cas.data.tokens import SPAN, Tokens
from cas.model.backbones.published import Published
from cas.model.devices import choose_device, training_precision
from cas.model.evaluation import probe_for_leaks
from cas.model.model import LanguageModel, ModelSpec
from cas.model.windows import token_nats
from cas.pretrained.weights import convert, traits_of
from cas_spaces.coordinates.rnn import Rnn
from cas_workers.training.graphs import waiting_forbidden
from cas_workers.training.trainer import Trainer, first_checkpoint

SHAPES = {"tiny": (2, 128), "base": (12, 768), "large": (24, 1024)}
SPECIAL = {"[UNK]": 100, "[CLS]": 101, "[SEP]": 102, "[MASK]": 103}
PIECES, LINE, LINES = 9580, 25, 40_000
TURNS = 3


def made_up_text(layout="stream"):
    shares = 1 / np.arange(1, PIECES + 1)
    ids = 1000 + np.random.default_rng(0).choice(PIECES, LINE * LINES + 1, p=shares / shares.sum())
    spans = np.ones(LINES, SPAN)
    spans["stop"] = LINE * np.arange(1, LINES + 1)
    spans["stop"][:-1] += np.random.default_rng(0).integers(-9, 9, LINES - 1)
    ids[::5000] = 20_000 + np.arange(len(ids[::5000]))  # Pieces that occur only once.
    ids[[0, *spans["stop"]]] = SPECIAL["[SEP]"]
    return Tokens(ids.astype(np.int32), spans, layout)


class Bench:
    """One random BERT, as transformers runs it and as CAS does."""

    def __init__(self, shape, device, batch_tokens=None):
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
        self.recipe = replace(self.recipe, batch_tokens=batch_tokens or self.recipe.batch_tokens)

    def trainer(self, precision=None, path="graphs", **changes):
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
        trainer = Trainer(spec, base, start, self.text, recipe, 0, precision)
        trainer.graphs = None if path == "plain" else trainer.graphs
        trainer.warm_up()
        return trainer


def last_loss(trainer, steps=10):
    return float([trainer.train_step(1) for _ in range(steps)][-1])


def check_precisions(bench, architecture):
    """Each 16-bit type trains as float32 does, and the result scores as it does on the CPU."""
    wanted = last_loss(bench.trainer(torch.float32, **architecture))
    kinds = {training_precision(bench.device)}
    for precision in kinds | ({torch.float16} if bench.device.type == "cuda" else set()):
        trainer = bench.trainer(precision, **architecture)
        torch.testing.assert_close(last_loss(trainer), wanted, rtol=0.03, atol=0)
        model, sample = trainer.model, [bench.text.ids[:300]]
        probe_for_leaks(model)
        on_cpu = LanguageModel(model.spec, bench.weights, model.tuned_tensors())
        scores = (token_nats(each, sample)[0] for each in (model, on_cpu))
        np.testing.assert_allclose(*scores, atol=5e-3)


def check_fast_path(bench, architecture, path):
    """It moves the weights as plain steps do, never waits for the device, and is not given up."""
    plain, fast = (bench.trainer(path=each, **architecture) for each in ("plain", path))
    first = {name: each.clone() for name, each in plain.model.tuned_tensors().items()}
    torch.testing.assert_close(last_loss(fast, 70), last_loss(plain, 70), rtol=0.005, atol=0)
    ours, theirs = (
        torch.cat([(t - first[n]).flatten() for n, t in each.model.tuned_tensors().items()])
        for each in (fast, plain)
    )
    assert (apart := (ours - theirs).norm() / theirs.norm()) < 0.1, f"{apart:.3f} apart"
    if bench.text.layout == "stream":
        with waiting_forbidden():
            fast.train_step(1)
    assert fast.graphs and fast.is_compiled == (path == "compiled")


def check_graphs(bench, architecture):
    check_fast_path(bench, architecture, "graphs")


def check_graphs_on_documents(bench, architecture):
    bench.text = made_up_text("documents")
    check_fast_path(bench, architecture, "graphs")


def check_compiled_blocks(bench, architecture):
    check_fast_path(bench, architecture, "compiled")


def check_fused_attention(bench, architecture):
    """With the plain kernel forbidden, a step fails unless a fused one can run it."""
    fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    with sdpa_kernel(fused):
        last_loss(bench.trainer(**architecture), 1)


def check_out_of_memory(bench, architecture):
    """Given half the room that its activations take, a step splits its batch and goes on."""
    trainer = bench.trainer(path="plain", **architecture)
    last_loss(trainer, 2)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    resting, whole = torch.cuda.memory_reserved(), trainer.micro_batch_tokens
    last_loss(trainer, 1)
    room = (resting + torch.cuda.max_memory_reserved()) / 2
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        assert np.isfinite(last_loss(trainer, 2)) and trainer.micro_batch_tokens < whole
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def run_checks(device):
    passed = True
    rnns = (Rnn(kind="gru", width=64, position=1), Rnn(kind="lstm", width=128, position=2))
    architectures = {"shift": {}, "query, RNNs": {"readout": "query", "rnns": rnns}}
    on_gpu = [check_fused_attention, check_out_of_memory]
    on_gpu += [check_graphs, check_graphs_on_documents, check_compiled_blocks]
    for check in (check_precisions, *(on_gpu if device == "cuda" else ())):
        for name, architecture in architectures.items():
            try:
                check(Bench("tiny", device, 2048 if device == "cuda" else None), architecture)
                outcome = "passed"
            except Exception as error:
                outcome, passed = f"{type(error).__name__}: {error}", False
            print(json.dumps({"check": check.__name__, "on": name, "outcome": outcome}), flush=True)
    return passed


def cas_step(bench, path, **architecture):
    """All that a trial does in a step: L2-SP and the average of the weights too."""
    trainer = bench.trainer(path=path, dropout=0.1, **architecture)
    losses = [trainer.train_step(0.1)]

    def step():
        losses.append(trainer.train_step(0.1))
        trainer.average.update(trainer.step, recency=16)
        float(losses.pop(0))
        assert trainer.is_compiled == (path == "compiled"), "The blocks are not compiled."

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


def serve(loop, shape, options, pipe):
    """Sends the seconds that its start took, and then its tokens a second whenever it is asked."""
    torch.set_num_threads(min(2, torch.get_num_threads()))
    bench = Bench(shape, options.device, options.batch_tokens)
    wait, began = torch.get_device_module(options.device).synchronize, time.perf_counter()
    step = LOOPS[loop](bench)
    for _ in range(5):
        step()
    wait()
    pipe.send(time.perf_counter() - began)
    while pipe.recv():
        began, steps = time.perf_counter(), 0
        while time.perf_counter() < began + options.seconds:
            step()
            steps += 1
        wait()
        pipe.send(steps * options.batch_tokens / (time.perf_counter() - began))


def flops_per_token(shape, loop):
    """Of the matrix products, forward and back, with causal attention over a window of 128."""
    depth, width = SHAPES[shape]
    blocks = (2 * depth - 1 if loop.startswith("query") else depth) * (12 * width + 128) * width
    return 6 * (blocks + width * (width + (30_522 if loop.startswith("stock") else PIECES)))


def speeds(shape, options):
    context, pipes = multiprocessing.get_context("spawn"), {}
    for loop in options.loops:
        pipes[loop], theirs = context.Pipe()
        context.Process(target=serve, args=(loop, shape, options, theirs)).start()
        theirs.close()
    starts = {}
    for loop, pipe in pipes.items():
        try:
            starts[loop] = pipe.recv()
        except EOFError:
            yield {"shape": shape, "loop": loop, "failed": True}

    def turn(loop):
        pipes[loop].send(True)
        return pipes[loop].recv()

    turns = [{loop: turn(loop) for loop in starts} for _ in range(TURNS)]
    for loop, seconds in starts.items():
        pipes[loop].send(False)
        speed = median(each[loop] for each in turns)
        ratios = sorted(round(each[loop] / each[next(iter(starts))], 2) for each in turns)
        yield {
            "shape": shape,
            "loop": loop,
            "tokens_per_second": round(speed),
            "ratios": ratios,
            "teraflops": round(speed * flops_per_token(shape, loop) / 1e12),
            "start_seconds": round(seconds, 1),
        }
    for child in multiprocessing.active_children():
        child.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=["base", "large"])
    usual = ["stock", "stock-compiled", "graphs", "compiled"]
    parser.add_argument("--loops", nargs="+", choices=LOOPS, default=usual, help="the peer first")
    parser.add_argument("--batch-tokens", type=int, default=8192)
    parser.add_argument("--seconds", type=float, default=2, help="for each turn")
    parser.add_argument("--no-checks", action="store_true")
    options = parser.parse_args()
    if options.device == "cuda" and choose_device("auto") != "cuda":
        parser.error("PyTorch finds no GPU: try --device cpu --shapes tiny")
    if options.device == "cuda":
        print(json.dumps({"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}))
    passed = options.no_checks or run_checks(options.device)
    for shape in options.shapes:
        for line in speeds(shape, options):
            passed &= "failed" not in line
            print(json.dumps(line), flush=True)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
