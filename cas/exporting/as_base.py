"""A model that CAS has made, pinned as a base to go on from."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from cas.caches import cached_folder
from cas.exporting.folder import load_export, save_export
from cas.exporting.names import resolve_base
from cas.exporting.study import load_study
from cas.files import short_hash, stamp
from cas.model.precision import set_precision
from cas.pretrained.base import FORMAT, Base, is_whole, write_manifest
from cas.pretrained.hub import is_export
from cas.records.studies import Study
from cas.store.studies import Studies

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

    def write(folder: Path) -> None:
        if isinstance(found, Path):
            set_precision((loaded := load_export(found)).model, "float32")
        else:
            with database() as studies:
                loaded = load_study(studies, name, "cpu", "float32")
        save_export(folder, replace(loaded, seen=None))
        spec = loaded.model.spec
        whole = replace(spec.architecture, keep_blocks=(), feed_forward=1, widths=())
        earlier = replace(whole, vocabulary="whole", target="cas")
        facts = spec.config, spec.vocabulary_size, spec.conventions
        write_manifest(folder, *facts, revision=None, pretrained=True, earlier=earlier)

    if isinstance(found, Path):
        version: object = found, stamp(*sorted(found.iterdir()))
    else:
        version = found.key, found.best
    return Base(name, cached_folder("bases", short_hash(FORMAT, version), write, is_whole))
