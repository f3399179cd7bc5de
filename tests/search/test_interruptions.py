"""Real drivers, stopped in each way, and resumed."""

import json
import os
import signal

import psutil
import pytest

import cas as library
from cas.run import driver
from tests import stand_in
from tests.faults.scene import is_alive


def finished(view):
    return [trial for trial in view["trials"] if trial["state"] != "running"]


def outcomes(view):
    keys = ("number", "state", "parent", "move", "architecture", "word_perplexity")
    return [[trial[key] for key in keys] for trial in view["trials"]]


@pytest.mark.slow
def test_stopped_in_three_ways_a_seeded_search_gives_the_same_trials(
    cas, background, flags, tmp_path, fresh_home, without_ray, monkeypatch, small_space
):
    storage = f"sqlite:///{tmp_path / 'cas.db'}"
    at = ["--storage", storage]
    plan = ["--budget", "20min", "--steps", 12, "--seed", 5, "--space", small_space]
    first = background(
        "search", *flags, *plan, "--study", "s", study="s", storage=storage, ray=False
    )
    first.wait_until(lambda view: len(finished(view)) >= 1)
    first.process.send_signal(signal.SIGSTOP)
    assert f"process {first.process.pid}" in cas("resume", "s", *at, status=2).stderr
    assert "being run by" in cas("delete", "s", *at, status=2).stderr
    first.process.kill()
    first.process.wait()
    killed = cas.json("status", "s", *at)
    assert killed["state"] == "interrupted"
    assert all(trial["state"] != "running" for trial in killed["trials"])

    monkeypatch.chdir(tmp_path)
    second = background("resume", "s", study="s", storage=storage)
    second.wait_until(lambda view: len(finished(view)) > len(killed["trials"]))
    os.killpg(second.process.pid, signal.SIGINT)
    assert json.loads(second.process.communicate()[0])["state"] == "stopped"
    assert not psutil.wait_procs(second.family, timeout=15)[1]

    third = background("resume", "s", study="s", storage=storage)
    third.wait_until(lambda view: view["state"] == "running")
    assert cas.json("stop", "s", *at)["state"] == "stopped"
    assert third.process.wait(30) == 0

    resumed = library.resume("s", storage=storage)
    given = {"data": flags[3], "steps": 12, "seed": 5, "space": small_space, "storage": storage}
    assert outcomes(resumed) == outcomes(library.search(flags[1], "20min", **given))
    for before, after in zip(killed["trials"], resumed["trials"], strict=False):
        assert before["device_seconds"] == after["device_seconds"]


def test_a_signal_while_the_workers_start_is_a_clean_stop(background, flags, fresh_home):
    search = background("search", *flags, "--budget", "20min", "--study", "s", study="s")
    search.wait_until(lambda _: psutil.Process(search.process.pid).children())
    search.process.terminate()
    output, errors = search.process.communicate()
    assert (search.process.returncode, json.loads(output)["state"]) == (0, "stopped")
    assert "cas resume s" in errors
    assert not any(map(is_alive, search.family))


def test_a_stop_before_a_slow_worker_takes_its_trial_is_a_clean_stop(
    tiny_base, corpus_folder, fresh_home, monkeypatch
):
    start, frozen = driver.Driver._start, set()

    def freeze_and_interrupt(self, trial, running):
        frozen.update(self._executor._descendants())
        for process in frozen:
            process.suspend()
        start(self, trial, running)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(driver.Driver, "_start", freeze_and_interrupt)
    with stand_in.workers(1, seconds=100):
        stopped = library.search(tiny_base(), "20min", data=corpus_folder, study="s")
    assert (stopped["state"], stopped["error"]) == ("stopped", None)
    assert not finished(stopped)
    assert frozen and not any(map(is_alive, frozen))


def test_frozen_workers_give_the_caller_an_exception(
    tiny_base, corpus_folder, fresh_home, monkeypatch
):
    monkeypatch.setattr(driver, "_SILENT_SECONDS", 1)
    hear, frozen = driver.Driver._hear, set()

    def freeze_and_interrupt(self, trial, report):
        if not frozen:
            frozen.update(self._executor._descendants())
            for process in frozen:
                process.suspend()
            signal.raise_signal(signal.SIGINT)
        hear(self, trial, report)

    monkeypatch.setattr(driver.Driver, "_hear", freeze_and_interrupt)
    with (
        stand_in.workers(1, seconds=100),
        pytest.raises(library.CasError, match="did not answer"),
    ):
        library.search(tiny_base(), "20min", data=corpus_folder, study="s")
    assert library.status("s")["state"] == "stopped"
    assert len(frozen) > 2 and not any(map(is_alive, frozen))
