"""From paths, folders, globs and archives to the files in them, and the splits they name."""

# os.path answers False for a name that is too long or forbidden, where pathlib raises.
# ruff: noqa: PTH110, PTH111, PTH112, PTH207

import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path, PurePath, PurePosixPath
from typing import NamedTuple

from cas.data.reading.formats import FORMATS, check_has_fields, has_fields
from cas.data.reading.parquet import ARROW_SUFFIXES
from cas.data.reading.rows import listed
from cas.data.reading.source import PACKERS, RowOptions, Source, format_suffix, zip_members
from cas.data.text import Split
from cas.errors import InputError

_SPLIT_WORDS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_WHOLE_NAME = r"\.|-\d+-of-\d+"
_TOPIC_WORDS = {"training", "testing"}
_READABLE = (*FORMATS, *(f".{word}" for word in _SPLIT_WORDS))
_METADATA = re.compile(r"(readme|licen[cs]e|copying|dataset_(infos?|dict))(\.|$)", re.IGNORECASE)


class NoSuchPathError(InputError):
    """A path or glob matches nothing."""


class Found(NamedTuple):
    source: Source
    within: PurePath
    """The path below the folder or archive that the user named."""


def absolute_pattern(given: str) -> str:
    """A path or glob that means the same from any folder."""
    path = _expanded(given)
    if path.is_absolute() or not _is_glob(given):
        return str(path.absolute())
    return str(Path(glob.escape(str(Path.cwd()))) / path)


def files_on_disk(given: Iterable[str]) -> list[Path]:
    """Every file that `find` may open, resolved. A path that matches nothing stands for itself."""
    files: list[Path] = []
    for pattern in given:
        for path in _matches(pattern) or [_expanded(pattern)]:
            files += filter(_is_wanted, _walk(path)) if os.path.isdir(path) else [path]
    return list(dict.fromkeys(Path(os.path.realpath(file)) for file in files))


def find(given: Iterable[str], options: RowOptions = RowOptions()) -> list[Found]:
    """What there is to read, in the order given and by name within a folder; each file once."""
    found: dict[Source, Found] = {}
    skipped: list[str] = []
    for pattern in given:
        if not (paths := _matches(pattern)):
            raise NoSuchPathError(f"There is no file or folder {pattern}.")
        here = [each for path in paths for each in _contents(path, skipped)]
        if options.edition == 1:
            here = [each for each in here if each.source.suffix not in ARROW_SUFFIXES]
        if not here:
            raise InputError(f"{pattern} holds no text, tables or other files that CAS reads.")
        for each in here:
            found.setdefault(each.source.resolved, each)
    if skipped:
        options.note(f"Files of other kinds were left out: {listed(skipped)}.")
    return _without_metadata(list(found.values()), options)


def find_sources(given: Iterable[str], options: RowOptions) -> list[Source]:
    """As `find`, for a command that takes no splits."""
    sources = [each.source for each in find(given, options)]
    check_has_fields(sources, options)
    return sources


def own_splits(found: Sequence[Found], options: RowOptions) -> dict[Split, list[Source]]:
    """The files by the split that their names give; empty unless they name train and another."""
    splits = _by_split(found, r"[\W_\d]+", _SPLIT_WORDS)
    if _unplaced(found, splits):
        # Among other files, `train-times.txt` and `blood-test.txt` are only documents.
        splits = _by_split(found, _WHOLE_NAME, _SPLIT_WORDS)
    placed_kinds = {source.suffix for sources in splits.values() for source in sources}
    if options.edition > 1 and placed_kinds & {e.source.suffix for e in _unplaced(found, splits)}:
        # Beside `billing` and `shipping`, so are `training` and `testing`.
        splits = _by_split(found, _WHOLE_NAME, _SPLIT_WORDS.keys() - _TOPIC_WORDS)
    if not _are_splits(splits) and options.edition > 1:
        splits = _by_folder(found)
    if not _are_splits(splits):
        return {}
    if others := [str(each.within) for each in _unplaced(found, splits)]:
        options.note(f"Files that name no split were left out: {listed(others)}.")
    return splits


def _are_splits(splits: Collection[Split]) -> bool:
    return "train" in splits and len(splits) > 1


def _by_folder(found: Sequence[Found]) -> dict[Split, list[Source]]:
    """For `--data a/train a/test`: all files must lie in sibling folders named after splits."""
    labels = [os.path.abspath(each.source.label) for each in found]  # noqa: PTH100  Links stay.
    depth = len(PurePath(os.path.commonpath(labels)).parts) if labels[1:] else 0
    tops = [PurePath(*PurePath(label).parts[depth : depth + 1]) for label in labels]
    folders = [Found(each.source, top) for each, top in zip(found, tops, strict=True)]
    splits = _by_split(folders, _WHOLE_NAME, _SPLIT_WORDS)
    return {} if _unplaced(found, splits) else splits


def _by_split(
    found: Sequence[Found], boundary: str, split_words: Collection[str]
) -> dict[Split, list[Source]]:
    splits: dict[Split, list[Source]] = {}
    for each in found:
        for part in each.within.parts:
            words = re.split(boundary, part.lower())
            named = {_SPLIT_WORDS[word] for word in words if word in split_words}
            if len(named) == 1:
                splits.setdefault(named.pop(), []).append(each.source)
                break
    return splits


def _unplaced(found: Sequence[Found], splits: dict[Split, list[Source]]) -> list[Found]:
    placed = {source for sources in splits.values() for source in sources}
    return [each for each in found if each.source not in placed]


def _without_metadata(found: list[Found], options: RowOptions) -> list[Found]:
    """Leave out the files that describe a data set. Among documents, a README is a document."""
    labels = {each.source.label for each in found}
    kept = [each for each in found if options.edition == 1 or not _is_index(each.source, labels)]
    data = [each for each in kept if not _METADATA.match(each.source.name)]
    silent = RowOptions(edition=options.edition)
    if any(has_fields(each.source) for each in data) or own_splits(data, silent):
        kept = data
    if left_out := labels - {each.source.label for each in kept}:
        names = sorted({PurePath(label).name for label in left_out})
        options.note(f"Files about the data were left out: {listed(names)}.")
    return kept


def _is_index(source: Source, labels: Collection[str]) -> bool:
    """Whether it is the bookkeeping of a Kaldi data folder, or of one that `datasets` saved."""
    folder = source.label.removesuffix(source.name)
    if f"{folder}utt2spk" in labels and f"{folder}text" in labels:
        return source.name != "text"
    is_saved = f"{folder}state.json" in labels and f"{folder}dataset_info.json" in labels
    return is_saved and source.name.startswith(("state.json", "cache-"))


def _expanded(given: str) -> Path:
    if not given or "\0" in given:
        raise InputError(f"{given!r} is not a path. Give a file, a folder or a corpus's name.")
    return Path(os.path.expanduser(given))


def _is_glob(given: str) -> bool:
    return bool(re.search(r"[*?[]", given)) and not os.path.lexists(_expanded(given))


def _matches(given: str) -> list[Path]:
    path = _expanded(given)
    if _is_glob(given):
        return sorted(map(Path, glob.glob(str(path), recursive=True)))
    return [path] if os.path.exists(path) else []


def _contents(path: Path, skipped: list[str]) -> Iterator[Found]:
    if not path.is_dir():
        if not path.is_file():
            raise InputError(f"{path} is not an ordinary file. Save its text to a file first.")
        yield from _unzipped(path, PurePath(), skipped)
        return
    for file in _walk(path):
        if _is_wanted(file):
            yield from _unzipped(file, file.parent.relative_to(path), skipped)
        else:
            skipped.append(file.name)


def _unzipped(file: Path, folder: PurePath, skipped: list[str]) -> Iterator[Found]:
    if file.suffix.lower() != ".zip":
        yield Found(Source(file), folder / file.name)
        return
    for source in zip_members(file):
        inner = PurePosixPath(source.member or "")
        if any(map(_is_hidden, inner.parts)):
            continue
        if source.suffix in _READABLE and inner.suffix.lower() not in PACKERS:
            yield Found(source, folder / inner)
        else:
            skipped.append(source.name)


def _walk(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.")

    files: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not _is_hidden(name)]
        files += (Path(parent, name) for name in names if not _is_hidden(name))
    return sorted(files)


def _is_wanted(file: Path) -> bool:
    return file.is_file() and format_suffix(file.name) in (*_READABLE, ".zip")


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name in ("__MACOSX", "_SUCCESS")
