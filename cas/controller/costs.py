"""What an architecture costs in time, memory and disk, worked out from its footprint."""

import math
from bisect import bisect
from dataclasses import dataclass

from cas.errors import InputError
from cas.records import BasePlan, Plan, Recipe, Workload
from cas_spaces.architecture import Architecture, Traits

SHUTDOWN_SECONDS = 1.0

_RUNTIME_BYTES = 700_000_000
_DISK_BYTES_PER_SECOND = 5e8
_DISPATCH_SECONDS = 0.4
_LEAST_PATIENCE_SECONDS = 30
_FINISH_MARGIN = 1.15
_CORE_SPEED, _LATENCY_TOKENS, _ROUNDING_WORK = 3e10, 4 * 32, 1200
_EXCHANGE_BYTES_PER_SECOND = {True: 2e10, False: 1e9}
"""Assumed, not measured: PCIe within one machine, and 10 Gbit/s between machines."""
_GROUP_START_SECONDS, _WORTH_A_GROUP = 60, 1.3
_COMPILING_SECONDS = 300
"""How long compiling may go on with no sign of progress."""
_UNTUNED_SHARE = 0.02
_COUNTING_SHARE = 0.1
"""Of the budget, at most, for counting n-grams."""
_FITTED_WORDS = 60_000
"""About as many as a blend is fitted on. On fewer, the time goes nearly as their square root."""


class Cost:
    """Work is in multiply-adds per token."""

    def __init__(self, workload: Workload, recipe: Recipe, architecture: Architecture) -> None:
        self._workload, self._recipe, self._traits = workload, recipe, workload.traits
        self._footprint = footprint = workload.traits.footprint(architecture)
        self._is_rounded = architecture.precision != "float32"
        keys = recipe.window + 2 * footprint.memory_tokens
        self._block_work = self._traits.block_parameters + 2 * keys * self._traits.width

    @property
    def training_work(self) -> float:
        """Forward, back to the lowest trained weight, and the gradients."""
        footprint, classes = self._footprint, self._workload.classes
        passes = 2 * footprint.blocks - footprint.lowest_trained + footprint.trained_blocks
        # The last block works only on the stream that is read out.
        streams = footprint.streams - (footprint.streams - 1) / footprint.blocks
        if self._recipe.sampled_classes and footprint.softmaxes == 1:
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

    def scoring_seconds(self, tokens: float) -> float:
        return tokens * self.scoring_work / self._workload.scoring_speed

    @property
    def step_seconds(self) -> float:
        return self.training_seconds(self._recipe.batch_tokens)

    def check_seconds(self, sample_words: int) -> float:
        """To score the validation sample and write a checkpoint."""
        tokens = min(sample_words * self._workload.tokens_per_word, self._workload.held_out_tokens)
        saving = self.checkpoint_bytes / _DISK_BYTES_PER_SECOND
        return self.scoring_seconds(tokens) + saving + _DISPATCH_SECONDS

    def averaging_seconds(self, sample_words: int, runs: int) -> float:
        """To add so many runs to an average. Each file is read for its checksum, and again."""
        reading = 2 * (1 + runs) * 4 * self.trainable_parameters / _DISK_BYTES_PER_SECOND
        return reading + self.check_seconds(sample_words)

    @property
    def patience_seconds(self) -> float:
        """Far longer than a step, or than reading or writing the weights on a slow disk."""
        weights = max(4 * self._traits.parameters, self.checkpoint_bytes)
        least = _LEAST_PATIENCE_SECONDS + _COMPILING_SECONDS * self._recipe.compiled
        return least + 30 * (self.step_seconds + weights / _DISK_BYTES_PER_SECOND)

    def figures_seconds(self, words: float = math.inf) -> float:
        """To score so much of both held-out splits, with any blend."""
        workload = self._workload
        tokens = min(2 * words * workload.tokens_per_word, workload.held_out_tokens)
        blending = tokens * workload.blend.token_seconds if workload.blend else 0
        return self.scoring_seconds(tokens) + blending

    def counting_seconds(self, budget_seconds: float) -> float:
        blend = self._workload.blend
        return min(blend.counting_seconds, _COUNTING_SHARE * budget_seconds) if blend else 0

    def _fitting_seconds(self, words: float) -> float:
        blend, most = self._workload.blend, min(self._workload.valid_words or 1, _FITTED_WORDS)
        return blend.fitting_seconds * math.sqrt(min(1, words / most)) if blend else 0

    def preparing_seconds(self, budget_seconds: float, words: float = math.inf) -> float:
        """To load the winner, make its blend on so much validation text, and score any old text."""
        loading = self.checkpoint_bytes / _DISK_BYTES_PER_SECOND + _DISPATCH_SECONDS
        old_text = self.scoring_seconds(1.3 * self._workload.old_text_tokens)
        return (
            loading
            + self.counting_seconds(budget_seconds)
            + self._fitting_seconds(words)
            + old_text
            + self._weighing_seconds
        )

    @property
    def _weighing_seconds(self) -> float:
        """To round the winner and take its latency, which is done on one core of the CPU."""
        table = self._traits.vocabulary_size * self._traits.width
        rounding = _ROUNDING_WORK * (self._traits.parameters + table) * self._is_rounded
        return (rounding + _LATENCY_TOKENS * self.scoring_work) / _CORE_SPEED

    def untuned_seconds(self, sample_words: int) -> float:
        """To score the trials' sample with the base: its whole softmax, and any query stream."""
        traits, workload = self._traits, self._workload
        tokens = min(sample_words, workload.valid_words or sample_words) * workload.tokens_per_word
        reads = self._recipe.window / self._recipe.stride + ("query" in traits.readouts)
        work = reads * traits.depth * self._block_work + traits.vocabulary_size * traits.width
        return tokens * work / workload.scoring_speed

    def untuned_reserve(self, budget_seconds: float, sample_words: int) -> float:
        """That figure explains the others, but is not worth much training."""
        seconds = _FINISH_MARGIN * self.untuned_seconds(sample_words)
        return seconds if seconds <= _UNTUNED_SHARE * budget_seconds else 0

    def scores_in_full(self, budget_seconds: float) -> bool:
        return self.figures_seconds() <= budget_seconds / 4

    def finish_seconds(self, budget_seconds: float, sample_words: int) -> float:
        """Set aside for the blend and the figures. A part is no smaller than the trials' sample."""
        words = math.inf if self.scores_in_full(budget_seconds) else sample_words
        preparing = self.preparing_seconds(budget_seconds, words)
        preparing += self.untuned_reserve(budget_seconds, sample_words)
        least = _FINISH_MARGIN * (preparing + self.figures_seconds(words))
        # A part is cut to the time that is left, so only the least one needs a margin.
        ample = preparing + budget_seconds / 10 if words < math.inf else 0
        return max(least, ample) + SHUTDOWN_SECONDS

    def part_words(self, seconds: float, budget_seconds: float) -> int:
        """Of each held-out split: the most that a finish of `seconds` has comfortable time for."""

        def needed(words: int) -> float:
            return self.preparing_seconds(budget_seconds, words) + self.figures_seconds(words) / 0.9

        return bisect(range(1, self._workload.held_out_tokens), seconds, key=needed)

    @property
    def trainable_parameters(self) -> int:
        """Nearly: position tables and norms outside the blocks are left out."""
        blocks = self._footprint.trained_blocks * self._traits.block_parameters
        head = self._workload.classes * self._traits.width
        return blocks + head + self._footprint.added_parameters

    @property
    def checkpoint_bytes(self) -> int:
        """Weights in 32 bits; two moments and the lead over the average in 16."""
        return 10 * self.trainable_parameters

    @property
    def block_activation_bytes(self) -> int:
        """What one block keeps for the backward pass."""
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
        # Weights, gradients, two moments, the average, and a passing 16-bit copy or three.
        training = 24 * self.trainable_parameters
        weights = self._footprint.weight_bytes * traits.parameters + 4 * tables
        return _RUNTIME_BYTES + weights + activations + training

    @property
    def fits(self) -> bool:
        return self.memory_bytes < self._workload.device_memory_bytes


def check_room(traits: Traits, memory_bytes: int) -> None:
    """Refuse a base whose weights alone are too much, so that not even an adapter would help."""
    weights = traits.weight_bytes * traits.parameters + 4 * traits.vocabulary_size * traits.width
    if (needed := _RUNTIME_BYTES + weights) > memory_bytes:
        raise InputError(
            f"{traits.name} needs {needed / 1e9:.1f} GB just to be loaded, and the device has "
            f"{memory_bytes / 1e9:.1f} GB. Choose a smaller base, or a larger device."
        )


def cost(base: BasePlan, architecture: Architecture | None = None) -> Cost:
    """Of the base's start, unless another architecture is given."""
    return Cost(base.workload, base.recipe, architecture or base.start)


def planned_tokens(plan: Plan, base: BasePlan) -> int:
    """What its training gets, after any race, its last check and the finish."""
    price, left = cost(base), plan.allowance.alone_seconds - plan.race_seconds
    left -= price.finish_seconds(left, plan.sample_words) + price.check_seconds(plan.sample_words)
    return min(base.tokens, round(max(0, left) / price.training_seconds(1)))


def pays_in_parallel(plan: Plan, architecture: Architecture, gpus: int, one_machine: bool) -> bool:
    """Whether time is scarce, and the GPUs would get through clearly more of the text together."""
    base = plan.of(architecture)
    if plan.allowance.steps or base.saturated:
        return False
    price, rows = cost(base, architecture), base.recipe.batch_tokens // base.recipe.window
    exchange = 8 * price.trainable_parameters / _EXCHANGE_BYTES_PER_SECOND[one_machine]
    speedup = price.step_seconds / (price.step_seconds * -(-rows // gpus) / rows + exchange)
    training = 1 - _GROUP_START_SECONDS / plan.allowance.alone_seconds
    return speedup * training > _WORTH_A_GROUP


@dataclass(frozen=True, slots=True, kw_only=True)
class Reserve:
    """What training must leave for the finish, whichever of `architectures` wins."""

    plan: Plan
    architectures: tuple[Architecture, ...]
    budget_seconds: float

    def seconds(self, slowdown: float = 1) -> float:
        """If scoring takes `slowdown` times as long as planned. Training keeps half in any case."""
        plan, budget = self.plan, self.budget_seconds
        costs = (
            Cost(plan.of(each).workload.slowed(slowdown), plan.of(each).recipe, each)
            for each in self.architectures
        )
        return min(budget / 2, max(c.finish_seconds(budget, plan.sample_words) for c in costs))
