"""Real servers on loopback: in a thread, or as the `cas serve` command."""

import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from urllib.parse import quote

import httpx
import pytest
import uvicorn

from cas_api import server
from cas_api.data_root import DataRoot
from cas_api.launcher import Launcher
from cas_api.service import ModelCache, Service


def path(name, *rest):
    return "/".join(("/api/v1/studies", quote(name, safe=""), *map(str, rest)))


def visit(page, client, name=None):
    page.goto(f"{client.base_url}/#/" + (f"studies/{quote(name, safe='')}" if name else ""))


def _client(url, token):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.Client(base_url=url, headers=headers, timeout=320, trust_env=False)


@contextmanager
def in_thread(studies, token=None, root=None, most=0, model=None, **more):
    """Yields a client. With no room for searches, no request can start a process."""
    service = Service(
        studies=studies,
        launcher=Launcher(studies, most),
        models=ModelCache(studies, model),
        root=DataRoot.at(root),
        token=token,
        **more,
    )
    running = uvicorn.Server(uvicorn.Config(server.create_app(service), log_level="warning"))
    with server.listen("127.0.0.1", 0, token) as listener:
        url = server.address(listener)
        thread = threading.Thread(target=running.run, args=([listener],))
        thread.start()
        try:
            until(lambda: running.started)
            with _client(url, token) as client:
                yield client
        finally:
            running.should_exit = True
            thread.join()


@contextmanager
def as_command(*flags, **environment):
    """Yields a client, whose `process` is the server. At the end the server is killed."""
    command = [sys.executable, "-m", "cas", "serve", "--port", "0", *map(str, flags)]
    env = os.environ | environment
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            said = ""
            while not (found := re.search(r"at (http://\S+)", said)):
                line = process.stderr.readline()
                assert line, said
                said += line
            with _client(found[1], environment.get("CAS_TOKEN")) as client:
                client.process, client.said = process, said
                client.get("/health").raise_for_status()
                yield client
        finally:
            process.kill()


@contextmanager
def behind_nginx(client, folder):
    """Yields the address of a real nginx, which serves `client`'s server under /team/cas/."""
    nginx = installed("nginx", "/usr/sbin/nginx")
    temporary = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/nginx.pid; events {{}}"
        + "http { access_log off;"
        + "".join(f"{kind}_temp_path {folder};" for kind in temporary)
        + f"server {{ listen 127.0.0.1:{port};"
        + f"location /team/cas/ {{ proxy_pass {client.base_url}/; }} }} }}"
    )
    command = [nginx, "-e", "stderr", "-p", folder, "-c", folder / "nginx.conf"]
    with subprocess.Popen(command) as process:
        try:
            until(lambda: (folder / "nginx.pid").exists(), 30)
            yield f"http://127.0.0.1:{port}/team/cas/"
        finally:
            process.kill()


def installed(*names):
    if not (found := next(filter(None, map(shutil.which, names)), None)):
        missing = f"{names[0]} is not installed (apt-get install {names[0]})"
        if os.environ.get("CAS_TEST_SERVICES") == "required":
            pytest.fail(f"{missing}, and CAS_TEST_SERVICES=required.")
        pytest.skip(missing)
    return found


def until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.05)
    return result
