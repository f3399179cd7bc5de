"""Dividing a budget: the final evaluation first, then any short runs, then training."""

import math
from collections.abc import Sequence
from dataclasses import replace

from cas.controller.budget import TimeLeft, format_seconds
from cas.controller.costs import cost
from cas.controller.planning.evaluation import final_evaluation
from cas.controller.planning.recipe import (
    LARGE_BATCH_TOKENS,
    make_recipe,
    plain_architecture,
    useful_tokens,
    usual_dropout,
    warmup_steps,
)
from cas.controller.policy import POLICY
from cas.controller.search.strategy import Strategy
from cas.errors import InputError
from cas.records.plans import BasePlan, Budget, Plan, Workload
from cas.records.trials import Schedule, Trial
from cas_spaces.architecture import Architecture
from cas_spaces.space import Space

_WORTH_COMPILING_SECONDS = 300
"""Of training on a GPU. Compiling is assumed to cost half a minute, and to save a fifth."""
_GROUP_START_SECONDS = 60
"""Assumed, for a data-parallel group's workers to start and load the base."""


def first_plan(
    workloads: Sequence[Workload],
    strategy: Strategy,
    space: Space,
    budget: Budget,
    left: TimeLeft,
    steps: int | None = None,
) -> Plan:
    """With `steps`, the runs have the same length and settings on any machine."""
    final_steps = steps and steps * strategy.final_multiple
    race_share = POLICY.race_share if workloads[1:] else 0
    rough = [_full_run(each, left.alone_seconds, final_steps) for each in workloads]
    words = POLICY.least_sample_words if steps else _sample_words(rough)
    race_seconds = race_share * left.together_seconds / math.ceil(len(workloads) / left.workers)
    bases = []
    for base in rough:
        evaluating = final_evaluation(base, left.alone_seconds, words).seconds
        training = left.less(evaluating + race_share * left.alone_seconds)
        seconds = math.inf if steps else training.alone_seconds
        base = _full_run(base.workload, seconds, final_steps)
        base = replace(base, start=strategy.start(base, space, seconds))
        base = _timed(_with_batch_that_fits(base), seconds, words)
        if steps:
            base = replace(base, short_steps=steps)
        elif race_share:
            length = min(race_seconds / cost(base).step_seconds, base.schedule.steps / 2)
            base = replace(base, short_steps=max(1, int(length)))
        if base.workload.valid_words >= POLICY.least_valid_words:
            base = strategy.with_short_runs(base, space, training, is_counted=not steps)
        bases.append(_after_short_runs(base, training, words) if not steps else base)
    return Plan(
        bases=tuple(bases),
        budget=budget,
        seconds=left.alone_seconds,
        workers=left.workers,
        steps=steps,
        searches=strategy.searches,
        sample_words=words,
    )


def extended_plan(
    plan: Plan,
    best: Trial | None,
    first_trial: int,
    strategy: Strategy,
    space: Space,
    budget: Budget,
    left: TimeLeft,
) -> Plan:
    """For added budget: the best weights train on, unless they have used the text up."""
    if not best:
        fresh = first_plan(
            [base.workload for base in plan.bases], strategy, space, budget, left, plan.steps
        )
        return replace(fresh, first_trial=first_trial, sample_words=plan.sample_words)
    old = base = plan.of(best.architecture)
    trained = 0 if best.proposal.is_short else best.tokens_trained
    is_exhausted = not plan.steps and (
        trained >= POLICY.exhausted_share * old.useful_tokens
        or (best.ending == "overfitting" and trained > old.workload.train_tokens)
    )
    start = best.architecture
    if not (is_exhausted or plan.steps):
        evaluating = final_evaluation(old, left.alone_seconds, plan.sample_words, start).seconds
        seconds = left.less(evaluating).alone_seconds
        base = _full_run(old.workload, seconds, None, trained)
        if not space.dropouts:
            start = replace(start, dropout=max(start.dropout, base.start.dropout))
        if not space.learning_rates:  # The rate follows the batch.
            growth = (
                base.start.learning_rate / plain_architecture(old.traits, old.recipe).learning_rate
            )
            start = replace(
                start, learning_rate=float(f"{min(100, growth * start.learning_rate):.2g}")
            )
        base = _timed(replace(base, start=start), seconds, plan.sample_words, trained)
    others = (each for each in plan.bases if each is not old)
    return replace(
        plan,
        bases=(replace(base, start=start, short_runs=0), *others),
        budget=budget,
        seconds=left.alone_seconds,
        workers=left.workers,
        first_trial=first_trial,
        is_exhausted=is_exhausted,
    )


def _full_run(workload: Workload, seconds: float, steps: int | None, trained: int = 0) -> BasePlan:
    """The plain architecture, with the recipe that suits `steps`, or else what `seconds` buy."""
    traits, corpus = workload.traits, workload.train_tokens
    useful = useful_tokens(traits, corpus)
    recipe = make_recipe(traits, corpus, corpus if steps else useful - trained, workload.gpu)
    base = BasePlan(
        workload=workload,
        recipe=recipe,
        start=plain_architecture(traits, recipe),
        schedule=Schedule(steps=steps or 1, checks=min(steps or 1, POLICY.most_checks // 2)),
        tokens=(steps or 0) * recipe.batch_tokens,
        useful_tokens=useful,
    )
    if steps:
        recipe = replace(recipe, warmup_steps=warmup_steps(steps))
    else:
        tokens = _affordable_tokens(base, seconds, trained)
        recipe = make_recipe(traits, corpus, tokens, workload.gpu)
        is_long = (
            cost(base).training_seconds(tokens) * POLICY.most_repeats > _WORTH_COMPILING_SECONDS
        )
        compiled = workload.gpu and is_long and seconds > _WORTH_COMPILING_SECONDS
        base, recipe = replace(base, tokens=trained + tokens), replace(recipe, compiled=compiled)
    start = plain_architecture(traits, recipe, usual_dropout(traits, corpus, base.tokens))
    return replace(base, recipe=recipe, start=start)


def _with_batch_that_fits(base: BasePlan) -> BasePlan:
    """Down to the size from which the learning rate no longer follows the batch."""
    while not cost(base).fits and (half := base.recipe.batch_tokens // 2) >= LARGE_BATCH_TOKENS:
        base = replace(base, recipe=replace(base.recipe, batch_tokens=half))
    return base


def _affordable_tokens(base: BasePlan, seconds: float, trained: int) -> int:
    tokens = (1 - POLICY.checking_share) * seconds / cost(base).training_seconds(1)
    return round(max(1, min(base.useful_tokens - trained, tokens)))


def _timed(base: BasePlan, seconds: float, words: int, trained: int = 0) -> BasePlan:
    """With the tokens that its start gets through. The run lasts for the useful ones, if it can."""
    if seconds == math.inf:
        return base
    price, tokens = cost(base), _affordable_tokens(base, seconds, trained)
    cheap = POLICY.checking_share * price.training_seconds(tokens) / price.check_seconds(words)
    checks = min(POLICY.most_checks, max(1, int(cheap), tokens // base.workload.train_tokens))
    steps = max(POLICY.least_steps, (base.useful_tokens - trained) // base.recipe.batch_tokens)
    return replace(base, tokens=trained + tokens, schedule=Schedule(steps=steps, checks=checks))


def _after_short_runs(base: BasePlan, training: TimeLeft, words: int) -> BasePlan:
    price, waves = cost(base), math.ceil(base.short_runs / training.workers)
    wall_seconds = waves * (base.short_steps * price.step_seconds + price.check_seconds(words))
    return _timed(
        base, training.alone_seconds * (1 - wall_seconds / training.together_seconds), words
    )


def _sample_words(bases: Sequence[BasePlan]) -> int:
    """All bases are scored on the same sample, so the slowest sets its size."""
    run_seconds = min(cost(base).training_seconds(base.tokens) for base in bases)
    words = POLICY.sample_share * run_seconds / max(cost(base).scoring_seconds(1) for base in bases)
    return max(POLICY.least_sample_words, min(POLICY.most_sample_words, int(round(words, -3))))


def pays_in_parallel(plan: Plan, winner: Architecture, gpus: int, one_machine: bool) -> bool:
    """Whether time is the limit, and the GPUs would get through clearly more text together."""
    base = plan.of(winner)
    speedup = cost(base, winner).parallel_speedup(gpus, one_machine)
    speedup *= 1 - _GROUP_START_SECONDS / plan.seconds
    return not (plan.steps or base.is_text_limited) and speedup > POLICY.least_parallel_speedup


def lacking_seconds(plan: Plan) -> float:
    """For a few steps and a check on each base, and the final evaluation."""
    words, bases = plan.sample_words, plan.in_play
    runs = (POLICY.least_steps * c.step_seconds + c.check_seconds(words) for c in map(cost, bases))
    evaluating = max(final_evaluation(base, plan.seconds, words).seconds for base in bases)
    return sum(runs) * min(2, len(bases)) + evaluating - plan.seconds


def check_affordable(plan: Plan, budget_seconds: float) -> None:
    if (lacking := lacking_seconds(plan)) > 0:
        names = " and ".join(dict.fromkeys(base.start.base for base in plan.in_play))
        # A larger budget has a larger evaluation too.
        enough = math.ceil((budget_seconds + lacking) / (1 - POLICY.whole_evaluation_share))
        raise InputError(
            f"A budget of {format_seconds(budget_seconds)} is too small to start up, train and "
            f"score {names} here. Give at least {format_seconds(enough)}, or a smaller base."
        )
