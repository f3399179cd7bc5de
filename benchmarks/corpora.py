"""The benchmarks' texts by name: `ptb`, or some of its words, as `ptb:15000` or `ptb:500-900`.

They are cut from the folders in CAS_DATA_DIR, which docs/benchmarks.md lists.
"""

import csv
import json
import os
from bisect import bisect
from functools import cache
from itertools import accumulate
from pathlib import Path

from cas.data.sources import DataSpec, open_corpus

FOLDER = Path(__file__).parents[1] / "build" / "corpora"
FILES = {
    "ptb": "ptb/ptb.train.txt",
    "wikitext-2": "wikitext-2/wiki.train.tokens",
    "banking77": "banking77/train.csv",
    "libritts": "libritts-text/train.asr.txt",
    "librispeech": "librispeech-nbest/dev_other.nbest.jsonl",
    "speechocean": "speechocean/train.txt",
    "stpo": "german-law/stpo.md",
    "grundgesetz": "german-law/gg.md",
}


@cache
def lines_of(name):
    return Path(os.environ["CAS_DATA_DIR"], FILES[name]).read_text("utf-8").splitlines()


@cache
def hypotheses(split):
    """LibriSpeech's 10-best lists, in lower case."""
    path = Path(os.environ["CAS_DATA_DIR"], "librispeech-nbest", f"{split}.nbest.jsonl")
    return [json.loads(line.lower()) for line in path.read_text().splitlines()]


def queries():
    """banking77's test split."""
    with Path(os.environ["CAS_DATA_DIR"], "banking77", "test.csv").open(newline="") as file:
        return [" ".join(row["text"].split()) for row in csv.DictReader(file)]


def data_flag(name):
    corpus, _, words = name.partition(":")
    source = Path(os.environ.get("CAS_DATA_DIR", ""), FILES[corpus])
    if not words:
        return corpus if corpus in ("ptb", "wikitext-2") else str(source)
    with source.open(encoding="utf-8", newline="") as file:
        if source.suffix == ".csv":  # Its rows are sorted by topic, so they are taken evenly.
            texts = [row["text"] for row in csv.DictReader(file)]
            texts = [text for start in range(8) for text in texts[start::8]]
        else:
            texts = [
                json.loads(line)["ref"] if source.suffix == ".jsonl" else line for line in file
            ]
    totals, (first, _, last) = [*accumulate(len(t.split()) for t in texts)], words.rpartition("-")
    texts = texts[bisect(totals, int(first or -1)) : bisect(totals, int(last))]
    is_rows = source.suffix in (".csv", ".jsonl")
    path = FOLDER / f"{corpus}-{words}.{'jsonl' if is_rows else 'txt'}"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        lines = (json.dumps({"text": text}) + "\n" if is_rows else text for text in texts)
        path.write_text("".join(lines), "utf-8")
    return str(path)


def split_flag(name):
    """The same text, already split, so that another version of CAS cannot split it differently."""
    if (data := data_flag(name)) == name:
        return name
    corpus, folder = open_corpus(DataSpec(paths=(data,))), FOLDER / name.replace(":", "-")
    folder.mkdir(parents=True, exist_ok=True)
    is_rows = corpus.layout == "documents"
    for split, read in corpus.splits.items():
        lines = (json.dumps({"text": each.text}) if is_rows else each.text for each in read())
        path = folder / f"{split}.{'jsonl' if is_rows else 'txt'}"
        path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return str(folder)
