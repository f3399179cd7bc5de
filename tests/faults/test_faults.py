"""The quick part of `python -m benchmarks.faults`: several faults in each search."""

import signal
import time
from pathlib import Path

import pytest

from tests.faults import faults
from tests.faults.scene import Scene


def scene_for(tmp_path, tiny_base, corpus_folder, postgres=None):
    flags = ["--budget", "20min", "--steps", 6]
    return Scene(tmp_path, tiny_base(), corpus_folder, flags, postgres)


def test_a_kill_inside_a_write_and_then_damaged_files(tmp_path, tiny_base, corpus_folder):
    with scene_for(tmp_path, tiny_base, corpus_folder) as scene:
        faults.kill_inside_a_checkpoint_write(scene)
        faults.checkpoints_truncated_while_running(scene)
        assert scene.finish()["best"]["test"]["complete"]


def test_a_kill_between_commits_and_then_a_restart_of_postgresql(
    tmp_path, tiny_base, corpus_folder, postgres_server
):
    with scene_for(tmp_path, tiny_base, corpus_folder, postgres_server) as scene:
        faults.kill_between_the_two_commits(scene, moments=["within"])
        faults.postgresql_restarted(scene)
        assert scene.finish()["best"]["test"]["complete"]
    files = (path for path in tmp_path.rglob("*") if path.is_file())
    assert not any(postgres_server.password.encode() in path.read_bytes() for path in files)


def test_killed_at_half_the_budget_a_search_has_the_other_half(tmp_path, tiny_base, corpus_folder):
    with Scene(tmp_path, tiny_base(), corpus_folder, ["--budget", "80s"]) as scene:
        scene.start()
        scene.wait_for(lambda: scene.view() and scene.spent_seconds > 40)
        killed, ray_folders = scene.signal(signal.SIGKILL), f"cas-ray-{scene.driver.pid}-*"
        assert killed["state"] == "interrupted"
        assert killed["budget"]["spent_seconds"] == pytest.approx(40, abs=10)
        time.sleep(1)
        assert scene.view()["budget"] == killed["budget"]
        scene.finish()
    assert not [*Path("/tmp").glob(ray_folders)]
