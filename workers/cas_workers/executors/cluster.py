"""Starting a Ray that stays on loopback, or joining a cluster that exists."""

import logging
import os
import secrets
import socket
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from cas.errors import InputError
from cas.files import cache_folder, home
from cas.machine import usable_cores
from cas.records.studies import Hardware
from cas_workers.executors.link import Pool, Setup, at_most, local_pool

_SETTINGS = {
    # Ray lowers its workers' priority, and any other busy program would then eat the budget.
    "RAY_worker_niceness": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AIR_NEW_OUTPUT": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_DATA_USAGE_DISABLED": "1",  # It would ask a Prometheus server for metrics.
    # Each of these is a process or a thread for something that the driver does itself.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_STATE_TRACKING": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    # The database is the only record, so Tune need not keep saving its own.
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "TUNE_MAX_PENDING_TRIALS_PG": "1000",  # The driver says how many workers it wants.
}
_OBJECT_STORE_BYTES = 100 << 20
"""Jobs and reports are small: weights travel through files."""
_NODE_CHECK_SECONDS = 60


def keep_ray_on_loopback() -> None:
    """Call before any Ray head starts in this process.

    By default a head listens on the routable address, and starts an API server that probes cloud
    metadata addresses even with usage statistics off. No public setting stops that server.
    """
    os.environ.update(_SETTINGS, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    from ray._private import node, ray_constants

    if not hasattr(node.Node, "start_api_server"):
        raise InputError("This version of Ray cannot be kept on loopback: install Ray 2.61.")
    ray_constants.ENABLE_RAY_CLUSTER = False  # In case Ray was imported before the setting above.
    node.Node.start_api_server = lambda *args, **kwargs: None


def connect(setup: Setup, tell: Callable[[Pool], None]) -> tuple[Pool, dict[str, float]]:
    """The pool, which is told as soon as it is known, and what each worker reserves."""
    if setup.hardware.ray_address:
        pool, cpus = join_cluster(setup.hardware, setup.again)
        tell(pool)
    else:
        pool, cpus = local_pool(setup.hardware), 1
        tell(pool)
        start_local_ray(pool.workers, pool.workers * pool.gpus, setup.scratch)
    return pool, {"cpu": cpus, "gpu": int(pool.gpus)}


def join_cluster(hardware: Hardware, fewer_will_do: bool = False) -> tuple[Pool, int]:
    """Its pool, and the CPUs that each worker gets."""
    assert hardware.ray_address
    _join(hardware.ray_address)
    nodes = _answering_nodes()
    try:
        return _cluster_pool(hardware, nodes)
    except InputError:
        if not fewer_will_do:
            raise
        return _cluster_pool(replace(hardware, workers=None), nodes)


def start_local_ray(cpus: int, gpus: int, folder: Path) -> None:
    # Ray would give a worker one thread for each CPU that it reserves.
    usable = usable_cores()
    os.environ.setdefault("OMP_NUM_THREADS", str(min(usable, psutil.cpu_count(False) or usable)))
    # Without a token of its own, Ray would keep one in the user's home, which may be read-only.
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    keep_ray_on_loopback()
    _init(
        address="local",
        num_cpus=cpus,
        num_gpus=gpus,
        include_dashboard=False,
        object_store_memory=_OBJECT_STORE_BYTES,
        _node_ip_address="127.0.0.1",
        _temp_dir=str(folder),
    )


def _join(address: str) -> None:
    if address == "auto":
        address = _running_cluster()
    loopback = _check_reachable(address) in ("127.0.0.1", "localhost")
    os.environ.update(_SETTINGS)
    if loopback:
        keep_ray_on_loopback()
    _init(address=address, **({"_node_ip_address": "127.0.0.1"} if loopback else {}))


def _running_cluster() -> str:
    """The one that `ray.init("auto")` would join: in a Ray Job, the job's own."""
    from ray._private.services import get_ray_address_from_environment

    try:
        return str(get_ray_address_from_environment("auto", None))
    except ConnectionError:
        raise InputError(
            "--ray-address auto finds no Ray on this machine, and RAY_ADDRESS is not set. "
            "Give the head's HOST:PORT."
        ) from None


def _init(**options: Any) -> None:
    import ray

    ray.init(log_to_driver=False, logging_level=logging.CRITICAL, **options)


def _check_reachable(address: str) -> str:
    """Ray itself retries a wrong address for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if "/" in address or not (parts.hostname and parts.port):
            raise ValueError("it is not HOST:PORT")
        socket.create_connection((parts.hostname, parts.port), timeout=5).close()
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot reach a Ray head at {address!r}: {error}. Give its HOST:PORT, "
            "and run CAS on one of the cluster's machines."
        ) from None
    return parts.hostname


def _cluster_pool(hardware: Hardware, nodes: list[dict[str, float]]) -> tuple[Pool, int]:
    """One worker for each GPU, or without GPUs one a machine; and the CPUs that each gets."""
    with_gpus = [(int(n.get("CPU", 0)), int(n["GPU"])) for n in nodes if n.get("GPU", 0) >= 1]
    if hardware.device == "cuda" and not with_gpus:
        raise InputError("The cluster declares no GPU: use --device cpu.")
    if with_gpus and hardware.device != "cpu":
        count = at_most(hardware, sum(gpus for _, gpus in with_gpus), "GPUs")
        return Pool(workers=count, gpus=True, one_machine=False), min(
            cpus // gpus for cpus, gpus in with_gpus
        )
    cores = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    if not cores:
        raise InputError("The cluster has no CPUs for trials: start a worker node first.")
    count = at_most(hardware, sum(cores), "CPUs") if hardware.workers else len(cores)
    each = max(c for c in range(1, max(cores) + 1) if sum(n // c for n in cores) >= count)
    return Pool(workers=count, gpus=False, one_machine=False), each


def _answering_nodes() -> list[dict[str, float]]:
    """Their resources. Each must be able to read and write a file that this one has just made.

    Ray lists a node as alive for many seconds after it has died.
    """
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    def answer(path: str) -> None:
        with Path(path).open("r+") as file:
            file.write("seen")

    marker = cache_folder("nodes") / uuid.uuid4().hex
    marker.touch()
    task = ray.remote(num_cpus=0)(answer)
    nodes = [node for node in ray.nodes() if node["Alive"]]
    pins = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes)
    calls = [task.options(scheduling_strategy=pin).remote(str(marker)) for pin in pins]
    answering = []
    try:
        for node, call in zip(nodes, calls, strict=True):
            try:
                ray.get(call, timeout=_NODE_CHECK_SECONDS)
                answering.append(node["Resources"])
            except ray.exceptions.RayTaskError:
                raise InputError(
                    f"The node {node['NodeManagerHostname']} cannot read and write {home()}. "
                    "Mount one CAS_HOME at that path on every node."
                ) from None
            except ray.exceptions.RayError:
                continue
    finally:
        marker.unlink()
    return answering
