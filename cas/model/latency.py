"""The time to score one text of 32 tokens, on one thread of the CPU."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from statistics import median, median_low

import numpy as np
import torch

from cas.data.tokens import Ids
from cas.model.cursor import Cursor
from cas.model.heads import Shortlist
from cas.model.model import LanguageModel
from cas.model.precision import synthetic_ids
from cas.model.windows import token_nats

TOKENS = 32
_MOST_RUNS, _SECONDS = 31, 0.4
_PACING_SIDE = 192
"""Small enough to leave a model's weights in the cache."""


def timed_text(model: LanguageModel) -> Ids:
    """As most real texts do, it has a token that is rare in the corpus, which takes longer."""
    ids = synthetic_ids(model, 1, TOKENS + 1)[0]
    if isinstance(head := model.head, Shortlist) and not head.is_whole:
        ids[TOKENS // 2] = head.classes.argmax()
    return ids.cpu().numpy().astype(np.int32)


def _seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def median_seconds(action: Callable[[], object], least_runs: int = 3) -> float:
    """The first run pays for warming up, and is left out."""
    action()
    times: list[float] = []
    while len(times) < least_runs or (sum(times) < _SECONDS and len(times) < _MOST_RUNS):
        times.append(_seconds(action))
    return median(times)


@contextmanager
def _on_one_thread(model: LanguageModel) -> Iterator[Callable[[], object]]:
    """What is timed. One that is made for ONNX gives whole distributions, as it will there."""
    model = model if model.device.type == "cpu" else deepcopy(model).cpu()
    ids, threads = timed_text(model), torch.get_num_threads()

    def distributions() -> None:
        features, cursor = Cursor.fresh(model).read(torch.from_numpy(ids[None, :-1]).long())
        cursor.log_probs(features)

    torch.set_num_threads(1)
    try:
        with torch.no_grad():
            is_onnx = model.spec.architecture.target == "onnx"
            yield distributions if is_onnx else lambda: token_nats(model, [ids])
    finally:
        torch.set_num_threads(threads)


def latency_seconds(model: LanguageModel) -> float:
    with _on_one_thread(model) as action:
        return median_seconds(action)


class SteadyTimer:
    """Latencies that compare with each other, though a shared machine's speed keeps changing.

    A small product is timed after each run, and the latency is scaled to the machine's usual speed
    so far. That took the range of one model's latencies from 16% to 7%.
    """

    def __init__(self) -> None:
        matrix, result = torch.ones(2, _PACING_SIDE, _PACING_SIDE)
        self._product, self._paces = partial(torch.mm, matrix, matrix, out=result), list[float]()

    def latency_seconds(self, model: LanguageModel) -> float:
        own, paces = list[float](), list[float]()
        with _on_one_thread(model) as action:

            def in_turn() -> None:
                own.append(_seconds(action))
                self._product()  # From a cold cache, it was 8% slower after a larger model.
                paces.append(_seconds(self._product))

            median_seconds(in_turn)
        self._paces.append(pace := median(paces[1:]))
        return median(own[1:]) * median_low(self._paces) / pace
