"""Views of a study and its trials."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

from cas.controller.budget import format_budget
from cas.controller.planning.front import front_models
from cas.controller.reporting.gains import Step, reason, steps_to
from cas.data.options import ReadOptions
from cas.records.metrics import ServingCost
from cas.records.studies import Study as StudyRecord
from cas.records.studies import StudyState
from cas.records.trials import Ending, Stage, TrialState, Verdict
from cas.records.trials import Trial as TrialRecord
from cas.schemas.base import Number, View, shared_fields
from cas.schemas.models import Best, Exported
from cas_spaces.architecture import Architecture, Cell, cells, in_words, train_flags
from cas_spaces.coordinates.target import Format, beyond_transformers


class Point(View):
    tokens: int
    """Trained on so far, with those of any weights that the trial went on from."""
    train_seconds: Number
    word_perplexity: Number


class Trial(View):
    number: int
    state: TrialState
    """A waiting trial is queued, or paused with its study."""
    stage: Stage
    round: int
    coordinate: str
    parent: int | None
    control: int | None
    """The trial that this one has to beat."""
    move: str
    architecture: Architecture
    layers: list[Cell]
    """From input to output."""
    coordinates: dict[str, str]
    """The architecture in words."""
    seed: int
    word_perplexity: Number | None
    """On the study's validation sample."""
    measure: Number | None
    """By the study's `select`, of its network alone. Lower is better."""
    verdict: Verdict | None
    reason: str | None
    """Why it was or was not kept, in plain words."""
    has_run: bool
    """False if it was dropped before it took a step."""
    curve: Sequence[Point]
    tokens: int
    device_seconds: Number
    train_seconds: Number
    evaluation_seconds: Number
    spent_seconds: Number
    """How much of the budget had gone when the trial was last written."""
    peak_memory_bytes: int
    trainable_parameters: int
    latency_seconds: Number | None
    size_bytes: int | None
    """Like the latency, of its network alone, and measured only under a limit."""
    ending: Ending | None
    """Why its run ended."""
    error: str | None
    beyond_transformers: str | None
    """What keeps it from being exported in the `transformers` format, if anything does."""
    command: str
    """Trains this architecture on the study's text, with the study's budget. REST alone has it."""

    @classmethod
    def of(cls, study: StudyRecord, trial: TrialRecord) -> Self:
        architecture = trial.architecture
        return cls(
            **shared_fields(cls, trial.progress)
            | shared_fields(cls, trial.proposal)
            | shared_fields(cls, trial),
            **shared_fields(cls, study.settings.serving_of(architecture)),
            layers=cells(architecture),
            reason=reason(trial),
            coordinates=in_words(architecture),
            beyond_transformers=_beyond_transformers(study, architecture),
            command=_command(study, trial),
        )


def _beyond_transformers(study: StudyRecord, architecture: Architecture) -> str | None:
    bases = study.plan.bases if study.plan else ()
    if not any(each.traits.is_decoder for each in bases if each.start.base == architecture.base):
        return "a base that is not a plain decoder"
    return next(beyond_transformers(replace(architecture, precision="float32")), None)


def _command(study: StudyRecord, trial: TrialRecord) -> str:
    data, teaching = study.settings.data, study.plan and study.plan.teaching
    teacher = teaching.name if teaching and trial.proposal.taught else None
    given = {"unit": data.unit, "window": study.settings.window, "teacher": teacher}
    words = ["--data", *data.paths]
    for name, value in (data.as_keywords() | given).items():
        flag = name.replace("_", "-")
        if value:
            words += [f"--{flag}"] if value is True else [f"--{flag}", str(value)]
        elif value != getattr(ReadOptions, name, None):
            words.append(f"--no-{flag}")
    words += [] if study.settings.blend else ["--blend", "none"]
    words += ["--public-text"] * (study.settings.public_text and not data.is_named)
    words += ["--budget", format_budget(study.budget), "--out", "model"]
    return f"cas train {train_flags(trial.architecture)} {shlex.join(words)}"


class Budget(View):
    kind: Literal["wall", "device"]
    total_seconds: float
    spent_seconds: Number


class Protocol(View):
    window: int
    stride: int
    sample_words: int
    dropped: Sequence[str]


class StudySummary(View):
    """`unit` and `protocol` are null until a study has its plan."""

    study: str
    state: StudyState
    """`starting` until it has its plan and workers, and `interrupted` if its driver died."""
    created_at: float
    """Seconds since the epoch."""
    error: str | None
    refused_key: str | None
    """The part of the request that was at fault, if its start was refused."""
    warnings: Sequence[str]
    bases: list[str]
    choice: str | None
    """Why `--base auto` took them."""
    data: str
    fingerprint: str
    """Equal for studies of the same text. Empty until it has its plan."""
    losses: Sequence[str] | None
    """What the text has that its models are not charged for, such as case."""
    unit: str | None
    strategy: str
    """`train` for a study of `cas train`."""
    select: str | None
    """What chooses among its trials in place of perplexity: wer, or a function's name."""
    awaited_teacher: str | None
    """The plan's teacher, until it has written its text."""
    seed: int
    protocol: Protocol | None
    budget: Budget
    limits: ServingCost
    target: Format
    best: Best | None
    out: Path | None
    """Where a study of `cas train` is exported to."""

    @classmethod
    def of(cls, study: StudyRecord, **more: Any) -> Self:
        settings, plan, best = study.settings, study.plan, study.best
        unit = protocol = None
        teaching = plan and plan.teaching_to_come
        if plan:
            recipe = (plan.of(best.architecture) if best else plan.bases[0]).recipe
            unit, dropped = settings.conventions[0].unit, settings.conventions[0].drop
            protocol = Protocol(
                **shared_fields(Protocol, recipe), sample_words=plan.sample_words, dropped=dropped
            )
        own: dict[str, Any] = {
            "study": study.name,
            "warnings": study.warnings or (),
            "bases": list(dict.fromkeys(settings.bases)),
            "data": settings.corpus,
            "unit": unit,
            "awaited_teacher": teaching.name if teaching else None,
            "protocol": protocol,
            "budget": Budget(kind=study.budget_kind, **shared_fields(Budget, study)),
            "best": Best.of(best) if best else None,
            "out": settings.training.out if settings.training else None,
        }
        return cls(**shared_fields(cls, settings) | shared_fields(cls, study) | own | more)


class Study(StudySummary):
    trials: list[Trial]
    waiting: list[Trial]
    """Trials that will run, or go on, when a worker is free for them."""
    front: list[int]
    """The trials that no other beats on both perplexity and what is limited, cheapest first."""
    front_models: list[Best]
    """The same, each as `cas export --trial` gives it."""
    gains: list[Step]

    @classmethod
    def with_trials(cls, study: StudyRecord, trials: Sequence[TrialRecord], since: int = 0) -> Self:
        views = [Trial.of(study, trial) for trial in trials[since:]]
        waiting = [trial for trial in views if trial.state == "waiting"]
        others = [trial for trial in views if trial.state != "waiting"]
        models = [Best.of(each) for each in front_models(trials, study.settings, study.best)]
        return cls.of(
            study,
            trials=others,
            waiting=waiting,
            front=[model.trial for model in models],
            front_models=models,
            gains=steps_to(study.best, trials),
        )


class Trained(Exported):
    state: StudyState
    budget: Budget
