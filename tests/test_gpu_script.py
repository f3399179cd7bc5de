"""The GPU's benchmarks, tried on the CPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import gpu

pytestmark = pytest.mark.slow


def benchmark(*arguments):
    command = [sys.executable, "-m", "benchmarks", *map(str, arguments), "--device=cpu"]
    return subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)


def test_the_loops_are_timed_against_the_first():
    flags = ["--loops", "stock", "graphs", "--batch-tokens=128", "--warming-steps=1"]
    output = benchmark("gpu_speed", "tiny", *flags, "--seconds=0.01")
    stock, ours = map(json.loads, output.splitlines())
    assert stock["ratios"] == [1, 1, 1] and ours["tokens_per_second"] > 0 < ours["share_of_peak"]


@pytest.mark.parametrize(
    ("program", "outcome"),
    [
        ("print('{\"fine\": 1}')", "passed"),
        ("print('Training goes on more slowly, without CUDA graphs')", "FAILED"),
        ("raise ValueError", "FAILED"),
        ("import time; time.sleep(100)", "OUT OF TIME"),
    ],
)
def test_a_part_passes_only_in_time_and_with_all_its_fast_paths(tmp_path, capsys, program, outcome):
    passed = gpu.run(tmp_path, gpu.time.monotonic() + 5, "part", ["-c", program])
    assert passed == (outcome == "passed")
    assert capsys.readouterr().out.startswith(f"part: {outcome}")
