"""What the default window takes off the test perplexity of long documents, beside a fixed one.

    python -m benchmarks window $CAS_DATA_DIR/clinical-notes

The base is trained twice for the same steps, with and without `--window`. Each model gets a blend
of its own, and is scored on the whole test split. No figure depends on the clock.
"""

import argparse
import json
import os
import tempfile

from benchmarks.commands import run


def train(options, seed, *window):
    flags = ["--base", options.base, "--data", options.data, "--steps", options.steps, *window]
    with tempfile.TemporaryDirectory() as home:
        os.environ["CAS_HOME"] = home
        made = run("train", *flags, "--seed", seed, "--budget", "1d", "--out", f"{home}/model")
    return {
        "longer_window": made["window"],
        "test": round(made["test"]["word_perplexity"], 2),
        "test_without_blend": round(made["network"]["test"]["word_perplexity"], 2),
        "test_words": made["test"]["words"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--window", type=int, default=256, help="the fixed one")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    options = parser.parse_args()
    for seed in options.seeds:
        default, fixed = train(options, seed), train(options, seed, "--window", options.window)
        gain = round(1 - default["test"] / fixed["test"], 4)
        print(json.dumps({"seed": seed, "gain": gain, "default": default, "fixed": fixed}))


if __name__ == "__main__":
    main()
