"""A study's files: its pinned bases and the checkpoints that it still needs."""

import json
import math
import shlex
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Literal

from cas.data.seen import SEEN_FILE
from cas.data.sources import DataSpec
from cas.data.text import Corpus, Segment
from cas.errors import DamagedFileError
from cas.files import (
    PARTIAL,
    atomic_folder,
    checksum,
    home,
    link_or_copy,
    read_note,
    read_seal,
    stamp,
)
from cas.records.studies import Best, Study
from cas.records.trials import Progress, Trial
from cas.upgrades import read_progress

_STAMPED_NAMES = (
    "README.md", "blend.safetensors", "config.json", "generation_config.json", "model.onnx",
    "model.onnx.data", "model.safetensors", "tokenizer.json", "tokenizer_config.json",
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class StudyFolder:
    path: Path

    def base(self, index: int) -> Path:
        return self.path / f"base-{index}"

    def checkpoint(self, trial: int) -> Path:
        return self.path / f"trial-{trial}.safetensors"

    def snapshot(self, trial: int) -> Path:
        return self.path / f"snapshot-{trial}.safetensors"

    @property
    def teacher_weights(self) -> tuple[Path, Path]:
        """Its checkpoint and its snapshot, until it has written."""
        return self.path / "teacher.safetensors", self.path / "teacher-snapshot.safetensors"

    def teacher_shard(self, index: int) -> Path:
        return self.path / "teacher" / f"text-{index}.jsonl"

    def teacher_lines(self) -> Iterator[str]:
        """The lines or documents that the study's teacher wrote. None overlaps held-out text.

        They may repeat a phrase of one training document any number of times.
        """
        for shard in self._teacher_shards():
            try:
                yield from [json.loads(row)["text"] for row in shard.read_bytes().splitlines()]
            except (ValueError, KeyError, TypeError):
                raise DamagedFileError(f"{shard} is damaged. Restore it, or delete it.") from None

    def teacher_text(self, real: Corpus) -> Corpus:
        """As a training split. Its fingerprint opens with that of the `real` text."""
        if not (shards := self._teacher_shards()):
            raise DamagedFileError(f"The text in {self.path / 'teacher'} is gone. Restore it.")
        name = f"{real.fingerprint} {stamp(*shards)}"
        return replace(
            real, fingerprint=name, splits={"train": lambda: map(Segment, self.teacher_lines())}
        )

    def _teacher_shards(self) -> list[Path]:
        return sorted(self.path.glob("teacher/text-*.jsonl"), key=_number)

    def keep_given(self, paths: Iterable[str]) -> None:
        """What was given in memory has no other file than the cache's, which may go."""
        for path in paths:
            if (copy := self.copy_of(path)) and not copy.exists() and Path(path).exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                link_or_copy(Path(path), copy)

    def located(self, data: DataSpec) -> DataSpec:
        """With the study's own copy of each file, where it has one."""
        copies = {path: self.copy_of(path) for path in data.paths}
        kept = {path: str(copy) for path, copy in copies.items() if copy and copy.exists()}
        return replace(data, paths=tuple(kept.get(path, path) for path in data.paths))

    def copy_of(self, path: str) -> Path | None:
        if not (file := Path(path)).match("cache/given/*/*"):
            return None
        old = self.path / file.name  # Studies of formats 1 to 5 kept one file at most.
        return old if old.exists() else self.path.joinpath(*file.parts[-3:])

    @property
    def seen_bytes(self) -> int:
        """Of the record of its training text, which a study of formats 1 to 4 lacks."""
        file = self.path / SEEN_FILE
        return file.stat().st_size if file.exists() else 0

    def adopt_base(self, index: int, pinned: Path) -> Path:
        with atomic_folder(self.base(index)) as scratch:
            for file in pinned.iterdir():
                link_or_copy(file, scratch / file.name)
        return self.base(index)

    def drop_bases(self) -> None:
        for folder in self.path.glob("base-*"):
            shutil.rmtree(folder)

    def checkpoints(self) -> frozenset[int]:
        """The trials whose weights are whole. A search goes on without any that are damaged."""
        return frozenset(filter(self.saved, map(_number, self.path.glob("trial-*.safetensors"))))

    def saved(self, trial: int) -> Progress | None:
        """How far the trial was when it wrote its checkpoint, if that is whole."""
        return _saved(self.checkpoint(trial), stamp(self.checkpoint(trial)))

    def model_of(self, trial: Trial) -> Best:
        """A resumed trial's curve may lack the point at which it saved its weights."""
        saved = self.saved(trial.number)
        return Best.of(trial, saved.kept_point.tokens if saved else None)

    def lost_best(self, study: Study) -> str | None:
        """A message on what is gone and what is left, if the best checkpoint is lost."""
        best, training = study.best, study.settings.training
        if best is None or self.saved(best.trial):
            return None
        path, name = self.checkpoint(best.trial), shlex.quote(study.name)
        gone = f"{path} is {'damaged' if path.exists() else 'missing'}"
        if training and study.state == "finished":
            gone = f"they were only in {training.out}, which has been moved or changed since"
        others = ", ".join(map(str, sorted(self.checkpoints())))
        weights = f"the weights of trial {others}, " if others else ""
        return (
            f"The weights of trial {best.trial}, the best of {study.name!r}, are gone: {gone}. "
            f"Left are {weights}every trial's record, and the architecture, which `cas train "
            f"--like {name}` trains again. If you have the files, restore them or set CAS_HOME."
        )

    def keep_only(self, checkpoints: Collection[int]) -> None:
        """Between rounds, when no trial needs its snapshot."""
        for kind, kept in (("trial", checkpoints), ("snapshot", ())):
            for file in self.path.glob(f"{kind}-*.safetensors"):
                if _number(file) not in kept:
                    file.unlink(missing_ok=True)

    def new_file(self, kind: Literal["blend", "final"]) -> Path:
        """Never an earlier one's name, so that stored metrics are those of the file they name."""
        return self.path / f"{kind}-{uuid.uuid4().hex[:8]}.safetensors"

    def is_scored(self, best: Best | None, words: int | None) -> bool:
        """Whether it was evaluated on `words` of each split, or all, and its files are whole."""
        if not (best and best.test):
            return False
        if not all(m.complete or m.words >= (words or math.inf) for m in (best.valid, best.test)):
            return False
        try:
            return all(read_note(self.path / name) for name in best.files)
        except DamagedFileError:
            return False

    def weights_of(self, best: Best) -> Path:
        own = best.weights_file
        return self.path / Path(own).name if own else self.checkpoint(best.trial)

    def keep_files_of(self, *models: Best | None) -> None:
        named = {name for model in models if model for name in model.files}
        for file in (*self.path.glob("blend-*.safetensors"), *self.path.glob("final-*")):
            if file.name not in named:
                file.unlink(missing_ok=True)

    def clear_leftovers(self) -> None:
        """What a killed run left half-written. No worker may be running."""
        for file in (*self.path.glob(f".*{PARTIAL}"), *self.path.glob(".tmp*")):
            if file.is_file():
                file.unlink()

    def delete(self, but_teacher: bool = False) -> None:
        """A teacher's text outlives the weights of `cas train`: an n-gram export still needs it."""
        if but_teacher and self._teacher_shards():
            for path in set(self.path.iterdir()) - {self.path / "teacher"}:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            return
        shutil.rmtree(self.path, ignore_errors=True)


def folder_of(study: Study) -> StudyFolder:
    """Found by a key of ours: a study's name never becomes a path, and `CAS_HOME` can move."""
    return StudyFolder(home() / "studies" / study.key)


def _number(file: Path) -> int:
    return int(file.stem.partition("-")[2])


@lru_cache(maxsize=256)
def _saved(file: Path, _stamp: object) -> Progress | None:
    """Remembered, since the checksum takes reading the whole file."""
    try:
        return read_progress(read_note(file)[0]["progress"], str(file))
    except DamagedFileError:
        return None


def describe_export(folder: Path) -> str:
    """For `Training.exported`: the files that a study has just written, with their checksums."""
    return json.dumps({file.name: _checksum(file, stamp(file)) for file in folder.iterdir()})


def exported_files(study: Study) -> list[Path]:
    """What `cas train` wrote to its `--out` and is unchanged. A resumed study may replace it."""
    return [file for file, is_unchanged in _exported(study).items() if is_unchanged]


def is_exported(study: Study) -> bool:
    """Whether the `--out` folder of `cas train` still holds its model. The card may be edited."""
    files = _exported(study)
    return bool(files) and all(same or file.name == "README.md" for file, same in files.items())


def _exported(study: Study) -> dict[Path, bool]:
    """Each file that it wrote, and whether that is unchanged."""
    if not ((training := study.settings.training) and training.exported):
        return {}
    if not training.exported.startswith("{"):  # Older studies hold one stamp of all the files.
        files = [file for name in _STAMPED_NAMES if (file := training.out / name).is_file()]
        return dict.fromkeys(files, stamp(*sorted(files)) == training.exported)
    written = {training.out / name: crc for name, crc in json.loads(training.exported).items()}
    return {f: f.is_file() and _checksum(f, stamp(f)) == crc for f, crc in written.items()}


@lru_cache(maxsize=256)
def _checksum(file: Path, _stamp: object) -> str:
    return read_seal(file) or checksum(file)
