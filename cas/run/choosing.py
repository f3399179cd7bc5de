"""Carrying out `--base auto`: look at the text and the machine, then check the choice."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import islice

from cas.controller.budget import Meter, format_seconds
from cas.controller.planning.bases import (
    CANDIDATES,
    Candidate,
    TextProfile,
    shortlist,
    suited_bases,
    within_limits,
)
from cas.controller.policy import POLICY
from cas.data.lexicon import UNKNOWN_WORD, Lexicon
from cas.data.summary import in_capitals
from cas.data.text import Corpus, Segment, Split
from cas.data.tokens import tokenise
from cas.errors import CasError, InputError
from cas.pretrained.base import Base
from cas.pretrained.hub import is_at_hand, locate
from cas.pretrained.pinning import pin_published
from cas.progress import Observer
from cas.records.studies import Settings
from cas.run.preparation import shared_conventions
from cas_workers.executors.interface import Executor
from cas_workers.jobs import JobInputs, ShapeJob, UntunedJob

_log = logging.getLogger("cas")
_SAMPLE_WORDS, _INSPECTED_WORDS = 600, 20_000
_ENGLISH = frozenset(
    "the of and to that it with for you this have from are be not at by my what how is".split()  # noqa: SIM905
)
_ENGLISH_SHARE = 0.08
"""Of the words. English text has 15% to 30% of these, and other languages under 4%."""
_CASED_SHARE = 0.02
_HEAD_CHARACTERS = {"valid": 120_000, "train": 5_000_000}
"""Enough for a sample to score, and for most of the corpus's vocabulary."""

_Choice = tuple[list[Candidate], str]


class _MissingError(Exception):
    """A candidate cannot be downloaded."""


class Chooser:
    """It goes by rough speeds. Where the plan then refuses its choice, it makes a smaller one."""

    def __init__(self, executor: Executor, meter: Meter, observer: Observer) -> None:
        self._executor, self._meter, self._observer = executor, meter, observer
        self._chosen: Candidate | None = None
        self._refusal: InputError | None = None
        self._missing: list[Candidate] = []

    def refused(self, refusal: InputError) -> None:
        """Raises it, unless the choice was this one's."""
        if self._refusal or not self._chosen:
            raise refusal
        self._refusal = refusal

    def __call__(self, settings: Settings, corpus: Corpus) -> Settings:
        """With the bases, and the reason for them."""
        text, machine = describe(corpus), self._executor.machine()
        seconds = self._meter.wall_seconds_left()
        smaller = CANDIDATES[: CANDIDATES.index(self._chosen)] if self._chosen else CANDIDATES
        needs_decoder = settings.data.keep_whitespace or settings.target == "transformers"
        offered = [each for each in smaller if each.decoder or not needs_decoder]
        choose = self._for_limits if settings.limits else self._for_budget
        while offered := [each for each in offered if each not in self._missing]:
            with suppress(_MissingError):  # As when offline. It gives way to the next.
                chosen, why = choose(
                    suited_bases(offered, text, machine, seconds), settings, corpus
                )
                break
        else:
            raise self._refusal or InputError(
                "No base can be downloaded, and none that `--base auto` knows is at hand. Check "
                "the network, or give --base a local folder."
            )
        reasons = [f"{self._chosen.name} does not fit after all."] if self._chosen else []
        reasons.append(
            f"For {'' if text.english else 'non-'}English text with{'' if text.cased else 'out'} "
            f"case, and {format_seconds(seconds)} on this machine, {why}"
        )
        if missing := ", ".join(each.name for each in self._missing):
            reasons.append(f"These could not be downloaded: {missing}.")
        self._chosen, self._refusal = chosen[0], None
        self._observer.chose(choice := " ".join(reasons))
        return replace(settings, bases=tuple(each.name for each in chosen), choice=choice)

    def _for_budget(self, suited: list[Candidate], settings: Settings, corpus: Corpus) -> _Choice:
        chosen, *smaller = listed = shortlist(suited)
        why, bases = (
            f"{chosen.name} is the largest base that can be trained.",
            [*map(self._pinned, listed)],
        )
        if smaller:
            self._observer.doing("Checking the base on your text")
            own, other = map(self._untuned, _inputs(bases, corpus, "valid", settings))
            why += (
                f" Untuned, its perplexity on a sample is {own:,.0f}, and that of "
                f"{smaller[0].name} is {other:,.0f}."
            )
            chosen = smaller[0] if own > POLICY.untuned_ratio * other else chosen
        return [chosen], f"{why} So {chosen.name} is trained."

    def _for_limits(self, suited: list[Candidate], settings: Settings, corpus: Corpus) -> _Choice:
        @cache
        def share(candidate: Candidate) -> float:
            (inputs,) = _inputs([self._pinned(candidate)], corpus, "train", settings)
            job = ShapeJob(
                inputs=inputs,
                settled={"target": settings.target},
                space=settings.space,
                limits=settings.limits,
            )
            return max(self._executor.answer(job).serving.against(settings.limits))

        self._observer.doing("Measuring the bases against the limits")
        shares = within_limits(suited, describe(corpus), settings.limits, share)
        taken = (f"{each.name} takes {share:.0%}" for each, share in shares.items())
        ending = "They race, with the first pruned" if len(shares) > 1 else "It is pruned to fit"
        ending = ending if max(shares.values()) > 1 else "It is the largest base that fits"
        return [*shares], f"{' and '.join(taken)} of the limit, unpruned. {ending}."

    def _pinned(self, candidate: Candidate) -> Base:
        if not is_at_hand(candidate.name):
            _log.warning("Downloading %s (%d MB), to try it.", candidate.name, candidate.megabytes)
        try:
            with self._meter.paused():
                source = locate(candidate.name)
        except InputError:
            self._missing.append(candidate)
            raise _MissingError from None
        return pin_published(candidate.name, source)

    def _untuned(self, inputs: JobInputs) -> float:
        """Its word perplexity."""
        job = UntunedJob(inputs=inputs, words=_SAMPLE_WORDS)
        if not (report := self._executor.run(job)).untuned:
            cause = report.error or f"Its worker {report.lost}."
            raise CasError(f"Cannot try {inputs.base.name}: {cause} Name a base with --base.")
        return report.untuned.word_perplexity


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


def _inputs(
    bases: Sequence[Base], corpus: Corpus, split: Split, settings: Settings
) -> Iterator[JobInputs]:
    """With the start of one split, in the same form for all."""

    def head() -> Iterator[Segment]:
        characters = 0
        for segment in corpus.splits[split]():
            yield segment
            if (characters := characters + len(segment.text)) > _HEAD_CHARACTERS[split]:
                return

    sample = replace(corpus, fingerprint=f"{corpus.fingerprint} head", splits={split: head})
    conventions = shared_conventions(bases, corpus, settings.data.keep_whitespace)
    for base, own in zip(bases, conventions, strict=True):
        tokens = tokenise(sample, Lexicon(base.tokenizer_file, own))
        yield JobInputs(base=base, tokens_folder=tokens, conventions=own)
