"""Views of studies side by side."""

from collections.abc import Mapping, Sequence
from math import isclose
from statistics import fmean
from typing import Self

from cas.controller.budget import format_seconds
from cas.controller.reporting import comparing
from cas.controller.reporting.comparing import seed_name
from cas.records.metrics import Gain
from cas.records.studies import Study as StudyRecord
from cas.records.trials import Trial as TrialRecord
from cas.schemas.base import Number, View
from cas.schemas.studies import StudySummary

_EQUAL_WORK = 0.1
"""How far two studies' tokens and seconds may differ, as a share, for their work to be equal."""


class Spread(View):
    """Word perplexity over a group's finished seeds."""

    mean: Number
    low: Number
    high: Number
    seeds: int
    complete: bool
    """False if any of them scored only a part of the split."""
    gain: Gain | None
    """In nats per word over the first group, with a 95% interval, where both scored one text."""


class Group(View):
    """Studies that differ in nothing but their seed."""

    name: str
    studies: list[StudySummary]
    valid: Spread | None
    test: Spread | None
    incomparable: str | None
    """Why its perplexities cannot be set against the first group's, if they cannot."""
    answer: str = ""
    """How it stands against the first group on validation text, and whether they did equal work."""
    curves: list[list[tuple[Number, Number]]]
    """Each study's best perplexity so far on its own sample, by seconds of the budget."""


class Comparison(View):
    groups: list[Group]

    @classmethod
    def of(
        cls, studies: Sequence[StudyRecord], trials: Mapping[str, Sequence[TrialRecord]]
    ) -> Self:
        groups, views = comparing.by_seeds(studies), []
        for group in groups:
            first, is_first = group[0], group is groups[0]
            obstacle = None if is_first else comparing.obstacle(group, groups[0])
            rival = None if is_first or obstacle else groups[0]
            stem, seeded, _ = first.name.rpartition(seed_name("", first.settings.seed))
            stem = stem if seeded else f"{first.name} and {len(group) - 1} more"
            view = Group(
                name=stem if group[1:] else first.name,
                studies=[StudySummary.of(each) for each in group],
                valid=_spread(group, rival, "valid"),
                test=_spread(group, rival, "test"),
                incomparable=obstacle,
                curves=[comparing.best_so_far(trials[each.name]) for each in group],
            )
            views.append(view)
            view.answer = _answer(view, views[0])
        return cls(groups=views)


def _answer(own: Group, first: Group) -> str:
    if own.incomparable:
        return f"{own.name} cannot be compared with {first.name}. {own.incomparable}"
    if not (own.valid and first.valid):
        return f"{own.name} has no finished model yet."
    found = f"validation perplexity of {own.valid.mean:,.2f}"
    if own is first:
        return f"{own.name} has a {found}."
    if not (gain := own.valid.gain):
        return f"{own.name} has a {found}, and {first.name} was not scored on the same passages."
    verdict = "better" if gain.mean > 0 else "worse"
    verdict = f"not clearly {verdict}" if gain.low <= 0 <= gain.high else verdict
    (tokens, seconds), (other_tokens, other_seconds) = work = _work(own), _work(first)
    is_equal = all(isclose(*pair, rel_tol=_EQUAL_WORK) for pair in zip(*work, strict=True))
    return (
        f"{own.name} is {verdict} than {first.name}: a {found} against {first.valid.mean:,.2f}, "
        f"a gain of {1 - own.valid.mean / first.valid.mean:+.1%}. The work was "
        f"{'about' if is_equal else 'not'} equal: its model trained on {tokens:,.0f} tokens "
        f"against {other_tokens:,.0f}, and its study took {format_seconds(seconds)} against "
        f"{format_seconds(other_seconds)}."
    )


def _work(group: Group) -> tuple[float, float]:
    """The mean tokens behind its finished models, and the mean seconds spent on them."""
    done = [(s.best, s.budget) for s in group.studies if s.best and (s.best.test or s.best.blend)]
    return fmean(b.tokens_trained or 0 for b, _ in done), fmean(b.spent_seconds for _, b in done)


def _spread(group: list[StudyRecord], rival: list[StudyRecord] | None, split: str) -> Spread | None:
    found = comparing.finished_metrics(group, split)
    if not (values := [each.word_perplexity for each in found]):
        return None
    return Spread(
        mean=sum(values) / len(values),
        low=min(values),
        high=max(values),
        seeds=len(values),
        complete=all(each.complete for each in found),
        gain=comparing.paired_gain(group, rival, split) if rival else None,
    )
