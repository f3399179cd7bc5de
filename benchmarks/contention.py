"""Training speed while another program takes a core, beside one thread under the same load.

    python -m benchmarks contention [--base bert-tiny] [--budget 25s] [--turns 3]

Each run is a whole `cas train` on Penn Treebank, pinned to two cores, and its speed is the
trial's own tokens over its training time. The other program is a busy loop on the same two cores.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, nullcontext
from statistics import median
from unittest.mock import patch

from benchmarks import commands


@contextmanager
def one_core_taken():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            yield
        finally:
            busy.kill()


def tokens_per_second(options, load, environment):
    with (
        tempfile.TemporaryDirectory() as home,
        patch.dict(os.environ, environment, CAS_HOME=home),
        load(),
    ):
        flags = ["--base", options.base, "--budget", options.budget, "--blend", "none"]
        commands.run("train", *flags, "--study", "s", "--out", f"{home}/model")
        (trial,) = commands.run("status", "s")["trials"]
    return trial["tokens"] / trial["train_seconds"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", default="bert-tiny")
    parser.add_argument("--budget", default="25s")
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    os.environ.pop("OMP_NUM_THREADS", None)
    cases = {
        "one thread, one core taken": (one_core_taken, {"OMP_NUM_THREADS": "1"}),
        "default, one core taken": (one_core_taken, {}),
        "default, quiet": (nullcontext, {}),
    }
    turns = [
        [tokens_per_second(options, *case) for case in cases.values()] for _ in range(options.turns)
    ]
    for index, name in enumerate(cases):
        ratios = sorted(round(turn[index] / turn[0], 2) for turn in turns)
        speed = round(median(turn[index] for turn in turns))
        print(json.dumps({"case": name, "tokens_per_second": speed, "against_the_first": ratios}))


if __name__ == "__main__":
    main()
