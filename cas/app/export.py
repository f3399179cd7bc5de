"""Writing a model as a folder that stands alone."""

import os
from pathlib import Path

from cas.errors import InputError
from cas.files import atomic_folder
from cas.lm.base import Base
from cas.lm.leak import probe_for_leaks
from cas.lm.loading import is_export, load_checkpoint, save_export
from cas.store.study import Best


def check_destination(out: Path) -> None:
    """Never replace anything, and find out now if the folder cannot be made."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        kind = "a model" if is_export(out) else "something"
        raise InputError(f"{out} holds {kind} already. Name a new or empty folder.")
    parent = next(folder for folder in out.resolve().parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"Cannot make a folder in {parent}. Name another place.")


def write_export(out: Path, base: Base, checkpoint: Path, corpus: str, best: Best) -> None:
    loaded = load_checkpoint(base, checkpoint)
    probe_for_leaks(loaded.model)
    check_destination(out)
    with atomic_folder(out.resolve()) as scratch:
        save_export(scratch, loaded)
