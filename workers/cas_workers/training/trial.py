"""The training loop: steps, checks of the validation sample, checkpoints and snapshots."""

import math
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import SupportsFloat

import psutil
import torch

from cas import clock
from cas.controller.policy import POLICY
from cas.data.tokens import Tokens, open_tokens
from cas.errors import CasError, DamagedFileError
from cas.model.checkpoint import Checkpoint, CheckpointWriter, read_checkpoint, write_checkpoint
from cas.model.devices import autocast
from cas.model.evaluation import evaluate, probe_for_leaks
from cas.model.model import Tensors
from cas.records.metrics import Metrics
from cas.records.trials import Ending, Point, Progress
from cas.upgrades import read_progress
from cas.values import to_json
from cas_workers.jobs import LastRun, TrainJob
from cas_workers.training.data_parallel import Assignment, Leader, is_in_group
from cas_workers.training.trainer import Trainer, first_checkpoint, model_spec, training_text

_DIVERGED_STEPS = 5
"""In a row, with a loss above the ceiling. One or two may be a passing spike."""
_MIN_SNAPSHOT_SECONDS, _SNAPSHOT_COST_MULTIPLE = 10, 50
"""So snapshots take 2% of the time at most, unless a crash would then lose too much."""
_MAX_LOSS_SECONDS, _MAX_LOSS_SHARE = 60, 0.02
"""A crash may lose so much training, or this share of the job's time if that is more."""
_AVERAGE_RECENCY = 16
"""The moving average spans about the last sixteenth of the steps."""


_Saved = tuple[Checkpoint, Progress]


class _StoppedError(Exception):
    pass


class DivergedError(CasError):
    def __init__(self, nats: float, rate: float) -> None:
        super().__init__(
            f"Training diverged: the loss reached {nats:.3g} nats a token at learning rate "
            f"{rate:g}. Try a lower learning rate."
        )


class TrialRun:
    """One `TrainJob`. `on_progress` is called often. After `stop`, it can go on where it was."""

    def __init__(
        self,
        job: TrainJob,
        base: Tensors,
        began: float,
        on_progress: Callable[[Progress], None],
        stop: threading.Event,
    ) -> None:
        self._job, self._on_progress, self._began, self._stop = job, on_progress, began, stop
        spec = model_spec(job.inputs, job.architecture, job.recipe)
        self._valid = open_tokens(job.inputs.tokens_folder, "valid")
        train, counted = training_text(job)
        kept = _own(job.checkpoint)
        self._has_ended = bool(kept and kept[1].fraction >= 1)
        origin, start, self.progress = _starting_point(
            job, kept, lambda: first_checkpoint(spec, counted, base)
        )
        self._before = self.progress
        self._gpu, self._process = next(iter(base.values())).is_cuda, psutil.Process()
        if self._gpu:
            torch.cuda.reset_peak_memory_stats()
        self._trainer = (
            Leader(Assignment(job, origin), base, start)
            if is_in_group()
            else Trainer(spec, base, start, train, job.recipe, job.seed, None, job.shuffle)
        )
        self._writer, self._written = CheckpointWriter(self._trainer.model.device), self._before
        trainable = sum(p.numel() for p in self._trainer.model.parameters() if p.requires_grad)
        self.progress = replace(self.progress, trainable_parameters=trainable)
        self._deadline = job.deadline()
        self._check_seconds, self._step_seconds = job.check_seconds, 0.0
        self._losses: deque[float] = deque(maxlen=_DIVERGED_STEPS)
        self._unread: SupportsFloat | None = None
        self._ceiling, self._is_from_base = 2 * math.log(spec.vocabulary_size), not start.step

    def close(self) -> None:
        """Only then are its files written."""
        self._trainer.close()
        self._writer.wait()

    def run(self) -> Ending | None:
        """None if it was stopped."""
        if self._has_ended:
            return self._ending()
        probe_for_leaks(self._trainer.model)
        if self._seconds_left() > 0:
            self._trainer.warm_up()
        self._training_began = now = clock.now()
        self._snapshot_due = now + self._snapshot_interval(self._check_seconds / 4)
        with suppress(_StoppedError):
            while not self._stop.is_set():
                if self._is_check_due():
                    self._check()
                    if self.progress.fraction >= 1 or self._overfits():
                        return self._ending()
                if clock.now() >= self._snapshot_due and self._seconds_left() > self._check_seconds:
                    self._snapshot()
                self._step()
        if self.progress.steps > self._before.steps:
            self._snapshot()
        if self.progress.steps and self._job.checks_on_stop:
            self._check()
        return None

    def _ending(self) -> Ending:
        if self._overfits():
            return "overfitting"
        return "length" if self.progress.steps >= self._job.schedule.steps else "deadline"

    def _overfits(self) -> bool:
        curve = [point.nats_per_word for point in self.progress.curve]
        return min(curve[-POLICY.overfit_checks :]) > min(curve) + POLICY.overfit_nats

    def _is_check_due(self) -> bool:
        progress = self.progress
        is_late = self._seconds_left() < self._check_seconds and not self._job.exact
        is_due = progress.fraction * self._job.schedule.checks >= len(progress.curve) + 1
        return progress.fraction >= 1 or (is_due and not is_late)

    def _seconds_left(self) -> float:
        """For training, leaving time for a step and the last check."""
        return self._deadline - clock.now() - self._check_seconds - self._step_seconds

    def _step(self) -> None:
        trainer, progress = self._trainer, self.progress
        started, tokens = clock.now(), trainer.tokens
        loss = trainer.train_step(1 - progress.fraction)
        # The falling rate calms the weights by itself, so averaging helps only the earlier checks.
        if self._job.schedule.checks > 2:
            trainer.average.update(progress.steps + 1, _AVERAGE_RECENCY)
        else:
            trainer.average.weights.clear()  # An inherited one would be scored in their place.
        self._read_loss(loss)
        self._step_seconds = clock.now() - started
        self.progress = replace(
            progress,
            steps=progress.steps + 1,
            tokens=progress.tokens + trainer.tokens - tokens,
            train_seconds=progress.train_seconds + self._step_seconds,
        )
        self._publish(replace(self.progress, fraction=self._fraction()))

    def _fraction(self) -> float:
        """Of the run: by its steps, or by the clock if the deadline will come first."""
        progress, left = self.progress, self._seconds_left()
        if left <= 0 or progress.steps >= self._job.schedule.steps:
            return 1.0
        gone, before = clock.now() - self._training_began, self._before.fraction
        by_clock = 0 if self._job.exact else before + (1 - before) * gone / (gone + left)
        return max(progress.fraction, progress.steps / self._job.schedule.steps, by_clock)

    def _read_loss(self, latest: SupportsFloat | None = None) -> None:
        """A step late, so that the device always has work in hand, but before anything is saved."""
        unread, self._unread = self._unread, latest
        if unread is None:
            return
        # A loss far above a uniform guess's, and above where the trial began, is divergence.
        nats = float(unread)
        if self._is_from_base and not self._losses and math.isfinite(nats):
            self._ceiling = max(self._ceiling, 1.5 * nats)
        self._losses.append(nats)
        too_high = len(self._losses) == _DIVERGED_STEPS and min(self._losses) > self._ceiling
        if too_high or not math.isfinite(nats):
            raise DivergedError(nats, self._job.architecture.learning_rate)

    def _publish(self, progress: Progress) -> None:
        held = torch.cuda.max_memory_allocated() if self._gpu else self._process.memory_info().rss
        self.progress = replace(
            progress,
            device_seconds=self._before.device_seconds + clock.now() - self._began,
            peak_memory_bytes=max(progress.peak_memory_bytes, held),
        )
        self._report()

    def _report(self) -> None:
        """Metrics are told once the weights that have them are on disk."""
        written = self._written if self._writer.is_behind else self.progress
        self._on_progress(replace(self.progress, metrics=written.metrics))

    def _check(self) -> None:
        """Score the validation sample, and save the weights if they are the best so far."""
        self._read_loss()
        started = clock.now()
        point, metrics = self._score()
        progress = replace(
            self.progress,
            curve=(*self.progress.curve, point),
            evaluation_seconds=self.progress.evaluation_seconds + clock.now() - started,
        )
        if progress.metrics is None or metrics.nats <= progress.metrics.nats:
            progress = replace(progress, metrics=metrics)
            scoring_seconds = clock.now() - started
            self._save(self._job.checkpoint, progress, resumable=False)
            self._check_seconds = scoring_seconds + self._writer.seconds
        self._publish(progress)

    def _score(self) -> tuple[Point, Metrics]:
        trainer, job = self._trainer, self._job
        precision = trainer.precision if job.recipe.low_precision_checks else torch.float32
        with trainer.average.applied(), autocast(trainer.model.device, precision):
            result = evaluate(
                trainer.model, self._valid, job.sample_words, None, lambda _: self._beat()
            )
        metrics = result.metrics
        if not math.isfinite(metrics.nats) or result.token_nats / metrics.tokens > self._ceiling:
            raise DivergedError(result.token_nats / metrics.tokens, job.architecture.learning_rate)
        return result.point(trainer.tokens, self.progress.train_seconds), metrics

    def _beat(self) -> None:
        self._report()
        if self._stop.is_set() and not self._job.checks_on_stop:
            raise _StoppedError

    def _snapshot(self) -> None:
        self._read_loss()
        self._save(self._job.snapshot, self.progress, resumable=True)
        self._snapshot_due = clock.now() + self._snapshot_interval(self._writer.seconds)

    def _save(self, path: Path, progress: Progress, resumable: bool) -> None:
        saved = self._trainer.checkpoint(to_json(progress), resumable, self._job.exact)
        self._writer.write(path, saved)
        self._written = self.progress

    def _snapshot_interval(self, cost_seconds: float) -> float:
        cheap = max(_MIN_SNAPSHOT_SECONDS, _SNAPSHOT_COST_MULTIPLE * cost_seconds)
        most_lost = max(_MAX_LOSS_SECONDS, _MAX_LOSS_SHARE * self._job.seconds)
        return min(cheap, 0.95 * most_lost - self._step_seconds)


def _starting_point(
    job: TrainJob, kept: _Saved | None, first: Callable[[], Checkpoint]
) -> tuple[Path | None, Checkpoint, Progress]:
    """What this trial wrote in an earlier run, else its parent's checkpoint, else `first()`."""
    if kept and kept[1].fraction >= 1:
        return job.checkpoint, *kept
    # Whatever it starts from, only better weights may replace those that it has kept.
    best = kept[1].metrics if kept else None
    if snapshot := _own(job.snapshot):
        return job.snapshot, snapshot[0], replace(snapshot[1], metrics=best)
    try:
        start = read_checkpoint(job.parent) if job.parent else first()
        return job.parent, start, Progress(metrics=best)
    except DamagedFileError:
        raise CasError("The weights that it was to inherit are missing or damaged.") from None


def _own(path: Path) -> _Saved | None:
    try:
        checkpoint = read_checkpoint(path)
    except DamagedFileError:
        return None
    return checkpoint, read_progress(checkpoint.progress, str(path))


def learn_valid(
    parent: Path, run: LastRun, text: Tokens, base: Tensors, beat: Callable[[], None]
) -> int:
    """With no checks, since no text is left for them. Returns the tokens since the base."""
    start = read_checkpoint(parent)
    trainer = Trainer(start.spec, base, start, text, run.recipe, run.seed)
    for step in range(run.steps):
        nats = float(trainer.train_step(POLICY.last_run_rate * (1 - step / run.steps)))
        if not math.isfinite(nats):
            raise DivergedError(nats, start.spec.architecture.learning_rate)
        beat()
    write_checkpoint(run.checkpoint, trainer.checkpoint(start.progress, resumable=False))
    return trainer.tokens
