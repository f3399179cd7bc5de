"""Dividing a budget: the final evaluation first, then any short runs, then training."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from cas.controller.budget import TimeLeft, format_seconds
from cas.controller.costs import cost
from cas.controller.planning.recipe import (
    LARGE_BATCH_TOKENS,
    longer_window,
    make_recipe,
    plain_architecture,
    useful_tokens,
    usual_dropout,
    warmup_steps,
)
from cas.controller.policy import POLICY
from cas.controller.search.strategy import Strategy
from cas.controller.search.verdicts import can_judge
from cas.errors import InputError
from cas.records.plans import BasePlan, Budget, Plan, Recipe, Workload
from cas.records.trials import Schedule, Trial
from cas_spaces.architecture import Architecture
from cas_spaces.space import Space

_WORTH_COMPILING_SECONDS = 300
"""Of training on a GPU. Compiling is assumed to cost half a minute, and to save a fifth."""
_GROUP_START_SECONDS = 60
"""Assumed, for a data-parallel group's workers to start and load the base."""


class FinalEvaluation(NamedTuple):
    """Its size follows from the plan alone, and it is never cut short."""

    words: int | None
    """Of each held-out split, or None for all."""
    scores_untuned: bool
    longer_window: int | None
    """To try in place of the trained one."""
    seconds: float
    """To set aside for it, the blend included."""


def final_evaluation(
    base: BasePlan, budget_seconds: float, sample_words: int, winner: Architecture | None = None
) -> FinalEvaluation:
    """What is scored is the same for any winner. The time is the start's, unless one is given."""
    start, words = cost(base), None
    if start.held_out_seconds() > POLICY.whole_evaluation_share * budget_seconds:
        affordable = POLICY.partial_evaluation_share * budget_seconds / start.held_out_seconds(1)
        words = max(sample_words, int(affordable))
    untuned = start.untuned_seconds(sample_words)
    scores_untuned = untuned <= POLICY.untuned_share * budget_seconds
    price, scored = cost(base, winner), words or math.inf
    seconds = price.finishing_seconds(scored) + price.held_out_seconds(scored)
    seconds += untuned if scores_untuned else 0
    trying = start.scoring_seconds(2 * POLICY.window_tokens / base.workload.tokens_per_word)
    is_affordable = trying <= POLICY.window_share * budget_seconds
    window = longer_window(base.workload, base.recipe.window) if is_affordable else None
    seconds += trying if window else 0
    if base.workload.train_on_valid:
        seconds += price.training_seconds(POLICY.last_run_share * base.tokens)
        seconds += price.finishing_seconds(0)
    return FinalEvaluation(words, scores_untuned, window, POLICY.evaluation_margin * seconds)


def first_plan(
    workloads: Sequence[Workload],
    strategy: Strategy,
    space: Space,
    budget: Budget,
    left: TimeLeft,
    steps: int | None = None,
) -> Plan:
    """With `steps`, the runs have the same length and settings on any machine."""
    if steps:
        words = POLICY.least_sample_words
        bases = [_by_steps(each, strategy, space, left, steps) for each in workloads]
    else:
        words = _sample_words([_plain_run(each, left.alone_seconds) for each in workloads])
        bases = [_by_time(each, strategy, space, left, words, len(workloads)) for each in workloads]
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
        workloads = [base.workload for base in plan.bases]
        fresh = first_plan(workloads, strategy, space, budget, left, plan.steps)
        kept = replace(fresh, sample_words=plan.sample_words, smaller=plan.smaller)
        return replace(kept, first_trial=first_trial, teaching=plan.teaching)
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
        base = _plain_run(old.workload, seconds, trained)
        if not space.dropouts:
            start = replace(start, dropout=max(start.dropout, base.start.dropout))
        if not space.learning_rates:  # The rate follows the batch.
            before = plain_architecture(old.traits, old.recipe).learning_rate
            rate = min(100, base.start.learning_rate / before * start.learning_rate)
            start = replace(start, learning_rate=float(f"{rate:.2g}"))
        base = _with_batch_that_fits(replace(base, start=start))
        base = _timed(base, seconds, plan.sample_words, trained)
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


def _by_steps(
    workload: Workload, strategy: Strategy, space: Space, left: TimeLeft, steps: int
) -> BasePlan:
    traits, corpus = workload.traits, workload.train_tokens
    final_steps = steps * strategy.final_multiple
    recipe = make_recipe(traits, corpus, corpus, workload.gpu)
    recipe = replace(recipe, warmup_steps=warmup_steps(final_steps))
    base = _plain(workload, recipe, final_steps * recipe.batch_tokens)
    schedule = Schedule(steps=final_steps, checks=min(final_steps, POLICY.most_checks // 2))
    base = replace(base, schedule=schedule, short_steps=steps)
    base = _with_batch_that_fits(replace(base, start=strategy.start(base, space, math.inf)))
    runs = strategy.runs_by_steps(base, space, left.workers) if can_judge(base) else 0
    return replace(base, short_runs=runs)


def _by_time(
    workload: Workload, strategy: Strategy, space: Space, left: TimeLeft, words: int, rivals: int
) -> BasePlan:
    """For one of so many `rivals`, as if it will win their race."""
    race_share = POLICY.race_share if rivals > 1 else 0
    rough = _plain_run(workload, left.alone_seconds)
    evaluating = final_evaluation(rough, left.alone_seconds, words).seconds
    training = left.less(evaluating + race_share * left.alone_seconds)
    base = _plain_run(workload, training.alone_seconds)
    base = replace(base, start=strategy.start(base, space, training.alone_seconds))
    base = _timed(_with_batch_that_fits(base), training.alone_seconds, words)
    if race_share:
        seconds = race_share * left.together_seconds / math.ceil(rivals / left.workers)
        steps = min(seconds / cost(base).step_seconds, base.schedule.steps / 2)
        base = replace(base, short_steps=max(1, int(steps)))
    if can_judge(base):
        base = strategy.with_short_runs(base, space, training)
    waves = math.ceil(base.short_runs / left.workers)
    short_seconds = waves * cost(base).run_seconds(base.short_steps, 1, words)
    final_share = 1 - short_seconds / training.together_seconds
    return _timed(base, final_share * training.alone_seconds, words)


def _plain(workload: Workload, recipe: Recipe, tokens: int) -> BasePlan:
    """The plain architecture, with the dropout that suits so many tokens."""
    traits, corpus = workload.traits, workload.train_tokens
    return BasePlan(
        workload=workload,
        recipe=recipe,
        start=plain_architecture(traits, recipe, usual_dropout(traits, corpus, tokens)),
        schedule=Schedule(steps=1),
        tokens=tokens,
        useful_tokens=useful_tokens(traits, corpus),
    )


def _plain_run(workload: Workload, seconds: float, trained: int = 0) -> BasePlan:
    """With the recipe that suits what `seconds` buy, for weights that have had `trained` tokens."""
    traits, corpus, gpu = workload.traits, workload.train_tokens, workload.gpu
    useful = useful_tokens(traits, corpus) - trained
    longest = _plain(workload, make_recipe(traits, corpus, useful, gpu), useful)
    tokens = _affordable_tokens(longest, seconds, trained)
    all_runs = min(seconds, POLICY.most_repeats * cost(longest).training_seconds(tokens))
    recipe = make_recipe(traits, corpus, tokens, gpu)
    compiled = gpu and all_runs > _WORTH_COMPILING_SECONDS
    return _plain(workload, replace(recipe, compiled=compiled), trained + tokens)


def _with_batch_that_fits(base: BasePlan) -> BasePlan:
    """Down to the size from which the learning rate no longer follows the batch."""
    least = max(LARGE_BATCH_TOKENS, base.recipe.window)
    while not cost(base).fits and (half := base.recipe.batch_tokens // 2) >= least:
        base = replace(base, recipe=replace(base.recipe, batch_tokens=half))
    return base


def _affordable_tokens(base: BasePlan, seconds: float, trained: int) -> int:
    tokens = (1 - POLICY.checking_share) * seconds / cost(base).training_seconds(1)
    return round(max(1, min(base.useful_tokens - trained, tokens)))


def _timed(base: BasePlan, seconds: float, words: int, trained: int = 0) -> BasePlan:
    """With the tokens that its start gets through. The run lasts for the useful ones, if it can."""
    price, tokens = cost(base), _affordable_tokens(base, seconds, trained)
    cheap = POLICY.checking_share * price.training_seconds(tokens) / price.check_seconds(words)
    checks = min(POLICY.most_checks, max(1, int(cheap), tokens // base.workload.train_tokens))
    steps = max(POLICY.least_steps, (base.useful_tokens - trained) // base.recipe.batch_tokens)
    return replace(base, tokens=trained + tokens, schedule=Schedule(steps=steps, checks=checks))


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
    runs = (cost(base).run_seconds(POLICY.least_steps, 1, words) for base in bases)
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
