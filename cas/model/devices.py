"""Which device to use, and at what precision."""

import re
from typing import Literal

import torch

from cas.errors import InputError

DeviceKind = Literal["cpu", "cuda"]

_NO_MEMORY = re.compile(r"can't allocate memory|out of memory|_ALLOC(ATION)?_FAILED")
"""cuBLAS, cuDNN and the CUDA runtime allocate for themselves, and fail in words of their own."""


def choose_device(wanted: str) -> DeviceKind:
    if wanted not in ("auto", "cpu", "cuda"):
        raise InputError(f"There is no device {wanted!r}: choose auto, cpu or cuda.")
    if wanted == "cuda" and not torch.cuda.is_available():
        raise InputError("PyTorch finds no GPU on this machine: use --device cpu.")
    return "cuda" if wanted != "cpu" and torch.cuda.is_available() else "cpu"


def training_precision(device: torch.device) -> torch.dtype:
    """The narrowest type that this device multiplies natively."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    abilities = torch.cpu.get_capabilities()
    native = abilities.get("avx512_bf16") or abilities.get("amx_bf16")
    return torch.bfloat16 if native else torch.float32


def memory_bytes(device: str) -> int:
    import psutil  # The training loop imports this module, and must not need it.

    return torch.cuda.mem_get_info()[1] if device == "cuda" else psutil.virtual_memory().total


def autocast(device: torch.device, precision: torch.dtype) -> torch.autocast:
    low = precision != torch.float32
    return torch.autocast(device.type, precision if low else None, enabled=low)


def is_out_of_memory(error: BaseException) -> bool:
    refused = isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))
    return refused or isinstance(error, torch.OutOfMemoryError | MemoryError)
