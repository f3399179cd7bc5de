"""Workers that are not as usual. Each needs a process of its own."""

import os

import torch

from cas_workers.training import data_parallel, fast_paths, graphs
from cas_workers.training.worker import run_job


def with_a_fatal_graph(job, listen, stop):
    """Replaying reads out of bounds, after which a GPU answers every call with that error."""

    def stuck(*_):
        raise RuntimeError("CUDA error: device-side assert triggered")

    def replay(self, step):
        if job.device == "cuda":
            torch.zeros(1, device="cuda")[step.tensors["ids"] + 1].sum().item()
        fast_paths.add_gradients = torch.cuda.empty_cache = stuck
        stuck()

    fast_paths.wanted_paths = lambda *_: [fast_paths.GRAPHS]
    graphs.Graphs.record, graphs.Graphs.replay = lambda *_: None, replay
    return run_job(job, listen, stop)


def in_a_group(job, listen, stop):
    """Of one, which still goes through NCCL or gloo."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    data_parallel.join_group(job.snapshot.with_name("rendezvous"), 0, 1)
    return run_job(job, listen, stop)


def with_a_failing_follower(job, listen, stop):
    """The first worker then waits in an exchange, as it would for one that is out of memory."""
    torch.distributed.broadcast_object_list(["no assignment"], 0, data_parallel._orders())
    torch.distributed.all_reduce(torch.zeros(1))
