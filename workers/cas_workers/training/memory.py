"""Watching how much memory training takes."""

import ctypes
import sys

import psutil
import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


class PeakMemory:
    """On a GPU, what PyTorch allocated. On a CPU, the process's resident size, as sampled."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu, self._process = device.type == "cuda", psutil.Process()
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()

    def peak_bytes(self) -> int:
        return (
            torch.cuda.max_memory_allocated() if self._on_gpu else self._process.memory_info().rss
        )


def _glibc(function: str, *arguments: int) -> None:
    if sys.platform == "linux" and (call := getattr(ctypes.CDLL(None), function, None)):
        call(*arguments)


def reuse_freed_memory() -> None:
    """Stop glibc from handing each step's tensors back to the system, to fault them in again."""
    _glibc("mallopt", _M_ARENA_MAX, 1)
    _glibc("mallopt", _M_MMAP_THRESHOLD, 32 << 20)
    _glibc("mallopt", _M_TRIM_THRESHOLD, (1 << 31) - 1)


def return_freed_memory() -> None:
    """Between jobs, so that one trial's peak does not count against the next."""
    _glibc("malloc_trim", 0)
    torch.cuda.empty_cache()
