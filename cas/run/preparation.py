"""From the names of bases and data to pinned weights and cached tokens."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from cas.controller.bases import AUTO
from cas.controller.budget import Meter
from cas.controller.costs import check_room
from cas.data.lexicon import Conventions, Lexicon, Loss
from cas.data.sources import DataSpec, fetch, open_corpus
from cas.data.summary import Summary, in_capitals, summarise
from cas.data.text import Corpus
from cas.data.tokens import tokenise
from cas.errors import InputError, about
from cas.export.as_base import Database, pin_model
from cas.files import link_or_copy
from cas.pretrained.base import Base, pin_published, pin_scratch
from cas.pretrained.hub import SCRATCH, locate
from cas.progress import Observer
from cas.records import Machine, Settings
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
) -> tuple[Settings, list[JobInputs]]:
    """The settings with what they lacked, and the inputs for each base. A dry run has no folder.

    The data comes first: a mistake in it should not wait for a model's download. `machine` is
    asked before a large one, `choose` settles `--base auto`, and `shape` cuts the bases.
    """
    is_new = not settings.fingerprint
    if folder and not is_new and not folder.path.is_dir():
        raise InputError(
            f"The study's files are not in {folder.path}. Set CAS_HOME to the folder that it "
            "was run with."
        )
    data = _own_texts(settings.data, folder) if folder else settings.data
    with meter.paused():
        fetch(data, observer.downloading)
    observer.doing("Reading the text")
    with about("data"):
        corpus, old = open_corpus(data), _old_corpus(settings, meter, observer)
    if folder and not is_new:
        settings, corpus = _as_first_read(settings, data, corpus)
        bases = [Base(name, folder.base(index)) for index, name in enumerate(settings.bases)]
    else:
        if choose and settings.bases == (AUTO,):
            settings = choose(settings, corpus)
        observer.doing("Fetching the base")
        with about("base"):
            bases = [_pin(n, settings, corpus, database, machine, meter) for n in settings.bases]
        if old and not all(base.manifest.earlier for base in bases):
            raise InputError("--old-data needs a --base that CAS has made: an export or a study.")
        kept = (base.manifest.conventions for base in bases)
        if any(own.verbatim and own.unit != "byte" for own in kept) and not data.keep_whitespace:
            settings = _keeping_whitespace(settings)
            return prepare(settings, folder, meter, observer, database, machine, shape=shape)
        conventions = tuple(shared_conventions(bases, corpus, data.keep_whitespace, _log.warning))
        if folder and not shape:
            bases = [Base(b.name, folder.adopt_base(i, b.folder)) for i, b in enumerate(bases)]
        settings = replace(
            settings, conventions=conventions, corpus=corpus.name, fingerprint=corpus.fingerprint
        )
    observer.doing("Tokenising")
    inputs = _tokenised(settings, bases, corpus, old)
    for each in inputs if is_new else ():
        lexicon = Lexicon(each.base.tokenizer_file, each.conventions)
        observer.corpus(each.base.name, summary := summarise(corpus, lexicon, each.tokens_folder))
        _warn(each.base.name, summary)
        settings = replace(
            settings, losses=tuple(sorted({*(settings.losses or ()), *summary.losses}))
        )
    if shape and is_new:
        settings, bases = shape(settings, inputs)
        inputs = _tokenised(settings, bases, corpus, old)
    return settings, inputs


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
                shape=settings.shapes[index].architecture if settings.shapes else None,
                is_limited=bool(settings.shapes and settings.limits),
            )
        )
    return inputs


def _keeping_whitespace(settings: Settings) -> Settings:
    """As the earlier model does, which changes how the text is read."""
    data, old = (d and replace(d, keep_whitespace=True) for d in (settings.data, settings.old_data))
    assert data
    return replace(settings, data=data, old_data=old)


def _own_texts(data: DataSpec, folder: StudyFolder) -> DataSpec:
    """`cas.texts` writes to the cache, which may be deleted while the study is stopped."""
    path = Path(data.paths[0])
    if data.paths[1:] or (path.name, path.parent.parent.name) != (folder.texts.name, "given"):
        return data
    if not folder.texts.exists():
        folder.path.mkdir(parents=True, exist_ok=True)
        link_or_copy(path, folder.texts)
    return data if path.exists() else replace(data, paths=(str(folder.texts),))


def _as_first_read(settings: Settings, data: DataSpec, corpus: Corpus) -> tuple[Settings, Corpus]:
    """A study of format 1 took ids and times for text, and may have taken a row for a header."""
    if corpus.fingerprint == settings.fingerprint:
        return settings, corpus
    olden: list[dict[str, Any]] = [{"read_as": "text"}, {"header": True}]
    for how in olden:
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
    database: Database,
    machine: Callable[[], Machine] | None,
    meter: Meter,
) -> Base:
    def check(config: dict[str, Any]) -> None:
        from cas.pretrained.weights import traits_of

        traits = traits_of(name, config, config["vocab_size"])
        if machine and traits.parameters > _LARGE_PARAMETERS:
            check_room(traits, machine().memory_bytes)

    if name in SCRATCH:
        return pin_scratch(name, corpus, settings.seed)
    if base := pin_model(name, database):
        return base
    with meter.paused():
        source = locate(name, check)
    return pin_published(name, source, check)


def _old_corpus(settings: Settings, meter: Meter, observer: Observer) -> Corpus | None:
    """Its validation split alone."""
    if not settings.old_data:
        return None
    with meter.paused():
        fetch(settings.old_data, observer.downloading)
    corpus = open_corpus(settings.old_data)
    return replace(corpus, splits={"valid": corpus.splits["valid"]})


def shared_conventions(
    bases: Sequence[Base],
    corpus: Corpus,
    keep_whitespace: bool,
    tell: Callable[..., None] = _log.debug,
) -> list[Conventions]:
    """Bases that race must be charged for the same text, so all lose what any one loses."""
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


def _warn(base: str, summary: Summary) -> None:
    if "whitespace" in summary.losses:
        _log.warning("Line breaks and indentation are lost. --keep-whitespace would model them.")
    if lost := [loss for loss in summary.losses if loss != "whitespace"]:
        _log.warning(
            "%s is lossy on this text: %s will be lost, and not charged for.",
            base,
            _listed(lost),
        )
    if summary.unknown_rate > _UNKNOWN_RATE_TO_WARN:
        _log.warning(
            "%s cannot spell %.0f%% of this text's tokens. A multilingual or byte-level base, "
            "such as gpt2, would suit it better.",
            base,
            100 * summary.unknown_rate,
        )


def _listed(losses: Sequence[Loss]) -> str:
    *first, last = ("the spacing around punctuation" if x == "spacing" else x for x in losses)
    return f"{', '.join(first)} and {last}" if first else last
