"""The time to score one text of 32 tokens, on one thread of the CPU."""

import time
from collections.abc import Callable
from copy import deepcopy
from statistics import median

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


def timed_text(model: LanguageModel) -> Ids:
    """As most real texts do, it has a token that is rare in the corpus, which takes longer."""
    ids = synthetic_ids(model, 1, TOKENS + 1)[0]
    if isinstance(head := model.head, Shortlist) and not head.is_whole:
        ids[TOKENS // 2] = head.classes.argmax()
    return ids.cpu().numpy().astype(np.int32)


def median_seconds(action: Callable[[], object], least_runs: int = 3) -> float:
    """The first run pays for warming up, and is left out."""
    action()
    times: list[float] = []
    while len(times) < least_runs or (sum(times) < _SECONDS and len(times) < _MOST_RUNS):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return median(times)


@torch.no_grad()
def latency_seconds(model: LanguageModel) -> float:
    """One that is made for ONNX gives whole distributions, as it will have to there."""
    model = model if model.device.type == "cpu" else deepcopy(model).cpu()
    ids, threads = timed_text(model), torch.get_num_threads()

    def distributions() -> None:
        features, cursor = Cursor.fresh(model).read(torch.from_numpy(ids[None, :-1]).long())
        cursor.log_probs(features)

    torch.set_num_threads(1)
    try:
        is_onnx = model.spec.architecture.target == "onnx"
        return median_seconds(distributions if is_onnx else lambda: token_nats(model, [ids]))
    finally:
        torch.set_num_threads(threads)
