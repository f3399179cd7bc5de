"""What an architecture costs in time, memory and disk, worked out from its shape."""

from dataclasses import dataclass

from cas.controller.recipe import Recipe
from cas_spaces.architecture import Architecture, Traits

_RUNTIME_BYTES = 700_000_000


@dataclass(frozen=True, slots=True, kw_only=True)
class Workload:
    """One base on one corpus and one kind of device."""

    traits: Traits
    train_tokens: int
    held_out_tokens: int
    """Validation and test together."""
    tokens_per_word: float
    classes: int
    """How many ids the head scores one by one."""
    gpu: bool
    device_memory_bytes: int
    training_speed: float = 1.0
    """Measured, in units of `training_work` per second."""
    scoring_speed: float = 1.0
    """Measured in float32, in units of `scoring_work` per second."""

    def tokens_per_second(self, architecture: Architecture, recipe: Recipe) -> float:
        return self.training_speed / self.training_work(architecture, recipe)

    def scoring_seconds(self, architecture: Architecture, recipe: Recipe, tokens: float) -> float:
        return tokens * self.scoring_work(architecture, recipe) / self.scoring_speed

    def training_work(self, architecture: Architecture, recipe: Recipe) -> float:
        """Multiply-adds per token: forward, back to the lowest trained weight, and gradients."""
        trained = [b for b in range(architecture.depth) if b not in architecture.frozen]
        starts = [*trained, *(rnn.position for rnn in architecture.rnns), architecture.depth]
        lowest = min(starts) if architecture.frozen_embeddings else 0
        passes = architecture.depth + (architecture.depth - lowest) + len(trained)
        streams = 2 - 1 / architecture.depth if architecture.readout == "query" else 1
        classes = self.classes
        if recipe.sampled_classes and architecture.head != "mixture":
            classes = min(classes, 2 * recipe.sampled_classes)
        rest = self._rnn_parameters(architecture) + self._head_work(architecture, classes)
        return passes * streams * self._block_work(architecture, recipe) + 3 * rest

    def scoring_work(self, architecture: Architecture, recipe: Recipe) -> float:
        """Multiply-adds per scored token, with the overlap of windows read again."""
        reads = recipe.window / recipe.stride + (architecture.readout == "query")
        blocks = (reads * (architecture.depth - 1) + 1) * self._block_work(architecture, recipe)
        head = self._head_work(architecture, self.classes)
        return blocks + self._rnn_parameters(architecture) + head

    def _block_work(self, architecture: Architecture, recipe: Recipe) -> float:
        keys = recipe.window + 2 * architecture.memory
        return self.traits.block_parameters + 2 * keys * self.traits.width

    def _head_work(self, architecture: Architecture, classes: int) -> float:
        return classes * self.traits.width * (4 if architecture.head == "mixture" else 1)

    def _rnn_parameters(self, architecture: Architecture) -> int:
        width = self.traits.width
        return sum(
            (4 if rnn.kind == "lstm" else 3)
            * rnn.width
            * (width + (2 * rnn.layers - 1) * rnn.width)
            + rnn.width * width
            for rnn in architecture.rnns
        )

    def trainable_parameters(self, architecture: Architecture) -> int:
        """Nearly: position tables and norms outside the blocks are left out."""
        blocks = (architecture.depth - len(architecture.frozen)) * self.traits.block_parameters
        return blocks + self._rnn_parameters(architecture) + self.classes * self.traits.width

    def checkpoint_bytes(self, architecture: Architecture) -> int:
        """Weights in 32 bits; two moments and the lead over the average in 16."""
        return 10 * self.trainable_parameters(architecture)

    def memory_bytes(self, architecture: Architecture, recipe: Recipe) -> int:
        traits = self.traits
        # The tether keeps the first values of the head's rows.
        base = 4 * (traits.parameters + (traits.vocabulary_size + self.classes) * traits.width)
        rows = recipe.batch_tokens * (2 if architecture.readout == "query" else 1)
        activations = 60 * rows * traits.width * traits.depth
        # Weights, gradients, two moments, the average, and a passing 16-bit copy or three.
        return _RUNTIME_BYTES + base + activations + 24 * self.trainable_parameters(architecture)
