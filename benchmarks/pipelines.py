"""Completion and filtering at scale.

    python -m benchmarks pipelines typing MODEL [--queries 200]
    python -m benchmarks pipelines filtering MODEL [--rows 20000]

`typing` types evenly spread queries of banking77's test split, with three offers after each key.
Taking an offer costs one key, and brings its space. `filtering` runs `cas filter` on so many rows,
and on ten times as many, in ten compressed shards.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median, quantiles

import cas
from cas.data.shards import packed_file

OFFERS = 3


def queries():
    with Path(os.environ["CAS_DATA_DIR"], "banking77", "test.csv").open(newline="") as file:
        return [" ".join(row["text"].split()) for row in csv.DictReader(file)]


def typing(options):
    model, every, seconds = cas.load(options.model), queries(), []
    model.complete("a")

    def keys(before, word):
        """Punctuation after a word is typed in full."""
        bare = word.rstrip(".,?!")
        for typed in range(len(bare)):
            began = time.perf_counter()
            offers = model.complete(before + word[:typed], OFFERS)
            seconds.append(time.perf_counter() - began)
            if bare in (each["text"] for each in offers):
                return typed + 1 + len(word) - len(bare)
        return len(word) + 1

    chosen, pressed = every[:: len(every) // options.queries], 0
    for words in map(str.split, chosen):
        pressed += sum(
            keys("".join(f"{w} " for w in words[:n]), word) for n, word in enumerate(words)
        )
    print(
        f"{len(chosen)} queries: {1 - pressed / sum(len(text) + 1 for text in chosen):.1%} of "
        "the keys saved. "
        f"A completion takes {1e3 * median(seconds):.1f} ms, and 95% under "
        f"{1e3 * quantiles(seconds, n=20)[-1]:.1f}."
    )


def filtering(options):
    rng, words = random.Random(0), " ".join(queries()).split()
    for rows in (options.rows, 10 * options.rows):
        with tempfile.TemporaryDirectory() as folder:
            for shard in range(10):
                with packed_file(Path(folder, "in", f"{shard}.jsonl.gz")) as file:
                    for _ in range(rows // 10):
                        file.write(
                            json.dumps({"text": " ".join(rng.choices(words, k=10))}).encode()
                            + b"\n"
                        )
            flags = [f"{folder}/in", "--keep", "20%", "--out", f"{folder}/out", "--json"]
            began = time.perf_counter()
            process = subprocess.Popen(
                [sys.executable, "-m", "cas", "filter", options.model, *flags]
            )
            usage = os.wait4(process.pid, 0)[2]
            print(
                f"{rows:,} rows: {time.perf_counter() - began:.1f} s, at most "
                f"{usage.ru_maxrss / 1e3:.0f} MB"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=(tasks := {f.__name__: f for f in (typing, filtering)}))
    parser.add_argument("model")
    parser.add_argument("--queries", type=int, default=200)
    parser.add_argument("--rows", type=int, default=20_000)
    options = parser.parse_args()
    tasks[options.what](options)


if __name__ == "__main__":
    main()
