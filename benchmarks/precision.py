"""What each precision costs in CPU time, and how far a score depends on its batch.

    python -m benchmarks precision [--base distilgpt2]

It scores Penn Treebank's validation text on one thread. Times are the least of three turns.
"""

import argparse
import time

import torch

import cas
from cas.data.sources import DataSpec, open_corpus

PRECISIONS, TURNS = ("float32", "bfloat16", "int8"), 3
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


def cpu_seconds(model, calls):
    began = time.process_time()
    for texts in calls:
        model.score(texts)
    return time.process_time() - began


def batch_dependence(model, texts):
    """The most nats by which one of the first texts scores differently alone."""
    together = model.score(texts)[:20]
    alone = [model.score(text)[0] for text in texts[:20]]
    return max(abs(a["logprob"] - b["logprob"]) for a, b in zip(together, alone, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", default="distilgpt2")
    base = parser.parse_args().base
    torch.set_num_threads(1)
    models = {name: cas.load(base, device="cpu", precision=name) for name in PRECISIONS}
    for kind, calls in workloads().items():
        turns = [[cpu_seconds(model, calls) for model in models.values()] for _ in range(TURNS)]
        least = [min(each) for each in zip(*turns, strict=True)]
        for (name, model), seconds in zip(models.items(), least, strict=True):
            print(
                f"{kind}, {name}: {seconds:.3f} s, {least[0] / seconds:.2f} times float32's speed, "
                f"batch dependence {batch_dependence(model, calls[0]):.1e} nats",
                flush=True,
            )


if __name__ == "__main__":
    main()
