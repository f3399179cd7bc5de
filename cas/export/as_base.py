"""A model that CAS has made, pinned as a base to go on from."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from cas.caches import cached_folder
from cas.files import short_hash, stamp
from cas.pretrained.base import FORMAT, Base, is_whole, write_manifest
from cas.pretrained.hub import ALIASES, SCRATCH, is_export
from cas.store.studies import Studies

if TYPE_CHECKING:
    from cas.model.model import Loaded


Database = Callable[[], AbstractContextManager[Studies]]


def pin_model(name: str, database: Database) -> Base | None:
    """None if `name` is no export or study. An alias, a folder or a Hub id comes before a study."""
    folder = Path(name).expanduser()
    if name in ALIASES or name in SCRATCH:
        return None
    if is_export(folder):
        from cas.export.folder import load_export

        return _pin(name, (folder, stamp(*sorted(folder.iterdir()))), lambda: load_export(folder))
    if folder.is_dir() or name.count("/") == 1:
        return None
    with database() as studies:
        if not ((study := studies.find(name)) and study.plan):
            return None
        from cas.export.study import load_study

        return _pin(
            name, (study.key, study.best), lambda: load_study(studies, name, "cpu", "float32")
        )


def _pin(name: str, version: object, load: Callable[[], "Loaded"]) -> Base:
    def write(folder: Path) -> None:
        from cas.export.folder import save_export
        from cas.model.precision import set_precision

        set_precision((loaded := load()).model, "float32")
        save_export(folder, loaded)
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
