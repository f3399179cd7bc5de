"""The cache of text that has been read, cleaned and split."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from cas.caches import MANIFEST, cached_folder, read_manifest, write_manifest
from cas.data.reading.source import Source, sha256, stamp
from cas.data.text import SEGMENT_CHARACTERS, Corpus, Layout, Segment, Split, Unit, cut, detect_unit
from cas.errors import CasError
from cas.files import short_hash

FORMAT = 3
"""Part of every text folder's name. Raise it when the same files would give other text."""
SplitLines = Iterator[tuple[Split, bytes]]
"""Encoded segments, each with its split."""
_MAX_NOTES = 12
_LINE_FEED, _GOES_ON = b"\xff", b"\xfe\n"  # Neither byte occurs in UTF-8.


@dataclass(kw_only=True)
class Draft:
    """A corpus in the making. The code that splits its text adds the notes and the count."""

    name: str
    layout: Layout
    unit: Unit | None
    splits: Sequence[Split]
    notes: list[str] = field(default_factory=list)
    overlap_removed: int = 0


def cached_corpus(
    draft: Draft, sources: Iterable[Source], settings: object, lines: Callable[[Path], SplitLines]
) -> Corpus:
    """The text that `lines` gives. That function may use the folder it is given for scratch."""
    stamps = [(str(s.path.resolve()), s.member, s.name, stamp(s.path)) for s in sources]
    key = short_hash(FORMAT, stamps, settings, draft.unit)
    folder = cached_folder("text", key, lambda new: _write(new, draft, lines(new)))
    manifest = read_manifest(folder)
    return Corpus(
        name=draft.name,
        layout=draft.layout,
        unit=manifest["unit"],
        fingerprint=manifest["fingerprint"],
        splits={s: partial(_read, folder / s, manifest["sizes"][s]) for s in draft.splits},
        overlap_removed=manifest["overlap_removed"],
        notes=tuple(manifest["notes"]),
    )


def encode(segment: Segment) -> bytes:
    """A segment as it stands on disk, on one line."""
    return segment.text.encode().replace(b"\n", _LINE_FEED) + (b"\n" if segment.ends else _GOES_ON)


def decode(line: bytes) -> Segment:
    ends = not line.endswith(_GOES_ON)
    return Segment(line[: -1 if ends else -2].replace(_LINE_FEED, b"\n").decode(), ends)


def _write(folder: Path, draft: Draft, lines: SplitLines) -> None:
    with ExitStack() as stack:
        files = {split: stack.enter_context((folder / split).open("wb")) for split in draft.splits}
        for split, line in lines:
            if len(line) > SEGMENT_CHARACTERS:
                files[split].writelines(map(encode, cut(decode(line))))
            else:
                files[split].write(line)
    digests = {split: sha256(folder / split) for split in draft.splits}
    unit = draft.unit or detect_unit(_sample(folder / draft.splits[0]))
    notes = list(dict.fromkeys(draft.notes))
    if (more := len(notes) - _MAX_NOTES) > 0:
        notes[_MAX_NOTES:] = [f"There are {more} more notes on files."]
    fingerprint, removed = short_hash(draft.layout, unit, digests), draft.overlap_removed
    write_manifest(folder, unit=unit, fingerprint=fingerprint, overlap_removed=removed, notes=notes)


def _sample(path: Path) -> str:
    """Text from all over a split."""
    pieces = []
    with path.open("rb") as file:
        size_bytes = path.stat().st_size
        for start in range(0, size_bytes, max(size_bytes // 64, 2048)):
            file.seek(start)
            pieces.append(file.read(2048).decode(errors="ignore"))
    return "".join(pieces)


def _read(path: Path, size_bytes: int) -> Iterator[Segment]:
    try:
        with path.open("rb") as file:
            yield from map(decode, file)
            if file.tell() == size_bytes:
                return
    except (FileNotFoundError, UnicodeDecodeError):
        pass
    (path.parent / MANIFEST).unlink(missing_ok=True)
    raise CasError(f"The cached text in {path.parent} is damaged. Run again to have it rebuilt.")
