"""Opening the model that a command names."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from cas.controller.costs import check_room
from cas.controller.planning.recipe import usual_window
from cas.errors import InputError
from cas.exporting.folder import load_export
from cas.exporting.names import resolve_model
from cas.machine import set_up_for_scoring
from cas.model.devices import choose_device, memory_bytes
from cas.model.model import Loaded
from cas.model.precision import set_precision
from cas.pretrained.base import pin_published
from cas.pretrained.hub import SCRATCH, is_export, locate
from cas.pretrained.weights import base_traits, load_untuned, traits_of
from cas.records.studies import Study
from cas_spaces.coordinates.precision import Precision, check_precision

Opener = Callable[[str], Loaded]
"""Takes a device. It needs only files, so it can be sent to another of a cluster's machines."""


def open_model(
    name: str,
    device: str = "auto",
    storage: str | None = None,
    keep_whitespace: bool = False,
    precision: Precision | None = None,
) -> Loaded:
    """A folder is opened without touching the database."""
    return find_model(name, device, storage, keep_whitespace, precision)[0]


def find_model(
    name: str,
    device: str,
    storage: str | None,
    keep_whitespace: bool,
    precision: Precision | None = None,
) -> tuple[Loaded, Opener]:
    """The model, and how to open the same one again."""
    check_precision(precision)
    set_up_for_scoring()
    loaded, opener = _find(name, choose_device(device), storage)
    adjust = partial(_adjusted, name, keep_whitespace, precision)
    return adjust(loaded), lambda device: adjust(opener(device))


def _adjusted(name: str, whitespace: bool, precision: Precision | None, loaded: Loaded) -> Loaded:
    if precision:
        set_precision(loaded.model, precision)
    return (
        replace(loaded, lexicon=loaded.lexicon.keeping_whitespace(name)) if whitespace else loaded
    )


def _find(name: str, device: str, storage: str | None) -> tuple[Loaded, Opener]:
    found = resolve_model(name, partial(_find_study, storage))
    if isinstance(found, Study):
        return _open_study(name, storage, device)
    if found and is_export(found):
        return load_export(found, device), partial(load_export, found)
    if not found and name in SCRATCH:
        raise InputError(f"{name} has no weights until it is trained: use `cas train`.")

    def check(config: dict[str, Any]) -> None:
        traits = traits_of(name, config, config["vocab_size"])
        check_room(replace(traits, weight_bytes=4), memory_bytes(device))

    try:
        base = pin_published(name, locate(str(found or name), check), check)
    except InputError as error:
        if found:
            raise
        raise InputError(f"{name!r} is neither a study nor an exported model. {error}") from None
    opener = partial(load_untuned, base, *usual_window(base_traits(base)))
    return opener(device), opener


def _find_study(storage: str | None, name: str) -> Study | None:
    from cas.store.studies import open_studies  # SQLAlchemy is slow to import.

    with open_studies(storage) as studies:
        return studies.find(name)


def _open_study(name: str, storage: str | None, device: str) -> tuple[Loaded, Opener]:
    from cas.exporting.study import load_best, load_study
    from cas.store.studies import open_studies

    with open_studies(storage) as studies:
        return load_study(studies, name, device), partial(load_best, studies.get(name))
