import os
import re
import shlex
import shutil
import subprocess
import sys
from tempfile import TemporaryDirectory

import pytest

from tests.docs import forking
from tests.docs.workspace import write_hub_cache

_TOOLS = ("cat", "cp", "cut", "grep", "head", "ls", "mkdir", "mv", "rm", "sort", "tail", "wc")
"""All that an example may run besides `cas`, `python` and `curl`. None can reach a network."""
_ADDRESS = re.compile(r"\w+://[^/\s\"']+|localhost|--ray-address|ray_address")
_NO_MOVES = """\
readouts = ["shift"]
heads = ["pretrained"]
objectives = ["causal"]
dropouts = [0.1]
learning_rates = [3e-3]
l2sp_scales = [1]
adapter_ranks = [0]
freeze = { blocks = false, embeddings = false }
rnn = { most = 0 }
"""


@pytest.fixture(scope="session")
def hub_cache(published, tmp_path_factory):
    write_hub_cache(folder := tmp_path_factory.mktemp("hub"), published)
    return folder


@pytest.fixture(scope="session")
def programs(hub_cache, tmp_path_factory):
    """A folder to be the whole of `PATH`."""
    folder = tmp_path_factory.mktemp("bin")
    (space := folder / "space.toml").write_text(_NO_MOVES)
    for tool in _TOOLS:
        (folder / tool).symlink_to(shutil.which(tool))
    with TemporaryDirectory() as short:  # A socket's path has a limit of about 100 bytes.
        address = f"{short}/socket"
        asking = [sys.executable, "-IS", forking.__file__, address]
        curl = [shutil.which("curl") or "curl-is-not-installed", "-sS", "--fail", "--noproxy", "*"]
        for name, words in (
            ("cas", [*asking, "cas"]),
            ("python", [*asking, "python"]),
            ("curl", curl),
        ):
            (folder / name).write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
            (folder / name).chmod(0o755)
        command = [sys.executable, "-m", "tests.docs.forking", address, space]
        environment = os.environ | {"HF_HUB_CACHE": str(hub_cache)}
        with subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
        ) as server:
            try:
                assert server.stdout.readline() == b"ready\n"
                yield folder
            finally:
                server.kill()


@pytest.fixture(scope="session")
def run(programs):
    """Runs a block in the current folder, and gives what it prints. It may call only `server`."""

    def printed(block, server=None):
        outside = set(_ADDRESS.findall(block.code)) - {server}
        assert not outside, f"{block.place} would reach {outside}: list it in NOT_RUN."
        command = [shutil.which("bash"), "-euo", "pipefail", "-c", block.code]
        done = subprocess.run(
            [programs / "python", "-c", block.code] if block.language == "python" else command,
            env=os.environ | {"PATH": str(programs), "NO_PROXY": "*"},
            input="",
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert done.returncode == 0, f"{block.place}\n{block.code}\n{done.stderr[-3000:]}"
        return done.stdout

    return printed
