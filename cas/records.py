"""Studies, trials and their figures, as the plain values that every layer speaks of."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from cas.data.lexicon import Conventions
from cas.data.sources import DataSpec
from cas.errors import InputError
from cas_spaces.architecture import Architecture, Traits
from cas_spaces.coordinates.target import Format
from cas_spaces.space import Space

_MAX_EXPONENT = 700
OVERFIT_NATS = 0.01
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
    """For a 95% interval, to within a few percent from five draws up."""
    return 1.96 + 2.8 / max(1, draws - 1)


TrialState = Literal["waiting", "running", "complete", "pruned", "failed"]
"""A waiting trial has not had a worker yet, or lost it when its study stopped."""

DIVERGED = "Training diverged"
OFF_PACE = "The machine's speed has changed"
"""How the errors of such trials begin."""

Stage = Literal["opening", "warm-up", "round", "final", "rerun", "average"]
"""An opening is a from-base round: its trials start from the pretrained weights."""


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
    """The trial that the move was made from, or that a whole run may be averaged with."""
    inherits: bool = False
    """Whether training goes on from the parent's weights, or starts from the base's."""
    control: int | None = None
    """The trial that this one has to beat."""
    schedule: Schedule
    shuffle: int = 0
    """Runs that differ in this read the text in another order, from the same first weights."""
    averages: tuple[tuple[int, int], ...] = ()
    """In place of training: trials whose weights are averaged, each with the runs that it holds."""

    @property
    def runs(self) -> int:
        """How many training runs its weights are the mean of."""
        return sum(runs for _, runs in self.averages) or 1

    @property
    def needs(self) -> set[int]:
        """The trials whose checkpoints must be kept for it."""
        parent = [] if self.parent is None else [self.parent]
        return {*parent, *(number for number, _ in self.averages)}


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
    token_seconds: float = 0.0
    """To score a token in float32, as last timed. 0 if it has not been."""
    curve: tuple[Point, ...] = ()
    metrics: Metrics | None = None
    """Of the weights that the trial keeps, on the validation sample."""

    @property
    def has_overfitted(self) -> bool:
        return self.curve[-1].nats_per_word > self.kept_point.nats_per_word + OVERFIT_NATS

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
    def has_run(self) -> bool:
        return self.state != "pruned" or bool(self.progress.steps or self.progress.curve)

    @property
    def is_off_pace(self) -> bool:
        return (self.error or "").startswith(OFF_PACE)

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
    valid_words: int | None = None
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

    def slowed(self, scoring: float, training: float = 1) -> "Workload":
        """With each taking so many times as long."""
        return replace(
            self,
            training_speed=self.training_speed / training,
            scoring_speed=self.scoring_speed / scoring,
            blend=self.blend and BlendCost(*(scoring * seconds for seconds in self.blend)),
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Recipe:
    """The same for every candidate on one base."""

    window: int
    stride: int
    batch_tokens: int
    interleaved_streams: int = field(default=1, metadata={"alias": "strands"})
    """How many sets of passages take turns, each with RNN state and memory of its own."""
    warmup_steps: int = 1
    weight_decay: float = 0.0
    l2sp_rate: float = field(default=0.0, metadata={"alias": "tether"})
    """Per epoch, at which pretrained matrices decay towards where they began."""
    sampled_classes: int = 0
    """How many of the head's classes a training step scores, or 0 for all."""
    low_precision_checks: bool = False
    """Score the validation sample at the training precision. Full figures are always float32."""
    compiled: bool = False
    """Whether the blocks are compiled for training."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Allowance:
    """What there is to spend once the workers have started."""

    alone_seconds: float
    """Wall time if one worker runs."""
    together_seconds: float
    """Wall time if all of them do."""
    workers: int = 1
    steps: int | None = None
    """Steps in a slice. If given, nothing in the plan depends on a clock."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Rounds:
    """A strategy's part of the plan: the coordinates that get a round, in order."""

    from_base: tuple[str, ...] = field(default=(), metadata={"alias": "openings"})
    """Decided from the pretrained weights, before the rest."""
    warmup_seconds: float = 0.0
    later: tuple[str, ...] = field(default=(), metadata={"alias": "rounds"})
    candidates: int = 1
    """In each round, the control included."""
    slice_seconds: float = 0.0
    slice_steps: int | None = None
    """If given, candidates are compared at equal tokens, and `slice_seconds` is an estimate."""
    whole_runs: bool = False
    """Whether time is expected to be left for them."""
    final_slices: int = 4
    """With `--steps`, final training is this many slices long."""


@dataclass(frozen=True, slots=True, kw_only=True)
class BasePlan:
    workload: Workload
    recipe: Recipe
    start: Architecture
    tokens: int
    """How many the winner is expected to have trained on by the end."""
    useful_tokens: int
    training_seconds: float = 0.0
    """How long it could train for. 0 with `--steps`, where no clock counts."""
    rounds: Rounds = field(default=Rounds(), metadata={"alias": "shape"})

    @property
    def traits(self) -> Traits:
        return self.workload.traits

    @property
    def saturated(self) -> bool:
        """Whether the corpus, and not the budget, ends training: then speed earns nothing."""
        return self.tokens >= self.useful_tokens


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """For one leg of a study. More budget, or a change in the machine's speed, starts another."""

    bases: tuple[BasePlan, ...] = field(metadata={"alias": "tracks"})
    allowance: Allowance
    sample_words: int
    race_seconds: float = 0.0
    """What each base gets, where there are several."""
    first_trial: int = 0
    origin: int | None = None
    """The trial of an earlier leg whose weights this one goes on from."""
    used_up: bool = False
    """Whether an earlier leg has trained for as long as this text is worth."""
    promised_tokens: int = 0
    """What the first plan for this budget foretold, whatever the speed since. 0 if bases race."""

    @property
    def in_play(self) -> tuple[BasePlan, ...]:
        """Bases race only in the first leg."""
        return self.bases[:1] if self.first_trial else self.bases

    def of(self, architecture: Architecture) -> BasePlan:
        return next(base for base in self.bases if base.start.source == architecture.source)

    def slice(self, seconds: float, steps: int | None = None, decays: bool = False) -> Schedule:
        steps = self.allowance.steps or steps
        checks = 1 if decays or steps == 1 else 2
        return Schedule(
            seconds=None if steps else seconds, steps=steps, decays=decays, checks=checks
        )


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
    def active(self) -> bool:
        return self.state in ("starting", "running")


def is_valid_name(name: str) -> bool:
    return 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable() and name == name.strip()
