"""From the names of bases and data to pinned weights and cached tokens."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from cas.controller.budget import Meter
from cas.controller.costs import check_room
from cas.controller.planning.bases import AUTO
from cas.data.lexicon import Conventions, Lexicon, Loss
from cas.data.seen import INCOMPLETE, SeenText, read_seen, write_seen
from cas.data.sources import DataSpec, fetch, open_as_trained, open_corpus, to_measure_on
from cas.data.summary import Summary, in_capitals, summarise
from cas.data.text import Corpus
from cas.data.tokens import tokenise
from cas.errors import DamagedFileError, InputError, about
from cas.exporting.as_base import Database, pin_model
from cas.pretrained.base import Base
from cas.pretrained.hub import SCRATCH, locate
from cas.pretrained.pinning import pin_published, pin_scratch
from cas.pretrained.weights import traits_of
from cas.progress import Observer
from cas.records.plans import Machine
from cas.records.studies import Settings
from cas.run.ancestry import check_held_out, seen_by
from cas.store.folder import StudyFolder
from cas.store.studies import open_studies
from cas_workers.jobs import JobInputs

_log = logging.getLogger("cas")
_UNKNOWN_RATE_TO_WARN = 0.1
_LARGE_PARAMETERS = 100_000_000


def prepare(
    settings: Settings,
    folder: StudyFolder | None,
    meter: Meter,
    observer: Observer,
    database: Database = open_studies,
    machine: Callable[[], Machine] | None = None,
    choose: Callable[[Settings, Corpus], Settings] | None = None,
    shape: Callable[[Settings, list[JobInputs]], tuple[Settings, list[Base]]] | None = None,
) -> tuple[Settings, list[JobInputs], Corpus]:
    """The completed settings, the inputs for each base, and the text. A dry run has no folder.

    The data is read first, so that a mistake in it does not wait for a download. `machine` is
    asked before a large download, `choose` settles `--base auto`, and `shape` prunes the bases.
    """
    if folder and settings.fingerprint:
        return _resumed(settings, folder, meter, observer)
    with about("base"):
        named = (name for name in settings.bases if name != AUTO)
        parents = {name: base for name in named if (base := pin_model(name, database))}
    settings = _going_on(settings, list(parents.values()))
    data = _fetched(settings, folder, meter, observer)
    with about("data"):
        corpus, inherited = _first_read(data, list(parents), settings.old_data, database)
        seen = inherited.adding(corpus, settings.train_on_valid)
        old = _old_corpus(settings.old_data, seen)
    if choose and settings.bases == (AUTO,):
        settings = choose(settings, corpus)
    observer.doing("Fetching the base")
    with about("base"):
        bases = [
            parents.get(n) or _pin(n, settings, corpus, machine, meter) for n in settings.bases
        ]
    conventions = tuple(shared_conventions(bases, corpus, data.keep_whitespace, _log.warning))
    settings = replace(
        settings, conventions=conventions, corpus=corpus.name, fingerprint=corpus.fingerprint
    )
    if folder:
        folder.path.mkdir(parents=True, exist_ok=True)
        write_seen(folder.path, seen)
    if folder and not shape:
        bases = [Base(b.name, folder.adopt_base(i, b.folder)) for i, b in enumerate(bases)]
    observer.doing("Tokenising")
    inputs = _tokenised(settings, bases, corpus, old)
    losses = {loss for each in inputs for loss in _report(each, corpus, observer).losses}
    settings = replace(settings, losses=tuple(sorted(losses)))
    if shape:
        settings, bases = shape(settings, inputs)
        inputs = _tokenised(settings, bases, corpus, old)
    return settings, inputs, corpus


def _resumed(
    settings: Settings, folder: StudyFolder, meter: Meter, observer: Observer
) -> tuple[Settings, list[JobInputs], Corpus]:
    if not folder.path.is_dir():
        raise InputError(
            f"The study's files are not in {folder.path}. Set CAS_HOME to the folder that it "
            "was run with."
        )
    data = _fetched(settings, folder, meter, observer)
    bases = [Base(name, folder.base(index)) for index, name in enumerate(settings.bases)]
    with about("data"):
        try:
            seen = read_seen(folder.path)
        except DamagedFileError:
            if any(base.manifest.earlier for base in bases):
                raise  # Only the record knew its ancestors' text.
            seen = SeenText().adding(_as_first_read(settings, data)[1], settings.train_on_valid)
            write_seen(folder.path, seen)
        settings, corpus = _as_first_read(settings, data, seen and seen.ancestors)
        old = _old_corpus(settings.old_data and folder.located(settings.old_data), seen)
    observer.doing("Tokenising")
    return settings, _tokenised(settings, bases, corpus, old), corpus


def _fetched(
    settings: Settings, folder: StudyFolder | None, meter: Meter, observer: Observer
) -> DataSpec:
    """The data, downloaded. Text that was given in memory is copied into the study."""
    with meter.paused():
        for spec in filter(None, (settings.data, settings.old_data)):
            fetch(spec, observer.downloading)
            if folder:
                folder.keep_given(spec.paths)
    observer.doing("Reading the text")
    return folder.located(settings.data) if folder else settings.data


def _tokenised(
    settings: Settings, bases: Sequence[Base], corpus: Corpus, old: Corpus | None
) -> list[JobInputs]:
    inputs = []
    for index, (base, own) in enumerate(zip(bases, settings.conventions, strict=True)):
        lexicon = Lexicon(base.tokenizer_file, own)
        inputs.append(
            JobInputs(
                base=base,
                conventions=own,
                tokens_folder=tokenise(corpus, lexicon),
                old_tokens_folder=tokenise(old, lexicon) if old else None,
                shape=settings.shapes[index] if settings.shapes else None,
                window=settings.window,
            )
        )
    return inputs


def _going_on(settings: Settings, parents: Sequence[Base]) -> Settings:
    """The text is read with its white space if an earlier model's was."""
    if settings.old_data and len(parents) < len(settings.bases):
        raise InputError("--old-data needs a --base that CAS has made: an export or a study.")
    conventions = (each.manifest.conventions for each in parents)
    if not any(own.verbatim and own.unit != "byte" for own in conventions):
        return settings
    old = settings.old_data and replace(settings.old_data, keep_whitespace=True)
    return replace(settings, data=replace(settings.data, keep_whitespace=True), old_data=old)


def _first_read(
    data: DataSpec, parents: Sequence[str], old_data: DataSpec | None, database: Database
) -> tuple[Corpus, SeenText]:
    """The text, split around what the parents were trained on, and their record."""
    inherited = SeenText.union([seen_by(name, old_data, database) for name in parents])
    if not inherited.is_complete:
        _log.warning(INCOMPLETE)
    corpus = open_corpus(data, seen=inherited)
    check_held_out(corpus, inherited)
    return corpus, inherited


def _as_first_read(
    settings: Settings, data: DataSpec, inherited: SeenText | None = None
) -> tuple[Settings, Corpus]:
    """A study of format 1 took ids and times for text, and may have taken a row for a header."""
    if (corpus := open_corpus(data, seen=inherited)).fingerprint == settings.fingerprint:
        return settings, corpus
    earlier_defaults: list[dict[str, Any]] = [{"read_as": "text"}, {"header": True}]
    for how in earlier_defaults if data.edition == 1 else ():
        with suppress(InputError):
            if (corpus := open_corpus(replace(data, **how))).fingerprint == settings.fingerprint:
                return replace(settings, data=replace(settings.data, **how)), corpus
    raise InputError(
        f"The data in {', '.join(settings.data.paths)} has changed since the study began, so "
        "its trials could not be compared. Restore it, name a copy with --data, or start anew."
    )


def _pin(
    name: str,
    settings: Settings,
    corpus: Corpus,
    machine: Callable[[], Machine] | None,
    meter: Meter,
) -> Base:
    def check(config: dict[str, Any]) -> None:
        traits = traits_of(name, config, config["vocab_size"])
        if machine and traits.parameters > _LARGE_PARAMETERS:
            check_room(traits, machine().memory_bytes)

    if name in SCRATCH:
        return pin_scratch(name, corpus, settings.seed)
    with meter.paused():
        source = locate(name, check)
    return pin_published(name, source, check)


def _old_corpus(data: DataSpec | None, seen: SeenText | None) -> Corpus | None:
    """The validation split of `--old-data`."""
    if not data:
        return None
    corpus = to_measure_on(open_as_trained(data, seen), seen)
    return replace(corpus, splits={"valid": corpus.splits["valid"]})


def shared_conventions(
    bases: Sequence[Base],
    corpus: Corpus,
    keep_whitespace: bool,
    tell: Callable[..., None] = _log.debug,
) -> list[Conventions]:
    """Bases are compared on the same text, so all drop any distinction that one of them drops."""
    losses = [Lexicon(b.tokenizer_file, b.manifest.conventions).losses for b in bases]
    drop: tuple[Loss, ...] = ()
    if len(set(losses)) > 1:
        drop = tuple(dict.fromkeys(loss for own in losses for loss in own))
        tell(
            "To compare the bases on the same text, all of them read it without %s.", _listed(drop)
        )
    pretrained = any(base.manifest.pretrained for base in bases)
    is_new = not any(base.manifest.earlier for base in bases)
    if pretrained and is_new and not any("case" in own for own in losses) and in_capitals(corpus):
        drop += ("case",)
        tell("The text is all in capitals, so it is read in lower case, which bases know.")
    verbatim = corpus.unit == "byte" and not any(losses) and not pretrained
    found = []
    for base in bases:
        own = base.manifest.conventions
        own = replace(
            own,
            unit=corpus.unit,
            drop=drop or own.drop,
            verbatim=verbatim or keep_whitespace or own.verbatim,
        )
        if keep_whitespace:
            Lexicon(base.tokenizer_file, own).keeping_whitespace(base.name)
        found.append(own)
    return found


def _report(inputs: JobInputs, corpus: Corpus, observer: Observer) -> Summary:
    """Describe the text as this base tokenises it, and warn of what is lost."""
    base, lexicon = inputs.base.name, Lexicon(inputs.base.tokenizer_file, inputs.conventions)
    observer.corpus(base, summary := summarise(corpus, lexicon, inputs.tokens_folder))
    if "whitespace" in summary.losses:
        _log.warning("Line breaks and indentation are lost. --keep-whitespace would model them.")
    if lost := [loss for loss in summary.losses if loss != "whitespace"]:
        _log.warning(
            "%s is lossy on this text: %s will be lost, and not charged for.", base, _listed(lost)
        )
    if summary.unknown_rate > _UNKNOWN_RATE_TO_WARN:
        _log.warning(
            "%s cannot spell %.0f%% of this text's tokens. A multilingual or byte-level base, "
            "such as gpt2, would suit it better.",
            base,
            100 * summary.unknown_rate,
        )
    return summary


def _listed(losses: Sequence[Loss]) -> str:
    *first, last = ("the spacing around punctuation" if x == "spacing" else x for x in losses)
    return f"{', '.join(first)} and {last}" if first else last
