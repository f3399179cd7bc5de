"""Views of a plan."""

from typing import Self

from cas.controller.costs import cost
from cas.controller.planning.plan import final_evaluation
from cas.controller.policy import POLICY
from cas.controller.reporting.outline import outline
from cas.records.plans import BasePlan as BasePlanRecord
from cas.records.plans import Plan as PlanRecord
from cas.schemas.base import View, shared_fields
from cas_spaces.architecture import Architecture


class BasePlan(View):
    """What a base gets, if it wins any race."""

    architecture: Architecture
    search: str
    """What will be tried, in words. If nothing, why not, and what budget it would take."""
    short_runs: int
    short_steps: int
    tokens_per_second: float
    tokens: int
    """That the winner is expected to train on."""
    epochs: float
    window: int
    stride: int
    batch_tokens: int
    evaluation_words: int | None
    """Of each held-out split that the winner is scored on, if not all."""
    memory_bytes: int
    """Of one worker."""
    disk_bytes: int

    @classmethod
    def of(cls, base: BasePlanRecord, plan: PlanRecord, keep_trials: bool) -> Self:
        price = cost(base)
        # The best weights, the file being written, and each worker's checkpoint and snapshot.
        files = 1 + 2 * (plan.workers if plan.searches else 1)
        kept_bytes = 4 * price.trainable_parameters * _trials(base, plan) if keep_trials else 0
        return cls(
            **shared_fields(cls, base) | shared_fields(cls, base.recipe),
            architecture=base.start,
            search=outline(plan, base),
            tokens_per_second=1 / price.training_seconds(1),
            epochs=base.tokens / base.workload.train_tokens,
            evaluation_words=final_evaluation(base, plan.seconds, plan.sample_words).words,
            memory_bytes=price.memory_bytes,
            disk_bytes=files * price.snapshot_bytes + kept_bytes,
        )


def _trials(base: BasePlanRecord, plan: PlanRecord) -> int:
    """About how many a study will run, if this base wins."""
    planned = len(plan.in_play) + base.short_runs + len(plan.smaller) + bool(plan.teaching)
    if plan.steps or base.short_runs or not plan.searches:
        return planned
    seconds = cost(base).run_seconds(base.schedule.steps, base.schedule.checks, plan.sample_words)
    reruns = plan.workers * max(0, int(plan.seconds / seconds) - 1)
    # Each rerun may add an average. Repeats have a limit, and about as many moves are tried.
    return planned + min(2 * reruns, 3 * POLICY.most_repeats)


class Plan(View):
    """Where bases race, each number is the largest of theirs."""

    device: str
    workers: int
    steps: int | None
    sample_words: int
    tokens: int
    memory_bytes: int
    disk_bytes: int
    bases: list[BasePlan]
    smaller: list[BasePlan]
    """The other models of the front."""

    @classmethod
    def of(cls, plan: PlanRecord, keep_trials: bool = False) -> Self:
        bases = [BasePlan.of(base, plan, keep_trials) for base in plan.in_play]
        teaching = plan.teaching_to_come
        teacher_bytes = 2 * cost(teaching.teacher).snapshot_bytes if teaching else 0
        return cls(
            workers=plan.workers,
            steps=plan.steps,
            device="cuda" if plan.bases[0].workload.gpu else "cpu",
            sample_words=plan.sample_words,
            tokens=max(base.tokens for base in bases),
            memory_bytes=max(base.memory_bytes for base in bases),
            disk_bytes=max(base.disk_bytes for base in bases) + teacher_bytes,
            bases=bases,
            smaller=[
                BasePlan.of(base, plan, False) for base in plan.smaller if not plan.first_trial
            ],
        )
