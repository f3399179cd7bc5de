"""Files that users send, which requests then name as `upload:ID/NAME`."""

import os
import re
import shutil
import time
import uuid
from collections.abc import AsyncIterator, Iterable
from pathlib import Path

from cas.errors import ConflictError, InputError
from cas.files import atomic_folder, home, short_hash
from cas.records.studies import Study
from cas.store.cleanup import data_folder_names

SCHEME = "upload:"
_NAMED = re.compile(rf"{SCHEME}([0-9a-f]{{16}}/\w[\w.-]*)")
_UNUSED_SECONDS = 86400
_SPARE_BYTES = 1 << 30


def folder() -> Path:
    return home() / "uploads"


def listed() -> dict[str, float]:
    """Newest first, with the time at which each came."""
    files = sorted(folder().glob("[!.]*/*"), key=lambda file: -file.stat().st_mtime)
    return {SCHEME + file.relative_to(folder()).as_posix(): file.stat().st_mtime for file in files}


def path_of(given: str) -> Path:
    if not ((match := _NAMED.fullmatch(given)) and (path := folder() / match[1]).is_file()):
        raise InputError("That upload is not on the server, or no longer. Upload the file again.")
    return path


async def receive(name: str, chunks: AsyncIterator[bytes]) -> str:
    """The name is kept only for its suffixes and to be recognised, so most of it may be lost."""
    plain = re.sub(r"[^\w.-]+", "_", re.split(r"[/\\]", name)[-1])[-50:].lstrip(".-") or "text"
    with atomic_folder(place := folder() / uuid.uuid4().hex[:16]) as scratch:
        if shutil.disk_usage(scratch).free < _SPARE_BYTES:
            raise InputError("The server's disk is nearly full, so it takes no uploads.")
        with (scratch / plain).open("wb") as file:
            async for chunk in chunks:
                file.write(chunk)
            if not file.tell():
                raise InputError("The file is empty. Choose another.")
    return f"{SCHEME}{place.name}/{plain}"


def keep(name: str, content: bytes) -> str:
    """As if it had just been uploaded. The same content is always the same upload."""
    place = folder() / short_hash(name, content)[:16]
    place.mkdir(parents=True, exist_ok=True)
    (place / name).write_bytes(content)
    os.utime(place)
    return f"{SCHEME}{place.name}/{name}"


def remove(given: str, studies: Iterable[Study]) -> None:
    place = path_of(given).parent
    for study in studies:
        if place.name in data_folder_names([study]):
            raise ConflictError(f"The study {study.name!r} needs this upload. Remove it first.")
    shutil.rmtree(place)


def remove_unused(studies: Iterable[Study]) -> None:
    """A day after they came. A study needs its text to be resumed, or to be exported quantised."""
    used = data_folder_names(studies)
    for place in folder().glob("*"):
        if place.name not in used and place.stat().st_mtime < time.time() - _UNUSED_SECONDS:
            shutil.rmtree(place, ignore_errors=True)
