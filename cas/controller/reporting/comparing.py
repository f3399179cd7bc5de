"""Studies side by side: which are seeds of one another, and which perplexities can be compared."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, variance

from cas.controller.search.verdicts import interval
from cas.records.metrics import Gain, Metrics, students_t
from cas.records.studies import Hardware, Study
from cas.records.trials import Trial


def seed_name(stem: str, seed: int) -> str:
    return f"{stem}-seed{seed}"


def by_seeds(studies: Sequence[Study]) -> list[list[Study]]:
    """Groups of those that were asked the same but for the seed, in the order given."""
    groups: list[list[Study]] = []
    for study in studies:
        same = (g for g in groups if _asked(g[0]) == _asked(study))
        new = (g for g in same if all(each.settings.seed != study.settings.seed for each in g))
        if group := next(new, None):
            group.append(study)
        else:
            groups.append([study])
    return groups


def _asked(study: Study) -> object:
    settings = study.settings
    flags = settings.training and settings.training.flags
    plain = replace(settings, seed=0, seeds=(), training=None, hardware=Hardware(), choice=None)
    # Under a limit a base is listed once for each shape, and timings decide how many there are.
    bases = tuple(dict.fromkeys(settings.bases))
    plain = replace(plain, bases=bases, shapes=(), conventions=(), refused_key=None)
    return plain, flags, study.budget_kind, study.total_seconds


def finished_metrics(group: Sequence[Study], split: str) -> list[Metrics]:
    """Of those that have finished: until then, only the network is scored, on a sample."""
    found = (getattr(s.best, split) for s in group if s.best and s.best.is_scored)
    return [each for each in found if each]


def obstacle(ours: Sequence[Study], theirs: Sequence[Study]) -> str | None:
    """Why their perplexities do not measure the same thing, if they do not."""
    if not finished_metrics(ours, "valid"):
        return "It has no finished model yet."
    if not finished_metrics(theirs, "valid"):
        return "The first has none."
    one, other = (next(s for s in g if s.best).settings for g in (ours, theirs))
    if one.fingerprint != other.fingerprint:
        return "It was measured on another text."
    if one.losses is None or other.losses is None:
        is_same = (one.bases, one.conventions) == (other.bases, other.conventions)
        return None if is_same else "Its base may be charged for other things, such as case."
    if lost := set(one.losses) ^ set(other.losses):
        return f"Only one of the two is charged for {' and '.join(sorted(lost))}."
    return None


def paired_gain(ours: Sequence[Study], theirs: Sequence[Study], split: str) -> Gain | None:
    """Of one side's mean perplexity over the other's, on the same passages.

    With several seeds on a side, their spread widens the interval.
    """
    sides = [[s.best for s in g if s.best and split in s.best.blocks] for g in (ours, theirs)]
    scored = {(getattr(b, split).words, len(b.blocks[split])) for side in sides for b in side}
    if not all(sides) or len(scored) > 1:
        return None
    own, other = (map(fmean, zip(*(b.blocks[split] for b in side), strict=True)) for side in sides)
    gain = interval([b - a for a, b in zip(own, other, strict=True)])
    seeds = [[getattr(b, split).nats_per_word for b in side] for side in sides if side[1:]]
    spread = math.sqrt(sum(variance(each) / len(each) for each in seeds))
    draws = 1 + sum(len(each) - 1 for each in seeds)
    margin = math.hypot(gain.high - gain.mean, students_t(draws) * spread)
    after, before = (fmean(getattr(b, split).word_perplexity for b in side) for side in sides)
    mean = math.log(before / after)
    return Gain(mean=mean, low=mean - margin, high=mean + margin)


def best_so_far(trials: Sequence[Trial]) -> list[tuple[float, float]]:
    """Seconds of the budget, and perplexity on the sample, at each new low."""
    points = sorted(
        (t.spent_seconds - t.progress.train_seconds + p.train_seconds, p.word_perplexity)
        for t in trials
        for p in t.progress.curve
        if t.state != "failed" and math.isfinite(p.nats_per_word)
    )
    lows: list[tuple[float, float]] = []
    for seconds, value in points:
        if not lows or value < lows[-1][1]:
            lows.append((max(0, seconds), value))
    return lows
