"""Whether an output may be written, and writing it whole. docs/commands.md has the rules.

Call a `check_` function before the work, so that a refusal wastes none of it. Then write through
`output_file` or `output_folder`.
"""

import errno
import os
import shutil
import tempfile
import uuid
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cas.errors import InputError
from cas.files import PARTIAL, home, short_hash, stamp

_WEIGHT_SUFFIXES = (".safetensors", ".onnx", ".gguf", ".pt", ".pth", ".ckpt")
_MODEL_MARKERS = (
    "model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors", "model.onnx",
    "pytorch_model.bin", "pytorch_model.bin.index.json", "base.json",
)  # fmt: skip
_CONFIG = "config.json"
_IGNORED = ("lost+found", ".DS_Store", "Thumbs.db", "desktop.ini")
"""What a new volume or a file manager leaves in a folder that its user thinks of as empty."""


class Output(NamedTuple):
    path: Path
    named_after: str | None = None
    """The input whose name it takes, if the user named only the folder that it goes in."""


def check_files(outputs: Sequence[Output], inputs: Iterable[Path] = ()) -> None:
    """Refuse unless all of them can be written and nothing is lost. An input may be a folder."""
    sources = [each for each in inputs if each.exists()]
    source_ids = {(status.st_dev, status.st_ino) for status in map(Path.stat, sources)}
    source_folders = {each.resolve() for each in sources if each.is_dir()}
    receipts = cache(_receipts)
    for output in outputs:
        path, real = output.path, _allowed_place(output.path)
        _check_place(output, real)
        if not real.exists():
            continue
        status = real.stat()
        if (status.st_dev, status.st_ino) in source_ids:
            raise InputError(f"{path} is also an input, which would be lost. Name another output.")
        if not status.st_size or _receipt(output) in receipts(real.parent):
            continue
        if _holds_model(path.parent) or _holds_model(real.parent):
            raise InputError(f"{path} is one of a model's files. Name another output.")
        if source_folders.intersection(real.parents):
            raise InputError(f"{path} is in a folder that is read as input. Name another output.")
        if output.named_after:
            raise InputError(
                f"{path} would be replaced, and is not an earlier output for {output.named_after}. "
                "Name another folder, or remove that file."
            )
    places = [each.path.resolve() for each in outputs]
    taken = {folder for place in places for folder in place.parents}
    for place in places:
        if place in taken:
            raise InputError(f"Two of the outputs would be written to {place}. Rename one.")
        taken.add(place)


def check_folder(out: Path, replacing: Collection[Path] = ()) -> None:
    """A model goes in a new or empty folder, or in the place of `replacing`, its earlier files."""
    real = _allowed_place(out)
    if real.exists() and not real.is_dir():
        raise InputError(f"{out} is a file. Name a new or empty folder.")
    held = (each for each in real.glob("*") if each.name not in _IGNORED and each.suffix != PARTIAL)
    if not replacing and any(held):
        kind = "a model" if _holds_model(real) else "something"
        raise InputError(f"{out} holds {kind} already. Name a new or empty folder.")
    if not _can_create(real):
        raise InputError(f"Cannot write in {out}. Name another place.")


@contextmanager
def output_file(output: Output) -> Iterator[Path]:
    """Yield a scratch file that takes the output's place, and its mode, if the block succeeds."""
    path = output.path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    # A file that is mounted into a container may lie in a folder that cannot be written.
    place = path.parent if os.access(path.parent, os.W_OK) else Path(tempfile.gettempdir())
    with _scratch_folder(place, path) as folder:
        (scratch := folder / path.name).touch()
        yield scratch
        _flush([scratch])
        _move(scratch, path)
    with suppress(OSError):  # Without its receipt, the file is only better protected.
        (receipts := _receipts_file(path.parent)).parent.mkdir(parents=True, exist_ok=True)
        with receipts.open("a") as file:
            file.write(f"{_receipt(output)}\n")


@contextmanager
def output_folder(out: Path, replacing: Collection[Path] = ()) -> Iterator[Path]:
    """Yield a scratch folder whose files are put in `out` if the block succeeds.

    A new folder appears whole. One that exists is filled, and so keeps its mode and its mount. Its
    config.json comes last, so that it cannot be opened as a model before it is one.
    """
    check_folder(out, replacing)
    real = out.resolve()
    real.parent.mkdir(parents=True, exist_ok=True)
    with _scratch_folder(real if real.exists() else real.parent, real) as scratch:
        yield scratch
        _flush(scratch.iterdir())
        check_folder(out, replacing)
        if real.exists():
            _fill(real, scratch, {each.name for each in replacing})
        else:
            scratch.rename(real)


def _fill(folder: Path, scratch: Path, replaced: set[str]) -> None:
    names = {file.name for file in scratch.iterdir()}
    if clashes := [name for name in names - replaced if (folder / name).exists()]:
        raise InputError(f"{folder / min(clashes)} has been added or changed. Move it elsewhere.")
    if _CONFIG in replaced:
        _keep_mode(folder / _CONFIG, scratch / _CONFIG)
    for name in replaced - (names - {_CONFIG}):
        (folder / name).unlink(missing_ok=True)
    for name in sorted(names, key=_CONFIG.__eq__):
        _move(scratch / name, folder / name)


def _flush(files: Iterable[Path]) -> None:
    """Before anything is replaced, since a full disk may show only now."""
    for file in files:
        with file.open("rb+") as written:
            os.fsync(written.fileno())


def _move(scratch: Path, path: Path) -> None:
    _keep_mode(path, scratch)
    try:
        scratch.replace(path)
    except OSError as error:
        if error.errno not in (errno.EBUSY, errno.EXDEV, errno.EACCES, errno.EPERM):
            raise
        shutil.copyfile(scratch, path)  # A mounted or shared file can only be overwritten.


def _keep_mode(old: Path, new: Path) -> None:
    """With its access list, and its owner and group as far as this user may give them."""
    with suppress(FileNotFoundError, PermissionError):
        status = old.stat()
        shutil.copystat(old, new)
        os.utime(new)
        os.chown(new, -1, status.st_gid)
        os.chown(new, status.st_uid, -1)


@contextmanager
def _scratch_folder(place: Path, output: Path) -> Iterator[Path]:
    """Hidden, and closed to other users. What a killed run left for this output goes first."""
    folder = place / f".cas-{short_hash(os.path.relpath(output, place))}{PARTIAL}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(mode=0o700)
    # A second writer of this output makes the first one fail, and never mixes their files.
    (own := folder / uuid.uuid4().hex).mkdir()
    try:
        yield own
    finally:
        shutil.rmtree(own, ignore_errors=True)
        with suppress(OSError):
            folder.rmdir()


def _check_place(output: Output, real: Path) -> None:
    path = output.path
    if {path.suffix.lower(), real.suffix.lower()}.intersection(_WEIGHT_SUFFIXES):
        raise InputError(f"{path} is a name for a model's weights. Name another output.")
    if real.exists():
        if not real.is_file() or not os.access(real, os.W_OK):
            cause = "is read-only" if real.is_file() else "is not a file"
            raise InputError(f"Cannot write {path}: it {cause}. Name another output.")
    elif not (_can_create(real) and (output.named_after or real.parent.exists())):
        raise InputError(f"Cannot write {path}. Name a place in a folder that you can write in.")
    if _is_database(real.with_name(real.name.removesuffix("-wal").removesuffix("-shm"))):
        raise InputError(f"{path} belongs to a database. Name another output.")


def _allowed_place(path: Path) -> Path:
    """Resolved. Of CAS's own files, only cache/exports is open: the service stages there."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"Cannot write {path}: {cause}. Name another place.") from None
    real = path.resolve()
    ours = (home() / name for name in ("studies", "uploads", "outputs", "cache", "cas.db"))
    is_ours = any(real.is_relative_to(each.resolve()) for each in ours)
    if is_ours and not real.is_relative_to((home() / "cache" / "exports").resolve()):
        raise InputError(f"{path} is among CAS's own files, in {home()}. Name another place.")
    return real


def _can_create(path: Path) -> bool:
    """Whether the nearest part of it that exists is a folder that can be written in."""
    nearest = next(each for each in (path, *path.parents) if each.exists())
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def _holds_model(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _MODEL_MARKERS)


def _is_database(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(16) == b"SQLite format 3\0"
    return False


def _receipt(output: Output) -> str:
    """Shows that CAS wrote this file, for this input, and that nobody has changed it since."""
    return short_hash(stamp(output.path.resolve()), output.named_after)


def _receipts_file(folder: Path) -> Path:
    """Not in the folder itself, which should hold nothing but what the user asked for."""
    return home() / "outputs" / short_hash(folder)


def _receipts(folder: Path) -> set[str]:
    with suppress(OSError):
        return set(_receipts_file(folder).read_text().split())
    return set()
