"""Each fault starts a scene's search and harms it. One that strikes often returns how often."""

import errno
import signal
import subprocess
import time
from contextlib import suppress

from tests.clusters import loopback_cluster


class UnavailableError(Exception):
    """This machine cannot stage the fault."""


def kill_at_random(scene, times=3, within_seconds=20):
    """From the first import on, so some kills land before the study exists."""
    for done in range(times):
        scene.start()
        with suppress(subprocess.TimeoutExpired):
            scene.driver.wait(scene.rng.uniform(0.5, within_seconds))
            return done
        scene.signal(signal.SIGKILL)
    return times


def kill_inside_a_checkpoint_write(scene):
    """The worker is frozen with its file half written, and then both die."""
    scene.start()
    scene.wait_for_training()
    folder, worker = scene.study_folder().path, scene.worker()

    def caught():
        if any(folder.glob(".*.partial")):
            worker.suspend()
            time.sleep(0.05)
            if any(folder.glob(".*.partial")):
                return True
            worker.resume()
        return False

    scene.wait_for(caught, pause=0)
    scene.signal(signal.SIGKILL)
    worker.kill()


def kill_between_the_two_commits(scene, moments=("before", "within", "after")):
    """Before Optuna hears that a trial has ended, halfway through, and just after."""
    for when in moments:
        number = len(scene.finished) + scene.rng.randint(0, 2)
        scene.start(wrapper=("tests.faults.dying", when, str(number)))
        assert scene.end()["state"] == "interrupted"
        assert scene.driver.returncode == -signal.SIGKILL, scene.said()
    return len(moments)


def _signal_the_group(scene, number):
    scene.start()
    scene.wait_for_training()
    time.sleep(scene.rng.random())
    assert scene.signal(number, group=True)["state"] == "stopped"


def ctrl_c_to_the_group(scene):
    _signal_the_group(scene, signal.SIGINT)


def sigterm_to_the_group(scene):
    _signal_the_group(scene, signal.SIGTERM)


def _goes_on(scene):
    view = scene.end()
    assert view["state"] == "finished", view["error"]
    assert all(trial["state"] != "failed" for trial in view["trials"])


def worker_killed(scene):
    scene.start()
    scene.wait_for_training()
    scene.worker().kill()
    _goes_on(scene)


def worker_hung(scene):
    scene.start()
    scene.wait_for_training()
    scene.worker().suspend()
    _goes_on(scene)


def node_lost(scene):
    cluster = scene.enter_context(loopback_cluster(gpus=2))
    scene.start("--ray-address", cluster.address)
    scene.wait_for_training()
    cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
    _goes_on(scene)


def postgresql_restarted(scene):
    if not scene.postgres:
        raise UnavailableError("SQLite has no server")
    scene.start()
    scene.wait_for_training()
    scene.postgres.stop(scene.rng.choice(("fast", "immediate")))
    time.sleep(scene.rng.uniform(1, 8))
    scene.postgres.start()
    _goes_on(scene)


def disk_full(scene):
    """A small file system of its own under `CAS_HOME`, filled to the last byte."""
    mount = ["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", scene.home]
    if subprocess.run(mount, capture_output=True).returncode:
        raise UnavailableError("it takes the right to mount a tmpfs")
    scene.callback(subprocess.run, ["umount", "--lazy", scene.home], check=True)
    scene.start()
    scene.wait_for_training()
    with (scene.home / "filler").open("wb", buffering=0) as filler:
        while scene.driver.poll() is None:  # The search frees room too, by removing checkpoints.
            try:
                filler.write(bytes(4096))
            except OSError as error:
                assert error.errno == errno.ENOSPC
                time.sleep(0.001)
    (scene.home / "filler").unlink()
    assert scene.end()["best"], "The best model so far was lost."
    assert "cas resume" in scene.said(), scene.said()


def _truncate(scene, pattern, stopped):
    scene.start()
    scene.wait_for_training()
    if stopped:
        scene.signal(signal.SIGKILL)
    for file in scene.home.glob(pattern):
        with suppress(FileNotFoundError), file.open("r+b") as opened:
            opened.truncate(scene.rng.randrange(file.stat().st_size))


def checkpoints_truncated_while_running(scene):
    _truncate(scene, "studies/*/*.safetensors", stopped=False)


def checkpoints_truncated_while_stopped(scene):
    _truncate(scene, "studies/*/*.safetensors", stopped=True)


def cache_truncated_while_running(scene):
    _truncate(scene, "cache/tokens/*/train.*", stopped=False)


def cache_truncated_while_stopped(scene):
    _truncate(scene, "cache/tokens/*/*", stopped=True)


FAULTS = (
    kill_at_random,
    kill_inside_a_checkpoint_write,
    kill_between_the_two_commits,
    ctrl_c_to_the_group,
    sigterm_to_the_group,
    worker_killed,
    worker_hung,
    node_lost,
    postgresql_restarted,
    disk_full,
    checkpoints_truncated_while_running,
    checkpoints_truncated_while_stopped,
    cache_truncated_while_running,
    cache_truncated_while_stopped,
)
