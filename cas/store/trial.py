"""Everything that is recorded about a trial, as plain values."""

from dataclasses import dataclass
from typing import Literal

from cas.metrics import Metrics, perplexity
from cas_spaces.architecture import Architecture

TrialState = Literal["waiting", "running", "complete", "pruned", "failed"]
"""A waiting trial has not had a worker yet, or lost it when its study stopped."""

DIVERGED = "Training diverged"
"""How the error of such a trial begins."""

Stage = Literal["opening", "warm-up", "round", "final", "rerun"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Schedule:
    """Training ends at the first of `seconds`, `steps` and the end of the budget."""

    seconds: float | None = None
    """Of training alone, without evaluation and checkpoints."""
    steps: int | None = None
    decays: bool = False
    """Whether the learning rate falls to zero over the trial.

    A trial that decays keeps its best weights. Any other keeps its last, with optimiser state.
    """
    checks: int = 1
    """How often the validation sample is scored, the last time at the end."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Proposal:
    """What a strategy wants tried."""

    stage: Stage
    round: int
    coordinate: str = ""
    move: str
    architecture: Architecture
    parent: int | None = None
    """The trial that the move was made from."""
    inherits: bool = False
    """Whether training goes on from the parent's weights, or starts from the base's."""
    control: int | None = None
    """The trial that this one has to beat."""
    schedule: Schedule


@dataclass(frozen=True, slots=True, kw_only=True)
class Point:
    """One point of a learning curve."""

    tokens: int
    """Trained on since the pretrained weights, by this trial and those it inherits from."""
    train_seconds: float
    nats_per_word: float
    blocks: tuple[float, ...]
    """Nats per word in each part of the validation sample, scaled so that their mean is exact."""

    @property
    def word_perplexity(self) -> float:
        return perplexity(self.nats_per_word)


@dataclass(frozen=True, slots=True, kw_only=True)
class Progress:
    """What a worker reports. The counts are this trial's own."""

    fraction: float = 0.0
    steps: int = 0
    tokens: int = 0
    train_seconds: float = 0.0
    evaluation_seconds: float = 0.0
    device_seconds: float = 0.0
    peak_memory_bytes: int = 0
    trainable_parameters: int = 0
    curve: tuple[Point, ...] = ()
    metrics: Metrics | None = None
    """Of the weights that the trial keeps, on the validation sample."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Gain:
    """How far below its control a trial's nats per word are, with a 95% interval."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Verdict:
    kept: bool
    measured: Gain | None = None
    """At the end of the trial."""
    projected: Gain | None = None
    """At the end of the budget. Where there is one, this decides."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Trial:
    number: int
    state: TrialState
    proposal: Proposal
    seed: int
    progress: Progress = Progress()
    error: str | None = None
    verdict: Verdict | None = None
    """Given once the whole round has finished."""
    spent_seconds: float = 0.0
    """How much of the budget had gone when this record was last written."""

    @property
    def architecture(self) -> Architecture:
        return self.proposal.architecture

    @property
    def finished(self) -> bool:
        return self.state not in ("waiting", "running")

    @property
    def word_perplexity(self) -> float | None:
        metrics = self.progress.metrics
        return metrics.word_perplexity if metrics and self.state != "failed" else None
