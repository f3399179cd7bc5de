"""Every equal-budget comparison, one run after another. It takes hours, and resumes.

    python -m benchmarks.campaign [PATTERN ...]     run what is missing, as 'ptb/*/300/*'
    python -m benchmarks.campaign --list

A run is named DATA/METHOD/SECONDS/SEED, with @BASE after a method that is not on bert-tiny. Its
result goes to a folder in `build/campaign` for this kind of CPU, so that unlike machines are never
compared. A search that was cut off goes on from its study. Run nothing else meanwhile.
`python -m benchmarks.summary` makes the table.
"""

import argparse
import json
import subprocess
import sys
from fnmatch import fnmatch
from itertools import product
from pathlib import Path
from typing import NamedTuple

from benchmarks import commands, machine
from benchmarks.corpora import data_flag
from cas.controller.planning.bases import CANDIDATES
from cas.store.studies import open_studies

RESULTS = Path(__file__).parents[1] / "build" / "campaign" / machine.kind()
REFUSED = 2
"""The exit status for bad input, as when a base is too large for its budget on this machine."""


class Run(NamedTuple):
    data: str
    method: str
    seconds: int
    seed: int = 0

    @property
    def name(self):
        return "/".join(map(str, self))

    @property
    def file(self):
        return RESULTS / f"{self.name.replace('/', '_')}.json"


TINY = "bert-tiny"
TIME_SCARCE = [*product(("ptb", "wikitext-2"), (60, 300))]
TEXT_SCARCE = [(data, 300) for data in ("librispeech:20000", "wikitext-2:40000", "grundgesetz")]
FOR_AUTO = ("librispeech:60000", "wikitext-2:200000", "grundgesetz")
LARGER = ("bert-base", "modernbert-base", "distilbert-base", "distilgpt2")
RUNS = [
    *(
        Run(data, method, seconds, seed)
        for (data, seconds), seed in product([*TIME_SCARCE, *TEXT_SCARCE], range(3))
        for method in ("coordinate", "start")[:: -1 if seed % 2 else 1]
    ),
    *(Run("ptb", method, 300) for method in ("none", "paper", "random", "ray-tune", "stock 2e-3")),
    *(
        Run(data, f"coordinate@{base.name}", 300)
        for data, base in product(FOR_AUTO, CANDIDATES)
        if base.name != TINY and (base.english or data == "grundgesetz")
    ),
    *(Run(data, "coordinate@auto", 300) for data in FOR_AUTO),
    Run(FOR_AUTO[0], "coordinate", 300),
    Run("grundgesetz", "coordinate@google-bert/bert-base-multilingual-cased", 300),
    *(Run("ptb", f"{how}@{base}", 180) for base in LARGER for how in ("coordinate", "start")),
    *(Run("ptb", f"{how}@bert-base", 5400) for how in ("coordinate", "start")),
]


def peer(run, module, *flags):
    shared = ["--data", data_flag(run.data), "--seconds", run.seconds, "--seed", run.seed]
    command = [sys.executable, "-m", f"benchmarks.{module}", *map(str, [*shared, *flags])]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def search(run):
    strategy, _, base = run.method.partition("@")
    with open_studies() as studies:
        begun = studies.find(run.name)
    if begun:
        study = commands.run("resume", run.name)
    else:
        flags = {"base": base or TINY, "data": data_flag(run.data), "budget": f"{run.seconds}s"}
        flags |= {"strategy": strategy, "seed": run.seed, "study": run.name}
        study = commands.run("search", *(f"--{key}={value}" for key, value in flags.items()))
    if study["state"] != "finished":
        sys.exit(f"{run.name} is {study['state']}. Run this command again to go on.")
    test = commands.in_full(study["best"]["test"], run.name, data_flag(run.data), "test")
    return study | {"valid": study["best"]["valid"], "test": test}


def perform(run):
    if run.method == "ray-tune":
        return peer(run, "tuned_stock")
    if run.method.startswith("stock"):
        return peer(run, "stock", "--learning-rate", run.method.split()[1])
    return search(run)


def record(run):
    try:
        run.file.write_text(json.dumps({"machine": machine.describe()} | perform(run)))
    except subprocess.CalledProcessError as error:
        if error.returncode != REFUSED:
            raise
        print(f"{run.name} was refused, and has no result.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="PATTERN")
    parser.add_argument("--list", action="store_true", help="only name the runs that are missing")
    options = parser.parse_args()
    RESULTS.mkdir(parents=True, exist_ok=True)
    for pattern, run in product(options.patterns, RUNS):
        if fnmatch(run.name, pattern) and not run.file.exists():
            print(run.name, flush=True)
            if not options.list:
                record(run)


if __name__ == "__main__":
    main()
