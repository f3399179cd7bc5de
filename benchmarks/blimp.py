"""Accuracy on BLiMP's minimal pairs, from `cas score`. Chance is 50%.

    python -m benchmarks.blimp MODEL [MODEL ...] [--folder DIR]

A pair is right if its good sentence has the higher log-probability. The folder holds JSON Lines
files of https://github.com/alexwarstadt/blimp, and is `$CAS_DATA_DIR/blimp` by default.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import mean


def read_pairs(path):
    rows = map(json.loads, path.read_text("utf-8").splitlines())
    return [(row["sentence_good"], row["sentence_bad"]) for row in rows]


def accuracies(model, files):
    pairs = {path.stem: read_pairs(path) for path in files}
    lines = "".join(f"{good}\n{bad}\n" for own in pairs.values() for good, bad in own)
    command = [sys.executable, "-m", "cas", "score", model]
    scored = subprocess.check_output(command, input=lines, encoding="utf-8").splitlines()
    logprobs = (json.loads(line)["logprob"] for line in scored)
    return {name: mean(next(logprobs) > next(logprobs) for _ in own) for name, own in pairs.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--folder", type=Path, default=Path(os.getenv("CAS_DATA_DIR", ""), "blimp"))
    options = parser.parse_args()
    files = sorted(options.folder.glob("*.jsonl"))
    if not files:
        parser.error(f"{options.folder} holds no .jsonl files: give --folder")
    for model in options.models:
        found = accuracies(model, files)
        print(json.dumps({"model": model} | found | {"mean": round(mean(found.values()), 3)}))


if __name__ == "__main__":
    main()
