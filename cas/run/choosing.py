"""Carrying out `--base auto`: look at the text and the machine, then check the choice."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from cas.controller.budget import Meter, format_seconds
from cas.controller.planning.bases import CANDIDATES, Candidate, TextProfile, shortlist
from cas.controller.policy import POLICY
from cas.data.lexicon import UNKNOWN_WORD, Lexicon
from cas.data.summary import in_capitals
from cas.data.text import Corpus, Segment
from cas.data.tokens import tokenise
from cas.errors import CasError, InputError
from cas.pretrained.base import Base
from cas.pretrained.hub import is_at_hand, locate
from cas.pretrained.pinning import pin_published
from cas.progress import Observer
from cas.records.plans import Machine
from cas.records.studies import Settings
from cas.run.preparation import shared_conventions
from cas_workers.executors.interface import Executor
from cas_workers.jobs import Job, JobInputs, UntunedJob

_log = logging.getLogger("cas")
_SAMPLE_WORDS, _INSPECTED_WORDS = 600, 20_000
_ENGLISH = frozenset(
    "the of and to that it with for you this have from are be not at by my what how is".split()  # noqa: SIM905
)
_ENGLISH_SHARE = 0.08
"""Of the words. English text has 15% to 30% of these, and other languages under 4%."""
_CASED_SHARE = 0.02


class Chooser:
    """It goes by rough speeds. Where the plan then refuses its choice, it makes a smaller one."""

    def __init__(self, executor: Executor, meter: Meter, observer: Observer, device: str) -> None:
        self._executor, self._meter, self._observer = executor, meter, observer
        self._device = device
        self._chosen: Candidate | None = None
        self._refusal: InputError | None = None
        self._missing: list[Candidate] = []

    def machine(self) -> Machine:
        machine = self._executor.answer(Job(device=self._device)).machine
        assert machine
        return machine

    def refused(self, refusal: InputError) -> None:
        """Raises it, unless the choice was this one's."""
        if not self._chosen:
            raise refusal
        self._refusal = refusal

    def __call__(self, settings: Settings, corpus: Corpus) -> Settings:
        """With the base, and the reason for it."""
        text, machine, seconds = describe(corpus), self.machine(), self._meter.wall_seconds_left()
        reasons = [f"{self._chosen.name} does not fit after all."] if self._chosen else []
        self._chosen, *smaller = listed = self._shortlist(settings, text, machine, seconds)
        reasons.append(
            f"For {'' if text.english else 'non-'}English text with{'' if text.cased else 'out'} "
            f"case, {self._chosen.name} is the largest base that {format_seconds(seconds)} can "
            "train on this machine."
        )
        if smaller:
            self._observer.doing("Checking the base on your text")
            own, other = _untuned(listed, corpus, settings, self._executor)
            reasons.append(
                f"Untuned, its perplexity on a sample is {own:,.0f}, and that of {smaller[0].name} "
                f"is {other:,.0f}."
            )
            self._chosen = smaller[0] if own > POLICY.untuned_ratio * other else self._chosen
        reasons.append(f"So {self._chosen.name} is trained.")
        if missing := ", ".join(each.name for each in self._missing):
            reasons.append(f"These could not be downloaded: {missing}.")
        self._observer.chose(choice := " ".join(reasons))
        return replace(settings, bases=(self._chosen.name,), choice=choice)

    def _shortlist(
        self, settings: Settings, text: TextProfile, machine: Machine, seconds: float
    ) -> list[Candidate]:
        """Downloaded. One that cannot be had, as when offline, gives way to the next."""
        smaller = CANDIDATES[: CANDIDATES.index(self._chosen)] if self._chosen else CANDIDATES
        needs_decoder = settings.data.keep_whitespace or settings.target == "transformers"
        suited = [each for each in smaller if each.decoder or not needs_decoder]
        suited = [each for each in suited if each.suits(settings.limits)] or suited[:1]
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


def describe(corpus: Corpus) -> TextProfile:
    words = (word for segment in corpus.splits["train"]() for word in segment.text.split())
    inspected = [word for word in islice(words, _INSPECTED_WORDS) if word != UNKNOWN_WORD]
    count = max(1, len(inspected))
    # One capital alone may be "I", or stand for a number, as in Penn Treebank.
    capitalised = sum(word != word.lower() and len(word) > 1 for word in inspected)
    return TextProfile(
        english=sum(word.lower() in _ENGLISH for word in inspected) > _ENGLISH_SHARE * count,
        cased=capitalised > _CASED_SHARE * count and not in_capitals(corpus),
    )


def _untuned(
    listed: Sequence[Candidate], corpus: Corpus, settings: Settings, executor: Executor
) -> Iterator[float]:
    """Each one's word perplexity on the same text, in the same form."""
    device, keep_whitespace = settings.hardware.device, settings.data.keep_whitespace
    bases: list[Base] = [pin_published(each.name, locate(each.name)) for each in listed]
    sample = replace(
        corpus, fingerprint=f"{corpus.fingerprint} head", splits={"valid": lambda: _head(corpus)}
    )
    for base, own in zip(bases, shared_conventions(bases, corpus, keep_whitespace), strict=True):
        tokens = tokenise(sample, Lexicon(base.tokenizer_file, own))
        inputs = JobInputs(base=base, tokens_folder=tokens, conventions=own)
        report = executor.run(UntunedJob(inputs=inputs, device=device, words=_SAMPLE_WORDS))
        if not report.held_out:
            cause = report.error or f"Its worker {report.lost}."
            raise CasError(f"Cannot try {base.name}: {cause} Name a base with --base.")
        yield report.held_out.valid.word_perplexity


def _head(corpus: Corpus) -> Iterator[Segment]:
    characters = 0
    for segment in corpus.splits["valid"]():
        yield segment
        if (characters := characters + len(segment.text)) > 6 * _INSPECTED_WORDS:
            return
