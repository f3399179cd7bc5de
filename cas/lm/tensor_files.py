"""Reading and writing tensors, never through pickle code."""

import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from cas.errors import DamagedFileError
from cas.files import atomic_file


def write_tensors(path: Path, tensors: Mapping[str, Tensor], note: object = None) -> None:
    """Write safetensors atomically, with `note` as JSON in the header."""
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
            save_file(plain, scratch, {"format": "pt", "cas": json.dumps(note)})
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from None
        scratch.chmod(mode)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, FileNotFoundError) as error:
        raise DamagedFileError(
            f"{path} is missing or damaged ({error}). Restore it, or download it again."
        ) from None


def read_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    """A safetensors file's tensors, mapped into memory, and its note."""
    with _opened(path) as file:
        note = json.loads((file.metadata() or {}).get("cas", "null"))
        return {name: file.get_tensor(name) for name in file.keys()}, note  # noqa: SIM118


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
