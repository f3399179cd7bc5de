"""Whether the reported test perplexity is that of fresh text, and what splitting costs.

    python -m benchmarks splits quality CORPORA [--checkout FOLDER] [--only CASE ...]
    python -m benchmarks splits time RELEASED [--megabytes 100]

CORPORA holds banking77, clinical-notes, libritts-text and german-law. FOLDER and RELEASED are
checkouts of CAS, such as `git worktree add ../released 0df016a` makes.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import textwrap
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np

HERE = Path(__file__).parents[1]
SYLLABLES = [consonant + vowel for consonant in "bdfghklmnprstw" for vowel in "aeiou"]
_COUNT = """
import json, sys
from cas.data.sources import DataSpec, open_corpus
corpus = open_corpus(DataSpec(paths=tuple(sys.argv[1:])))
rows = {split: sum(bool(s.text.strip()) for s in read()) for split, read in corpus.splits.items()}
print(json.dumps(rows | {"dropped": corpus.overlap_removed}))
"""
_PREPARE = """
import json, resource, sys, time
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from huggingface_hub import hf_hub_download
from cas.data.lexicon import Conventions, Lexicon
from cas.data.sources import DataSpec, open_corpus
from cas.data.tokens import tokenise

tokenizer = Path(hf_hub_download("distilbert/distilgpt2", "tokenizer.json"))
lexicon = Lexicon(tokenizer, Conventions(end_id=50256, unknown_id=50257))
began = time.process_time()
corpus = open_corpus(DataSpec(paths=(sys.argv[1],)))
if find_spec("cas.data.seen"):  # The record of training text, which 0df016a lacks.
    import_module("cas.data.seen").SeenText().adding(corpus)
split = time.process_time() - began
tokenise(corpus, lexicon)
whole, peak = time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(json.dumps({"reading_and_splitting": split, "whole": whole, "peak_kilobytes": peak}))
"""


def run(checkout, home, *arguments):
    """The JSON that Python prints, with CAS imported from `checkout`."""
    roots = (str(checkout.resolve() / root) for root in ("", "search_spaces", "workers", "api"))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(roots), "CAS_HOME": str(home)}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=home, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    lines = (json.dumps({"text": row}) for row in rows) if path.suffix == ".jsonl" else rows
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def set_aside(rows, block=1):
    """Four fifths, and the fresh fifth, which is made of blocks from all over."""
    blocks = range(len(rows) // block + 1)
    fresh = set(random.Random(0).sample(blocks, len(blocks) // 5))
    return ([row for n, row in enumerate(rows) if (n // block in fresh) == side] for side in (0, 1))


def copy_cases(corpora):
    """For each case: its files by name, of which the last is the fresh text."""
    lines = (corpora / "libritts-text/train.asr.txt").read_text().lower().splitlines()
    rng = random.Random(0)
    sentences = rng.sample([line for line in lines if len(line.split()) >= 8], 5000)
    words = " ".join(sentences).split()

    def greeted(text):
        greeting = rng.choice(["", "hi, ", "hello there, ", "good morning. "])
        return f"{greeting}{text} #{rng.randrange(10**5)}"

    def filled(text):
        slots = random.Random(text).sample(range(len(own := text.split())), len(own) // 6)
        return " ".join(rng.choice(words) if n in slots else word for n, word in enumerate(own))

    given, fresh = sentences[:2000], sentences[4000:]
    for name, suffix, copies, vary in (
        ("marks", "txt", 2, lambda text: text + rng.choice([".", "!", "?", " ...", ""])),
        ("greetings-and-ids", "jsonl", 3, greeted),
        ("templates", "jsonl", 4, filled),
    ):
        rows = [vary(text) for text in given for _ in range(copies)]
        rng.shuffle(rows)
        yield name, {f"a.{suffix}": rows, f"fresh.{suffix}": list(map(vary, fresh))}

    def wrapped(texts):
        return [line for width in (58, 78) for line in textwrap.wrap(". ".join(texts), width)]

    halves = textwrap.wrap(". ".join(fresh[:500]), 58) + textwrap.wrap(". ".join(fresh[500:]), 78)
    yield "rewrapped", {"a.txt": wrapped(given), "fresh.txt": halves}
    yield "going-on", {"a.txt": given, "b.txt": sentences[2000:3000], "fresh.txt": fresh}


def ordinary_cases(corpora):
    with (corpora / "banking77/train.csv").open(newline="") as file:
        queries = [row["text"] for row in csv.DictReader(file)]
    paths = sorted((corpora / "clinical-notes").glob("*.jsonl"))
    notes = [json.loads(line)["text"] for path in paths for line in path.read_text().splitlines()]
    for name, rows in (("banking77", queries), ("clinical-notes", notes)):
        given, fresh = set_aside(rows)
        yield name, {"a.jsonl": given, "fresh.jsonl": fresh}
        # The test file is the fresh text, so any difference is due to the rows that are dropped.
        own = {"own/train.jsonl": given, "own/test.jsonl": fresh, "fresh.jsonl": fresh}
        yield f"{name}-own-splits", own
    for name in ("libritts-text", "german-law"):
        text = "".join(path.read_text() for path in sorted((corpora / name).iterdir()))
        given, fresh = set_aside(text.splitlines(), block=40)
        yield name, {"a.txt": given, "fresh.txt": fresh}


def measure(name, files, options, home):
    """A case of several files goes on from a model of the first, and then of the first two."""
    folder = home / name
    folder.mkdir()
    *given, fresh = (write(folder / file, rows) for file, rows in files.items())
    given = [folder / "own"] if (folder / "own").exists() else given
    base, quick = options.base, ("--budget", "1h", "--steps", options.steps, "--json")
    for generation in range(1, len(given) + 1):
        data, out = ("--data", *given[:generation]), folder / f"model-{generation}"
        train = ("-m", "cas", "train", "--base", base, *data, "--out", out, *quick)
        test, base = run(options.checkout, home, *train)["test"], out
    scored = run(options.checkout, home, "-m", "cas", "eval", base, "--data", fresh, "--json")
    perplexities = {"test": test["word_perplexity"], "fresh": scored["word_perplexity"]}
    result = {key: round(value, 1) for key, value in perplexities.items()}
    result["ratio"] = round(perplexities["test"] / perplexities["fresh"], 3)
    rows = {} if given[1:] else {"rows": run(options.checkout, home, "-c", _COUNT, *given)}
    return {"case": name, **result, "test_words": test["words"], **rows}


def quality(options, home):
    for name, files in (*copy_cases(options.corpora), *ordinary_cases(options.corpora)):
        if name in (options.only or [name]):
            print(json.dumps(measure(name, files, options, home)), flush=True)


@lru_cache(10_000)
def word(rank):
    rest, last = divmod(rank, len(SYLLABLES))
    return (word(rest) if rest else "") + SYLLABLES[last]


def write_made_up(path, size_bytes):
    """Lines of 4 to 19 words, whose frequencies follow Zipf's law."""
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        while size_bytes > 0:
            words = map(word, rng.zipf(1.3, 20_000).clip(max=10**9).tolist())
            for length in rng.integers(4, 20, 1000):
                size_bytes -= file.write(" ".join(islice(words, length)) + "\n")


def time(options, home):
    """CPU seconds to read, split, record and tokenise a text of made-up words."""
    write_made_up(home / "text.txt", options.megabytes * 10**6)
    found = {}
    for name, checkout in (("released", options.released), ("now", HERE)):
        (own := home / name).mkdir()
        found[name] = run(checkout, own, "-c", _PREPARE, home / "text.txt")
    for key, before in found["released"].items():
        now = found["now"][key]
        result = {"released": round(before, 1), "now": round(now, 1)}
        print(json.dumps({"measure": key, **result, "ratio": round(now / before, 2)}))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    tasks = parser.add_subparsers(required=True)
    (task := tasks.add_parser("quality")).set_defaults(task=quality)
    task.add_argument("corpora", type=Path)
    task.add_argument("--base", default="bert-tiny")
    task.add_argument("--checkout", type=Path, default=HERE)
    task.add_argument("--only", nargs="+")
    task.add_argument("--steps", type=int, default=100)
    (task := tasks.add_parser("time")).set_defaults(task=time)
    task.add_argument("released", type=Path)
    task.add_argument("--megabytes", type=int, default=100)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        options.task(options, Path(home))


if __name__ == "__main__":
    main()
