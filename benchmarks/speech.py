"""The ARPA export beside KenLM's `lmplz`, in perplexity and in wav2vec2's word errors.

`perplexity` trains twice on --data, with and without --public-text. `errors` runs
examples/speech/wav2vec2.py on speechocean in CAS_DATA_DIR, and takes that script's flags.
Both need the environment in build/ctc, and `lmplz` on the PATH: see docs/speech.md.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import cas
from benchmarks.corpora import split_flag

sys.path.append(str(Path(__file__).parents[1] / "examples" / "speech"))
import recordings
import wav2vec2

_SCORES = """
import json, sys, kenlm
model = kenlm.Model(sys.argv[1])
print(json.dumps([[score[0] for score in model.full_scores(line)] for line in sys.stdin]))
"""


def lmplz(lines, path, *flags):
    command = ["lmplz", "-o", "5", "-S", "100M", "--discount_fallback", "--arpa", path, *flags]
    subprocess.run(command, input="\n".join([*lines, ""]).encode(), capture_output=True, check=True)
    return path


def line_nats(arpa, lines, counted):
    """[lines, 2]: by KenLM, the nats of the `counted` words and end marks, and how many."""
    command, text = ["build/ctc/bin/python", "-c", _SCORES, arpa], "\n".join(lines).encode()
    scores = json.loads(subprocess.run(command, input=text, capture_output=True, check=True).stdout)
    totals = []
    for line, own in zip(lines, scores, strict=True):
        kept = np.array(own)[[*(word in counted for word in line.split()), True]]
        totals.append((-kept.sum() * np.log(10), len(kept)))
    return np.array(totals)


def compare(name, export, train, test):
    """On the same vocabulary, to which lmplz's is cut and padded, and on the words both know."""
    ours, words = export / "model.arpa", set((export / "unigrams.txt").read_text().split())
    seen = {word for line in train for word in line.split()}

    def cut(lines):
        return [" ".join(w if w in words else "_other_" for w in line.split()) for line in lines]

    padded = lmplz(cut(train), export / "padded.arpa", "--vocab_pad", str(len(words) + 2))
    peers = {
        "the same vocabulary": (padded, cut(test), words),
        "words that both know": (lmplz(train, export / "plain.arpa"), test, words & seen),
    }
    draws = np.random.default_rng(0).integers(len(test), size=(2000, len(test)))
    for title, (peer, lines, counted) in peers.items():
        (own, count), (other, _) = (
            line_nats(ours, test, counted).T,
            line_nats(peer, lines, counted).T,
        )
        gains = 1 - np.exp((own - other)[draws].sum(1) / count[draws].sum(1))
        own, other = (np.exp(each.sum() / count.sum()) for each in (own, other))
        low, high = np.percentile(gains, [2.5, 97.5])
        print(
            f"{name}, on {title} ({count.sum():.0f} scored): lmplz {other:.1f}, CAS {own:.1f}, "
            f"{1 - own / other:.1%} lower (95%: {low:.1%} to {high:.1%})",
            flush=True,
        )


def lines_of(folder, split):
    (path,) = Path(folder).glob(f"{split}.*")
    rows = path.read_text().splitlines()
    texts = (json.loads(row)["text"] for row in rows) if path.suffix == ".jsonl" else rows
    return [" ".join(text.replace("<unk>", "_rare_").split()) for text in texts]


def perplexity(arguments):
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", default="banking77:21000", help="as in corpora.py, or a folder")
    parser.add_argument("--base", default="bert-tiny")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--teacher", default="none")
    asked = parser.parse_args(arguments)
    data = asked.data if Path(asked.data).is_dir() else split_flag(asked.data)
    train, test = lines_of(data, "train"), lines_of(data, "test")
    print(f"{sum(len(line.split()) for line in train):,} words of training text")
    options = {"data": data, "steps": asked.steps, "teacher": asked.teacher}
    for name, is_public in {"--public-text": True, "Default": False}.items():
        with TemporaryDirectory() as scratch:
            model, export = Path(scratch, "model"), Path(scratch, "arpa")
            study = cas.train(asked.base, "2h", model, public_text=is_public, **options)["study"]
            cas.export(study, export, format="arpa")
            compare(name, export, train, test)


def errors(arguments):
    """KenLM gets all of the text, of which CAS holds 7.5% out, and the same tuning."""
    data = Path(os.environ["CAS_DATA_DIR"], "speechocean")
    given = [data / "train.txt", data / "tune", data / "test", "--work", "build/speech"]
    asked = wav2vec2.parser().parse_args([*map(str, given), "--budget", "2h", *arguments])
    with wav2vec2.decoder(asked) as n_best:
        systems = wav2vec2.systems(asked, n_best)
        lines = map(recordings.plain, asked.text.read_text().splitlines())
        lists = wav2vec2.tuned(n_best, lmplz(lines, asked.work / "kenlm.arpa"))
        systems["KenLM"] = wav2vec2.errors(lists("test"))
        systems["KenLM and rescoring"] = wav2vec2.rescored(asked.work / "model", lists)
    recordings.report(systems, "KenLM")
    spoken = [*map(recordings.plain, recordings.references(asked.test).values())]
    compare("Transcripts", asked.work / "arpa", lines_of(asked.work / "text", "train"), spoken)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["perplexity", "errors"])
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    asked = parser.parse_args()
    {"perplexity": perplexity, "errors": errors}[asked.part](asked.flags)
