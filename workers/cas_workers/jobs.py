"""What a worker is asked to do, and what it answers. Plain values that cross processes."""

import math
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from cas import clock
from cas.data.lexicon import Conventions
from cas.data.seen import SeenText
from cas.data.shingles import Rows
from cas.data.tokens import Tokens, open_tokens
from cas.pretrained.base import Base
from cas.records.metrics import Metrics, ServingCost
from cas.records.plans import Machine, Recipe, Workload
from cas.records.studies import Best, Shape
from cas.records.trials import Ending, Progress, Schedule, TrialState
from cas_spaces.architecture import Architecture
from cas_spaces.space import Space

DEVICE_ERROR = re.compile(r"(?:CUDA|cuDNN|NCCL) error.*")
_LONGEST_QUEUE_SECONDS = 300
"""A job that seems to have waited longer was made on a machine whose clock is wrong."""


@dataclass(frozen=True, slots=True, kw_only=True)
class JobInputs:
    """One base and one corpus, in folders that every worker can read."""

    base: Base
    tokens_folder: Path
    conventions: Conventions
    old_tokens_folder: Path | None = None
    """The text that the base was trained on, if CAS made it."""
    written_tokens_folder: Path | None = None
    """A teacher's text, for a job that is to learn from it too."""
    shape: Shape | None = None
    window: int | None = None
    """As `--window` gave it."""

    @property
    def is_limited(self) -> bool:
        return bool(self.shape and self.shape.serving)

    def written_tokens(self) -> Tokens | None:
        folder = self.written_tokens_folder
        return open_tokens(folder, "train") if folder else None


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """By itself, it asks what the machine can do."""

    device: str = "auto"
    """An executor sets this, and `fatal_paths`, as the job is submitted."""
    sharing: int = 1
    """How many workers are using this machine's cores."""
    patience_seconds: float = 300
    """A worker that shows no progress for this long has hung."""
    fatal_paths: frozenset[str] = frozenset()
    """Fast paths that have cost a worker, and are not to be tried again."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelJob(Job):
    inputs: JobInputs


@dataclass(frozen=True, slots=True, kw_only=True)
class UntunedJob(ModelJob):
    """Score some validation text with the base as it was published."""

    words: int


@dataclass(frozen=True, slots=True, kw_only=True)
class MeasureJob(ModelJob):
    """Time a few steps, for the plan."""

    blend: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class ShapeJob(ModelJob):
    """Settle the shapes that a whole base is to be trained in, and write each as a base."""

    settled: dict[str, Any]
    """Fields of `Architecture`. Under a limit, those of the largest shape."""
    space: Space
    limits: ServingCost
    blend: bool = False
    seen_bytes: int = 0
    """What the record of the training text adds to an export."""
    seconds: float = math.inf
    """For valuing the base's parts and refitting. Less time gets less text."""
    searches: bool = False
    """Whether the blocks are sized one by one, and RNNs are tried."""
    trains_long: bool = False
    """Whether the winner will have the time and the text to learn another readout."""
    races: bool = True
    """Whether there is time for the chosen widths to race whole blocks and an RNN."""
    contenders: int = 1
    smaller: bool = False
    """Whether the front's smaller shapes are wanted too."""
    folders: tuple[Path, ...] = ()
    """One for each shape, at most. With none, it answers what the base costs unpruned."""


@dataclass(frozen=True, slots=True, kw_only=True)
class TimedJob(ModelJob):
    seconds: float = math.inf
    """The job is over, with its files written, this long after it was made."""
    made_at: float = field(default_factory=time.time)

    def renewed(self) -> Self:
        """With the same deadline, on the machine that made it."""
        now = time.time()
        return replace(self, seconds=self.seconds - (now - self.made_at), made_at=now)

    def deadline(self) -> float:
        """By the worker's own clock."""
        queued = min(max(0, time.time() - self.made_at), _LONGEST_QUEUE_SECONDS)
        return clock.now() + self.seconds - queued


@dataclass(frozen=True, slots=True, kw_only=True)
class TrainJob(TimedJob):
    checkpoint: Path
    snapshot: Path
    """Where the trial saves itself as it goes, and goes on from if it is run again."""
    architecture: Architecture
    recipe: Recipe
    schedule: Schedule
    seed: int
    shuffle: int = 0
    real_share: float = 0
    """Of what it reads beside a teacher's text, if that takes repeating the real text."""
    sample_words: int
    check_seconds: float
    """An estimate, until the first check has been timed."""
    parent: Path | None = None
    """The weights to go on from, if not the base's."""
    exact: bool = False
    """Whether the result must not depend on clocks or interruptions."""
    checks_on_stop: bool = False
    """Whether a stop waits for the latest weights to be scored, and kept if they are best."""


@dataclass(frozen=True, slots=True, kw_only=True)
class AverageJob(ModelJob):
    """Average the weights of runs from one base, and score them on the validation sample."""

    checkpoint: Path
    members: tuple[tuple[Path, int], ...]
    """Each checkpoint, with the number of runs that it already holds. The first lends its spec."""
    recipe: Recipe
    sample_words: int


@dataclass(frozen=True, slots=True, kw_only=True)
class LastRun:
    """Further training of a finished network, on the training and the validation text."""

    checkpoint: Path
    recipe: Recipe
    steps: int
    seed: int


@dataclass(frozen=True, slots=True, kw_only=True)
class ScoreJob(ModelJob):
    """The final evaluation, which has no deadline."""

    checkpoint: Path
    model: Best
    """As its trial left it. The answer is this, finished."""
    words: int | None = None
    """Of each held-out split, if not all."""
    untuned_words: int | None = None
    """The trials' sample, if the base is to be scored on it."""
    longer_window: int | None = None
    """One to try in place of the window that it was trained on."""
    blend: Path | None = None
    """Where to write a blend, if one is wanted and helps."""
    public_text: bool = False
    limits: ServingCost = ServingCost()
    seen_bytes: int = 0
    last_run: LastRun | None = None
    """It follows the scoring of the validation split, and precedes that of the test split."""


@dataclass(frozen=True, slots=True, kw_only=True)
class WriteJob(TimedJob):
    """Sample text from a fine-tuned teacher."""

    checkpoint: Path
    shards: tuple[tuple[int, Path], ...]
    """Each one's seed and file."""
    texts: int
    """To sample for each shard."""
    passage_tokens: int
    """Of a stream: a text goes on, line after line, until it has so many."""
    in_capitals: bool
    held_out: Rows
    private: SeenText | None
    """Near-copies of the held-out rows are dropped, and so are copies of this training text."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    state: TrialState = "running"
    """Waiting, if the job was stopped, lost, or held up by a file: it can be run again."""
    progress: Progress = Progress()
    ending: Ending | None = None
    error: str | None = None
    bad_input: bool = False
    """Whether the error is one that the user can fix."""
    lost: str | None = None
    """What happened to the job's worker. One that says so itself, as `waiting`, is replaced."""
    fatal_paths: frozenset[str] = frozenset()
    notes: tuple[tuple[int, str], ...] = ()
    """What the job has logged, with levels. Only its last report has them."""
    machine: Machine | None = None
    workload: Workload | None = None
    untuned: Metrics | None = None
    finished: Best | None = None
    shapes: tuple[Shape, ...] = ()
    serving: ServingCost = ServingCost()
    """What a `ShapeJob` without folders asks, or the least cost if no shape meets the limits."""
    beats: int = 0
    """Rises with every step or window, so that a hung worker can be told from a slow one."""

    @staticmethod
    def of_broken_worker(error: Exception, fatal_paths: Iterable[str] = ()) -> "Report":
        """In the error's own words. NCCL gives the cause in its last lines."""
        cause = " ".join(f"failed with {type(error).__name__}: {error!s:.600}".split())
        return Report(state="waiting", lost=cause.rstrip("."), fatal_paths=frozenset(fatal_paths))
