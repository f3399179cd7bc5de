"""After a study is deleted: removing the copies of its text and its models that lie elsewhere."""

import json
import logging
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from cas import caches
from cas.files import home
from cas.records.studies import Study
from cas.store.folder import folder_of

_log = logging.getLogger("cas")


def clean_up_after(deleted: Study, remaining: Sequence[Study]) -> None:
    """Keep only what a remaining study uses, or the Hub publishes.

    Asking what is still needed, and not what the study made, also finds what a plan, an export or
    an evaluation made of the same text.
    """
    texts = {study.settings.fingerprint for study in remaining}
    bases = [
        _json(f) for study in remaining for f in folder_of(study).path.glob("base-*/base.json")
    ]
    named, own_named = data_folder_names(remaining), data_folder_names([deleted])
    unneeded, own = list[Path](), list[Path]()
    for entry in caches.paths("text", "tokens"):
        # That of a teacher's text, or of a sample, opens with its corpus's.
        text = _json(entry / "manifest.json").get("fingerprint", "-").partition(" ")[0]
        if text not in texts:
            (own if text == deleted.settings.fingerprint else unneeded).append(entry)
    for entry in caches.paths("bases"):
        if (base := _json(entry / "base.json")).get("earlier"):
            own.append(entry)
        elif not base.get("revision") and base not in bases:
            (unneeded if base.get("pretrained") else own).append(entry)
    unneeded += [entry for entry in caches.paths("given") if entry.name not in named]
    caches.remove(unneeded)
    # A server has used, and would keep for ever, the entries of every dry run that it made.
    if caches.remove(own, despite_own_use=True):
        _log.warning(
            "Another process is using cached text or weights that may be this study's. "
            "Once it has ended, `cas cache --clear` removes them."
        )
    for upload in (home() / "uploads").glob("*") if deleted.plan else ():
        if upload.name in own_named - named:
            shutil.rmtree(upload, ignore_errors=True)


def data_folder_names(studies: Iterable[Study]) -> set[str]:
    """Of the folders that hold their files. An upload, or `cas.texts`, has a folder to itself."""
    paths: list[str] = []
    for study in studies:
        specs = study.settings.data, study.settings.old_data, study.start and study.start.data
        paths += (path for spec in specs if spec for path in spec.paths)
        paths += filter(None, [study.settings.tune_on])
    return {Path(path).parent.name for path in paths}


def _json(file: Path) -> dict[str, Any]:
    """Empty for an entry that is damaged or half written."""
    with suppress(OSError, ValueError):
        return dict(json.loads(file.read_bytes()))
    return {}
