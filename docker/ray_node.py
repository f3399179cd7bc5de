"""Run one node of a Ray cluster in the foreground, and optionally a command beside it.

`ray start` gives a head an API server that probes cloud metadata addresses, even with usage
statistics off. This starts the same node without that server. RAY_AUTH_TOKEN must be set.
"""

import argparse
import ipaddress
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from cas_workers.executors.cluster import keep_ray_on_loopback

_OBJECT_STORE_BYTES = 100 << 20
_GRACE_SECONDS = 5


def _address(text: str) -> str:
    host, _, port = text.rpartition(":")
    return f"{_ip(host)}:{int(port)}"


def _ip(host: str) -> str:
    try:
        return socket.gethostbyname(host or ".")
    except (OSError, UnicodeError):
        raise argparse.ArgumentTypeError(f"cannot resolve the host {host!r}") from None


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--join", type=_address, metavar="HOST:PORT", help="the head; without it, be the head")
    add("--host", type=_ip, default=socket.gethostname(), help="how the other nodes reach this one")
    add("--port", type=int, default=6379, help="the cluster's port on a head, else the node's own")
    add("--cpus", type=int, help="offered to trials; by default all")
    add("--gpus", type=int, help="offered to trials; by default all")
    add("command", nargs=argparse.REMAINDER, help="runs once the node is up, and ends with it")
    options = parser.parse_args()
    if not os.environ.get("RAY_AUTH_TOKEN"):
        parser.error("set RAY_AUTH_TOKEN to the same random secret on every node")
    return options


def start_node(options: argparse.Namespace) -> Any:
    os.environ.update(RAY_AUTH_MODE="token", RAY_USAGE_STATS_ENABLED="0", RAY_worker_niceness="0")
    if ipaddress.ip_address(options.host).is_loopback:
        keep_ray_on_loopback()
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    if not hasattr(Node, "start_api_server"):
        sys.exit("This version of Ray cannot start without its API server: install Ray 2.61.")
    Node.start_api_server = lambda *args, **kwargs: None
    settings = RayParams(
        gcs_address=options.join,
        gcs_server_port=None if options.join else options.port,
        node_manager_port=options.port if options.join else 0,
        node_ip_address=options.host,
        num_cpus=options.cpus,
        num_gpus=options.gpus,
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        dashboard_agent_listen_port=0,
        min_worker_port=0,
        max_worker_port=0,
    )
    return Node(settings, head=not options.join, shutdown_at_exit=False)


def watch(node: Any, command: "subprocess.Popen[bytes] | None") -> int | str:
    """Wait for a signal, or for Ray or the command to end, and return what to exit with."""
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    while not stop.wait(0.2):
        if dead := node.dead_processes():
            return f"Ray's {dead[0][0]} has ended. Its log is in {node.get_logs_dir_path()}."
        if command and command.poll() is not None:
            return command.returncode
    if command:
        command.terminate()
        with suppress(subprocess.TimeoutExpired):
            command.wait(_GRACE_SECONDS)
    return 0


def main() -> int | str:
    options = parse_options()
    node, command = start_node(options), None
    try:
        print(f"This node is part of the Ray cluster at {node.gcs_address}.", flush=True)
        command = subprocess.Popen(options.command) if options.command else None
        return watch(node, command)
    finally:
        if command:
            command.kill()
        node.kill_all_processes(check_alive=False, allow_graceful=True)


if __name__ == "__main__":
    sys.exit(main())
