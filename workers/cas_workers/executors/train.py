"""The Ray Train executor: all the workers form one group, which runs one job at a time.

The group lives from job to job. If it loses a worker, this process ends, and the driver starts
another with the workers that are left.
"""

import os
import socket
import threading
import uuid
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

import psutil

from cas_workers.executors.cluster import connect
from cas_workers.executors.link import Link, run_child, run_in_turn


def _work(config: dict[str, Any]) -> None:
    import ray.train

    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    if size > 1:
        _use_interface_of(ray.util.get_node_ip_address())
        resolve_name("cas_workers.training.data_parallel:join_group")(
            config["rendezvous"], rank, size
        )
    if rank:
        report = resolve_name("cas_workers.training.worker:follow")()
        config["reports"].put((None, report))
        threading.Event().wait()
    run_in_turn(config["setup"], config["jobs"].get, config["reports"].put)


def _use_interface_of(address: str) -> None:
    """Gradients travel where Ray's own messages do, which for a local Ray is loopback."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.family == socket.AF_INET and each.address == address for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", name)


def _relay(take: Callable[[], Any], give: Callable[[Any], None]) -> None:
    while True:
        give(take())


def serve(link: Link) -> None:
    pool, resources = connect(link.setup, link.send)
    # Only now: Ray reads the settings that keep it on loopback as it is imported.
    from ray.train import RunConfig, ScalingConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
    from ray.util.queue import Queue

    jobs, reports = (Queue(actor_options={"num_cpus": 0}) for _ in range(2))
    rendezvous = link.setup.scratch / uuid.uuid4().hex
    config = {"setup": link.setup, "jobs": jobs, "reports": reports, "rendezvous": rendezvous}
    trainer = DataParallelTrainer(
        _work,
        train_loop_config=config,
        scaling_config=ScalingConfig(
            num_workers=pool.workers,
            use_gpu=bool(resources["gpu"]),
            resources_per_worker={name.upper(): n for name, n in resources.items() if n},
        ),
        run_config=RunConfig(name="train", storage_path=str(link.setup.scratch)),
    )
    for ends in ((link.jobs.get, jobs.put), (reports.get, link.send)):
        threading.Thread(target=_relay, args=ends, daemon=True).start()
    group = threading.Thread(target=trainer.fit, daemon=True)
    group.start()
    group.join()


if __name__ == "__main__":
    run_child(serve)
