"""How many more trials four workers finish than one, on a real multi-node Ray cluster.

    python -m benchmarks.workers

The nodes are on loopback, each with a declared GPU. The trials are timed stand-ins that sleep, so
that two cores can hold four workers; the controller, the database and Ray Tune are the real ones.
Trials are counted over equal spans of wall time, from when the first one starts.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import cas
from cas.records.plans import Rounds
from tests import clusters, stand_in, tiny

SPARE_SECONDS = 100
"""For starting up, and for the final training that rounds always leave room for."""


def trials_finished(workers, address, options, folder):
    """Rounds of four candidates, each round waiting for its slowest."""
    shape = Rounds(later=("rnn",) * 10_000, candidates=4, slice_seconds=options.slice_seconds)
    with stand_in.workers(shape):
        study = cas.search(
            folder / "base",
            f"{options.seconds + SPARE_SECONDS}s",
            data=folder / "text",
            workers=workers,
            ray_address=address,
        )
    rounds = [trial for trial in study["trials"] if trial["stage"] == "round"]
    began = min(trial["spent_seconds"] - trial["device_seconds"] for trial in rounds)
    assert rounds[-1]["spent_seconds"] > began + options.seconds, "the rounds ended too soon"
    return sum(trial["spent_seconds"] <= began + options.seconds for trial in rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--slice-seconds", type=float, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, clusters.loopback_cluster(gpus=4) as cluster:
        folder = Path(name)
        os.environ["CAS_HOME"] = str(folder / "home")
        tiny.MAKERS["bert"](folder / "base")
        tiny.write_corpus(folder / "text")
        counts = {}
        for workers in (1, 4):
            counts[workers] = trials_finished(workers, cluster.address, options, folder)
            time.sleep(2)
    print(json.dumps(vars(options) | {"trials": counts, "ratio": round(counts[4] / counts[1], 2)}))


if __name__ == "__main__":
    main()
