"""Memory and disk over a search of 200 real trials on Ray.

    python -m benchmarks.endurance

The plan is replaced by one of many short rounds. Memory is the proportional set size of the driver
and all its processes. Disk is `CAS_HOME` and Ray's temporary folder. Each row gives the peak since
the row before.
"""

import argparse
import json
import os
import tempfile
import threading
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from unittest.mock import patch

import psutil
from cas.controller.strategies.coordinate import Coordinate

import cas
from cas.records.plans import Rounds
from cas.store.studies import open_studies

ROWS = 8


def megabytes_in(folders):
    total = 0
    for file in (file for folder in folders for file in folder.rglob("*")):
        with suppress(OSError):
            total += file.lstat().st_size
    return round(total / 1e6, 1)


def memory_megabytes(processes):
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return round(total / 1e6)


def usage(home):
    driver = psutil.Process()
    return {
        "driver_mb": memory_megabytes([driver]),
        "workers_and_ray_mb": memory_megabytes(driver.children(recursive=True)),
        "home_mb": megabytes_in([home]),
        "ray_folder_mb": megabytes_in(Path("/tmp").glob(f"cas-ray-{driver.pid}-*")),
    }


def watch(home, trials, done):
    peaks, due = {}, trials // ROWS
    with open_studies() as studies:
        while not done.wait(2):
            peaks = {key: max(value, peaks.get(key, 0)) for key, value in usage(home).items()}
            study = studies.find("long")
            if study and sum(trial.finished for trial in studies.trials(study)) >= due:
                print(json.dumps({"trials": due} | peaks), flush=True)
                peaks, due = {}, due + trials // ROWS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", default="bert-tiny")
    parser.add_argument("--trials", type=int, default=200)
    options = parser.parse_args()
    coordinates = cycle(("rnn", "freeze", "learning rate"))
    shape = Rounds(later=tuple(islice(coordinates, options.trials // 3 + 2)), candidates=3)
    with (
        tempfile.TemporaryDirectory() as home,
        patch.object(Coordinate, "rounds", return_value=shape),
    ):
        os.environ["CAS_HOME"], done = home, threading.Event()
        watcher = threading.Thread(target=watch, args=(Path(home), options.trials, done))
        watcher.start()
        try:
            study = cas.search(options.base, "2h", study="long", steps=4)
        finally:
            done.set()
            watcher.join()
        ending = {"state": study["state"], "trials": len(study["trials"])}
        print(json.dumps(ending | usage(Path(home))))


if __name__ == "__main__":
    main()
