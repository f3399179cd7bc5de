"""Spreading independent pieces of work over a cluster, as Ray tasks."""

import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import TypeVar

from cas.errors import CasError, InputError
from cas.files import home
from cas.machine import set_up_for_scoring
from cas.records.studies import Hardware
from cas_workers.executors.cluster import join_cluster

T = TypeVar("T")

_opened = lru_cache(maxsize=1)(pickle.loads)
"""A worker keeps the driver's function, and so its models, from one piece to the next."""


def _do(work: bytes, piece: T, folder: str) -> T:
    os.environ["CAS_HOME"] = folder
    set_up_for_scoring()
    _opened(work)(piece)
    return piece


def spread(work: Callable[[T], None], pieces: Sequence[T], hardware: Hardware) -> Iterator[T]:
    """Each piece, once `work` is done on it. A piece whose worker is lost is done again."""
    pool, cpus = join_cluster(hardware)
    import ray  # Only now: it reads the settings that keep it on loopback as it is imported.

    try:
        task = ray.remote(num_cpus=cpus, num_gpus=int(pool.gpus), max_calls=0)(_do)
        shared = ray.put(ray.cloudpickle.dumps(work))
        pending = [task.remote(shared, piece, str(home())) for piece in pieces]
        while pending:
            done, pending = ray.wait(pending)
            yield from ray.get(done)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", error)
        kind = InputError if isinstance(cause, InputError) else CasError
        raise kind(f"On one of the cluster's nodes: {cause}") from None
    finally:
        ray.shutdown()
