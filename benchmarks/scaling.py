"""Time and peak memory at two sizes, the second ten times the first, each in a fresh process.

    python -m benchmarks.scaling

`prepare` reads, splits and tokenises a text file. `score` pipes lines through `cas score`, timed
from its first answer so that start-up is left out. Linear time is a ratio of 10, and flat memory a
ratio of 1. The text is made-up words of Zipfian frequency, so new words keep coming.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np

SYLLABLES = [consonant + vowel for consonant in "bdfghklmnprstw" for vowel in "aeiou"]
_PREPARE = """
import sys, time
from pathlib import Path
from cas.data.lexicon import Conventions, Lexicon
from cas.data.sources import DataSpec, open_corpus
from cas.data.tokens import tokenise

_, tokenizer, end, unknown, text = sys.argv
lexicon = Lexicon(Path(tokenizer), Conventions(end_id=int(end), unknown_id=int(unknown)))
print("ready", flush=True)
tokenise(open_corpus(DataSpec(paths=(text,))), lexicon)
print("done", flush=True)
"""
_DESCRIBE = """
import sys
from cas.inference.opening import open_model

lexicon = open_model(sys.argv[1], "cpu").lexicon
print(lexicon.file, lexicon.conventions.end_id, lexicon.conventions.unknown_id, sep="\\n")
"""


@lru_cache(10_000)
def word(rank):
    rest, last = divmod(rank, len(SYLLABLES))
    return (word(rest) if rest else "") + SYLLABLES[last]


def lines():
    rng = np.random.default_rng(0)
    while True:
        ranks = iter(rng.zipf(1.3, 20_000).clip(max=10**9).tolist())
        for length in rng.integers(4, 20, 1000):
            yield " ".join(map(word, islice(ranks, length))) + "\n"


def write_bytes(path, size):
    with path.open("w") as file:
        for line in lines():
            size -= file.write(line)
            if size <= 0:
                return


def measure(arguments, home, stdin=None):
    """Seconds from a process's first line of output to its last, and its peak resident bytes."""
    environment = os.environ | ({"CAS_HOME": str(home)} if home else {})
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdin=stdin, stdout=subprocess.PIPE, env=environment) as process:
        process.stdout.readline()
        began = ended = time.perf_counter()
        for _ in process.stdout:
            ended = time.perf_counter()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The measured process failed with status {status}.")
    return ended - began, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def prepare(lexicon, megabytes, folder):
    write_bytes(folder / "text.txt", megabytes * 10**6)
    return measure(["-c", _PREPARE, *lexicon, folder / "text.txt"], folder / f"home-{megabytes}")


def score(model, count, folder):
    with (folder / "lines.txt").open("w+") as file:
        file.writelines(islice(lines(), count))
        file.seek(0)
        return measure(["-m", "cas", "score", model], None, file)


def report(task, unit, size, run):
    (seconds, peak), (more_seconds, more_peak) = run(size), run(10 * size)
    figures = {
        "task": task,
        unit: [size, 10 * size],
        "seconds": [round(seconds, 1), round(more_seconds, 1)],
        "peak_megabytes": [round(peak / 1e6), round(more_peak / 1e6)],
        "time_ratio": round(more_seconds / seconds, 1),
        "memory_ratio": round(more_peak / peak, 2),
    }
    print(json.dumps(figures), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="bert-tiny", help="a study, an export or a base")
    parser.add_argument("--megabytes", type=int, default=10, help="the smaller text")
    parser.add_argument("--lines", type=int, default=4000, help="the smaller number of lines")
    options = parser.parse_args()
    # A child's peak starts from its parent's, so this process never loads a model itself.
    described = subprocess.check_output([sys.executable, "-c", _DESCRIBE, options.model], text=True)
    lexicon = described.splitlines()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        report("prepare", "megabytes", options.megabytes, lambda n: prepare(lexicon, n, folder))
        report("score", "lines", options.lines, lambda n: score(options.model, n, folder))


if __name__ == "__main__":
    main()
