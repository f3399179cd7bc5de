"""Test perplexity at an equal budget: strategies beside each other, or beside another checkout.

    python -m benchmarks search ptb --budget 5min --methods coordinate start
    git worktree add build/peer 0df016a
    python -m benchmarks search wikitext-2:40000 --methods coordinate build/peer --side-by-side

A method is a strategy, or the folder of a checkout, which runs its default strategy. All get the
same splits and no teacher, and keep every n-gram.
Where a budget pays for only a part of the test split, all of it
is scored afterwards. `--side-by-side` runs the methods at once, each pinned to a core of its own,
so that they share any change in the machine's speed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks import machine
from benchmarks.corpora import split_flag
from cas.controller.search.strategies import STRATEGIES

ROOT = Path(__file__).parents[1]
PACKAGE_ROOTS = ("", "search_spaces", "workers", "api")


def cas(checkout, home, core, *arguments):
    roots = os.pathsep.join(str(Path(checkout, each).resolve()) for each in PACKAGE_ROOTS)
    pinned = [] if core is None else ["taskset", "--cpu-list", str(core)]
    command = [*pinned, sys.executable, "-P", "-m", "cas", *map(str, arguments)]
    return subprocess.check_output(
        command, env=os.environ | {"PYTHONPATH": roots, "CAS_HOME": home}
    )


def search(options, data, seed, method, core):
    flags = ["--base", options.base, "--data", data, "--budget", options.budget, "--seed", seed]
    flags += ["--strategy", method] if method in STRATEGIES else []
    flags += ["--steps", options.steps] if options.steps else []
    with tempfile.TemporaryDirectory() as home:
        run = partial(cas, ROOT if method in STRATEGIES else method, home, core)
        known = run("search", "--help")
        flags += ["--public-text"] if b"--public-text" in known else []
        flags += ["--teacher", "none"] if b"--teacher" in known else []
        study = json.loads(run("search", *flags, "--study", "s", "--json"))
        best = study["best"]
        test, network = best["test"], best["network"]["test"]
        if not (test and test["complete"]):
            test = json.loads(run("eval", "s", "--data", data, "--split", "test", "--json"))
            network = None
    return {
        "method": method,
        "seed": seed,
        "test": round(test["word_perplexity"], 2),
        "test_without_blend": network and round(network["word_perplexity"], 2),
        "test_words": test["words"],
        "valid": round(best["valid"]["word_perplexity"], 2),
        "base": best["architecture"]["base"],
        "tokens_trained": best["tokens_trained"],
        "trials": [trial["move"] for trial in study["trials"]],
        "spent_seconds": round(study["budget"]["spent_seconds"]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="as benchmarks/corpora.py names it")
    parser.add_argument("--base", default="bert-tiny")
    parser.add_argument("--budget", default="5min")
    parser.add_argument("--methods", nargs="+", default=["coordinate", "start"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--steps", type=int, help="so that all winners train on equal tokens")
    parser.add_argument("--side-by-side", action="store_true")
    options = parser.parse_args()
    data, methods = split_flag(options.corpus), options.methods
    cores = sorted(os.sched_getaffinity(0)) if options.side_by_side else [None] * len(methods)
    if len(cores) < len(methods):
        parser.error("--side-by-side needs a core for each method.")
    print(json.dumps(machine.describe()), flush=True)
    with ThreadPoolExecutor(len(methods) if options.side_by_side else 1) as pool:
        for seed in options.seeds:
            for result in pool.map(partial(search, options, data, seed), methods, cores):
                print(json.dumps(result), flush=True)
            cores.reverse()


if __name__ == "__main__":
    main()
