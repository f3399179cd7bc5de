"""Carrying out `--base auto`: look at the text and the machine, then try the likeliest bases."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from cas.controller.bases import CANDIDATES, Candidate, Text, finalists, forecast, shortlist
from cas.controller.budget import Meter, format_seconds
from cas.data.lexicon import UNKNOWN_WORD, Lexicon
from cas.data.summary import in_capitals
from cas.data.text import Corpus, Segment
from cas.data.tokens import tokenise
from cas.errors import CasError, InputError
from cas.pretrained.base import Base, pin_published
from cas.pretrained.hub import is_at_hand, locate
from cas.progress import Observer
from cas.records import Machine, Settings, perplexity
from cas.run.planning import ask_machine
from cas.run.preparation import shared_conventions
from cas_workers.executors.interface import Executor
from cas_workers.jobs import JobInputs, UntunedJob

_log = logging.getLogger("cas")
_SAMPLE_WORDS, _INSPECTED_WORDS = 600, 20_000
_ENGLISH = frozenset(
    "the of and to that it with for you this have from are be not at by my what how is".split()  # noqa: SIM905
)
_ENGLISH_SHARE = 0.08
"""Of the words. English text has 15% to 30% of these, and other languages under 4%."""
_CASED_SHARE = 0.02


class Chooser:
    """It goes by rough speeds. Where the plan then refuses its choice, it makes a cheaper one."""

    def __init__(self, executor: Executor, meter: Meter, observer: Observer) -> None:
        self._executor, self._meter, self._observer = executor, meter, observer
        self._chosen: list[Candidate] = []
        self._refusal: InputError | None = None
        self._missing: list[Candidate] = []

    def refused(self, refusal: InputError) -> None:
        """Raises it, unless the choice was this one's."""
        if not self._chosen:
            raise refusal
        self._refusal = refusal

    def __call__(self, settings: Settings, corpus: Corpus) -> Settings:
        """With the base, or the two that are to race, and the reason."""
        if self._chosen[1:]:
            del self._chosen[1:]
            choice = "There is no room for a race. "
        else:
            before = f"{self._chosen[0].name} does not fit after all. " if self._chosen else ""
            self._chosen, choice = self._choose(settings, corpus)
            choice = before + choice
        names = tuple(each.name for each in self._chosen)
        choice += f"So {' races '.join(names)}{'' if names[1:] else ' is trained'}."
        if missing := ", ".join(each.name for each in self._missing):
            choice += f" These could not be downloaded: {missing}."
        self._observer.chose(choice)
        return replace(settings, bases=names, choice=choice)

    def _choose(self, settings: Settings, corpus: Corpus) -> tuple[list[Candidate], str]:
        text, device = describe(corpus), settings.hardware.device
        machine = ask_machine(self._executor, device, self._observer)
        seconds = self._meter.wall_seconds_left(1)
        listed = self._shortlist(settings, text, machine, seconds)
        choice = (
            f"For {format_seconds(seconds)} on this machine, and {text.words:,} words of "
            f"{'' if text.english else 'non-'}English text with{'' if text.cased else 'out'} case, "
        )
        if not listed[1:]:
            return listed, f"{choice}no other base is near in recorded runs, suits it and fits. "
        self._observer.doing("Trying the likeliest bases")
        found = _untuned(listed, corpus, settings.data.keep_whitespace, self._executor, device)
        untuned = dict(zip(listed, found, strict=True))
        nats = {each: forecast(each, text, machine, seconds, untuned[each]) for each in listed}
        best, *rest = sorted(listed, key=nats.__getitem__)
        scores = (f"{Path(c.name).name} {perplexity(untuned[c]):,.0f}" for c in (best, *rest))
        gaps = (f"{Path(c.name).name} {perplexity(nats[c] - nats[best]) - 1:.0%}" for c in rest)
        choice += (
            f"a sample's perplexities untuned are: {', '.join(scores)}. Recorded runs suggest "
            f"that training would leave {' and '.join(gaps)} behind. "
        )
        return finalists(nats, machine, seconds)[: 1 if settings.training else None], choice

    def _shortlist(
        self, settings: Settings, text: Text, machine: Machine, seconds: float
    ) -> list[Candidate]:
        """Downloaded. One that cannot be had, as when offline, gives way to the next."""
        suited = [c for c in CANDIDATES if c.whitespace or not settings.data.keep_whitespace]
        suited = [c for c in suited if c.decoder or settings.target != "transformers"]
        suited = [c for c in suited if c.suits(settings.limits)] or suited[:1]
        suited = [c for c in suited if not self._chosen or c.work < self._chosen[0].work]
        while offered := [each for each in suited if each not in self._missing]:
            if all(map(self._fetched, listed := shortlist(offered, text, machine, seconds))):
                return listed
        raise self._refusal or InputError(
            "No base can be downloaded, and none that `--base auto` knows is at hand. Check "
            "the network, or give --base a local folder."
        )

    def _fetched(self, candidate: Candidate) -> bool:
        if is_at_hand(candidate.name):
            return True
        _log.warning("Downloading %s (%d MB), to try it.", candidate.name, candidate.megabytes)
        try:
            with self._meter.paused():
                locate(candidate.name)
        except InputError:
            self._missing.append(candidate)
            return False
        return True


def describe(corpus: Corpus) -> Text:
    words, inspected = 0, list[str]()
    for segment in corpus.splits["train"]():
        own = segment.text.split()
        words += len(own if corpus.unit == "word" else segment.text) + segment.ends
        if len(inspected) < _INSPECTED_WORDS:
            inspected += (word for word in own if word != UNKNOWN_WORD)
    count = max(1, len(inspected))
    # One capital alone may be "I", or stand for a number, as in Penn Treebank.
    capitalised = sum(word != word.lower() and len(word) > 1 for word in inspected)
    return Text(
        english=sum(word.lower() in _ENGLISH for word in inspected) > _ENGLISH_SHARE * count,
        cased=capitalised > _CASED_SHARE * count and not in_capitals(corpus),
        words=words,
    )


def _untuned(
    listed: Sequence[Candidate],
    corpus: Corpus,
    keep_whitespace: bool,
    executor: Executor,
    device: str,
) -> Iterator[float]:
    """Each one's nats per word on the same text, in the same form."""
    bases: list[Base] = [pin_published(each.name, locate(each.name)) for each in listed]
    sample = replace(
        corpus, fingerprint=f"{corpus.fingerprint} head", splits={"valid": lambda: _head(corpus)}
    )
    for base, own in zip(bases, shared_conventions(bases, corpus, keep_whitespace), strict=True):
        tokens = tokenise(sample, Lexicon(base.tokenizer_file, own))
        inputs = JobInputs(base=base, tokens_folder=tokens, conventions=own)
        report = executor.run(UntunedJob(inputs=inputs, device=device, words=_SAMPLE_WORDS))
        if not report.figures:
            cause = report.error or f"Its worker {report.lost}."
            raise CasError(f"Cannot try {base.name}: {cause} Name a base with --base.")
        yield report.figures.valid.nats_per_word


def _head(corpus: Corpus) -> Iterator[Segment]:
    characters = 0
    for segment in corpus.splits["valid"]():
        yield segment
        if (characters := characters + len(segment.text)) > 6 * _INSPECTED_WORDS:
            return
