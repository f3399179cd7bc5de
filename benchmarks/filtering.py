"""The time and the peak memory of `cas filter`, on so many rows and on ten times as many.

    python -m benchmarks filtering MODEL [--rows 20000]

The rows are random words of banking77's test queries, in ten compressed shards.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.corpora import queries
from cas.data.shards import packed_file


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
    parser.add_argument("model")
    parser.add_argument("--rows", type=int, default=20_000)
    filtering(parser.parse_args())


if __name__ == "__main__":
    main()
