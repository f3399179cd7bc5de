"""Where CAS keeps its files, writing them whole or not at all, and noticing damage."""

import hashlib
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs
from safetensors import SafetensorError, safe_open

from cas.errors import DamagedFileError

PARTIAL = ".partial"
UNSEALED = "00000000"
_MAX_HEADER_BYTES = 100_000_000  # The safetensors format's own limit.
_SEAL = re.compile(rb'"cas_crc32":"(.{8})"')


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path`, flushed to disk, if the block succeeds."""
    scratch = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder that takes the place of `path` if the block succeeds."""
    scratch = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        shutil.rmtree(path, ignore_errors=True)
        scratch.rename(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def link_or_copy(source: Path, target: Path) -> None:
    """Share a file that is never changed in place; across file systems, copy it."""
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        shutil.copyfile(source, target)


def visible_files(folder: Path) -> Iterator[Path]:
    """Folder by folder, in order of name. No link to a folder is followed."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def short_hash(*parts: object) -> str:
    """A stable name for whatever `parts` describe."""
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:20]


def home() -> Path:
    """`CAS_HOME`, or the platform's user data folder."""
    if chosen := os.environ.get("CAS_HOME"):
        return Path(chosen).expanduser().resolve()
    return platformdirs.user_data_path("cas")


def cache_folder(kind: str) -> Path:
    """A folder for things that can be made again, and so may be deleted between runs."""
    folder = home() / "cache" / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def stamp(*files: Path) -> str:
    """Changes whenever one of the files is written, replaced or removed."""
    found = []
    for file in files:
        with suppress(FileNotFoundError):
            status = file.stat()
            found.append((file.name, status.st_ino, status.st_size, status.st_mtime_ns))
    return short_hash(found)


def checksum(path: Path) -> str:
    """CRC-32: it is to notice damage, at the speed of a disk."""
    with path.open("rb") as file:
        return _crc(file)


def check_sums(folder: Path, checksums: Mapping[str, str]) -> None:
    for name, expected in checksums.items():
        path = folder / Path(name).name
        if not path.is_file() or checksum(path) != expected:
            raise DamagedFileError(f"{path} is missing or damaged. Restore it from a copy.")


def seal(path: Path) -> None:
    """Put a safetensors file's checksum in its header, in the place of `UNSEALED`."""
    whole = checksum(path)
    with path.open("rb+") as file:
        found = _SEAL.search(_header(file))
        assert found and found[1] == UNSEALED.encode()
        file.seek(found.start(1))
        file.write(whole.encode())


def read_seal(path: Path) -> str | None:
    """The checksum that a sealed file claims, without reading it through. `read_note` checks it."""
    with path.open("rb") as file:
        found = path.suffix == ".safetensors" and _SEAL.search(_header(file))
    return found[1].decode(errors="replace") if found else None


def read_note(path: Path) -> tuple[Any, bool]:
    """The JSON that CAS put in a safetensors file's header, and whether the file is sealed.

    A sealed file is read through and checked. Any other is only known not to be cut short.
    """
    try:
        with safe_open(path, "numpy") as opened:
            note = json.loads((opened.metadata() or {}).get("cas", "null"))
        with path.open("rb") as file:
            if found := _SEAL.search(header := _header(file)):
                blank = header[: found.start(1)] + UNSEALED.encode() + header[found.end(1) :]
                if _crc(file, blank).encode() != found[1]:
                    raise ValueError("its checksum is wrong")
    except FileNotFoundError:
        raise DamagedFileError(f"{path} is missing. Restore it from a copy.") from None
    except (SafetensorError, ValueError) as error:
        raise DamagedFileError(f"{path} is damaged ({error}). Restore it from a copy.") from None
    return note, found is not None


def _header(file: BinaryIO) -> bytes:
    length = file.read(8)
    return length + file.read(min(int.from_bytes(length, "little"), _MAX_HEADER_BYTES))


def _crc(file: BinaryIO, already_read: bytes = b"") -> str:
    crc = zlib.crc32(already_read)
    while block := file.read(1 << 20):
        crc = zlib.crc32(block, crc)
    return f"{crc:08x}"
