"""What MODEL means: an exported folder, a study's best so far, or an untuned base."""

from pathlib import Path

from cas.controller.recipe import usual_window
from cas.errors import InputError
from cas.lm.devices import choose_device
from cas.lm.hub import locate
from cas.lm.loading import Loaded, is_export, load_export, load_untuned
from cas.lm.pinning import pin_published
from cas.lm.scratch import SCRATCH


def open_model(name: str, device: str = "auto", storage: str | None = None) -> Loaded:
    """A folder is opened without touching the database."""
    chosen, folder = choose_device(device), Path(name).expanduser()
    if is_export(folder):
        return load_export(folder, chosen)
    if not (folder / "config.json").is_file() and (best := _of_study(name, storage, chosen)):
        return best
    if name in SCRATCH:
        raise InputError(f"{name} has no weights until it is trained: use `cas train`.")
    try:
        base = pin_published(name, locate(name))
    except InputError as error:
        raise InputError(f"{name!r} is neither a study nor an exported model. {error}") from None
    return load_untuned(base, *usual_window(base.traits), chosen)


def _of_study(name: str, storage: str | None, device: str) -> Loaded | None:
    from cas.app.leader import load_leader  # SQLAlchemy is slow to import.
    from cas.store.studies import open_studies

    with open_studies(storage) as studies:
        return load_leader(studies, name, device).loaded if studies.find(name) else None
