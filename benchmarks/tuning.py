"""Fine-tuning a decoder on the CPU: the time for CAS to reach the perplexity that PEFT ends with.

    python -m benchmarks tuning [--base HuggingFaceTB/SmolLM2-135M] [--data grundgesetz] [--compile]

The peer is transformers with LoRA of rank 16 on every linear layer of the blocks. It has bfloat16
weights where the CPU has the instructions, packed windows, fused AdamW, the faster of its two kinds
of attention, and the best of `--rates`. Only that one run's steps are charged to it, without the
first. `cas train --blend none` then runs anew with each of `--steps`, until it is as good. Both are
scored by `cas eval` on the validation split, with the same window.
"""

import argparse
import os
import shutil
import tempfile
import time
from itertools import islice
from pathlib import Path

import peft
import torch

import cas
from benchmarks import peers, stock
from benchmarks.corpora import split_flag
from cas.inference.opening import open_model
from cas.model.devices import training_precision
from cas.pretrained.hub import locate

WINDOW, STRIDE, BATCH_TOKENS = 256, 192, 1024
PRECISION = training_precision(torch.device("cpu"))


def packed_text(options):
    """The training split as one sequence, spelled as `cas eval` will spell the peer's text."""
    lexicon, corpus = open_model(options.base, "cpu").lexicon, stock.open_data(options.data)
    end, rows = lexicon.conventions.end_id, corpus.splits["train"]()
    spelled = (lexicon.spell(lexicon.split(row.text)).ids for row in rows)
    return torch.tensor([end, *(each for ids in spelled for each in (*ids, end))])


def peer_run(options, text, attention, rate, steps):
    """The model, and its seconds a step. The rate warms up for 5% of the steps, then falls to 0."""
    torch.manual_seed(0)
    model = peers.causal_model(locate(options.base).folder, PRECISION)
    model.set_attn_implementation(attention)
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = peft.get_peft_model(model, lora)
    optimiser, times = stock.make_optimiser(model, rate), []
    loss_of = torch.compile(stock.loss_of, dynamic=False) if options.compile else stock.loss_of
    whole = len(text) - (len(text) - 1) % BATCH_TOKENS  # So that every batch has one shape.
    for step, batch in enumerate(
        islice(stock.batches([text[:whole]], WINDOW, BATCH_TOKENS), steps)
    ):
        done, began = (step + 0.5) / steps, time.perf_counter()
        optimiser.param_groups[0]["lr"] = rate * min(done / 0.05, (1 - done) / 0.95)
        stock.step(model, optimiser, batch, PRECISION, loss_of)
        times.append(time.perf_counter() - began)
    return model, sum(times[1:]) / (steps - 1)


def perplexity(folder, options):
    reading = {"split": "valid", "window": WINDOW, "stride": STRIDE}
    return cas.evaluate(folder, options.data, device="cpu", **reading)["word_perplexity"]


def peer_result(options, scratch):
    text = packed_text(options)
    steps = max(2, round(options.epochs * len(text) / BATCH_TOKENS))
    attention = min(("sdpa", "eager"), key=lambda kind: peer_run(options, text, kind, 0, 3)[1])
    results = []
    for rate in options.rates:
        model, seconds = peer_run(options, text, attention, rate, steps)
        model.float().merge_and_unload().save_pretrained(out := scratch / f"peer-{rate}")
        for file in locate(options.base).folder.glob("tokenizer*"):
            shutil.copy(file, out)
        results.append((perplexity(out, options), seconds * steps))
        print(
            f"PEFT with {attention} attention at a rate of {rate}: {results[-1][0]:.2f}, after "
            f"{steps * BATCH_TOKENS:,} tokens in {results[-1][1]:.0f} s",
            flush=True,
        )
    return min(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", default="grundgesetz", type=split_flag)
    parser.add_argument("--adapter", help="for `cas train`, as lora:16")
    parser.add_argument("--freeze", help="for `cas train`, as embeddings,0-19")
    parser.add_argument("--epochs", type=float, default=2, help="of the peer")
    parser.add_argument("--rates", nargs="+", type=float, default=[2e-3, 5e-3, 1e-2])
    parser.add_argument("--compile", action="store_true", help="the peer; it needs a C++ compiler")
    parser.add_argument("--steps", nargs="+", type=int, default=[140, 200, 240, 340, 500])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CAS_HOME"] = f"{scratch}/home"
        wanted, seconds = peer_result(options, Path(scratch))
        for steps in options.steps:
            out, began = f"{scratch}/{steps}", time.perf_counter()
            asked = {"data": options.data, "steps": steps, "blend": "none", "device": "cpu"}
            asked |= {"adapter": options.adapter, "freeze": options.freeze}
            cas.train(options.base, "1d", out, study=f"s{steps}", **asked)
            whole, (trial,) = time.perf_counter() - began, cas.status(f"s{steps}")["trials"]
            print(
                f"CAS, {steps} steps: {(found := perplexity(out, options)):.2f}, after "
                f"{trial['tokens']:,} tokens in {trial['train_seconds']:.0f} s, which is "
                f"{trial['train_seconds'] / seconds:.2f} of the peer's time. With starting, "
                f"checks and scoring both held-out splits: {whole:.0f} s",
                flush=True,
            )
            if found <= wanted:
                return
        print("CAS did not reach the peer's perplexity.")


if __name__ == "__main__":
    main()
