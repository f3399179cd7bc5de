"""What MODEL means: an exported folder, a study's best so far, or an untuned base."""

from pathlib import Path
from typing import TYPE_CHECKING

from cas.controller.recipe import usual_window
from cas.errors import InputError
from cas.lm.base import Base
from cas.lm.devices import choose_device
from cas.lm.hub import locate
from cas.lm.loading import Loaded, is_export, load_checkpoint, load_export, load_untuned
from cas.lm.pinning import pin_published
from cas.lm.scratch import SCRATCH

if TYPE_CHECKING:
    from cas.store.study import Study


def open_model(name: str, device: str = "auto", storage: str | None = None) -> Loaded:
    """A folder is opened without touching the database."""
    chosen, folder = choose_device(device), Path(name).expanduser()
    if is_export(folder):
        return load_export(folder, chosen)
    if not (folder / "config.json").is_file() and (study := _find_study(name, storage)):
        return load_checkpoint(*best_files(study), chosen)
    if name in SCRATCH:
        raise InputError(f"{name} has no weights until it is trained: use `cas train`.")
    try:
        base = pin_published(name, locate(name))
    except InputError as error:
        raise InputError(f"{name!r} is neither a study nor an exported model. {error}") from None
    return load_untuned(base, *usual_window(base.traits), chosen)


def best_files(study: "Study") -> tuple[Base, Path]:
    """The base and the checkpoint of the study's best trial so far."""
    if study.best is None:
        raise InputError(f"The study {study.name!r} has no model yet: no trial has been scored.")
    name = study.best.architecture.base
    base = Base(name, study.folder.base(study.settings["bases"].index(name)))
    return base, study.folder.checkpoint(study.best.trial)


def _find_study(name: str, storage: str | None) -> "Study | None":
    from cas.store.studies import open_studies  # SQLAlchemy is slow to import.

    with open_studies(storage) as studies:
        return studies.find(name)
