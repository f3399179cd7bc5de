"""Writes a new fixture with today's code. Run it when a format changes; never edit an old one.

python -m tests.stored.make tests/stored/NAME
"""

import json
import os
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import cas
from cas.store.studies import open_studies
from tests import tiny
from tests.without_ray import in_this_process, stopping_after

TEXTS = ["the cat sat", "", "Zürich <unk> 🙂"]
SPACE = 'heads = ["pretrained"]\ndropouts = [0.1]\nprecisions = ["float32"]\n[rnn]\nwidths = [8]'


def run_studies(folder):
    """One finished, one stopped in a round, two pruned to a size, and a `cas train`."""
    tiny.MAKERS["bert"](folder / "base")
    (folder / "space.toml").write_text(SPACE)
    shared = {"data": tiny.write_corpus(folder / "text", 1500), "steps": 2}
    with in_this_process():
        finished = cas.search(
            folder / "base", "10min", study="finished", strategy="paper", **shared
        )
        with stopping_after(5):
            space = folder / "space.toml"
            stopped = cas.search(folder / "base", "10min", study="stopped", space=space, **shared)
        limited = cas.search(
            folder / "base",
            "10min",
            study="limited",
            strategy="start",
            space=space,
            max_size="150kB",
            **shared,
        )
        cas.train(folder / "base", "10min", folder / "model", study="trained", **shared)
        tiny.MAKERS["gpt2"](folder / "wide", n_inner=512)
        asked = {"max_size": "450kB", "teacher": str(folder / "wide"), "window": 32}
        narrow = {"learning_rates": [1e-3], "l2sp_scales": [1], "precisions": ["float32"]}
        shaped = cas.search(
            folder / "wide", "10min", study="shaped", space=narrow, **asked, **shared
        )
    searches = {"finished": finished, "stopped": stopped, "limited": limited, "shaped": shaped}
    return searches | {"trained": cas.status("trained")}


def main():
    out = Path(sys.argv[1])
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        os.environ["CAS_HOME"] = str(folder / "home")
        views = run_studies(folder)
        cas.export("finished", out / "export")
        cas.export("shaped", out / "shaped", precision="int8")
        shutil.copy(folder / "space.toml", out)
        with open_studies() as studies:
            for study in studies.all():
                studies.update(study, driver="process 1 on localhost")
        scores = {name: cas.load(name).score(TEXTS) for name in views.keys() - {"trained"}}
        shutil.copytree(folder / "text", out / "text")
        shutil.copytree(folder / "home" / "studies", out / "home" / "studies")
        with closing(sqlite3.connect(folder / "home" / "cas.db")) as database:
            database.execute("VACUUM INTO ?", [str(out / "home" / "cas.db")])
    (out / "expected.json").write_text(json.dumps({"studies": views, "scores": scores}) + "\n")


if __name__ == "__main__":
    main()
