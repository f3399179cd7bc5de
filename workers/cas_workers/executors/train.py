"""The Ray Train executor: all the workers form one group, which runs one job at a time.

The group lives from job to job. If it loses a worker, this process ends, and the driver starts
another with the workers that are left.
"""

import os
import socket
import threading
import time
import uuid
from pkgutil import resolve_name
from typing import Any

import psutil

from cas_workers.executors.cluster import connect
from cas_workers.executors.link import JobThread, Link, run_child

_POLL_SECONDS = 0.05


class _Post:
    """An actor between this process and the first worker."""

    def __init__(self) -> None:
        self._letters: tuple[list[Any], list[Any]] = [], []

    def swap(self, is_worker: bool, sent: list[Any]) -> list[Any]:
        self._letters[not is_worker].extend(sent)
        received = self._letters[is_worker].copy()
        self._letters[is_worker].clear()
        return received


def _work(config: dict[str, Any]) -> None:
    import ray.train

    context, runner = ray.train.get_context(), resolve_name(config["setup"].runner)
    rank, size = context.get_world_rank(), context.get_world_size()
    if size > 1:
        _use_interface_of(ray.util.get_node_ip_address())
        resolve_name("cas_workers.training.data_parallel:join_group")(
            config["rendezvous"], rank, size
        )
    if rank:
        report = resolve_name("cas_workers.training.worker:follow")()
        ray.get(config["post"].swap.remote(True, [(None, report)]))
        threading.Event().wait()
    news: list[Any] = []
    ticket, thread = 0, None
    while True:
        for order in ray.get(config["post"].swap.remote(True, news)):
            ticket, thread = order[0], JobThread(runner, order[1], config["setup"].stop_file)
        if thread:
            news = [(ticket, report := thread.next_report())]
            thread = thread if report.state == "running" else None
        else:
            news = []
            time.sleep(_POLL_SECONDS)


def _use_interface_of(address: str) -> None:
    """Gradients travel where Ray's own messages do, which for a local Ray is loopback."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.family == socket.AF_INET and each.address == address for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", name)


def serve(link: Link) -> None:
    pool, resources = connect(link.setup, link.send)
    import ray  # Only now: it reads the settings that keep it on loopback as it is imported.
    from ray.train import RunConfig, ScalingConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    post, scratch = ray.remote(num_cpus=0)(_Post).remote(), link.setup.scratch
    config = {"setup": link.setup, "post": post, "rendezvous": scratch / uuid.uuid4().hex}
    trainer = DataParallelTrainer(
        _work,
        train_loop_config=config,
        scaling_config=ScalingConfig(
            num_workers=pool.workers,
            use_gpu=bool(resources["gpu"]),
            resources_per_worker={name.upper(): n for name, n in resources.items() if n},
        ),
        run_config=RunConfig(name="train", storage_path=str(scratch)),
    )
    group = threading.Thread(target=trainer.fit, daemon=True)
    group.start()
    while group.is_alive():
        jobs = [link.jobs.get() for _ in range(link.jobs.qsize())]
        for message in ray.get(post.swap.remote(False, jobs)):
            link.send(message)
        time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    run_child(serve)
