"""`--base auto`: the largest base that the budget can train, from a short table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from cas.controller.budget import TimeLeft
from cas.controller.costs import cost
from cas.controller.planning.plan import first_plan, lacking_seconds
from cas.controller.policy import POLICY
from cas.controller.search.strategies import StartOnly
from cas.records.metrics import ServingCost
from cas.records.plans import Budget, Machine, Workload
from cas_spaces.architecture import Traits
from cas_spaces.space import Space

AUTO = "auto"

_EFFICIENCY = 0.5
"""A model's speed, as a share of a large matrix product's. Measured: 0.4 to 0.7 on the CPU."""
_TOKENS_PER_WORD, _HEAD_CLASSES = 1.3, 10_000
"""Typical values. A plan that is right within a factor of two will do."""
_INT8_SPEED = 5e10
"""Multiply-adds a second on one core, measured in scoring a short text."""


@dataclass(frozen=True, slots=True)
class Candidate:
    name: str
    megabytes: int
    """To download."""
    depth: int
    width: int
    parameters: float
    """In the blocks."""
    least_tokens: int
    """It is chosen if the budget trains it on so many."""
    english: bool = True
    other_languages: bool = True
    cased: bool = True
    decoder: bool = True
    """The encoders here cannot spell line breaks and indentation either."""
    takes_dropout: bool = False

    def suits(self, limits: ServingCost) -> bool:
        """Whether half of it might meet them in int8. That spares most needless downloads."""
        weights = self.parameters / 2
        half = ServingCost(latency_seconds=32 * weights / _INT8_SPEED, size_bytes=int(weights))
        return half.meets(limits)

    @property
    def traits(self) -> Traits:
        """Nearly those that it would have once downloaded."""
        return Traits(
            name=self.name,
            depth=self.depth,
            width=self.width,
            block_parameters=int(self.parameters / self.depth),
            block_sides=18 * self.width,
            weight_bytes=2,
            takes_dropout=self.takes_dropout,
            vocabulary_size=max(0, int(self.megabytes * 5e5 - self.parameters)) // self.width,
            max_window=512,
            readouts=("shift",) if self.decoder else ("shift", "query"),
        )

    def is_affordable(self, machine: Machine, seconds: float) -> bool:
        """By the plan that it would get on a text of any length."""
        workload = Workload(
            traits=self.traits,
            train_tokens=10**9,
            held_out_tokens=10**9,
            valid_words=10**8,
            tokens_per_word=_TOKENS_PER_WORD,
            classes=_HEAD_CLASSES,
            gpu=machine.gpu,
            device_memory_bytes=machine.memory_bytes,
        )
        terms = StartOnly(), Space(), Budget(seconds), TimeLeft(seconds, seconds)
        plan = first_plan([on_machine(workload, machine)], *terms)
        base = plan.bases[0]
        # An export merges the adapter, and so holds every weight in float32.
        fits = cost(base).fits and 8 * self.parameters < machine.memory_bytes
        return fits and lacking_seconds(plan) <= 0 and base.tokens >= self.least_tokens


def on_machine(workload: Workload, machine: Machine) -> Workload:
    """With estimated speeds, for a base that has not been timed."""
    training, scoring = _EFFICIENCY * machine.training_speed, _EFFICIENCY * machine.scoring_speed
    return replace(workload, training_speed=training, scoring_speed=scoring)


# From the smallest. All are under the Apache 2.0 or the MIT licence. Up to SmolLM2-360M,
# `least_tokens` is where a base overtakes the one before it in benchmarks/curves.json. Above that
# it is an estimate, which grows with the size so that each base gets a few hundred steps.
CANDIDATES = (
    Candidate("bert-tiny", 18, 2, 128, 4e5, 0, cased=False, decoder=False, takes_dropout=True),
    Candidate("distilgpt2", 355, 6, 768, 4.3e7, 4000, takes_dropout=True),
    Candidate("HuggingFaceTB/SmolLM2-135M", 272, 30, 576, 1.06e8, 6000),
    Candidate(
        "xlm-roberta-base",
        1125,
        12,
        768,
        8.5e7,
        6000,
        english=False,
        decoder=False,
        takes_dropout=True,
    ),
    Candidate("HuggingFaceTB/SmolLM2-360M", 727, 32, 960, 3.15e8, 20_000, other_languages=False),
    Candidate("Qwen/Qwen3-0.6B-Base", 1200, 28, 1024, 4.4e8, 50_000, english=False),
    Candidate("HuggingFaceTB/SmolLM2-1.7B", 3430, 24, 2048, 1.61e9, 100_000, other_languages=False),
    Candidate("Qwen/Qwen3-1.7B-Base", 3450, 28, 2048, 1.41e9, 100_000, english=False),
    Candidate("Qwen/Qwen3-4B-Base", 8060, 36, 2560, 3.63e9, 1_000_000),
)


@dataclass(frozen=True, slots=True, kw_only=True)
class TextProfile:
    english: bool
    cased: bool


def suited_bases(
    offered: Sequence[Candidate], text: TextProfile, machine: Machine, seconds: float
) -> list[Candidate]:
    """Those that suit the text and the budget, from the smallest."""
    suited = [each for each in offered if (each.english if text.english else each.other_languages)]
    return [each for each in suited if each.is_affordable(machine, seconds)] or [*offered[:1]]


def shortlist(suited: Sequence[Candidate]) -> list[Candidate]:
    """The largest, then one to check it against. One that loses case is a last resort."""
    return [*reversed(([each for each in suited if each.cased] or suited)[-2:])]


def within_limits(
    suited: Sequence[Candidate],
    text: TextProfile,
    limits: ServingCost,
    share: Callable[[Candidate], float],
) -> dict[Candidate, float]:
    """The largest base that fits whole, after the next larger if that is worth pruning.

    Each comes with the `share` of the limits that it takes unpruned, which needs a download.
    """
    count = max((n + 1 for n, each in enumerate(suited) if each.suits(limits)), default=1)
    while count and share(suited[count - 1]) > 1:
        count -= 1
    if not count:
        return {suited[0]: share(suited[0])}
    whole, larger = suited[count - 1], suited[count : count + 1]
    is_gap = 1 - share(whole) > POLICY.most_unused_share
    larger = [
        each
        for each in larger
        if is_gap
        or each.parameters > POLICY.far_larger_ratio * whole.parameters
        or (each.suits(limits) and POLICY.least_kept_share * share(each) <= 1)
    ]
    loses_case = text.cased and not whole.cased  # A race would take it from both.
    return {each: share(each) for each in (larger if larger and loses_case else [*larger, whole])}
