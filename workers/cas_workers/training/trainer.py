"""One optimiser step after another: the part of training that knows nothing of time or files."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from cas.data.tokens import Tokens, joined, open_tokens
from cas.model.backbones.interface import State
from cas.model.checkpoint import Checkpoint
from cas.model.devices import autocast, is_out_of_memory, training_precision
from cas.model.model import EARLIER, LanguageModel, ModelSpec, Tensors
from cas.records.plans import Recipe
from cas_spaces.architecture import Architecture
from cas_workers.jobs import JobInputs, TrainJob
from cas_workers.training.batches import Batch, training_batches
from cas_workers.training.fast_paths import GRAPHS, FastPaths
from cas_workers.training.l2sp import L2SP, STEPS_PER_DECAY
from cas_workers.training.moving_average import MovingAverage
from cas_workers.training.optimiser import Optimiser
from cas_workers.training.step import Loss, Outcome, make_step

_CALIBRATION_TOKENS = 1024
_PREDICTED_SHARE = 1 / 3
"""Of a permuted window: the earlier part of the order has too little context to learn from."""


def model_spec(inputs: JobInputs, architecture: Architecture, recipe: Recipe) -> ModelSpec:
    return ModelSpec(
        config=inputs.base.manifest.config,
        vocabulary_size=inputs.base.manifest.vocabulary_size,
        conventions=inputs.conventions,
        architecture=architecture,
        window=recipe.window,
        stride=recipe.stride,
    )


def first_checkpoint(spec: ModelSpec, train: Tokens, base: Tensors | None = None) -> Checkpoint:
    """The start from pretrained weights: nothing but the choice of ids for the head."""
    common = train.counts(spec.vocabulary_size) >= 2
    common[[spec.conventions.end_id, spec.conventions.unknown_id]] = True
    common |= spec.architecture.scores_every_id
    if base and (earlier := base.get(f"{EARLIER}kept")) is not None:
        common[earlier.cpu().numpy()] = True
    return Checkpoint(spec=spec, weights={"kept": torch.from_numpy(np.flatnonzero(common))})


def training_text(job: TrainJob) -> tuple[Tokens, Tokens]:
    """What a run reads, and what its head's classes are chosen from.

    Beside a teacher's text, the real text is repeated. Under a limit, the head must not grow.
    """
    real = open_tokens((inputs := job.inputs).tokens_folder, "train")
    if not (written := inputs.written_tokens()):
        return real, real
    repeats = job.real_share / (1 - job.real_share) * len(written) / len(real)
    both = joined([written, *[real] * max(1, round(repeats))])
    return both, real if inputs.is_limited else joined([written, real])


class Trainer:
    """Trains the architecture in `spec`, from a checkpoint with the same layers."""

    def __init__(
        self,
        spec: ModelSpec,
        base: Tensors,
        start: Checkpoint,
        train: Tokens,
        recipe: Recipe,
        seed: int,
        precision: torch.dtype | None = None,
        shuffle: int = 0,
    ) -> None:
        self.step, self.tokens, self._seed = start.step, start.tokens, seed
        self._reseed()
        self.model = LanguageModel(spec, base, start.weights, trainable=True)
        self._seed = seed = seed + (shuffle << 32)  # Averaged runs must share their first weights.
        self.precision = precision or training_precision(self.model.device)
        self.micro_batch_tokens = 2 * recipe.batch_tokens
        self._batches = training_batches(
            train, spec.window, recipe.batch_tokens, seed, recipe.interleaved_streams
        )
        self._recipe = recipe
        self._optimiser = Optimiser(self.model, recipe.weight_decay, self.precision)
        self._optimiser.restore(start.optimiser)
        self.average = MovingAverage(self.model, start.optimiser)
        batch = self._batches[self.step]
        rows = len(batch.ids)  # Added budget can change the batch.
        self._states: defaultdict[int, State] = defaultdict(dict)
        for name, value in start.state.items():
            stream, _, key = name.partition("/")
            if len(value) == rows:
                self._states[int(stream)][key] = value[self._own_rows(rows)].to(self.model.device)
        counts = torch.from_numpy(train.counts(spec.vocabulary_size)).to(self.model.device)
        if recipe.sampled_classes:
            self.model.softmax.sample_classes(counts, recipe.sampled_classes)
        rate = spec.architecture.l2sp * recipe.l2sp_rate * recipe.batch_tokens / len(train)
        self._l2sp = L2SP(self.model, base, counts, rate) if rate else None
        if not start.step and spec.architecture.target != "transformers":
            self._calibrate(counts)
        self.fast = FastPaths(self.model, self.precision, recipe.compiled and not batch.is_ragged)

    def _reseed(self) -> None:
        torch.manual_seed((self._seed * 1_000_003 + self.step) % 2**63)

    @torch.no_grad()
    def _calibrate(self, counts: Tensor) -> None:
        """Start from the corpus's token frequencies, which a small budget would be spent on."""
        device, features = self.model.device, []
        with autocast(device, self.precision):
            for step in range(-(-_CALIBRATION_TOKENS // self._recipe.batch_tokens)):
                batch = self._batches[step]
                inputs = batch.ids.shape[1] - 1
                batch = batch.part(slice(max(1, _CALIBRATION_TOKENS // inputs)))
                real = torch.from_numpy(np.arange(inputs) < batch.lengths[:, None])
                features.append(self.model(torch.from_numpy(batch.ids[:, :-1]).to(device))[0][real])
        # Not under autocast, which would keep using its first copy of the bias that this moves.
        self.model.softmax.calibrate(
            torch.cat(features).float(), counts, self.model.earlier.get("kept")
        )

    def warm_up(self) -> None:
        """Check the fast paths now, so that the steps can be timed. Nothing is learnt."""
        for ahead in range(2 * len(self.fast.paths)):
            self._gradients(self._batches[self.step + ahead])
            self.model.zero_grad()

    def train_step(self, share_of_peak_rate: float) -> Loss:
        """Send one step to the device, without waiting for it."""
        batch = self._batches[self.step]
        nats, self._states[batch.stream] = self._gradients(batch)
        nats = self._pooled(nats)
        warmth = min(1.0, (self._optimiser.age + 1) / self._recipe.warmup_steps)
        self._optimiser.step(share_of_peak_rate * warmth)
        self.step += 1
        if self._l2sp and self.step % STEPS_PER_DECAY == 0:
            self._l2sp.decay(share_of_peak_rate * warmth)
        self.tokens += int(batch.lengths.sum())
        return Loss(nats)

    def _own_rows(self, count: int) -> slice:
        """Of a batch. This and the next three are where data-parallel training differs."""
        return slice(count)

    def _pooled(self, nats: Tensor) -> Tensor:
        return nats

    def _all_states(self) -> dict[int, State]:
        return self._states

    def close(self) -> None:
        pass

    def _gradients(self, batch: Batch) -> Outcome:
        """Running out of memory drops the graphs, which hold some, and then splits the batch."""
        self.model.train()
        own = batch.part(self._own_rows(len(batch.ids)))
        if self.fast.paths and own.is_ragged:
            own = own.padded(self.model.spec.window)
        inputs = own.ids.shape[1] - 1
        while True:
            size = max(1, min(len(own.ids), self.micro_batch_tokens // inputs))
            try:
                return self._try_gradients(batch, own, size)
            except Exception as error:
                if is_out_of_memory(error) and GRAPHS in self.fast.paths and self.fast.checked:
                    self.fast.drop(GRAPHS, error)
                elif is_out_of_memory(error) and size > 1:
                    self.micro_batch_tokens = -(-size // 2) * inputs
                else:
                    raise
            self.model.zero_grad()
            torch.cuda.empty_cache()

    def _try_gradients(self, batch: Batch, own: Batch, size: int) -> Outcome:
        """For its `own` rows, `size` at a time. The nats are per token of the whole batch."""
        self._reseed()
        order, skip = self._order(batch, own.ids.shape[1])
        targets = int((batch.lengths - skip).sum())
        weight = self._optimiser.loss_scale / targets
        before = {} if batch.fresh else self._states[batch.stream]
        total, states = torch.zeros((), device=self.model.device), []
        for first in range(0, len(own.ids), size):
            rows = slice(first, first + size)
            state = {key: value[rows] for key, value in before.items()}
            static = bool(self.fast.paths)
            step = make_step(self.model, own.part(rows), state, weight, order, skip, static)
            nats, state = self.fast(step, is_first=not first)
            total += nats
            states.append(state)
        return total / targets, join_states(states)

    def _order(self, batch: Batch, length: int) -> tuple[Tensor | None, int]:
        """Under the permutation objective, every other step reads in a random order."""
        if self.model.spec.architecture.objective != "permutation" or self.step % 2 == 0:
            return None, 0
        # The first token is context, and the last is the next window's first: both stay put.
        shortest, order = int(batch.lengths.min()), torch.arange(length)
        order[1:shortest] = 1 + torch.randperm(shortest - 1)
        return order, int(shortest * (1 - _PREDICTED_SHARE))

    def checkpoint(self, progress: object, resumable: bool, exact: bool = False) -> Checkpoint:
        optimiser = (
            self._optimiser.tensors(exact) | self.average.differences(exact) if resumable else {}
        )
        carried = self._all_states() if resumable else {}
        return Checkpoint(
            spec=self.model.spec,
            weights=self.model.tuned_tensors() | self.average.weights,
            optimiser=optimiser,
            state={f"{s}/{key}": v for s, own in carried.items() for key, v in own.items()},
            step=self.step,
            tokens=self.tokens,
            progress=progress,
        )


def join_states(states: list[State]) -> State:
    keys = states[0] if states else ()
    return {key: torch.cat([state[key] for state in states]) for key in keys}
