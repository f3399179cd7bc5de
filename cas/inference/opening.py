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
from cas.exporting.study import load_best, load_study
from cas.machine import set_up_for_scoring
from cas.model.devices import choose_device, memory_bytes
from cas.model.model import Loaded
from cas.model.precision import set_precision
from cas.pretrained.hub import SCRATCH, is_export, locate
from cas.pretrained.pinning import pin_published
from cas.pretrained.weights import base_traits, load_untuned, traits_of
from cas.records.studies import Study
from cas.store.studies import open_studies
from cas_spaces.coordinates.precision import Precision

Opener = Callable[[str], Loaded]
"""Takes a device. It needs only files, so it can be sent to another of a cluster's machines."""


def open_model(
    name: str,
    device: str = "auto",
    storage: str | None = None,
    keep_whitespace: bool = False,
    precision: Precision | None = None,
) -> Loaded:
    return adjusted(find_model(name, device, storage)[0], keep_whitespace, precision)


def adjusted(loaded: Loaded, keep_whitespace: bool, precision: Precision | None = None) -> Loaded:
    if precision:
        set_precision(loaded.model, precision)
    if keep_whitespace:
        base = loaded.model.spec.architecture.base
        return replace(loaded, lexicon=loaded.lexicon.keeping_whitespace(base))
    return loaded


def find_model(name: str, device: str, storage: str | None) -> tuple[Loaded, Opener]:
    """The model, and how to open it again. A folder is opened without touching the database."""
    set_up_for_scoring()
    device = choose_device(device)

    def find_study(name: str) -> Study | None:
        with open_studies(storage) as studies:
            return studies.find(name)

    def check(config: dict[str, Any]) -> None:
        traits = traits_of(name, config, config["vocab_size"])
        check_room(replace(traits, weight_bytes=4), memory_bytes(device))

    found = resolve_model(name, find_study)
    if isinstance(found, Study):
        with open_studies(storage) as studies:
            return load_study(studies, name, device), partial(load_best, studies.get(name))
    if found and is_export(found):
        return load_export(found, device), partial(load_export, found)
    if not found and name in SCRATCH:
        raise InputError(f"{name} has no weights until it is trained: use `cas train`.")
    try:
        base = pin_published(name, locate(str(found or name), check), check)
    except InputError as error:
        if found:
            raise
        raise InputError(f"{name!r} is neither a study nor an exported model. {error}") from None
    opener = partial(load_untuned, base, *usual_window(base_traits(base)))
    return opener(device), opener
