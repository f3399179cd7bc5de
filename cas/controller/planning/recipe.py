"""Training settings that follow from the size of the base, of the corpus and of the budget.

The formulas were fitted on validation text of Penn Treebank, banking77, LibriTTS and a German
statute, mostly with bert-tiny. `benchmarks/curves.json` has runs on either side of each setting.
"""

import math
from dataclasses import replace

from cas.controller.policy import POLICY
from cas.errors import InputError
from cas.records.plans import Recipe, Workload
from cas_spaces.architecture import Architecture, Traits

LARGE_BATCH_TOKENS = 2048
"""The least that keeps a GPU busy, and the most for which the learning rate still grows."""
_L2SP_RATE = 1 / 3
"""At the peak learning rate, a matrix returns to the base by a factor of e in three epochs."""
_MOST_STREAMS, _CARRIED_BYTES = 32, 32 << 20
"""Interleaved streams make steps in a row see different passages. Each carries its own memory."""


def _power_of_two(value: float, lowest: int, highest: int) -> int:
    return max(lowest, min(highest, 2 ** round(math.log2(max(value, 1)))))


def is_small(traits: Traits) -> bool:
    return traits.parameters <= POLICY.small_parameters


def usual_window(traits: Traits) -> tuple[int, int]:
    """The window and the stride. At a third of the width, attention is 5% of a block's work."""
    usual = _power_of_two(traits.width / 3, 64, 128 if "query" in traits.readouts else 256)
    if (window := traits.window or min(traits.max_window, usual)) > traits.max_window:
        raise InputError(f"{traits.name} reads at most {traits.max_window} tokens: lower --window.")
    if traits.memory:
        return window, window
    return window, window // 2 if is_small(traits) else window * 3 // 4


def longer_window(workload: Workload, window: int) -> int | None:
    """One that a finished decoder may score better with, if the text is long enough to use it.

    Short texts score the same with either. An encoder's would not: its [SEP] follows the window.
    """
    traits, text = workload.traits, 1 << (workload.longest_text_tokens - 1).bit_length()
    longer = min(POLICY.longer_window_factor * window, traits.max_window, text)
    may_grow = traits.is_decoder and not (traits.window or traits.memory)
    return longer if may_grow and longer > window else None


def useful_tokens(traits: Traits, corpus_tokens: int) -> int:
    """Past this much training, a model of this size only learns the corpus by heart.

    bert-tiny gets 15 epochs of 20,000 tokens, and bert-base 9 of a million.
    """
    epochs = 44 * (corpus_tokens / traits.parameters) ** 0.35
    return round(corpus_tokens * min(60, max(3, epochs)))


def warmup_steps(steps: float) -> int:
    """A tenth of a short run, and 3% of a long one."""
    return math.ceil(min(500, max(0.03 * steps, min(40, 0.1 * steps))))


def make_recipe(traits: Traits, corpus_tokens: int, planned_tokens: float, gpu: bool) -> Recipe:
    """The batch and the number of steps both grow as the square root of the tokens."""
    window, stride = usual_window(traits)
    bounds = (LARGE_BATCH_TOKENS, 16384) if gpu else (256, 4096)
    batch = _power_of_two(0.7 * planned_tokens**0.5, *bounds)
    batch = min(batch, _power_of_two(corpus_tokens / 16, window, batch))  # 16 steps an epoch.
    batch = max(1, batch // window) * window
    memory_bytes = 4 * (batch // window) * traits.memory * traits.width * traits.depth
    return Recipe(
        window=window,
        stride=stride,
        batch_tokens=batch,
        interleaved_streams=max(1, min(_MOST_STREAMS, _CARRIED_BYTES // max(1, memory_bytes))),
        warmup_steps=warmup_steps(max(1, planned_tokens / batch)),
        weight_decay=0.01 if planned_tokens < 2 * corpus_tokens else 0.1,
        l2sp_rate=_L2SP_RATE if traits.pretrained else 0.0,
        sampled_classes=max(1024 if is_small(traits) else 2048, batch),
        low_precision_checks=not is_small(traits),
    )


def usual_dropout(traits: Traits, corpus_tokens: int, tokens: float) -> float:
    """It grows with the epochs, and is phased in from a tenth to half of the useful tokens.

    Before that it only slows learning: 0.1 cost bert-tiny 5.5% in its first epoch.
    """
    if not traits.takes_dropout:
        return 0.0
    nearness = (tokens / useful_tokens(traits, corpus_tokens) - 0.1) / 0.4
    by_epochs = min(0.3, 0.05 * math.log(max(tokens / corpus_tokens, 1)))
    return round(by_epochs * min(1, max(0, nearness)), 2)


def plain_architecture(traits: Traits, recipe: Recipe, dropout: float = 0.0) -> Architecture:
    """The shift readout, nothing frozen and no RNN. A base that CAS has trained keeps its layers.

    The learning rate is bert-tiny's best at a batch of 1,024. It falls with the width, to
    bert-base's 2e-4, and grows as the square root of the batch. A pruned model has more to learn:
    with 40% of SmolLM2-135M left, 2.5 times the rate was 4% better than the usual, and 6 times 2%
    worse. With 20% of distilgpt2, 3 and 8 times were 6% and 5% better.
    """
    by_width = min(2, (128 / traits.width) ** 1.3) if traits.pretrained else 1
    rate = 2e-3 * by_width * (min(LARGE_BATCH_TOKENS, recipe.batch_tokens) / 1024) ** 0.5
    rate *= min(4, 1 / traits.kept_share)
    plain = Architecture(base=traits.name, depth=traits.depth, memory=traits.memory)
    return replace(
        traits.shape or traits.earlier or plain,
        base=traits.name,
        learning_rate=float(f"{rate:.2g}"),
        dropout=dropout,
    )
