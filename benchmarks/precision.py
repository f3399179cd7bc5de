"""What each precision costs in CPU time and in loss, and how far a score depends on its batch.

    python -m benchmarks precision [--base distilgpt2] [--peer]

It scores Penn Treebank's validation text on one thread. Times are the least of three turns. A
line's error is the difference of its score from float32's. `--peer` adds CTranslate2 in int8, and
CAS in int8 with torchao's dynamic int8 in its blocks.
"""

import argparse
import tempfile
import time
from functools import partial

import numpy as np
import torch

import cas
from benchmarks import peers
from cas.data.sources import DataSpec, open_corpus
from cas.pretrained.hub import locate

PRECISIONS = ("float32", "bfloat16", "int8")
SHORT_WORDS = ("a", "the", "of", "in", "to", "and", "on", "at", "by", "for")


def workloads():
    """Each is a list of calls, and a call is a list of texts."""
    segments = open_corpus(DataSpec(paths=("ptb",))).splits["valid"]()
    rows = [each.text.replace("<unk>", "thing").split() for each in segments]
    lines = [" ".join(row[:12]) for row in rows[:150]]
    lists = [" ".join([*row[:10], word, *row[10:14]]) for row in rows[:25] for word in SHORT_WORDS]
    return {
        "unrelated lines": [lines],
        "10-best lists": [lists],
        "one long text": [[" ".join(word for row in rows[200:280] for word in row)]],
        "a line a call": [[line] for line in lines[:10]],
    }


def scores_of(model, texts):
    return [each["logprob"] for each in model.score(texts)]


def with_torchao(load):
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    model, blocks = load(precision="int8"), load()._loaded.model.backbone.blocks
    quantize_(blocks, Int8DynamicActivationInt8WeightConfig())
    model._loaded.model.backbone.blocks = blocks
    return model


def cpu_seconds(score, calls):
    began = time.process_time()
    for texts in calls:
        score(texts)
    return time.process_time() - began


def accuracy(scorers, lines):
    exact = None
    for name, score in scorers.items():
        found, alone = np.array(score(lines)), [score([line])[0] for line in lines[:20]]
        exact = found if exact is None else exact
        print(
            f"{name}: total loss {found.sum() / exact.sum() - 1:+.2%}, a line's error "
            f"{np.abs(found - exact).mean():.2f} nats, and at most "
            f"{np.abs(found[:20] - alone).max():.1e} between its batch and alone",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", default="distilgpt2")
    parser.add_argument("--peer", action="store_true")
    parser.add_argument("--turns", type=int, default=3, help="0 gives only the losses")
    options, work = parser.parse_args(), workloads()
    torch.set_num_threads(1)
    load = partial(cas.load, options.base, device="cpu")
    scorers = {name: partial(scores_of, load(precision=name)) for name in PRECISIONS}
    if options.peer:
        scorers["torchao int8"] = partial(scores_of, with_torchao(load))
        with tempfile.TemporaryDirectory() as folder:
            peers.Maker(source := str(locate(options.base).folder), True).export(None, folder)
            scorers["CTranslate2 int8"] = peers.CTranslate2(source, folder, 128).score
    accuracy(scorers, work["unrelated lines"][0])
    for kind, calls in work.items() if options.turns else ():
        turns = [[cpu_seconds(f, calls) for f in scorers.values()] for _ in range(options.turns)]
        least = np.min(turns, 0)
        for name, seconds in zip(scorers, least, strict=True):
            ratio = f"{least[0] / seconds:.2f} times float32's speed"
            print(f"{kind}, {name}: {seconds:.3f} s, {ratio}", flush=True)


if __name__ == "__main__":
    main()
