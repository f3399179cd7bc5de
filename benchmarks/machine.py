"""What kind of CPU this is, and how fast. A result at equal budget holds for one kind only.

python -m benchmarks machine
"""

import json
import timeit

import torch

from cas.model.devices import training_precision

SIZE = 1024


def kind():
    precision = str(training_precision(torch.device("cpu"))).removeprefix("torch.")
    return f"{torch.get_num_threads()}x{torch.backends.cpu.get_cpu_capability()}-{precision}"


def gflops(precision):
    square = torch.randn(SIZE, SIZE, dtype=precision)
    seconds = min(timeit.repeat(lambda: square @ square, number=4, repeat=5)) / 4
    return round(2 * SIZE**3 / seconds / 1e9)


def describe():
    precisions = {"float32": torch.float32, "training": training_precision(torch.device("cpu"))}
    return {"kind": kind(), "gflops": {name: gflops(each) for name, each in precisions.items()}}


if __name__ == "__main__":
    print(json.dumps(describe()))
