"""The cost model: an architecture's time, memory and disk, from its shape and measured speeds."""

import math

from cas.errors import InputError
from cas.records.plans import BasePlan, Plan, Recipe, Workload
from cas_spaces.architecture import Architecture, Traits

_RUNTIME_BYTES = 700_000_000
"""Measured: a worker that has imported torch and trains a tiny model."""
_DISK_BYTES_PER_SECOND = 5e8
_EXCHANGE_BYTES_PER_SECOND = {True: 2e10, False: 1e9}
"""Assumed: a SATA disk, PCIe within one machine, and 10 Gbit/s between machines."""
_CORE_SPEED = 3e10
"""Multiply-adds a second on one AVX2 core, where the winner is quantised and timed."""
_QUANTISING_WORK, _LATENCY_TOKENS = 1200, 4 * 32
"""Multiply-adds for each weight, and the tokens that are scored to take a latency."""
_SAMPLING_WORK, _DRAW_SECONDS = 1.5, 1.5e-4
"""Measured with SmolLM2-135M: for each weight of the blocks, and on the host, for one token."""
_HANDOVER_SECONDS = 0.4
"""Measured: from the end of one job to the first step of the next."""
_FITTED_WORDS = 60_000
"""About as many as a blend is fitted on. On fewer, the time goes nearly as their square root."""
_SILENT_SECONDS, _COMPILING_SECONDS = 30, 300
"""How long a sound worker may show no progress: in any case, and while it compiles."""


class Cost:
    """Work is in multiply-adds per token."""

    def __init__(self, workload: Workload, recipe: Recipe, architecture: Architecture) -> None:
        self._workload, self._recipe, self._traits = workload, recipe, workload.traits
        self._footprint = footprint = workload.traits.footprint(architecture)
        self._is_quantised = architecture.precision != "float32"
        keys = recipe.window + 2 * footprint.memory_tokens
        self._block_work = self._traits.block_parameters + 2 * keys * self._traits.width

    @property
    def training_work(self) -> float:
        """Forward, back to the lowest trained weight, and the gradients."""
        footprint, classes = self._footprint, self._workload.classes
        passes = 2 * footprint.blocks - footprint.lowest_trained + footprint.trained_blocks
        # The last block works only on the stream that is read out.
        streams = footprint.streams - (footprint.streams - 1) / footprint.blocks
        if self._recipe.sampled_classes:
            classes = min(classes, 2 * self._recipe.sampled_classes)
        return passes * streams * self._block_work + 3 * self._work_outside_blocks(classes)

    @property
    def scoring_work(self) -> float:
        """With the overlap of windows read again."""
        reads = self._recipe.window / self._recipe.stride + self._footprint.streams - 1
        blocks = (reads * (self._footprint.blocks - 1) + 1) * self._block_work
        return blocks + self._work_outside_blocks(self._workload.classes)

    def _work_outside_blocks(self, classes: int) -> float:
        head = classes * self._traits.width * self._footprint.softmaxes
        return head + self._footprint.added_parameters

    def training_seconds(self, tokens: float) -> float:
        return tokens * self.training_work / self._workload.training_speed

    def scoring_seconds(self, words: float) -> float:
        tokens = words * self._workload.tokens_per_word
        return tokens * self.scoring_work / self._workload.scoring_speed

    def sampling_seconds(self, tokens: float) -> float:
        """In large batches, at the precision of training or in int8."""
        work = _SAMPLING_WORK * self._traits.parameters
        return tokens * (work / self._workload.training_speed + _DRAW_SECONDS)

    @property
    def step_seconds(self) -> float:
        return self.training_seconds(self._recipe.batch_tokens)

    def parallel_speedup(self, gpus: int, one_machine: bool) -> float:
        """Of a step whose rows are divided among `gpus`, which then exchange their gradients."""
        rows = self._recipe.batch_tokens // self._recipe.window
        exchange = 8 * self.trainable_parameters / _EXCHANGE_BYTES_PER_SECOND[one_machine]
        return self.step_seconds / (self.step_seconds * math.ceil(rows / gpus) / rows + exchange)

    @property
    def _checkpoint_seconds(self) -> float:
        return 4 * self.trainable_parameters / _DISK_BYTES_PER_SECOND + _HANDOVER_SECONDS

    def check_seconds(self, sample_words: int) -> float:
        """To score the validation sample and write a checkpoint."""
        words = min(sample_words, self._workload.valid_words)
        return self.scoring_seconds(words) + self._checkpoint_seconds

    def run_seconds(self, steps: int, checks: int, sample_words: int) -> float:
        return steps * self.step_seconds + checks * self.check_seconds(sample_words)

    def averaging_seconds(self, sample_words: int, runs: int) -> float:
        """To add so many runs to an average, and check it."""
        return (1 + runs) * self._checkpoint_seconds + self.check_seconds(sample_words)

    def held_out_seconds(self, words: float = math.inf) -> float:
        """To score so many words of both held-out splits, with any blend."""
        workload = self._workload
        tokens = min(2 * words * workload.tokens_per_word, workload.held_out_tokens)
        blending = tokens * workload.blend.token_seconds if workload.blend else 0
        return self.scoring_seconds(tokens / workload.tokens_per_word) + blending

    def finishing_seconds(self, words: float = math.inf) -> float:
        """To load the winner, quantise and time it, and fit its blend on so many words."""
        workload, traits = self._workload, self._traits
        weights = traits.parameters + traits.vocabulary_size * traits.width
        work = _QUANTISING_WORK * weights * self._is_quantised + _LATENCY_TOKENS * self.scoring_work
        seconds = self._checkpoint_seconds + work / _CORE_SPEED
        if blend := workload.blend:
            fitted_share = min(1, words / min(workload.valid_words, _FITTED_WORDS))
            seconds += blend.counting_seconds + blend.fitting_seconds * math.sqrt(fitted_share)
        return seconds

    def untuned_seconds(self, sample_words: int) -> float:
        """To score the validation sample with the base: its whole softmax, and any query stream."""
        traits, workload = self._traits, self._workload
        tokens = min(sample_words, workload.valid_words) * workload.tokens_per_word
        reads = self._recipe.window / self._recipe.stride + ("query" in traits.readouts)
        work = reads * traits.depth * self._block_work + traits.vocabulary_size * traits.width
        return tokens * work / workload.scoring_speed

    @property
    def patience_seconds(self) -> float:
        """Far longer than a step, or than reading or writing the weights on a slow disk."""
        weights = max(4 * self._traits.parameters, self.snapshot_bytes)
        usual = 1 + self.step_seconds + weights / _DISK_BYTES_PER_SECOND
        return _SILENT_SECONDS * usual + _COMPILING_SECONDS * self._recipe.compiled

    @property
    def trainable_parameters(self) -> int:
        """Nearly: position tables and norms outside the blocks are left out."""
        blocks = self._footprint.trained_blocks * self._traits.block_parameters
        head = self._workload.classes * self._traits.width
        return blocks + head + self._footprint.added_parameters

    @property
    def snapshot_bytes(self) -> int:
        """Weights in 32 bits. Adam's moments and the distance from the moving average in 16."""
        return 10 * self.trainable_parameters

    @property
    def block_activation_bytes(self) -> int:
        """What one block keeps for the backward pass, as `tests/training/test_memory.py` checks."""
        width, recipe, memory = self._traits.width, self._recipe, self._footprint.memory_tokens
        rows = recipe.batch_tokens * self._footprint.streams
        remembered = recipe.batch_tokens // recipe.window * memory
        scores = rows * (recipe.window + memory) * max(1, width // 64) * bool(memory)
        return width * (60 * rows + 16 * remembered) + 4 * scores

    @property
    def memory_bytes(self) -> int:
        traits = self._traits
        # L2-SP keeps the first values of the head's rows.
        tables = (traits.vocabulary_size + self._workload.classes) * traits.width
        activations = self.block_activation_bytes * self._footprint.blocks
        # Weights, gradients, two moments, the moving average, and passing 16-bit copies.
        training = 24 * self.trainable_parameters
        weights = self._footprint.weight_bytes * traits.parameters + 4 * tables
        return _RUNTIME_BYTES + weights + activations + training

    @property
    def fits(self) -> bool:
        return self.memory_bytes < self._workload.device_memory_bytes


def cost(base: BasePlan, architecture: Architecture | None = None) -> Cost:
    """Of the base's start, unless another architecture is given."""
    return Cost(base.workload, base.recipe, architecture or base.start)


def planned_cost(plan: Plan, architecture: Architecture) -> Cost:
    return cost(plan.of(architecture), architecture)


def check_room(traits: Traits, memory_bytes: int) -> None:
    """Refuse a base whose weights alone are too much, so that not even an adapter would help."""
    weights = traits.weight_bytes * traits.parameters + 4 * traits.vocabulary_size * traits.width
    if (needed := _RUNTIME_BYTES + weights) > memory_bytes:
        raise InputError(
            f"{traits.name} needs {needed / 1e9:.1f} GB just to be loaded, and the device has "
            f"{memory_bytes / 1e9:.1f} GB. Choose a smaller base, or a larger device."
        )
