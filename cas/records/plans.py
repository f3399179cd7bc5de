"""A budget, what was measured of the work, and the plan for spending one on the other."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from cas.records.trials import Schedule
from cas_spaces.architecture import Architecture, Traits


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
    longest_text_tokens: int = 0
    """Of the validation split's documents, or all of it if it is a stream."""
    train_on_valid: bool = False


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
    """Score the validation sample at the training precision. Whole splits are in float32."""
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
class Teaching:
    """A teacher is fine-tuned and writes text. The student then learns from both texts."""

    teacher: BasePlan
    megabytes: int = 0
    """To download."""
    tokens: int
    """To write, at most."""
    tuning_seconds: float
    writing_seconds: float
    learning_seconds: float
    written_tokens: int | None = None
    """In the student's tokens, once the teacher has finished. None are, if there is an `error`."""
    error: str | None = None

    @property
    def name(self) -> str:
        return self.teacher.start.base

    @property
    def seconds(self) -> float:
        return self.tuning_seconds + self.writing_seconds + self.learning_seconds


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """How a budget is spent. Only more budget changes it, and the teacher's outcome."""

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
    teaching: Teaching | None = None
    smaller: tuple[BasePlan, ...] = ()
    """For the front. Each has one run."""

    @property
    def teaching_to_come(self) -> Teaching | None:
        return self.teaching if self.teaching and self.teaching.written_tokens is None else None

    @property
    def in_play(self) -> tuple[BasePlan, ...]:
        """Bases race only under the first plan."""
        return self.bases[:1] if self.first_trial else self.bases

    def of(self, architecture: Architecture) -> BasePlan:
        bases = *self.bases, *self.smaller
        return next(base for base in bases if base.start.source == architecture.source)
