"""Studies, trials and their figures, as the plain values that every layer speaks of."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from cas.data.lexicon import Conventions
from cas.data.sources import DataSpec
from cas.errors import InputError
from cas_spaces.architecture import Architecture, Traits
from cas_spaces.coordinates.target import Format
from cas_spaces.space import Space

_MAX_EXPONENT = 700
MAX_NAME_LENGTH = 100


@dataclass(frozen=True, slots=True, kw_only=True)
class Protocol:
    """Windows start every `stride` tokens, and each scores the tokens that the last did not."""

    window: int
    stride: int
    memory: int = 0

    def __post_init__(self) -> None:
        if not 1 <= self.stride <= self.window:
            raise InputError(f"The stride must be from 1 to the window, which is {self.window}.")
        if self.memory and self.stride != self.window:
            raise InputError("With memory, windows cannot overlap: leave out --stride.")


@dataclass(frozen=True, slots=True, kw_only=True)
class Metrics:
    """Totals over a text. Words and bytes count one end mark for each line or row."""

    nats: float
    words: int
    tokens: int
    bytes: int
    complete: bool = True
    """False if only a part of the split was scored."""
    margin: float | None = None
    """Of a part: how far the whole split's nats per word may lie from its own, at 95%."""

    @property
    def word_perplexity_interval(self) -> tuple[float, float] | None:
        nats, margin = self.nats_per_word, self.margin
        return None if margin is None else (perplexity(nats - margin), perplexity(nats + margin))

    @property
    def nats_per_word(self) -> float:
        return self.nats / self.words

    @property
    def word_perplexity(self) -> float:
        return perplexity(self.nats_per_word)

    @property
    def token_perplexity(self) -> float:
        return perplexity(self.nats / self.tokens)

    @property
    def bits_per_byte(self) -> float:
        return self.nats / self.bytes / math.log(2)


def perplexity(nats_per_unit: float) -> float:
    """Capped, so that even the worst text gives a number that JSON can hold."""
    return math.exp(min(nats_per_unit, _MAX_EXPONENT))


def students_t(draws: int) -> float:
    """For a 95% interval. From five draws up, an approximation that is within 4%."""
    return {2: 12.71, 3: 4.30, 4: 3.18}.get(draws, 1.96 + 2.8 / max(1, draws - 1))


TrialState = Literal["waiting", "running", "complete", "pruned", "failed"]
"""A waiting trial has not had a worker yet, or lost it when its study stopped."""

Ending = Literal["length", "deadline", "overfitting", "divergence", "error"]
"""Why a run ended: `length` if it took all its steps, and `deadline` if time ran out first."""

Stage = Literal["opening", "warm-up", "round", "final", "rerun", "average"]
"""An `opening` is a race of bases, and a `round` tries moves in short runs. A `rerun` is a full run
after the `final` one. Only studies of formats 1 to 4 have a `warm-up`."""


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
    averages: tuple[tuple[int, int], ...] = ()
    """In place of training: trials whose weights are averaged, each with the runs that it holds."""

    @property
    def is_short(self) -> bool:
        """Whether it only serves to choose the final run's architecture."""
        return self.stage in ("opening", "round") and not self.inherits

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
class Gain:
    """How far below its control a trial's nats per word are, with a 95% interval."""

    mean: float
    low: float
    high: float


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


StudyState = Literal["starting", "running", "finished", "stopped", "interrupted", "failed"]
"""A study is starting until it has its plan and workers, and interrupted if its driver is gone."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Figures:
    valid: Metrics
    test: Metrics | None = None


Blocks = dict[str, tuple[float, ...]]
"""For each split, as in a `Point`: what two models on one text are compared in pairs by."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Blended:
    file: str
    """Its name in the study's folder."""
    parts: tuple[str, ...]
    network: Figures
    """Without the blend, on the same text."""


@dataclass(frozen=True, slots=True, kw_only=True)
class OldText:
    before: Metrics
    after: Metrics


@dataclass(frozen=True, slots=True, kw_only=True)
class Change:
    """From a model to its export, on one text."""

    text: str
    before: Metrics
    after: Metrics


@dataclass(frozen=True, slots=True, kw_only=True)
class Serving:
    """What a model costs to use, or the most that it may."""

    latency_seconds: float | None = None
    """To score one text of 32 tokens, on one thread of the CPU."""
    size_bytes: int | None = None
    """Of its export."""

    def __bool__(self) -> bool:
        return self.latency_seconds is not None or self.size_bytes is not None

    def against(self, limits: "Serving") -> list[float]:
        """Each of its figures that is limited, as a share of the limit."""
        pairs = (self.latency_seconds, limits.latency_seconds), (self.size_bytes, limits.size_bytes)
        return [(own or 0) / most for own, most in pairs if most is not None]

    def meets(self, limits: "Serving") -> bool:
        return all(share <= 1 for share in self.against(limits))


@dataclass(frozen=True, slots=True, kw_only=True)
class Shape:
    """What is settled for one of a study's bases before any training."""

    architecture: Architecture
    serving: Serving = Serving()
    """Of the network alone, where there is a limit."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Best:
    trial: int
    architecture: Architecture
    valid: Metrics
    """Of the validation sample, until the study finishes."""
    test: Metrics | None = None
    blend: Blended | None = None
    tokens_trained: int | None = None
    """By these weights since the base's, in all the runs that they average. Not in format 1."""
    old_text: OldText | None = None
    serving: Serving = Serving()
    """Of the finished model, with its blend."""
    blocks: Blocks = field(default_factory=dict)
    untuned: Metrics | None = None
    """The base's own figure on the trials' sample, if there was time to take it."""

    @property
    def is_scored(self) -> bool:
        """Whether the figures are the finished model's, and no longer a trial's."""
        return bool(self.test or self.blend)

    @property
    def network(self) -> Figures:
        return self.blend.network if self.blend else Figures(valid=self.valid, test=self.test)


class Machine(NamedTuple):
    training_speed: float
    """Multiply-adds per second in a large matrix product, at the training precision."""
    scoring_speed: float
    """The same, in float32."""
    memory_bytes: int
    gpu: bool


class BlendCost(NamedTuple):
    counting_seconds: float
    fitting_seconds: float
    token_seconds: float
    """Added to the network's, for each token that is scored."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Workload:
    """One base on one corpus and one kind of device."""

    traits: Traits
    train_tokens: int
    held_out_tokens: int
    """Validation and test together."""
    old_text_tokens: int = 0
    """Scored by the earlier model and by the winner, together."""
    valid_words: int
    tokens_per_word: float
    classes: int
    """How many ids the head scores one by one."""
    gpu: bool
    device_memory_bytes: int
    training_speed: float = 1.0
    """Measured, in multiply-adds per second as the cost model counts them."""
    scoring_speed: float = 1.0
    """The same, in float32."""
    blend: BlendCost | None = None
    """None if the winner gets no blend."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Recipe:
    """The same for every candidate on one base."""

    window: int
    stride: int
    batch_tokens: int
    interleaved_streams: int = 1
    """How many sets of passages take turns, each with RNN state and memory of its own."""
    warmup_steps: int = 1
    weight_decay: float = 0.0
    l2sp_rate: float = 0.0
    """Per epoch, at which pretrained matrices decay towards where they began."""
    sampled_classes: int = 0
    """How many of the head's classes a training step scores, or 0 for all."""
    low_precision_checks: bool = False
    """Score the validation sample at the training precision. Full figures are always float32."""
    compiled: bool = False
    """Whether the blocks are compiled for training."""


@dataclass(frozen=True, slots=True)
class Budget:
    seconds: float
    kind: Literal["wall", "device"] = "wall"
    """Device time is summed over the devices held, idle or not."""


@dataclass(frozen=True, slots=True, kw_only=True)
class BasePlan:
    workload: Workload
    recipe: Recipe
    start: Architecture
    schedule: Schedule
    """Of the final run."""
    tokens: int
    """How many the winner is expected to have trained on by the end."""
    useful_tokens: int
    """Past these, training only learns the corpus by heart."""
    short_runs: int = 0
    """At most, for trying moves before the final run."""
    short_steps: int = 0
    """In each of those, and in a race."""

    @property
    def traits(self) -> Traits:
        return self.workload.traits

    @property
    def is_text_limited(self) -> bool:
        """Whether the corpus, and not the budget, ends the final run."""
        return self.tokens >= self.useful_tokens


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """How a budget is spent. Only more budget changes it."""

    bases: tuple[BasePlan, ...]
    budget: Budget
    seconds: float
    """Of the budget, that were left when the plan was made."""
    workers: int
    steps: int | None
    """As `--steps` gave them. The clock then only stops the study, and decides nothing else."""
    searches: bool
    """Whether its strategy tries moves, given the time."""
    sample_words: int
    """Of the validation split, on which trials are compared."""
    first_trial: int = 0
    """Those before it were of an earlier plan."""
    is_exhausted: bool = False
    """Whether they have trained for as long as the text is worth."""

    @property
    def in_play(self) -> tuple[BasePlan, ...]:
        """Bases race only under the first plan."""
        return self.bases[:1] if self.first_trial else self.bases

    def of(self, architecture: Architecture) -> BasePlan:
        return next(base for base in self.bases if base.start.source == architecture.source)


@dataclass(frozen=True, slots=True, kw_only=True)
class Hardware:
    device: str = "auto"
    workers: int | None = None
    ray_address: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Training:
    """What `cas train` asks of a study."""

    out: Path
    flags: dict[str, Any]
    """The coordinates that the user has fixed, by keyword."""
    exported: str | None = None
    """A stamp of what the study last wrote to `out`: only that may be replaced."""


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
    steps: int | None
    hardware: Hardware
    training: Training | None = None
    blend: bool = False
    public_text: bool = False
    """Whether the blend may keep phrases that only one document holds."""
    choice: str | None = None
    """Why `--base auto` took these bases."""
    conventions: tuple[Conventions, ...] = ()
    """One for each base. This and the text's fingerprint come with the first plan."""
    fingerprint: str = ""
    losses: tuple[str, ...] | None = None
    """What the text has that its models are not charged for. Unknown before format 4."""
    limits: Serving = Serving()
    target: Format = "cas"
    shapes: tuple[Shape, ...] = ()
    """If given, one for each base, and one name may then stand for several."""

    def place_of(self, architecture: Architecture) -> int:
        """Of its base, among `bases`."""
        if not self.shapes:
            return self.bases.index(architecture.base)
        return [each.architecture.source for each in self.shapes].index(architecture.source)

    def serving_of(self, architecture: Architecture) -> Serving:
        return self.shapes[self.place_of(architecture)].serving if self.shapes else Serving()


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
