"""The requests and the views that the command line, REST and Python share.

The names of these classes and of their fields are public, through JSON and OpenAPI.
"""

import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WithJsonSchema, model_validator

from cas import records
from cas.controller.budget import format_budget, parse_budget
from cas.controller.costs import cost
from cas.controller.planning.bases import AUTO
from cas.controller.planning.evaluation import final_evaluation
from cas.controller.planning.limits import front, parse_limits
from cas.controller.reporting import comparing
from cas.controller.reporting.comparing import seed_name
from cas.controller.reporting.gains import Cause, reason, steps_to
from cas.controller.reporting.outline import outline
from cas.controller.search.strategies import strategy_named
from cas.data.sources import DataSpec
from cas.data.text import Layout, Unit
from cas.errors import InputError, about
from cas.values import explain
from cas_spaces.architecture import Architecture, Cell, cells, in_words, train_flags
from cas_spaces.coordinates.precision import Precision
from cas_spaces.coordinates.target import Format

MAX_BASES, MAX_SEEDS = 8, 32

Device = Literal["auto", "cpu", "cuda"]
Line = Annotated[str, Field(min_length=1, max_length=1000, pattern=r"^[^\x00-\x1f]*$")]
Figure = Annotated[float, WithJsonSchema({"anyOf": [{"type": "number"}, {"type": "null"}]})]
"""One that is not finite is written as null."""


class Body(BaseModel):
    """Making one checks all that can be checked without opening a model or a corpus."""

    model_config = ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True)

    @classmethod
    def of(cls, **values: Any) -> Self:
        """For a caller in this process, who gets an `InputError`."""
        try:
            return cls.model_validate(values, strict=False)
        except ValidationError as error:
            first = error.errors()[0]
            refusal = InputError(explain(first, first["loc"][:1]))
            refusal.key = key_at_fault(first, first["loc"])
            raise refusal from None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """From those of a function's arguments that it has a field for."""
        return cls.of(**{name: arguments[name] for name in cls.model_fields if name in arguments})


def key_at_fault(error: Mapping[str, Any], keys: Sequence[object]) -> str | None:
    """Of one of pydantic's errors."""
    return getattr(error.get("ctx", {}).get("error"), "key", str(keys[0]) if keys else None)


def _check_range(flag: str, value: int | None, lowest: int, highest: int) -> None:
    if value is not None and not lowest <= value <= highest:
        raise InputError(f"{flag} must be from {lowest} to {highest}, not {value}.")


class NewStudy(Body):
    """The flags of `cas search`. Over REST, paths start from the server's `--data-root`."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"base": "bert-tiny", "data": "ptb", "budget": "5min"}]}
    )

    base: str = AUTO
    """An alias, Hub id, folder or study, or auto. Several, between commas, race."""
    budget: str
    """Wall time (45s, 10min, 2h, 1d) or device time (3gpu-hours, 0.5gpu-days)."""
    data: str | list[str] = "ptb"
    field: str | None = None
    unit: Unit | None = None
    encoding: str | None = None
    header: bool | None = None
    read_as: Literal["text", "kaldi"] | None = None
    keep_whitespace: bool = False
    """Whether line breaks and indentation are modelled, and charged for."""
    old_data: str | list[str] | None = None
    """What a base that CAS made was trained on. Its figure on that is given before and after."""
    study: str | None = None
    strategy: str = "coordinate"
    space: str | None = None
    """By default, the strategy's own preset."""
    blend: Literal["auto", "none"] = "auto"
    """Whether the winner is mixed with an n-gram model and a cache, where those help."""
    public_text: bool = False
    """Whether the text holds no secrets, so that the blend may keep its rare phrases."""
    max_latency: str | None = None
    """As 20ms: the most that scoring one text of 32 tokens may take, on one thread of the CPU."""
    max_size: str | None = None
    """As 100MB: the most that the export may take."""
    target: Format = "cas"
    """The export format that the winner must fit."""
    workers: int | None = None
    device: Device = "auto"
    seed: int = 0
    seeds: list[int] | None = None
    """One study for each, in turn, each with the whole budget and named NAME-seedN."""
    steps: int | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        with about("budget"):
            parse_budget(self.budget)
        parse_limits(self.max_latency, self.max_size)
        with about("strategy"):
            strategy_named(self.strategy)
        if self.seeds is not None:
            _check_range("The number of --seeds", len(self.seeds), 1, MAX_SEEDS)
            for seed in self.seeds:
                _check_range("Each of --seeds", seed, 0, 2**32 - 1)
            if self.seed or len(set(self.seeds)) < len(self.seeds):
                raise InputError("Give --seeds different numbers, and leave out --seed.")
        _check_range("--workers", self.workers, 1, 1024)
        _check_range("--seed", self.seed, 0, 2**32 - 1)
        _check_range("--steps", self.steps, 1, 10**9)
        if not 1 <= len(self.bases) <= MAX_BASES:
            raise InputError(f"Give --base from 1 to {MAX_BASES} models, as bert-tiny,gpt2.")
        if AUTO in self.bases and self.bases[1:]:
            raise InputError("--base auto stands alone: give it, or name the bases to race.")
        most = records.MAX_NAME_LENGTH - (len(seed_name("", max(self.seeds))) if self.seeds else 0)
        name = "any" if self.study is None else self.study
        if not records.is_valid_name(name) or name in (".", "..") or len(name) > most:
            raise InputError(
                f"Give --study a name of 1 to {most} printable characters, "
                "with no space at either end."
            )
        return self

    @property
    def bases(self) -> list[str]:
        return list(dict.fromkeys(filter(None, map(str.strip, self.base.split(",")))))

    @property
    def limits(self) -> records.Serving:
        return parse_limits(self.max_latency, self.max_size)

    @property
    def data_spec(self) -> DataSpec:
        return self._spec(self.data)

    @property
    def old_data_spec(self) -> DataSpec | None:
        return self._spec(self.old_data) if self.old_data else None

    def _spec(self, data: str | list[str]) -> DataSpec:
        reading = self.model_dump(
            include={"field", "unit", "encoding", "keep_whitespace", "header", "read_as"}
        )
        return DataSpec(paths=(data,) if isinstance(data, str) else tuple(data), **reading)


class StudyRequest(NewStudy):
    """With what only a user of this machine may ask."""

    ray_address: str | None = None
    out: Path | None = None
    """Makes it `cas train`: a study of one trial, which is exported to this folder."""
    flags: dict[str, Any] = Field(default_factory=dict)
    """The coordinates of that trial, by keyword."""

    @property
    def bases(self) -> list[str]:
        return [self.base] if self.out else super().bases


class Resumption(Body):
    """What is left out stays as it was."""

    add_budget: str | None = None
    """More time, as 10min. A finished study needs it."""
    workers: int | None = None
    device: Device | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.add_budget is not None:
            parse_budget(self.add_budget)
        _check_range("--workers", self.workers, 1, 1024)
        return self


class ResumeRequest(Resumption):
    ray_address: str | None = None
    """`local` leaves a cluster."""
    data: tuple[str, ...] = ()
    """Where the same text is now, if it has moved."""


class ExportRequest(Body):
    model: str
    out: Path
    format: Format | None = None
    precision: Precision | None = None
    """Each is by default what the model was made for."""
    blend: Literal["auto", "none"] = "auto"
    """`none` leaves the blend out."""
    trial: int | None = None
    data: tuple[str, ...] = ()
    """What to measure any change on, if not the study's own validation text."""


class View(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, from_attributes=True)

    def plain(self) -> dict[str, Any]:
        """What `--json` prints, and Python returns. A finished trial never changes in it."""
        changing = {"__all__": {"command"}}
        return json.loads(self.model_dump_json(exclude={"trials": changing, "waiting": changing}))


class Metrics(View):
    nats: Figure
    words: int
    tokens: int
    bytes: int
    complete: bool
    """False if only a part of the split was scored."""
    word_perplexity: Figure
    word_perplexity_interval: tuple[Figure, Figure] | None
    """Of a part: where the whole split's figure lies, at 95%."""
    token_perplexity: Figure
    bits_per_byte: Figure


class Point(View):
    tokens: int
    """Trained on by this trial and those that it inherits from."""
    train_seconds: Figure
    word_perplexity: Figure


class Trial(View):
    number: int
    state: records.TrialState
    """A waiting trial is queued, or paused with its study."""
    stage: records.Stage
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
    word_perplexity: Figure | None
    """On the study's validation sample."""
    verdict: records.Verdict | None
    reason: str | None
    """Why it was or was not kept, in plain words."""
    has_run: bool
    """False if it was pruned before it took a step."""
    curve: Sequence[Point]
    tokens: int
    device_seconds: Figure
    train_seconds: Figure
    evaluation_seconds: Figure
    spent_seconds: Figure
    """How much of the budget had gone when the trial was last written."""
    peak_memory_bytes: int
    trainable_parameters: int
    latency_seconds: Figure | None
    size_bytes: int | None
    """These two are of its network alone, and are measured only under a limit."""
    ending: records.Ending | None
    """Why its run ended."""
    error: str | None
    command: str
    """Trains this architecture on the study's text, with the study's budget. REST alone has it."""

    @classmethod
    def of(cls, study: records.Study, trial: records.Trial) -> Self:
        architecture = trial.architecture
        return cls(
            **_fields(cls, trial.progress) | _fields(cls, trial.proposal) | _fields(cls, trial),
            **_fields(cls, study.settings.serving_of(architecture)),
            layers=cells(architecture),
            reason=reason(trial),
            coordinates=in_words(architecture),
            command=f"cas train {train_flags(architecture)} {_study_flags(study)} --out model",
        )


def _fields(view: type[View], record: object) -> dict[str, Any]:
    """Those of the view's fields that the record has, under the same name."""
    return {name: getattr(record, name) for name in view.model_fields if hasattr(record, name)}


def _study_flags(study: records.Study) -> str:
    data = study.settings.data
    words = ["--data", *data.paths]
    for name in ("field", "unit", "encoding", "read_as"):
        if value := getattr(data, name):
            words += [f"--{name.replace('_', '-')}", value]
    words += [] if data.header is None else ["--header" if data.header else "--no-header"]
    words += ["--keep-whitespace"] * data.keep_whitespace
    words += [] if study.settings.blend else ["--blend", "none"]
    words += ["--public-text"] * (study.settings.public_text and not data.is_named)
    return shlex.join([*words, "--budget", format_budget(study.budget)])


class Figures(View):
    valid: Metrics
    test: Metrics | None


class OldText(View):
    """On one sample of its validation split."""

    before: Metrics
    after: Metrics


class Best(View):
    trial: int
    architecture: Architecture
    layers: list[Cell]
    valid: Metrics
    """Of the validation sample, until the study finishes."""
    test: Metrics | None
    blend: Sequence[str]
    """What is mixed with the network: "ngrams", "cache", both or neither."""
    network: Figures
    """Without the blend, on the same text."""
    tokens_trained: int | None
    old_text: OldText | None
    """What going on from an earlier model has done to the figure on that model's own text."""
    latency_seconds: Figure | None
    """To score one text of 32 tokens, on one thread of the CPU. Null until the study finishes."""
    size_bytes: int | None
    """Of its export."""

    @classmethod
    def of(cls, best: records.Best, **more: Any) -> Self:
        more |= {
            "layers": cells(best.architecture),
            "blend": best.blend.parts if best.blend else (),
        }
        return cls(**_fields(cls, best) | _fields(cls, best.serving) | more)


class Budget(View):
    kind: Literal["wall", "device"]
    total_seconds: float
    spent_seconds: Figure


class Limits(View):
    latency_seconds: float | None
    size_bytes: int | None


class Protocol(View):
    window: int
    stride: int
    sample_words: int
    dropped: Sequence[str]


class StudySummary(View):
    """`unit` and `protocol` are null until a study has its plan."""

    study: str
    state: records.StudyState
    created_at: float
    """Seconds since the epoch."""
    error: str | None
    warnings: Sequence[str]
    bases: list[str]
    choice: str | None
    """Why `--base auto` took them."""
    data: str
    unit: str | None
    strategy: str
    seed: int
    protocol: Protocol | None
    budget: Budget
    limits: Limits
    target: Format
    best: Best | None
    out: Path | None
    """Where a study of `cas train` is exported to."""

    @classmethod
    def of(cls, study: records.Study, **more: Any) -> Self:
        settings, plan, best = study.settings, study.plan, study.best
        unit = protocol = None
        if plan:
            recipe = (plan.of(best.architecture) if best else plan.bases[0]).recipe
            unit, dropped = settings.conventions[0].unit, settings.conventions[0].drop
            protocol = Protocol(
                **_fields(Protocol, recipe), sample_words=plan.sample_words, dropped=dropped
            )
        return cls(
            study=study.name,
            state=study.state,
            created_at=study.created_at,
            error=study.error,
            warnings=study.warnings or (),
            bases=list(dict.fromkeys(settings.bases)),
            limits=Limits.model_validate(settings.limits),
            target=settings.target,
            choice=settings.choice,
            data=settings.corpus,
            unit=unit,
            strategy=settings.strategy,
            seed=settings.seed,
            protocol=protocol,
            budget=Budget(kind=study.budget_kind, **_fields(Budget, study)),
            best=Best.of(best) if best else None,
            out=settings.training.out if settings.training else None,
            **more,
        )


class Step(View):
    """One step from the untuned base to the finished model, on validation text."""

    cause: Cause
    label: str
    word_perplexity: Figure | None
    gain: Figure | None
    """The share of the step before's perplexity that it took off."""
    words: int
    note: str

    @classmethod
    def all_of(cls, study: records.Study, trials: Sequence[records.Trial]) -> list[Self]:
        return [cls.model_validate(step._asdict()) for step in steps_to(study.best, trials)]


class Study(StudySummary):
    trials: list[Trial]
    waiting: list[Trial]
    """Trials that will run, or go on, when a worker is free for them."""
    front: list[int]
    """The trials that no other beats on both perplexity and what is limited, cheapest first."""
    gains: list[Step]

    @classmethod
    def with_trials(cls, study: records.Study, trials: Sequence[records.Trial]) -> Self:
        views = [Trial.of(study, trial) for trial in trials]
        waiting = [trial for trial in views if trial.state == "waiting"]
        others = [trial for trial in views if trial.state != "waiting"]
        more = {"front": front(trials, study.settings), "gains": Step.all_of(study, trials)}
        return cls.of(study, trials=others, waiting=waiting, **more)


class Spread(View):
    """Word perplexity over a group's finished seeds."""

    mean: Figure
    low: Figure
    high: Figure
    seeds: int
    complete: bool
    """False if any of them scored only a part of the split."""
    gain: records.Gain | None
    """In nats per word over the first group, with a 95% interval, where both scored one text."""


class Group(View):
    """Studies that differ in nothing but their seed."""

    name: str
    studies: list[StudySummary]
    valid: Spread | None
    test: Spread | None
    incomparable: str | None
    """Why its figures cannot be set against the first group's, if they cannot."""
    curves: list[list[tuple[Figure, Figure]]]
    """Each study's best perplexity so far on its own sample, by seconds of the budget."""


class Comparison(View):
    groups: list[Group]

    @classmethod
    def of(
        cls, studies: Sequence[records.Study], trials: Mapping[str, Sequence[records.Trial]]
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


def _spread(
    group: list[records.Study], rival: list[records.Study] | None, split: str
) -> Spread | None:
    found = comparing.figures(group, split)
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


class Change(View):
    """What rounding, folding or leaving the blend out has done, on one text."""

    text: str
    """Which text that is."""
    before: Metrics
    after: Metrics


class Converted(View):
    """An export that was made from another."""

    out: Path
    format: Format
    precision: Precision
    unit: str
    latency_seconds: Figure | None
    size_bytes: int | None
    change: Change | None = None
    warnings: Sequence[str]


class Exported(Best, Converted):
    """Where there is a `change`, the figures are those after it."""

    study: str


class Trained(Exported):
    state: records.StudyState
    budget: Budget


class Reading(View):
    window: int
    stride: int
    memory: int
    layout: Layout
    unit: Unit
    lossy: Sequence[str]


class Evaluation(Metrics):
    data: str
    split: str
    protocol: Reading
    adapted: Metrics | None = None
    """With dynamic evaluation, if that was asked for. The other figures are static."""


class BasePlan(View):
    """What a base gets, if it wins any race."""

    architecture: Architecture
    search: str
    """What will be tried, in words. If nothing, why not, and what budget it would take."""
    short_runs: int
    short_steps: int
    tokens_per_second: float
    tokens: int
    """That the winner is expected to train on."""
    epochs: float
    window: int
    stride: int
    batch_tokens: int
    evaluation_words: int | None
    """Of each held-out split that the winner is scored on, if not all."""
    memory_bytes: int
    """Of one worker."""
    disk_bytes: int

    @classmethod
    def of(cls, base: records.BasePlan, plan: records.Plan) -> Self:
        price = cost(base)
        # The best weights, the file being written, and each worker's checkpoint and snapshot.
        files = 1 + 2 * (plan.workers if plan.searches else 1)
        return cls(
            **_fields(cls, base) | _fields(cls, base.recipe),
            architecture=base.start,
            search=outline(plan, base),
            tokens_per_second=1 / price.training_seconds(1),
            epochs=base.tokens / base.workload.train_tokens,
            evaluation_words=final_evaluation(base, plan.seconds, plan.sample_words).words,
            memory_bytes=price.memory_bytes,
            disk_bytes=files * price.snapshot_bytes,
        )


class Plan(View):
    """Where bases race, each number is the largest of theirs."""

    device: str
    workers: int
    steps: int | None
    sample_words: int
    tokens: int
    memory_bytes: int
    disk_bytes: int
    bases: list[BasePlan]

    @classmethod
    def of(cls, plan: records.Plan) -> Self:
        bases = [BasePlan.of(base, plan) for base in plan.in_play]
        return cls(
            workers=plan.workers,
            steps=plan.steps,
            device="cuda" if plan.bases[0].workload.gpu else "cpu",
            sample_words=plan.sample_words,
            tokens=max(base.tokens for base in bases),
            memory_bytes=max(base.memory_bytes for base in bases),
            disk_bytes=max(base.disk_bytes for base in bases),
            bases=bases,
        )
