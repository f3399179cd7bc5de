"""From what `--data` says to a corpus."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from cas.corpus.text import Corpus, Segment, Split, Unit
from cas.errors import InputError
from cas.files import short_hash

NAMED = {"ptb": "ptb.{}.txt", "wikitext-2": "wiki.{}.tokens", "wikitext-103": "wiki.{}.tokens"}
SPLITS: tuple[Split, ...] = ("train", "valid", "test")


@dataclass(frozen=True, slots=True, kw_only=True)
class DataSpec:
    """A named corpus, or the user's files."""

    paths: tuple[str, ...] = ("ptb",)
    field: str | None = None
    unit: Unit | None = None

    def absolute(self) -> "DataSpec":
        paths = tuple(p if p in NAMED else str(Path(p).absolute()) for p in self.paths)
        return replace(self, paths=paths)

    def files(self) -> list[Path]:
        return [Path(path).resolve() for path in self.paths if path not in NAMED]

    def has_own_splits(self) -> bool:
        return self.paths[0] in NAMED


def fetch(spec: DataSpec, progress: Callable[[str, int, int], None] | None = None) -> None:
    """Make sure that the files of `spec` are on this machine."""
    _files(spec)


def open_corpus(spec: DataSpec) -> Corpus:
    """The text of `spec` in train, valid and test."""
    files = _files(spec)
    if spec.has_own_splits():
        return _corpus(spec, {s: partial(_read, [f]) for s, f in zip(SPLITS, files, strict=True)})
    return _corpus(spec, {split: partial(_blocks, files, split) for split in SPLITS})


def open_whole(spec: DataSpec) -> Corpus:
    """All the text of `spec`, in order, as the split "test"."""
    return _corpus(spec, {"test": partial(_read, _files(spec))})


def _corpus(spec: DataSpec, splits: dict[Split, Callable[[], Iterator[Segment]]]) -> Corpus:
    return Corpus(
        name=Path(spec.paths[0]).name,
        layout="stream",
        unit=spec.unit or "word",
        fingerprint=short_hash(list(splits), [file.read_bytes() for file in _files(spec)]),
        splits=splits,
    )


def _files(spec: DataSpec) -> list[Path]:
    name = spec.paths[0]
    folder = Path(os.environ.get("CAS_DATA_DIR", ".")) / name
    files = spec.files() or [folder / NAMED[name].format(split) for split in SPLITS]
    if missing := [file for file in files if not file.is_file()]:
        raise InputError(f"There is no file {missing[0]}. Check --data and CAS_DATA_DIR.")
    return files


def _read(files: list[Path]) -> Iterator[Segment]:
    for file in files:
        with file.open(encoding="utf-8-sig") as lines:
            yield from (Segment(line.rstrip("\n")) for line in lines)


def _blocks(files: list[Path], split: Split) -> Iterator[Segment]:
    for number, segment in enumerate(_read(files)):
        if {1: "valid", 2: "test"}.get(number // 10 % 20, "train") == split:
            yield segment
