"""Small stand-ins for the files and the models that examples name."""

import csv
import json
import random
import re

from cas.controller.planning.bases import CANDIDATES
from cas.pretrained.hub import ALIASES
from tests import tiny

_ROWS = 150
_FILE = re.compile(r"(?<![\w/$.-])(?<!--out )(?<!--rejects )[\w-]+\.(?:csv|jsonl|txt)\b")


def sentences(count, seed=0):
    """No two are near-copies, so that any split of them is accepted."""
    rng = random.Random(seed)
    phrases = [*tiny.SUBJECTS, *tiny.VERBS, *tiny.OBJECTS, *filter(None, tiny.TAILS)]
    return [" ".join(rng.choices(phrases, k=6)) for _ in range(count)]


def write_text(path, count=_ROWS):
    """JSON Lines serve both as rows of text and as n-best lists."""
    path.parent.mkdir(parents=True, exist_ok=True)
    texts = sentences(count, seed=path.name)
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([("text", "label"), *((text, 1) for text in texts)])
        elif path.suffix == ".jsonl":
            for text in texts[:20]:
                hyps = [{"text": text[4:], "score": -1}, {"text": text, "score": -2}]
                print(json.dumps({"text": text, "ref": text, "hyps": hyps}), file=file)
        else:
            print(*texts, sep="\n", file=file)


def write_named_files(folder, code):
    """Each file that `code` reads from the current folder."""
    for name in set(_FILE.findall(code)):
        write_text(folder / name)


def write_downloads(folder):
    """What a reader has fetched: Penn Treebank, and the tutorial's data."""
    for name in ("ptb/ptb.train.txt", "banking77/train.csv", "libritts-text/train.asr.txt"):
        write_text(folder / "data" / name)
    for name in ("ptb/ptb.valid.txt", "ptb/ptb.test.txt", "banking77/test.csv"):
        write_text(folder / "data" / name, 15)
    rows = (f"{n}.wav|{text}.|7\n" for n, text in enumerate(sentences(_ROWS)))
    (folder / "libritts.list").write_text("".join(rows))
    for split in ("dev_clean", "dev_other"):
        texts = [text.upper() for text in sentences(10, seed=split)]
        files = {f"ground_truth/{split}/text": texts}
        for rank, hypotheses in ((1, [text[4:] for text in texts]), (2, texts)):
            files[f"decode/{split}/{rank}best_recog/text"] = hypotheses
            files[f"decode/{split}/{rank}best_recog/score"] = [-rank] * len(texts)
        for name, values in files.items():
            (path := folder / "asr" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text("".join(f"u-{n} {value}\n" for n, value in enumerate(values)))


def write_hub_cache(folder, published):
    """A cache of the Hub, in which each base that CAS knows by name is a tiny model."""
    for repository in {*ALIASES.values(), *(ALIASES.get(c.name, c.name) for c in CANDIDATES)}:
        name = repository.lower()
        family = "gpt2" if "gpt2" in name else "bert" if "bert" in name else "llama"
        add_to_hub_cache(folder, repository, published(family))


def add_to_hub_cache(folder, repository, model):
    entry, revision = folder / f"models--{repository.replace('/', '--')}", "0" * 40
    for part in ("refs", "snapshots"):
        (entry / part).mkdir(parents=True)
    (entry / "refs" / "main").write_text(revision)
    (entry / "snapshots" / revision).symlink_to(model)
