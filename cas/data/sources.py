"""From what `--data` says to a corpus: the user's files, or a named one exactly as published."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from cas.data.catalogue import NAMED, NamedCorpus, Progress, corpus_files, is_published
from cas.data.options import ReadOptions
from cas.data.prepared import Draft, SplitLines, cached_corpus, encode
from cas.data.reading import finding
from cas.data.reading.decoding import as_text
from cas.data.reading.formats import TEXT, check_has_fields, format_of, has_fields, read_rows
from cas.data.reading.parquet import parquet_rows
from cas.data.reading.source import RowOptions, Source, zip_members
from cas.data.reading.transcripts import line_parser
from cas.data.seen import SeenText
from cas.data.splitting import split_up
from cas.data.text import SPLITS, Corpus, Segment, Split, Unit, cleaned
from cas.errors import InputError


@dataclass(frozen=True, kw_only=True)
class DataSpec(ReadOptions):
    """One named corpus, or the user's files, folders and globs.

    A name wins over a folder of that name: `./ptb` means the folder.
    """

    paths: tuple[str, ...] = ("ptb",)
    unit: Unit | None = None
    """None means bytes for enwik8 and text8, characters for text without spaces, else words."""
    edition: int = 2
    """The version of the rules that read and split the files. A stored study keeps its own."""

    def __post_init__(self) -> None:
        if not self.paths:
            raise InputError(f"Give --data a file, a folder or one of: {', '.join(NAMED)}.")
        if self.paths[1:] and (names := [path for path in self.paths if path in NAMED]):
            raise InputError(
                f"The corpus {names[0]} has its own splits, and cannot be joined with other data. "
                f"For a file or folder of that name, write ./{names[0]}."
            )
        super().__post_init__()

    def reading(self, note: Callable[[str], None] = lambda _: None) -> RowOptions:
        return RowOptions(**self.as_keywords(), edition=self.edition, note=note)

    @property
    def is_named(self) -> bool:
        return self.paths[0] in NAMED

    def absolute(self) -> "DataSpec":
        """The same data, seen from any folder."""
        if self.is_named:
            return self
        return replace(self, paths=tuple(map(finding.absolute_pattern, self.paths)))

    def files(self) -> list[Path]:
        """Every file of the user's that may be read, links resolved. None is opened.

        A path that matches nothing is listed as it is, so that whoever confines paths to a
        folder can refuse it without telling whether it exists.
        """
        return [] if self.is_named else finding.files_on_disk(self.paths)

    def has_own_splits(self) -> bool:
        """Whether it is a named corpus, or its files are named train, and valid or test."""
        options = self.reading()
        return self.is_named or bool(finding.own_splits(finding.find(self.paths, options), options))


def fetch(spec: DataSpec, progress: Progress | None = None) -> None:
    """Do any downloading that opening `spec` would otherwise do."""
    if spec.is_named:
        corpus_files(NAMED[spec.paths[0]], progress)


def open_whole(spec: DataSpec) -> Corpus:
    """All of the text, in order and duplicates included, as the one split "test"."""
    return open_corpus(spec, whole=True)


def open_as_trained(spec: DataSpec, seen: SeenText | None) -> Corpus:
    """Split for scoring a trained model, whose record is `seen`. One of edition 1 has none.

    The model's own text is split as its study split it. Where CAS splits any other text, it holds
    out nothing that the model was trained on.
    """
    if seen is None:
        return open_corpus(replace(spec, edition=1))
    with suppress(InputError):
        if seen.has_held_out(corpus := open_corpus(spec, seen=seen.ancestors)):
            return corpus
    return open_corpus(spec, seen=None if spec.has_own_splits() else seen)


def to_measure_on(corpus: Corpus, seen: SeenText | None) -> Corpus:
    """The test split stands in for a validation split that has been trained on."""
    if not (seen and seen.has_learnt_valid(corpus)):
        return corpus
    splits = {**corpus.splits, "valid": corpus.splits["test"]}
    return replace(corpus, fingerprint=f"{corpus.fingerprint} test", splits=splits)


def open_corpus(spec: DataSpec, *, whole: bool = False, seen: SeenText | None = None) -> Corpus:
    """The text in train, valid and test. It is read once, and then comes from the cache.

    Of the user's files, nothing is held out that `seen` says was trained on.
    """
    if spec.is_named:
        return _open_named(NAMED[spec.paths[0]], spec.unit, whole=whole)
    try:
        return _open_files(spec, seen or SeenText(), whole=whole)
    except finding.NoSuchPathError as error:
        raise InputError(f"{error} The named corpora are {', '.join(NAMED)}.") from error


def _open_files(spec: DataSpec, seen: SeenText, *, whole: bool) -> Corpus:
    notes: list[str] = []
    options = spec.reading(notes.append)
    found = finding.find(spec.paths, options)
    sources = [each.source for each in found]
    given: Mapping[Split, Sequence[Source]] = {"test": sources}
    if not whole:
        given = finding.own_splits(found, options) or {"train": sources}
    sources = [source for each in given.values() for source in each]
    check_has_fields(sources, options)
    kinds = {has_fields(source, options) for source in sources}
    if len(kinds) > 1:
        notes.append("Text files were given with tables, so their lines stand alone as rows do.")
    first, *others = spec.paths
    draft = Draft(
        name=Path(first).absolute().name + (f" and {len(others)} more" if others else ""),
        layout="documents" if True in kinds else "stream",
        unit=spec.unit,
        splits=["test"] if whole else SPLITS,
    )

    def split_lines(folder: Path) -> SplitLines:
        texts = {split: _read(spec, draft, each) for split, each in given.items()}
        if whole or (len(given) == len(SPLITS) and all(map(is_published, sources))):
            return ((split, encode(each)) for split in texts for each in texts[split])
        return split_up(draft, texts, folder, seen, spec.edition)

    counts = {split: len(each) for split, each in given.items()}
    settings = spec.as_keywords(), spec.edition, counts, seen.digest
    corpus = cached_corpus(draft, sources, settings, split_lines)
    return replace(corpus, notes=(*notes, *corpus.notes))


def _read(spec: DataSpec, draft: Draft, sources: Sequence[Source]) -> Iterator[Segment]:
    """The lines of a stream, or whole documents. Refuses files that hold no text at all."""
    options = spec.reading(draft.notes.append)
    read = partial(_lines, exact=spec.unit == "byte") if draft.layout == "stream" else _documents
    has_text = False
    for source in sources:
        for segment in read(source, options):
            has_text = has_text or bool(segment.text.strip())
            yield segment
    if not has_text:
        where = sources[0].label if len(sources) == 1 else draft.name
        remedy = " Check --field." if draft.layout == "documents" else ""
        raise InputError(f"There is no text in {where}.{remedy}")


def _lines(source: Source, options: RowOptions, *, exact: bool) -> Iterator[Segment]:
    if format_of(source, options) is TEXT:
        file = as_text(source, options)
        if exact or is_published(source):
            return file.segments(exact=exact)
        if not line_parser(file, options):
            return cleaned(file.segments())
    return cleaned(Segment(row.text or "") for row in read_rows(source, options))


def _documents(source: Source, options: RowOptions) -> Iterator[Segment]:
    empty = first_empty = 0
    for row in read_rows(source, options):
        if row.text:
            yield Segment(row.text)
        else:
            empty, first_empty = empty + 1, first_empty or row.line
    if empty and has_fields(source):
        options.note(
            f"{source.name}: rows without text were left out ({empty:,}, "
            f"the first at line {first_empty})."
        )


def _open_named(corpus: NamedCorpus, unit: Unit | None, *, whole: bool) -> Corpus:
    sources = list(map(Source, corpus_files(corpus)))
    if (path := sources[0].path).suffix == ".zip":
        members = {member.name: member for member in zip_members(path)}
        if missing := [name for name in corpus.files if name not in members]:
            raise InputError(f"{path} does not hold {missing[0]}. Remove it, or fetch it again.")
        sources = [members[name] for name in corpus.files]
    splits: Sequence[Split] = ["test"] if whole else SPLITS
    draft = Draft(name=corpus.name, layout="stream", unit=unit or corpus.unit, splits=splits)

    def split_lines(_: Path) -> SplitLines:
        draft.notes += (
            f"{source.label} is not the published file, so perplexities may not be comparable."
            for source in sources
            if source.name in corpus.published and not source.member and not is_published(source)
        )
        segments = _by_position(sources[0]) if len(corpus.files) == 1 else _by_file(sources)
        return (("test" if whole else split, encode(segment)) for split, segment in segments)

    opened = cached_corpus(draft, sources, (corpus.name, whole), split_lines)
    if empty := [split for split, read in opened.splits.items() if not next(read(), None)]:
        raise InputError(f"{corpus.name} in {path.parent} has no {empty[0]} text.")
    return opened


def _by_file(sources: Iterable[Source]) -> Iterator[tuple[Split, Segment]]:
    for source in sources:
        split = next(split for split in SPLITS if split in source.name)
        if source.suffix == ".parquet":
            # The Hub's copy has an empty row for each of WikiText's lines of one space.
            texts = (row.text or " " for row in parquet_rows(source, RowOptions(field="text")))
            segments: Iterable[Segment] = (Segment(text.removesuffix("\n")) for text in texts)
        else:
            segments = as_text(source, RowOptions()).segments()
        yield from ((split, segment) for segment in segments)


def _by_position(source: Source) -> Iterator[tuple[Split, Segment]]:
    """90%, 5% and 5% of the bytes. A character that straddles a border goes after it."""
    file = as_text(source, RowOptions())
    with source.open() as stream:
        size_bytes = sum(map(len, iter(lambda: stream.read(1 << 20), b"")))
    held_out = size_bytes // 20
    borders = size_bytes - 2 * held_out, size_bytes - held_out, size_bytes
    position = 0
    for text, ends in file.segments(exact=True):
        rest = text.encode() + b"\n" * ends
        for split, border in zip(SPLITS, borders, strict=True):
            part = rest[: max(border - position, 0)].decode(errors="ignore")
            if part:
                taken = len(part.encode())
                rest, position = rest[taken:], position + taken
                yield split, Segment(part.removesuffix("\n"), ends=part.endswith("\n"))
