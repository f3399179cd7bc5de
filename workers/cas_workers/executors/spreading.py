"""Spreading independent pieces of work over a cluster, with Ray Data."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from cas.errors import CasError, InputError
from cas.files import home
from cas.machine import set_up_for_scoring
from cas.records.studies import Hardware
from cas_workers.executors.cluster import join_cluster

T = TypeVar("T")


class _Worker:
    def __init__(self, work: Callable[[Any], None], pieces: Sequence[Any], home: str) -> None:
        self._work, self._pieces = work, pieces
        os.environ["CAS_HOME"] = home
        set_up_for_scoring()

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        """An error is an answer, so that it reaches the user without Ray's traceback."""
        try:
            self._work(self._pieces[row["id"]])
        except (CasError, OSError) as error:
            return row | {"error": str(error), "is_input": isinstance(error, InputError)}
        return row | {"error": "", "is_input": False}


def spread(work: Callable[[T], None], pieces: Sequence[T], hardware: Hardware) -> Iterator[T]:
    """Each piece, once `work` is done on it. A piece whose worker is lost is done again."""
    try:
        pool, cpus = join_cluster(hardware)
        import ray.data

        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        rows = ray.data.from_items(
            [{"id": index} for index in range(len(pieces))], override_num_blocks=len(pieces)
        )
        workers = ray.data.ActorPoolStrategy(
            size=min(pool.workers, len(pieces)), max_tasks_in_flight_per_actor=1
        )
        done = rows.map(
            _Worker,
            fn_constructor_args=(work, pieces, str(home())),
            compute=workers,
            num_cpus=cpus,
            num_gpus=int(pool.gpus),
        )
        for row in done.iter_rows():
            if row["error"]:
                kind = InputError if row["is_input"] else CasError
                raise kind(f"On one of the cluster's nodes: {row['error']}")
            yield pieces[row["id"]]
    finally:
        import ray

        ray.shutdown()
