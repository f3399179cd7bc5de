"""`--base auto`: which base would end up best, foretold from the records."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from cas.controller.priors import Record, records
from cas.records import Machine, Serving

AUTO = "auto"

_TRAINING_SHARE, _WORKING_SHARE = 0.65, 0.9
_LEAST_SCORING_TOKENS = 5300
"""A study's least scoring takes as long as training on so many, in float32."""
_LEAST_TOKENS = 4000
_SHORTLIST_NATS, _SHORTLIST = 0.3, 3
_DOUBT_NATS = 0.04
"""A race costs the winner a tenth of its time, so only a nearer rival than this gets one."""
_DAMPING = 0.75
"""Past the end of a recorded curve, each doubling gains this share of the last one's gain."""
_FRESH_EPOCHS = 3
"""However often a text is read, it is worth no more than this many times as much new text."""
_INT8_SPEED = 5e10
"""Multiply-adds a second on one core, in scoring a short text."""
_OTHER_WORK = 1500
"""All but the matrix products take as long as this much more width would, in float32."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Candidate:
    """All are under the Apache 2.0 or the MIT licence."""

    name: str
    megabytes: int
    """To download."""
    width: int
    work: float
    """Multiply-adds to train on one token."""
    english: bool = True
    others: bool = True
    cased: bool = True
    whitespace: bool = True
    """Whether it can spell line breaks and indentation."""
    decoder: bool = True

    def suits(self, limits: Serving) -> bool:
        """Whether, in int8, half of it would meet them. Past that, a smaller base does better."""
        weights = self.work / 3 / 2
        return Serving(latency_seconds=32 * weights / _INT8_SPEED, size_bytes=int(weights)).meets(
            limits
        )

    def tokens(self, machine: Machine, seconds: float) -> float:
        """Roughly what a budget buys: within a factor of two is enough."""
        other = _OTHER_WORK / self.width * (0.1 if machine.gpu else 0.25) / machine.scoring_speed
        scoring = _LEAST_SCORING_TOKENS * self.work * (1 / machine.scoring_speed + other)
        training = min(_TRAINING_SHARE * seconds, _WORKING_SHARE * seconds - scoring)
        return max(1, training / self.work / (1 / machine.training_speed + other))

    def fits(self, machine: Machine, seconds: float) -> bool:
        memory_bytes = 1e9 + 30 * self.work / 3
        return memory_bytes < machine.memory_bytes and self.tokens(machine, seconds) > _LEAST_TOKENS


CANDIDATES = (
    Candidate(
        name="bert-tiny",
        megabytes=18,
        width=128,
        work=2.4e6,
        cased=False,
        whitespace=False,
        decoder=False,
    ),
    Candidate(name="distilgpt2", megabytes=355, width=768, work=1.45e8),
    Candidate(name="HuggingFaceTB/SmolLM2-135M", megabytes=272, width=576, work=3.55e8),
    Candidate(name="HuggingFaceTB/SmolLM2-360M", megabytes=727, width=960, work=1.0e9),
    Candidate(
        name="xlm-roberta-base",
        megabytes=1125,
        width=768,
        work=5.2e8,
        english=False,
        whitespace=False,
        decoder=False,
    ),
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Text:
    english: bool
    cased: bool
    words: int
    """Of training text."""


def forecast(
    base: Candidate, text: Text, machine: Machine, seconds: float, untuned: float | None = None
) -> float:
    """The finished model's nats per word on the recorded texts, or given `untuned`, on this one.

    Training is taken to remove the same share of a base's untuned nats as it did there.
    """
    tokens = _effective(base.tokens(machine, seconds), 1.3 * text.words)
    return fmean(
        _nats_after(record, tokens) * (untuned / record.untuned if untuned else 1)
        for record in _records_of(base, text.english)
    )


def _records_of(base: Candidate, english: bool) -> list[Record]:
    """Its longest on each whole corpus: every candidate has a record on the same ones."""
    own = [r for r in records() if (r.base, r.english) == (base.name, english)]
    own.sort(key=lambda record: record.reference.tokens)
    return list({record.corpus: record for record in own if ":" not in record.corpus}.values())


def _effective(tokens: float, corpus_tokens: float) -> float:
    most = _FRESH_EPOCHS * corpus_tokens
    return most * -math.expm1(-tokens / most)


def _nats_after(record: Record, tokens: float) -> float:
    """Along the curve against the logarithm of the tokens."""
    curve = [
        (math.log2(_effective(at, record.corpus_tokens)), nats)
        for at, nats in record.learning_curve()
    ]
    place, last = math.log2(tokens), curve[-1]
    if place > last[0]:
        (x, y), doublings = curve[max(0, len(curve) - 3)], place - last[0]
        damped = _DAMPING * (1 - _DAMPING**doublings) / (1 - _DAMPING)
        nats = last[1] - max(0, y - last[1]) / (last[0] - x) * damped
    else:
        (x, y), (x2, y2) = next(pair for pair in pairwise(curve) if place <= pair[1][0])
        nats = y + (y2 - y) * (place - x) / (x2 - x)
    return nats


def shortlist(
    offered: Sequence[Candidate], text: Text, machine: Machine, seconds: float
) -> list[Candidate]:
    """Those worth downloading, likeliest first. One that loses the text's case is a last resort."""
    suited = [each for each in offered if (each.english if text.english else each.others)]
    fitting = [each for each in suited if each.fits(machine, seconds)]
    if not (whole := [each for each in fitting if each.cased or not text.cased] or fitting):
        return [min(offered, key=lambda each: each.work)]
    nats = {each: forecast(each, text, machine, seconds) for each in whole}
    near = [each for each in whole if nats[each] < min(nats.values()) + _SHORTLIST_NATS]
    return sorted(near, key=nats.__getitem__)[:_SHORTLIST]


def finalists(
    forecasts: Mapping[Candidate, float], machine: Machine, seconds: float
) -> list[Candidate]:
    """The best, and the next if it is too close to call and there is time for a race."""
    ranked = sorted(forecasts, key=forecasts.__getitem__)
    near = [each for each in ranked[:2] if forecasts[each] < forecasts[ranked[0]] + _DOUBT_NATS]
    return near if all(each.fits(machine, seconds / 3) for each in near) else near[:1]
