"""Writing a model as a folder that stands alone."""

import os
from pathlib import Path
from typing import Any

from cas.app.leader import load_leader
from cas.app.model_card import model_card
from cas.app.views import best_view
from cas.errors import InputError
from cas.files import atomic_folder
from cas.lm.base import Base
from cas.lm.leak import probe_for_leaks
from cas.lm.loading import Loaded, is_export, load_checkpoint, save_export
from cas.store.studies import Studies
from cas.store.study import Best


def check_destination(out: Path) -> None:
    """Never replace anything, and find out now if the folder cannot be made."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        kind = "a model" if is_export(out) else "something"
        raise InputError(f"{out} holds {kind} already. Name a new or empty folder.")
    if out.resolve() == Path.cwd():
        raise InputError("A model cannot take the place of the current folder. Name a new one.")
    parent = next(folder for folder in out.resolve().parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"Cannot make a folder in {parent}. Name another place.")


def export_study(studies: Studies, name: str, out: Path) -> dict[str, Any]:
    """Write the best model so far, and return its figures. The study may be running."""
    check_destination(out)
    study, leader = studies.get(name), load_leader(studies, name, "cpu")
    _write(out, leader.loaded, leader.base, study.settings["corpus"], leader.best)
    unit = leader.loaded.lexicon.conventions.unit
    return {"out": str(out), "study": name, "unit": unit} | best_view(leader.best)


def write_export(out: Path, base: Base, checkpoint: Path, corpus: str, best: Best) -> None:
    _write(out, load_checkpoint(base, checkpoint), base, corpus, best)


def _write(out: Path, loaded: Loaded, base: Base, corpus: str, best: Best) -> None:
    probe_for_leaks(loaded.model)
    check_destination(out)
    with atomic_folder(out.resolve()) as scratch:
        save_export(scratch, loaded)
        (scratch / "README.md").write_text(model_card(loaded, base, corpus, best), "utf-8")
