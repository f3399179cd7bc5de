"""A Ray cluster of several nodes, all on this machine's loopback."""

import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from cas_workers.executors.cluster import keep_ray_on_loopback

_NODE = {"num_cpus": 1, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}


@contextmanager
def loopback_cluster(gpus):
    """One node for each GPU. The GPUs are only declared, so workers train on the CPU."""
    with patch.dict(os.environ), tempfile.TemporaryDirectory(dir="/tmp", prefix="ray") as folder:
        keep_ray_on_loopback()
        from ray.cluster_utils import Cluster

        os.environ["RAY_TMPDIR"] = folder
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        (Path(folder) / "ray").mkdir()
        cluster = Cluster(shutdown_at_exit=False)
        try:
            for _ in range(gpus):
                cluster.add_node(num_gpus=1, include_dashboard=False, **_NODE)
            yield cluster
        finally:
            cluster.shutdown()
