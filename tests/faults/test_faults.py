"""The quick part of `python -m benchmarks faults`: several faults in each search."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.faults import faults
from tests.faults.scene import Scene

FLAGS = ["--budget", "20min", "--steps", 4]


@pytest.mark.slow
def test_a_kill_inside_a_write_and_then_a_killed_worker(tmp_path, tiny_base, corpus_folder):
    with Scene(tmp_path, tiny_base(), corpus_folder, FLAGS) as scene:
        faults.kill_inside_a_checkpoint_write(scene)
        ray_folders = f"cas-ray-{scene.driver.pid}-*"
        faults.worker_killed(scene)
        assert scene.finish()["best"]["test"]["complete"]
    assert not [*Path("/tmp").glob(ray_folders)]


def test_a_kill_between_commits_and_then_a_restart_of_postgresql(
    tmp_path, tiny_base, corpus_folder, postgres_server
):
    with Scene(tmp_path, tiny_base(), corpus_folder, FLAGS, postgres_server, ray=False) as scene:
        faults.kill_between_the_two_commits(scene, moments=["within"])
        faults.postgresql_restarted(scene)
        assert scene.finish()["best"]["test"]["complete"]
    files = (path for path in tmp_path.rglob("*") if path.is_file())
    assert not any(postgres_server.password.encode() in path.read_bytes() for path in files)


@pytest.mark.slow
def test_killed_at_half_the_budget_a_search_has_the_other_half(tmp_path, tiny_base, corpus_folder):
    with Scene(tmp_path, tiny_base(), corpus_folder, ["--budget", "30s"], ray=False) as scene:
        scene.start()
        scene.wait_for(lambda: scene.view() and scene.spent_seconds > 15)
        killed = scene.signal(signal.SIGKILL)
        assert killed["state"] == "interrupted"
        assert killed["budget"]["spent_seconds"] == pytest.approx(15, abs=7)
        time.sleep(1)
        assert scene.view()["budget"] == killed["budget"]
        scene.finish()


@pytest.mark.slow
def test_a_storm_of_faults_loses_no_trial_and_no_best_model():
    said = subprocess.check_output([sys.executable, "-m", "tests.faults.storm", "--faults", "12"])
    assert all(json.loads(said)[kind] for kind in ("kill", "full disk", "damaged file"))
