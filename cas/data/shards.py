"""The files of a corpus that is filtered, and where each one's rows are written."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, NamedTuple

from cas.data.reading.finding import absolute_pattern, find_sources
from cas.data.reading.formats import format_of
from cas.data.reading.rows import Copying
from cas.data.reading.source import PACKERS, RowOptions, Source, stamp
from cas.errors import InputError
from cas.outputs import Output, output_file


class Shard(NamedTuple):
    source: Source
    name: Path
    """Below the folder that all of them share. An archive's name stands for a folder."""
    version: tuple[int, ...]
    """The file's stamp when it was found."""

    def check_unchanged(self) -> None:
        """Scores belong to rows by position, so they hold for one version of a file only."""
        if stamp(self.source.path) != self.version:
            raise InputError(
                f"{self.source.path} changed while it was being filtered. Run the command again: "
                "the scores of the other files are kept."
            )


def find_shards(patterns: Sequence[str], options: RowOptions) -> list[Shard]:
    sources = find_sources(patterns, options)
    if any(s.suffix == ".arrow" and s.path.with_name("state.json").exists() for s in sources):
        options.note(
            "Only the Arrow files of a saved dataset are written, so `load_from_disk` will not "
            "open them. Use `load_dataset('arrow', data_files=...)`."
        )
    folders = [Path(each).absolute() for each in patterns if Path(each).is_dir()]
    paths = [Path(os.path.abspath(each.path)) for each in sources]  # noqa: PTH100  Links stay.
    root = os.path.commonpath([*map(os.path.abspath, folders), *(path.parent for path in paths)])
    shards = []
    for source, path in zip(sources, paths, strict=True):
        name = path.relative_to(root)
        if source.member:
            parts = source.member.replace("\\", "/").split("/")
            name = name.with_suffix("").joinpath(*(p for p in parts if p not in ("", ".", "..")))
        shards.append(Shard(source, name, stamp(path)))
    return shards


def copy_rows(source: Source, options: RowOptions, copying: Copying, out: IO[bytes]) -> None:
    """Text, CSV, TSV, CoNLL-U and JSON Lines keep their bytes. The rest are written anew."""
    format_of(source, options).copy(source, options, copying, out)


def check_never_read(outputs: Sequence[Output], patterns: Sequence[str]) -> None:
    """Refuse an output that the same folders and globs would find the next time."""
    given = {each: Path(each).expanduser() for each in patterns}
    folders = {path.resolve() for path in given.values() if path.is_dir()}
    globs = [Path(absolute_pattern(g)).resolve() for g, path in given.items() if not path.exists()]
    for output in outputs:
        path = output.path.resolve()
        if folders.intersection(path.parents) or any(_finds(g.parts, path.parts) for g in globs):
            raise InputError(
                f"{output.path} would be among the input, and be read the next time. "
                "Name a place outside the folders and globs that are filtered."
            )


def _finds(pattern: Sequence[str], path: Sequence[str]) -> bool:
    """Whether a glob's parts match the path, or a folder that holds it."""
    if not pattern or not path:
        return not pattern
    if pattern[0] == "**":
        return any(_finds(pattern[1:], path[skipped:]) for skipped in range(len(path)))
    return fnmatchcase(path[0], pattern[0]) and _finds(pattern[1:], path[1:])


def check_packable(path: Path) -> None:
    if path.suffix.lower() == ".zip":
        raise InputError("The output cannot be an archive: end its name in .gz, .bz2, .xz or .zst.")


@contextmanager
def packing(path: Path, suffix: str) -> Iterator[IO[bytes]]:
    """The file, opened for writing and compressed as `suffix` says."""
    with path.open("wb") as file:
        if packer := PACKERS.get(suffix.lower()):
            with closing(packer(file, "wb")) as packed:
                yield packed
        else:
            yield file


@contextmanager
def packed_file(path: Path) -> Iterator[IO[bytes]]:
    """Compressed as its name says, and in place only once it is whole."""
    with output_file(Output(path)) as scratch, packing(scratch, path.suffix) as file:
        yield file
