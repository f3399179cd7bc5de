"""Training settings that follow from the size of the base, of the corpus and of the budget."""

import math
from dataclasses import replace

from cas.records import Recipe
from cas_spaces.architecture import Architecture, Traits

_LARGE_PARAMETERS = 20_000_000
_L2SP_RATE = 1 / 3
_MOST_STREAMS = 32
_CARRIED_BYTES = 32 << 20


def _power_of_two(value: float, lowest: int, highest: int) -> int:
    return max(lowest, min(highest, 2 ** round(math.log2(max(value, 1)))))


def usual_window(traits: Traits) -> tuple[int, int]:
    """The window, at which attention is a small part of the cost, and the stride."""
    masked = "query" in traits.readouts
    window = min(traits.max_window, _power_of_two(traits.width / 3, 64, 128 if masked else 256))
    if traits.memory:
        return window, window
    return window, window * 3 // 4 if traits.parameters > _LARGE_PARAMETERS else window // 2


def useful_tokens(traits: Traits, corpus_tokens: int) -> int:
    """Past this much training, a model of this size only learns the corpus by heart."""
    epochs = 44 * (corpus_tokens / traits.parameters) ** 0.35
    return round(corpus_tokens * min(60, max(3, epochs)))


def make_recipe(traits: Traits, corpus_tokens: int, planned_tokens: float, gpu: bool) -> Recipe:
    window, stride = usual_window(traits)
    batch = _power_of_two(0.7 * planned_tokens**0.5, *((2048, 16384) if gpu else (256, 4096)))
    batch = min(batch, _power_of_two(corpus_tokens / 16, window, batch))
    steps = max(1, planned_tokens / batch)
    large = traits.parameters > _LARGE_PARAMETERS
    memory_bytes = 4 * (batch // window) * traits.memory * traits.width * traits.depth
    return Recipe(
        window=window,
        stride=stride,
        batch_tokens=batch,
        interleaved_streams=max(1, min(_MOST_STREAMS, _CARRIED_BYTES // max(1, memory_bytes))),
        warmup_steps=math.ceil(min(500, max(0.03 * steps, min(40, 0.1 * steps)))),
        weight_decay=0.01 if planned_tokens < 2 * corpus_tokens else 0.1,
        l2sp_rate=_L2SP_RATE if traits.pretrained else 0.0,
        sampled_classes=max(2048 if large else 1024, batch),
        low_precision_checks=large,
    )


def usual_dropout(traits: Traits, corpus_tokens: int, tokens: float) -> float:
    """It grows with the epochs, but only slows a model that is far from overfitting."""
    nearness = (tokens / useful_tokens(traits, corpus_tokens) - 0.1) / 0.4
    by_epochs = min(0.3, 0.05 * math.log(max(tokens / corpus_tokens, 1)))
    return round(by_epochs * min(1, max(0, nearness)), 2)


def plain_architecture(traits: Traits, recipe: Recipe, dropout: float = 0.0) -> Architecture:
    """The shift readout, nothing frozen and no RNN, with a plausible learning rate.

    A base that CAS has trained keeps its own layers.
    """
    by_width = min(2, (128 / traits.width) ** 1.3) if traits.pretrained else 1
    rate = 2e-3 * by_width * min(2, recipe.batch_tokens / 1024) ** 0.5
    plain = Architecture(base=traits.name, depth=traits.depth, memory=traits.memory)
    return replace(
        traits.shape or traits.earlier or plain,
        base=traits.name,
        learning_rate=float(f"{rate:.2g}"),
        dropout=dropout,
    )
