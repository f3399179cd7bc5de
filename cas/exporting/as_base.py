"""A model that CAS has made, pinned as a base to go on from."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from cas.caches import cached_folder
from cas.exporting.names import resolve_base
from cas.files import short_hash, stamp
from cas.pretrained.base import FORMAT, Base, is_whole, write_manifest
from cas.pretrained.hub import is_export
from cas.records.studies import Study
from cas.store.studies import Studies

if TYPE_CHECKING:
    from cas.model.model import Loaded


Database = Callable[[], AbstractContextManager[Studies]]


def find_model(name: str, database: Database) -> Path | Study | None:
    """The export or the study that a base's name stands for, if it is either."""

    def find_study(name: str) -> Study | None:
        with database() as studies:
            return studies.find(name)

    found = resolve_base(name, find_study)
    if isinstance(found, Path):
        return found if is_export(found) else None
    return found if found and found.plan else None


def pin_model(name: str, database: Database) -> Base | None:
    """None if `name` is no export or study."""
    if (found := find_model(name, database)) is None:
        return None
    from cas.exporting.folder import load_export
    from cas.exporting.study import load_study

    if isinstance(found, Path):
        return _pin(name, (found, stamp(*sorted(found.iterdir()))), lambda: load_export(found))
    with database() as studies:
        return _pin(
            name, (found.key, found.best), lambda: load_study(studies, name, "cpu", "float32")
        )


def _pin(name: str, version: object, load: Callable[[], "Loaded"]) -> Base:
    def write(folder: Path) -> None:
        from cas.exporting.folder import save_export
        from cas.model.precision import set_precision

        set_precision((loaded := load()).model, "float32")
        save_export(folder, replace(loaded, seen=None))
        spec = loaded.model.spec
        write_manifest(
            folder,
            revision=None,
            pretrained=True,
            config=spec.config,
            vocabulary_size=spec.vocabulary_size,
            conventions=spec.conventions,
            earlier=replace(
                spec.architecture, keep_blocks=(), feed_forward=1, vocabulary="whole", target="cas"
            ),
        )

    return Base(name, cached_folder("bases", short_hash(FORMAT, version), write, is_whole))
