"""One candidate's run: what was proposed, how far it got, and how it was judged."""

import math
from dataclasses import dataclass
from typing import Literal

from cas.records.metrics import Gain, Metrics, perplexity
from cas_spaces.architecture import Architecture

TrialState = Literal["waiting", "running", "complete", "pruned", "failed"]
"""A waiting trial has not had a worker yet, or lost it when its study stopped."""

Ending = Literal["length", "deadline", "overfitting", "divergence", "error"]
"""Why a run ended: `length` if it took all its steps, and `deadline` if time ran out first."""

Stage = Literal["opening", "warm-up", "round", "front", "final", "rerun", "average"]
"""An `opening` is a race of bases, and a `round` tries moves in short runs. A `rerun` is a full run
after the `final` one. A `front` run trains a smaller model. Only studies of formats 1 to 4
have a `warm-up`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Schedule:
    """The learning rate warms up, then falls to zero at the last step or at the deadline."""

    steps: int
    checks: int = 1
    """How often the validation sample is scored, the last time at the end. The best check's
    weights are the ones kept."""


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
    shuffle: int = 0
    """Not 0 for a repeat, which reads the text in another order, from the same first weights."""
    taught: bool = False
    """Whether it trains on the teacher's text too."""
    averages: tuple[tuple[int, int], ...] = ()
    """In place of training: trials whose weights are averaged, each with the runs that it holds."""

    @property
    def is_short(self) -> bool:
        """Whether it comes before the final run, which does not go on from its weights."""
        return self.stage in ("opening", "round", "front") and not self.inherits

    @property
    def runs(self) -> int:
        """How many training runs its weights are the mean of."""
        return sum(runs for _, runs in self.averages) or 1

    @property
    def needs(self) -> set[int]:
        """The trials whose checkpoints must be kept for it."""
        inherited = [self.parent] if self.inherits and self.parent is not None else []
        return {*inherited, *(number for number, _ in self.averages)}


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

    @property
    def kept_point(self) -> Point:
        """Where on the curve those weights are."""
        nats = self.metrics.nats_per_word if self.metrics else -math.inf
        return min(reversed(self.curve), key=lambda point: abs(point.nats_per_word - nats))


@dataclass(frozen=True, slots=True, kw_only=True)
class Verdict:
    kept: bool
    measured: Gain | None = None
    projected: Gain | None = None
    """Only in studies of formats 1 to 4, which carried a gain on to the end of the budget."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Trial:
    number: int
    state: TrialState
    proposal: Proposal
    seed: int
    progress: Progress = Progress()
    ending: Ending | None = None
    error: str | None = None
    measure: float | None = None
    """Of its network, where the study selects by something other than perplexity."""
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
    def has_run(self) -> bool:
        return self.state != "pruned" or bool(self.progress.steps or self.progress.curve)

    @property
    def is_kept(self) -> bool:
        return self.verdict is not None and self.verdict.kept

    @property
    def tokens_trained(self) -> int:
        """Up to its last check, with those of any weights that it went on from."""
        return self.progress.curve[-1].tokens

    @property
    def word_perplexity(self) -> float | None:
        metrics = self.progress.metrics
        return metrics.word_perplexity if metrics and self.state != "failed" else None

    @property
    def rank(self) -> tuple[float, float]:
        """Lower is better. Perplexity decides where there is no measure, or a tie."""
        return math.inf if self.measure is None else self.measure, self.word_perplexity or math.inf
