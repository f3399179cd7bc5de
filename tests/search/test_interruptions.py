"""Real drivers, stopped in each way, and resumed."""

import json
import os
import signal

import psutil

import cas as library


def finished(view):
    return [trial for trial in view["trials"] if trial["state"] != "running"]


def outcomes(view):
    keys = ("number", "state", "parent", "move", "architecture", "word_perplexity")
    return [[trial[key] for key in keys] for trial in view["trials"]]


def test_stopped_in_three_ways_a_seeded_search_gives_the_same_trials(
    cas, background, flags, tmp_path, fresh_home, without_ray, monkeypatch
):
    storage = f"sqlite:///{tmp_path / 'cas.db'}"
    at = ["--storage", storage]
    space = tmp_path / "space.toml"
    space.write_text('heads = ["pretrained"]\ndropouts = [0.1]\nlearning_rates = [3e-3]')
    search = ["search", *flags, "--budget", "20min", "--steps", 8, "--seed", 5, "--space", space]
    first = background(*search, "--study", "s", study="s", storage=storage)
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
    given = {"data": flags[3], "steps": 8, "seed": 5, "space": space, "storage": storage}
    assert outcomes(resumed) == outcomes(library.search(flags[1], "20min", **given))
    for before, after in zip(killed["trials"], resumed["trials"], strict=False):
        assert before["device_seconds"] == after["device_seconds"]


def test_a_killed_worker_is_replaced_and_its_trial_goes_on(background, flags, fresh_home):
    search = ["search", *flags, "--budget", "10min", "--steps", 30, "--strategy", "none"]
    running = background(*search, "--study", "s", study="s")
    running.wait_until(lambda view: view["trials"] and view["trials"][0]["tokens"])
    (worker,) = (child for child in running.family if child.cmdline()[0].startswith("ray::Worker"))
    worker.kill()
    output, errors = running.process.communicate()
    assert running.process.returncode == 0, errors
    assert [trial["state"] for trial in json.loads(output)["trials"]] == ["complete"]
    assert "Traceback" not in errors
