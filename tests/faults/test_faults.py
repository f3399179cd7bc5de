"""The quick part of `python -m benchmarks.faults`: several faults in each of two searches."""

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
