"""A study: what was asked, its state, and its best model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from cas.data.lexicon import Conventions
from cas.data.sources import DataSpec
from cas.records.metrics import (
    Blocks,
    Change,
    Metrics,
    OldText,
    Protocol,
    ServingCost,
    SplitMetrics,
)
from cas.records.plans import Budget, Plan
from cas.records.trials import Trial
from cas_spaces.architecture import Architecture
from cas_spaces.coordinates.rnn import Rnn
from cas_spaces.coordinates.target import Format
from cas_spaces.space import Space

MAX_NAME_LENGTH = 100


StudyState = Literal["starting", "running", "finished", "stopped", "interrupted", "failed"]
"""A study is starting until it has its plan and workers, and interrupted if its driver is gone."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Blended:
    file: str
    """Its name in the study's folder."""
    parts: tuple[str, ...]
    network: SplitMetrics
    """Without the blend, on the same text."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Best:
    trial: int
    architecture: Architecture
    valid: Metrics
    """Of the validation sample, until the study finishes."""
    test: Metrics | None = None
    blend: Blended | None = None
    measure: float | None = None
    """As a trial's, until the study finishes, and then of the finished model."""
    tokens_trained: int | None = None
    """By these weights since the base's, in all the runs that they average. Not in format 1."""
    old_text: OldText | None = None
    serving: ServingCost = ServingCost()
    """Of the finished model, with its blend."""
    blocks: Blocks = field(default_factory=dict)
    untuned: Metrics | None = None
    """The base's own metrics on the trials' sample, if there was time to take it."""
    protocol: Protocol | None = None
    """The finished model's, if it reads with a longer window than it was trained on."""
    taught: bool = False
    weights_file: str | None = None
    """In the study's folder, if the trial's weights went on to learn the validation text."""

    @classmethod
    def of(cls, trial: Trial, tokens_trained: int | None = None) -> Self:
        """A trial that has been scored, as it is before any final evaluation."""
        assert trial.progress.metrics
        return cls(
            trial=trial.number,
            architecture=trial.architecture,
            valid=trial.progress.metrics,
            measure=trial.measure,
            tokens_trained=tokens_trained,
            taught=trial.proposal.taught,
        )

    @property
    def is_scored(self) -> bool:
        """Whether the metrics are the finished model's, and no longer a trial's."""
        return bool(self.test or self.blend)

    @property
    def files(self) -> list[str]:
        """The names of those that the final evaluation wrote."""
        given = self.blend and self.blend.file, self.weights_file
        return [Path(each).name for each in given if each]

    @property
    def network(self) -> SplitMetrics:
        return self.blend.network if self.blend else SplitMetrics(valid=self.valid, test=self.test)


@dataclass(frozen=True, slots=True, kw_only=True)
class Shape:
    """What is settled for one of a study's bases before any training."""

    architecture: Architecture
    serving: ServingCost = ServingCost()
    """Of the network alone, where there is a limit."""
    whole_parameters: int | None = None
    """The parameters in the base's blocks, before any pruning."""
    role: Literal["contender", "smaller"] | None = None
    """Under a limit, it races for the final run or is for the front. Older studies' did both."""
    spare_rnns: tuple[Rnn, ...] = ()
    """As in `Traits`."""
    finished: Best | None = None
    """A smaller model, once it has its blend and its evaluation."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Hardware:
    device: str = "auto"
    workers: int | None = None
    ray_address: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Written:
    """What is true of an export's files, which may be quantised or in another format."""

    best: Best | None
    """None if no held-out text was at hand to measure a change on."""
    change: Change | None
    warnings: tuple[str, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Training:
    """What `cas train` asks of a study."""

    out: Path
    flags: dict[str, Any]
    """The coordinates that the user has fixed, by keyword."""
    exported: str | None = None
    """A stamp of what the study last wrote to `out`: only that may be replaced."""
    written: Written | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """A request, made to mean the same from any folder."""

    bases: tuple[str, ...]
    data: DataSpec
    old_data: DataSpec | None = None
    corpus: str
    strategy: str
    space: Space
    seed: int
    seeds: tuple[int, ...] = ()
    """Its own and those of the studies that follow it, if the service started several."""
    steps: int | None
    hardware: Hardware
    training: Training | None = None
    blend: bool = False
    public_text: bool = False
    """Whether the blend may keep phrases that only one document holds."""
    train_on_valid: bool = False
    refused_key: str | None = None
    """The part of the request that was at fault, if its start was refused."""
    teacher: str = "none"
    """Or `auto`, or a model's name."""
    window: int | None = None
    select: str | None = None
    """What chooses in place of perplexity: wer, or the name of a function, which is not stored."""
    tune_on: str | None = None
    """For wer: the n-best lists, with their references, as one file."""
    keep_trials: bool = False
    choice: str | None = None
    """Why `--base auto` took these bases."""
    conventions: tuple[Conventions, ...] = ()
    """One for each base. This and the text's fingerprint come with the first plan."""
    fingerprint: str = ""
    losses: tuple[str, ...] | None = None
    """What the text has that its models are not charged for. Unknown before format 4."""
    limits: ServingCost = ServingCost()
    target: Format = "cas"
    shapes: tuple[Shape, ...] = ()
    """If given, one for each base, and one name may then stand for several."""

    def awaits_measure(self, trial: Trial) -> bool:
        is_due = trial.state == "complete" and trial.measure is None and not trial.verdict
        return is_due and self.select is not None

    def place_of(self, architecture: Architecture) -> int:
        """Of its base, among `bases`."""
        if not self.shapes:
            return self.bases.index(architecture.base)
        return [each.architecture.source for each in self.shapes].index(architecture.source)

    def serving_of(self, architecture: Architecture) -> ServingCost:
        return self.shapes[self.place_of(architecture)].serving if self.shapes else ServingCost()


@dataclass(frozen=True, slots=True, kw_only=True)
class Start:
    """A request to run a study, which is stored until its driver has taken it up or refused it."""

    after: StudyState
    """The state that it leaves, and goes back to if it is refused."""
    added_seconds: float = 0.0
    hardware: Hardware
    data: DataSpec


@dataclass(frozen=True, slots=True, kw_only=True)
class Study:
    id: int
    name: str
    key: str
    state: StudyState
    created_at: float
    """Seconds since the epoch."""
    budget_kind: Literal["wall", "device"]
    total_seconds: float
    spent_seconds: float
    stop_requested: bool
    driver: str | None
    """The process that ran it last."""
    error: str | None
    settings: Settings
    start: Start | None
    plan: Plan | None
    best: Best | None
    warnings: tuple[str, ...] | None = None

    @property
    def budget(self) -> Budget:
        return Budget(self.total_seconds, self.budget_kind)

    @property
    def active(self) -> bool:
        return self.state in ("starting", "running")


def is_valid_name(name: str) -> bool:
    return 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable() and name == name.strip()
