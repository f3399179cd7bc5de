"""Views of studies side by side."""

from collections.abc import Mapping, Sequence
from typing import Self

from cas.controller.reporting import comparing
from cas.controller.reporting.comparing import seed_name
from cas.records.metrics import Gain
from cas.records.studies import Study as StudyRecord
from cas.records.trials import Trial as TrialRecord
from cas.schemas.base import Number, View
from cas.schemas.studies import StudySummary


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
        return cls(groups=views)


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
