"""Test perplexity under a latency limit, beside whole blocks, another checkout and unpruned bases.

    python -m benchmarks limits wikitext-2:300000 --base distilgpt2 --methods coordinate start
    python -m benchmarks limits wikitext-2:300000 --base distilgpt2 --methods unpruned
    python -m benchmarks limits wikitext-2:300000 --of distilgpt2 --share 0.5 --base auto bert-tiny

The limit is a `--share` of the latency of `--of`, by default the base, in int8 with the corpus's
vocabulary. A method is a strategy, `unpruned` for the base in that form with no limit, or the
folder of a checkout. A checkout's limit is a share of its own latency, so that it is not charged
for slower kernels. All keep every n-gram, and none has a teacher.
"""

import argparse
import json
import tempfile
from functools import cache, partial
from itertools import product
from pathlib import Path

from benchmarks import machine
from benchmarks.corpora import split_flag
from benchmarks.search import ROOT, cas
from cas.controller.search.strategies import STRATEGIES

COMPRESSED = "--precision", "int8", "--vocabulary", "corpus"


@cache
def latency_seconds(checkout, base, data):
    with tempfile.TemporaryDirectory() as home:
        flags = ["--base", base, "--data", data, *COMPRESSED, "--blend", "none", "--steps", 1]
        flags += ["--budget", "3min", "--out", Path(home, "model"), "--json"]
        return json.loads(cas(checkout, home, None, "train", *flags))["latency_seconds"]


def figures(model):
    return {
        "test": round(model["test"]["word_perplexity"], 2),
        "test_without_blend": round(model["network"]["test"]["word_perplexity"], 2),
        "test_words": model["test"]["words"],
        "milliseconds": round(1e3 * model["latency_seconds"], 2),
        "tokens_trained": model["tokens_trained"],
        "architecture": {key: value for key, value in model["architecture"].items() if value},
    }


def limited(options, data, seed, base, method):
    checkout = ROOT if method in (*STRATEGIES, "unpruned") else method
    flags = ["--base", base, "--data", data, "--budget", options.budget, "--seed", seed]
    flags += ["--study", "s", "--json"]
    flags += ["--public-text", "--teacher", "none"] if checkout == ROOT else []
    with tempfile.TemporaryDirectory() as home:
        run = partial(cas, checkout, home, None)
        if method == "unpruned":
            return figures(json.loads(run("train", *flags, *COMPRESSED, "--out", Path(home, "m"))))
        whole = latency_seconds(checkout, options.of or base, data)
        flags += ["--max-latency", limit := f"{1e3 * options.share * whole:.2f}ms"]
        flags += ["--strategy", method] if method in STRATEGIES else []
        study = json.loads(run("search", *flags))
        best = study["best"]
        if not best["test"]["complete"]:
            best["test"] = json.loads(run("eval", "s", "--data", data, "--split", "test", "--json"))
    return figures(best) | {
        "limit": limit,
        "spent_seconds": round(study["budget"]["spent_seconds"]),
        "trials": [(trial["move"], trial["word_perplexity"]) for trial in study["trials"]],
        "front": [figures(each) for each in study.get("front_models", ()) if each["test"]],
        "warnings": study["warnings"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="as benchmarks/corpora.py names it")
    parser.add_argument("--base", nargs="+", default=["HuggingFaceTB/SmolLM2-135M"])
    parser.add_argument("--of", help="the base whose latency the limit is a share of")
    parser.add_argument("--share", type=float, default=0.4)
    parser.add_argument("--budget", default="15min")
    parser.add_argument("--methods", nargs="+", default=["coordinate", "start"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    options = parser.parse_args()
    data = split_flag(options.corpus)
    print(json.dumps(machine.describe()), flush=True)
    for seed, base, method in product(options.seeds, options.base, options.methods):
        named = {"base": base, "method": method, "seed": seed}
        print(json.dumps(named | limited(options, data, seed, base, method)), flush=True)


if __name__ == "__main__":
    main()
