"""Reading and writing tensors, never through pickle code."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from cas.errors import DamagedFileError
from cas.files import UNSEALED, atomic_file, read_note, seal


def write_tensors(path: Path, tensors: Mapping[str, Tensor], note: object = None) -> None:
    """Write safetensors atomically, with a checksum and `note` as JSON in the header."""
    plain, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        plain[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    with atomic_file(path) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode  # The library makes files that only their owner can read.
        try:
            save_file(
                plain, scratch, {"format": "pt", "cas": json.dumps(note), "cas_crc32": UNSEALED}
            )
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from None
        scratch.chmod(mode)
        seal(scratch)


def read_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    """A safetensors file's tensors, mapped into memory, and its note. Damage is refused."""
    note, sealed = read_note(path)
    tensors = load_file(path)
    # A file of format 1 has no checksum, but damage to it often leaves a NaN.
    if not sealed and any(tensor.isnan().any() for tensor in tensors.values()):
        raise DamagedFileError(f"{path} is damaged: it holds NaN. Restore it from a copy.")
    return tensors, note


def read_weights(path: Path) -> dict[str, Tensor]:
    """From a published `.safetensors` or `.bin` file."""
    data = read_torch_data(path) if path.suffix == ".bin" else read_tensors(path)[0]
    return {name: each for name, each in data.items() if isinstance(each, Tensor)}


def read_torch_data(path: Path) -> dict[str, Any]:
    """A `torch.save` of plain data. A file that asks for any code to run is refused."""
    try:
        with warnings.catch_warnings(action="ignore"):
            data = torch.load(path, map_location="cpu", weights_only=True)
    except (MemoryError, PermissionError):
        raise
    except Exception:  # A damaged file can fail anywhere in the reader, with any kind of error.
        data = None
    if not isinstance(data, dict):
        raise DamagedFileError(
            f"{path} is damaged, or holds code as well as data, which CAS never runs. "
            "Download it again, or convert the model to safetensors."
        )
    return data
