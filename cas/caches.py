"""What CAS keeps only to save time. Past a limit, what was used longest ago is removed."""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout
from pydantic import ByteSize, TypeAdapter, ValidationError

from cas.errors import InputError
from cas.files import PARTIAL, atomic_folder, cache_folder

KINDS = {
    "downloads": "named corpora",
    "given": "text that Python held in memory",
    "text": "corpora, read and split",
    "tokens": "corpora, tokenised",
    "bases": "bases, ready to load",
    "compiled": "GPU kernels",
    "scores": "of an interrupted cas filter",
}
MANIFEST = "manifest.json"
_USUAL_LIMIT = "20GB"


class Entry(NamedTuple):
    path: Path
    size_bytes: int
    """What removing it would free. A file that is linked elsewhere too does not count."""
    used_at: float
    in_use: bool


def limit_bytes() -> int:
    text = os.environ.get("CAS_CACHE_LIMIT") or _USUAL_LIMIT
    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        raise InputError(f"Cannot read CAS_CACHE_LIMIT={text!r}: give a size, as 20GB.") from None


def entry(kind: str, key: str) -> Path:
    """An entry's path. It is not evicted for as long as this process lives."""
    return reserve(kind, [key])[0]


def reserve(kind: str, keys: Sequence[str]) -> list[Path]:
    """As `entry`, for many. Making room walks the whole cache, so it is done once for all."""
    folder = cache_folder(kind)
    places = [folder / key for key in keys]
    with _gate():
        with _own_list().open("a") as listed:
            listed.writelines(f"{kind}/{key}\n" for key in keys)
        for path in places:
            with suppress(OSError):
                os.utime(path)
    if not all(path.exists() for path in places):
        trim(limit_bytes())
    return places


def write_manifest(folder: Path, **values: object) -> None:
    """Once all other files are written, since it holds their sizes."""
    sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
    (folder / MANIFEST).write_text(json.dumps(values | {"sizes": sizes}))


def read_manifest(folder: Path) -> dict[str, Any]:
    """Empty if a file is missing or truncated."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        sizes = {name: (folder / name).stat().st_size for name in manifest["sizes"]}
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    return manifest if sizes == manifest["sizes"] else {}


def cached_folder(
    kind: str,
    key: str,
    write: Callable[[Path], None],
    is_whole: Callable[[Path], object] = read_manifest,
) -> Path:
    """The cache's folder that `write` fills, unless it is there whole."""
    folder = entry(kind, key)
    with FileLock(f"{folder}.lock"):
        if not is_whole(folder):
            for left_by_killed_writer in folder.parent.glob(f".{key}.*{PARTIAL}"):
                shutil.rmtree(left_by_killed_writer, ignore_errors=True)
            with atomic_folder(folder) as scratch:
                write(scratch)
    return folder


def entries() -> list[Entry]:
    """From the one that was used longest ago."""
    with _gate():
        return _entries()


def trim(most_bytes: int, kinds: tuple[str, ...] = tuple(KINDS)) -> list[Entry]:
    """Remove entries that are not in use until at most so much is left. Returns those removed."""
    with _gate():
        every, removed = [e for e in _entries() if e.path.parent.name in kinds], []
        size = sum(each.size_bytes for each in every)
        for each in every:
            if not each.in_use and (size > most_bytes or not most_bytes):
                _delete(each.path)
                size -= each.size_bytes
                removed.append(each)
    return removed


def paths(*kinds: str) -> list[Path]:
    """The entries of these kinds, including those that are being written."""
    return [p for kind in kinds for p in cache_folder(kind).iterdir() if p.suffix != ".lock"]


def remove(unwanted: Sequence[Path], despite_own_use: bool = False) -> list[Path]:
    """Returns those that stay, because a living process has used them."""
    with _gate():
        used = set(_in_use(_own_list() if despite_own_use else None))
        for path in unwanted:
            if _name(path) not in used:
                _delete(path)
    return [path for path in unwanted if _name(path) in used]


def _delete(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    for file in (path, Path(f"{path}.lock")):
        with suppress(OSError):
            file.unlink()


def _name(path: Path) -> str:
    """Its name in the lists of entries in use. A scratch folder has that of its future entry."""
    key = path.name[1:].rsplit(".", 2)[0] if path.suffix == PARTIAL else path.name
    return f"{path.parent.name}/{key}"


def _gate() -> FileLock:
    return FileLock(cache_folder("") / "gate.lock", poll_interval=0.005)


def _own_list() -> Path:
    return Path(_own_lock(cache_folder("users"), os.getpid()).lock_file).with_suffix(".list")


@cache
def _own_lock(users: Path, _process: int) -> FileLock:
    """The system frees it when this process ends, which shows that its list no longer counts."""
    lock = FileLock(users / f"{uuid.uuid4().hex}.lock", thread_local=False)
    lock.acquire()
    return lock


def _in_use(ignored_list: Path | None = None) -> Iterator[str]:
    for listed in cache_folder("users").glob("*.list"):
        try:
            with FileLock(listed.with_suffix(".lock"), blocking=False):
                listed.unlink()
            listed.with_suffix(".lock").unlink(missing_ok=True)
        except Timeout:
            if listed != ignored_list:
                yield from listed.read_text().splitlines()


def _entries() -> list[Entry]:
    used, found = set(_in_use()), []
    for path in paths(*KINDS):
        with suppress(FileNotFoundError):  # A writer has just renamed it.
            files = (each.stat() for each in (path, *path.rglob("*")) if each.is_file())
            size = sum(each.st_size for each in files if each.st_nlink == 1)
            found.append(Entry(path, size, path.stat().st_mtime, _name(path) in used))
    return sorted(found, key=lambda each: each.used_at)
