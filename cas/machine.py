"""What this process may use. In a container or a Slurm job, that is less than the host has."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_GPU_DRIVERS = ("/proc/driver/nvidia", "/dev/nvidiactl", "/dev/nvgpu", "/dev/kfd", "/dev/dxg")


FEW_KERNELS = "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "512"
"""oneDNN compiles a kernel for each shape, and by default keeps 1,024. Training comes back to
its shapes. Scoring does so only for short texts, and its memory would creep up by 200 MB."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def set_up_for_scoring() -> None:
    os.environ.setdefault(*FEW_KERNELS)
    _keep_freed_memory(128 << 20)


def keep_heap_for_training() -> None:
    _glibc("mallopt", _M_ARENA_MAX, 1)
    _keep_freed_memory((1 << 31) - 1)


def trim_heap() -> None:
    _glibc("malloc_trim", 0)


def _keep_freed_memory(most_bytes: int) -> None:
    """Stop glibc from handing each batch's tensors back to the system, to fault them in again."""
    _glibc("mallopt", _M_MMAP_THRESHOLD, 32 << 20)
    _glibc("mallopt", _M_TRIM_THRESHOLD, most_bytes)


def _glibc(function: str, *arguments: int) -> None:
    if sys.platform == "linux" and (call := getattr(ctypes.CDLL(None), function, None)):
        call(*arguments)


def has_gpu_driver() -> bool:
    """On Linux. Asking torch would take seconds."""
    return any(Path(each).exists() for each in _GPU_DRIVERS)


def usable_cores() -> int:
    """More threads than a quota allows are all throttled together, so a part of one is dropped."""
    limits = [float(os.cpu_count() or 1), _slurm_cores()]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for group in _groups("cpu"):
        quota = _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2:
            limits.append(_limit(quota[0]) / float(quota[1]))
    return max(1, int(min(limits)))


def usable_memory_bytes() -> int:
    each, whole = (_limit(os.environ.get(f"SLURM_MEM_PER_{n}", "")) for n in ("CPU", "NODE"))
    limits = [psutil.virtual_memory().total, min(whole, each * _slurm_cores()) * 2**20]
    for group in _groups("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += map(_limit, _words(group / name))
    return int(min(limits))


def _slurm_cores() -> float:
    return min(_limit(os.environ.get(f"SLURM_CPUS_{n}", "")) for n in ("PER_TASK", "ON_NODE"))


def _limit(word: str) -> float:
    """`max`, -1 and 0 all mean that there is none."""
    return int(word) if word.isdecimal() and int(word) else math.inf


def _groups(controller: str) -> Iterator[Path]:
    """This process's cgroup, of either version, and those above it, whose limits bind it too."""
    for line in _words(_MEMBERSHIP, "\n"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if path and (not controllers or controller in controllers.split(",")):
            own = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / each for each in (own, *own.parents))


def _words(file: Path, separator: str | None = None) -> list[str]:
    with suppress(OSError):
        return file.read_text().split(separator)
    return []
