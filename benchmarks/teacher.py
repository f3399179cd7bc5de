"""What a teacher takes off the test perplexity, beside a search of the same budget without one.

    python -m benchmarks teacher speechocean:15000 libritts:21000 --side-by-side

Each search takes the whole budget, or ends when more runs stop gaining. The one without a teacher
gets everything else: the splits, the moves, averaging and the blend. `--side-by-side` runs the two
at once, each pinned to a core of its own, which halves both the time and what the budget buys.
"""

import argparse
import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks import machine
from benchmarks.corpora import split_flag
from benchmarks.search import ROOT, cas


def search(options, data, seed, teacher, core):
    flags = ["--base", options.base, "--data", data, "--budget", options.budget, "--seed", seed]
    flags += ["--steps", options.steps, "--strategy", "start"] if options.steps else []
    flags += ["--public-text"] * options.public_text
    with tempfile.TemporaryDirectory() as home:
        study = json.loads(cas(ROOT, home, core, "search", *flags, "--teacher", teacher, "--json"))
    best = study["best"]
    return {
        "teacher": teacher,
        "test": round(best["test"]["word_perplexity"], 2),
        "test_without_blend": round(best["network"]["test"]["word_perplexity"], 2),
        "test_words": best["test"]["words"],
        "steps": {step["label"]: step["gain"] for step in study["gains"]},
        "trials": [trial["move"] for trial in study["trials"]],
        "spent_seconds": round(study["budget"]["spent_seconds"]),
        "warnings": study["warnings"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="+", help="as benchmarks/corpora.py names them")
    parser.add_argument("--base", default="bert-tiny")
    parser.add_argument("--teacher", default="auto")
    parser.add_argument("--budget", default="20min")
    parser.add_argument("--steps", type=int, help="with a named teacher, in place of the clock")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--public-text", action="store_true")
    parser.add_argument("--side-by-side", action="store_true")
    options = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))[:2] if options.side_by_side else [None, None]
    if len(cores) < 2:
        parser.error("--side-by-side needs two cores.")
    print(json.dumps(machine.describe()), flush=True)
    with ThreadPoolExecutor(2 if options.side_by_side else 1) as pool:
        for corpus in options.corpora:
            for seed in options.seeds:
                run = partial(search, options, split_flag(corpus), seed)
                taught, control = pool.map(run, (options.teacher, "none"), cores)
                gain = round(1 - taught["test"] / control["test"], 4)
                result = {"corpus": corpus, "seed": seed, "gain": gain, "runs": [taught, control]}
                print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
