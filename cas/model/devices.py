"""Which device to use, and at what precision."""

import logging
import math
import os
import re
import warnings
from collections.abc import Callable
from typing import Literal

import torch

from cas.errors import InputError
from cas.machine import has_gpu_driver, usable_cores, usable_memory_bytes

DeviceKind = Literal["cpu", "cuda"]

BITS_PER_NAT = math.log2(math.e)
"""On AMD's processors, `exp2` is three times as fast as `exp`."""

_NO_MEMORY = re.compile(r"can't allocate memory|out of memory|_ALLOC(ATION)?_FAILED")
"""cuBLAS, cuDNN and the CUDA runtime allocate for themselves, and fail in words of their own."""


def choose_device(wanted: str) -> DeviceKind:
    if wanted not in ("auto", "cpu", "cuda"):
        raise InputError(f"There is no device {wanted!r}: choose auto, cpu or cuda.")
    torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
    if wanted == "cpu":
        return "cpu"
    if count_gpus(wanted):
        _try_gpu()
        return "cuda"
    if has_gpu_driver() and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        logging.getLogger("cas").warning("%s The CPU is used instead.", _why_no_gpu())
    return "cpu"


def count_gpus(wanted: str) -> int:
    """This makes no CUDA context, which would lock workers out of a GPU in exclusive mode."""
    with warnings.catch_warnings(action="ignore"):
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if wanted == "cuda" and not count:
        raise InputError(f"{_why_no_gpu()} To go on without one, use --device cpu.")
    return count


def _why_no_gpu() -> str:
    cause = "this build of it is for CPUs alone"
    if torch.version.cuda or torch.version.hip:
        try:
            torch.cuda.init()
        except RuntimeError as error:  # It says so if the driver is too old.
            cause = first_line(error)
    return f"PyTorch finds no GPU on this machine: {cause}."


def _try_gpu() -> None:
    try:
        torch.ones(1, device="cuda").add_(1).item()
    except RuntimeError as error:
        remedy = "Free it of other programs"
        if "kernel image" in str(error):
            remedy = f"Install a PyTorch that is built for the {torch.cuda.get_device_name()}"
        raise InputError(
            f"The GPU cannot be used: {first_line(error)}. {remedy}, or use --device cpu."
        ) from None


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def training_precision(device: torch.device) -> torch.dtype:
    """The narrowest type that this device multiplies natively."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    abilities = torch.cpu.get_capabilities()
    native = abilities.get("avx512_bf16") or abilities.get("amx_bf16")
    return torch.bfloat16 if native else torch.float32


def memory_bytes(device: str) -> int:
    return torch.cuda.mem_get_info()[1] if device == "cuda" else usable_memory_bytes()


def autocast(device: torch.device, precision: torch.dtype) -> torch.autocast:
    low = precision != torch.float32
    return torch.autocast(device.type, precision if low else None, enabled=low)


def waiter(device: torch.device) -> Callable[[], None]:
    """Waits for the work that the device has been sent until now, and for none sent later."""
    is_queued = device.type == "cuda"
    return torch.cuda.current_stream().record_event().synchronize if is_queued else lambda: None


def is_out_of_memory(error: BaseException) -> bool:
    refused = isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))
    return refused or isinstance(error, torch.OutOfMemoryError | MemoryError)
