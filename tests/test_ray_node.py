"""The containers' launcher, on loopback. It uses private parts of Ray, which may move."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from tests.postgres import free_port

LAUNCHER = [sys.executable, Path(__file__).parents[1] / "docker/ray_node.py", "--host=127.0.0.1"]
DRIVER = """
import sys
from cas.records.studies import Hardware
from cas_workers.executors.interface import Executor
with Executor("tune", Hardware(device="cpu", ray_address=sys.argv[1])) as executor:
    while not executor.pool:
        executor.poll()
    print("workers:", executor.pool.workers, flush=True)
sys.exit(7)
"""


@pytest.fixture
def launch():
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp", prefix="ray"))
        environment = os.environ | {"RAY_AUTH_TOKEN": secrets.token_hex(16), "RAY_TMPDIR": folder}

        def start(*arguments):
            command = [*LAUNCHER, "--gpus=0", *arguments]
            node = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
            stack.enter_context(node)
            stack.callback(node.terminate)
            assert any("is part of the Ray cluster" in line for line in node.stdout)
            return node

        yield start


def test_a_driver_beside_a_second_node_uses_a_head_that_has_no_api_server(launch):
    port, own_port = free_port(), free_port()
    head = launch(f"--port={port}", "--cpus=1")
    commands = [" ".join(child.cmdline()) for child in psutil.Process(head.pid).children()]
    assert any("gcs_server" in command for command in commands)
    assert not any("dashboard.py" in command for command in commands)

    driver = (sys.executable, "-c", DRIVER, f"127.0.0.1:{port}")
    beside = launch(f"--join=127.0.0.1:{port}", f"--port={own_port}", "--cpus=0", *driver)
    for health_check in (port, own_port):
        socket.create_connection(("127.0.0.1", health_check)).close()
    assert "workers: 1\n" in iter(beside.stdout)
    assert beside.wait(60) == 7

    children = psutil.Process(head.pid).children()
    head.terminate()
    assert head.wait(60) == 0
    assert not psutil.wait_procs(children, timeout=10)[1]


def test_there_is_no_default_secret(monkeypatch):
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    done = subprocess.run(LAUNCHER, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2
    assert "set RAY_AUTH_TOKEN" in done.stderr
