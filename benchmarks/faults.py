"""Seeded faults on real searches, over SQLite and PostgreSQL. It prints a line for each search.

    python -m benchmarks faults [--seed N] [--only NAME ...] [--data-parallel]

A search has survived if it goes on, or `cas resume` finishes it, with no finished trial lost or run
again, none left running, the budget kept, Optuna's copy equal to ours, no process or half-written
file left behind, and the exported winner scoring what the study says. The base is a tiny random
BERT. Searches that are killed at random have a timed budget, and the others are sized in steps.
`--data-parallel` harms `cas train --workers 2` instead, with the faults that suit a single trial.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from tests import tiny
from tests.faults.faults import FAULTS, UnavailableError, kill_at_random
from tests.faults.scene import Scene
from tests.postgres import PostgresServer

TIMED = ["--budget", "100s"]
IN_STEPS = ["--budget", "10min", "--steps", "10"]
SHARED = ["--budget", "10min", "--steps", "400", "--workers", "2"]
FOR_ONE_TRIAL = [each for each in FAULTS if not each.__name__.startswith(("kill_in", "kill_be"))]


def attempt(fault, scene):
    began = time.monotonic()
    try:
        with scene:
            count = fault(scene)
            scene.finish()
        outcome = {"outcome": "survived", "faults": 1 if count is None else count}
    except UnavailableError as error:
        outcome = {"outcome": "not tried", "why": str(error)}
    except Exception as error:
        outcome = {"outcome": "failed", "why": f"{type(error).__name__}: {error}"}
    return outcome | {"seconds": round(time.monotonic() - began)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=[fault.__name__ for fault in FAULTS])
    parser.add_argument("--databases", nargs="+", default=["sqlite", "postgresql"])
    parser.add_argument("--data-parallel", action="store_true")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    runs = [
        (fault, database)
        for fault in (FOR_ONE_TRIAL if options.data_parallel else FAULTS)
        for database in options.databases
        if fault.__name__ in (options.only or [fault.__name__])
    ]
    failed = False
    with tempfile.TemporaryDirectory() as name, PostgresServer() as postgres:
        folder = Path(name)
        tiny.MAKERS["bert"](folder / "base")
        text = tiny.write_corpus(folder / "text")
        for index, (fault, database) in enumerate(runs):
            server = postgres if database == "postgresql" else None
            flags = TIMED if fault is kill_at_random else IN_STEPS
            if options.data_parallel:
                flags = [*SHARED, "--out", folder / str(index) / "out"]
            seed = f"{options.seed}/{fault.__name__}/{database}/{index}"
            result = attempt(
                fault, Scene(folder / str(index), folder / "base", text, flags, server, seed)
            )
            print(json.dumps({"fault": fault.__name__, "database": database} | result), flush=True)
            failed |= result["outcome"] == "failed"
    sys.exit(failed)


if __name__ == "__main__":
    main()
