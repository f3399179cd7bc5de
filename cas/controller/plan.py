"""How a budget is shared between searching, final training and scoring."""

import math
from collections.abc import Sequence
from dataclasses import replace

from cas.controller.budget import format_seconds
from cas.controller.costs import Cost, cost, planned_tokens
from cas.controller.recipe import make_recipe, plain_architecture, useful_tokens, usual_dropout
from cas.controller.strategies.interface import MIN_STEPS, Strategy
from cas.errors import InputError
from cas.records import Allowance, BasePlan, Plan, Trial, Workload
from cas_spaces.space import Space

_MIN_SAMPLE_WORDS, _MAX_SAMPLE_WORDS = 3000, 50_000
_RACE_SHARE, _TRAINING_SHARE = 0.2, 0.8
_TIMED_SECONDS = 2.0
_OUTGROWN = 1.5
_WORTH_COMPILING_SECONDS, _RUNS_A_COMPILE = 300, 8
"""Compiling is taken to cost half a minute, and to save a fifth. Runs of one shape share it."""


def first_plan(
    workloads: Sequence[Workload], strategy: Strategy, space: Space, allowance: Allowance
) -> Plan:
    racing = _RACE_SHARE if workloads[1:] else 0
    after_race = _scaled(allowance, 1 - racing)
    bases = [_started(_plain(w, strategy, after_race), strategy, space) for w in workloads]
    words = _sample_words(bases, allowance)
    waves = -(-len(bases) // allowance.workers)
    longest = min(cost(base).training_seconds(base.useful_tokens) for base in bases) / 2
    plan = Plan(
        bases=tuple(_with_rounds(base, strategy, space, after_race, words) for base in bases),
        allowance=allowance,
        sample_words=words,
        race_seconds=min(longest, racing * allowance.together_seconds / waves),
    )
    return plan if racing else replace(plan, promised_tokens=planned_tokens(plan, plan.bases[0]))


def _from_best(
    plan: Plan,
    best: Trial,
    trial_count: int,
    strategy: Strategy,
    space: Space,
    allowance: Allowance,
) -> Plan:
    """Go on from the best weights, or if they have seen enough, from the base's once more."""
    old = plan.of(best.architecture)
    trained = best.progress.curve[-1].tokens
    overfits = best.progress.has_overfitted and trained > old.workload.train_tokens
    is_whole = best.proposal.stage in ("rerun", "average") or overfits
    goes_on = bool(allowance.steps) or (trained < 0.75 * old.useful_tokens and not is_whole)
    base = _plain(old.workload, strategy, allowance, trained if goes_on else 0)
    dropout = max(base.start.dropout, best.architecture.dropout)
    start = best.architecture if space.dropouts else replace(best.architecture, dropout=dropout)
    if not space.learning_rates:  # The rate follows the batch.
        usual = plain_architecture(old.traits, old.recipe).learning_rate
        rate = start.learning_rate * base.start.learning_rate / usual
        start = replace(start, learning_rate=float(f"{min(100, rate):.2g}"))
    base = _with_rounds(replace(base, start=start), strategy, space, allowance, plan.sample_words)
    base = replace(base, rounds=replace(base.rounds, from_base=()))
    return Plan(
        bases=(base, *(other for other in plan.bases if other is not old)),
        allowance=allowance,
        sample_words=plan.sample_words,
        first_trial=trial_count,
        origin=best.number if goes_on else None,
        used_up=not goes_on,
    )


def retimed(plan: Plan, trial: Trial) -> Plan:
    """With the speeds that a trial has just shown, where it ran for long enough to tell."""
    base, progress = plan.of(trial.architecture), trial.progress
    price, training = cost(base, trial.architecture), 1.0
    is_timed = progress.train_seconds >= _TIMED_SECONDS and progress.steps >= MIN_STEPS // 2
    if is_timed or trial.is_off_pace:
        training = progress.train_seconds / price.training_seconds(progress.tokens)
    scoring = progress.token_seconds / price.scoring_seconds(1) or 1
    now = replace(base, workload=base.workload.slowed(scoring, training))
    return replace(plan, bases=tuple(now if each is base else each for each in plan.bases))


def is_outgrown(plan: Plan, left: Allowance) -> bool:
    """Whether so much budget has been added that its batch, rounds and checks no longer suit."""
    return not left.steps and left.alone_seconds > _OUTGROWN * plan.allowance.alone_seconds


def is_extended(plan: Plan, paused: Trial, left: Allowance) -> bool:
    """Whether added budget would be spent at the very end of final training's falling rate."""
    rest, planned = 1 - paused.progress.fraction, plan.allowance.alone_seconds
    is_timed = not (left.steps or plan.of(paused.architecture).saturated)
    is_late = paused.proposal.stage == "final" and rest < 1 / 3
    return is_timed and is_late and left.alone_seconds > (rest + 1 / 3) * planned


def next_leg(
    plan: Plan,
    best: Trial | None,
    trial_count: int,
    strategy: Strategy,
    space: Space,
    allowance: Allowance,
) -> Plan:
    if best:
        return _from_best(plan, best, trial_count, strategy, space, allowance)
    fresh = first_plan([base.workload for base in plan.bases], strategy, space, allowance)
    return replace(fresh, first_trial=trial_count, sample_words=plan.sample_words)


def _plain(
    workload: Workload, strategy: Strategy, allowance: Allowance, trained_tokens: int = 0
) -> BasePlan:
    """The recipe and the plain architecture that suit the tokens that `allowance` buys."""
    traits, corpus = workload.traits, workload.train_tokens
    useful = useful_tokens(traits, corpus)
    recipe = make_recipe(traits, corpus, corpus if allowance.steps else useful, workload.gpu)
    seconds = 0 if allowance.steps else _TRAINING_SHARE * max(allowance.alone_seconds, 1)
    if allowance.steps:
        tokens = float(strategy.planned_slices * allowance.steps * recipe.batch_tokens)
        recipe = replace(recipe, warmup_steps=min(recipe.warmup_steps, allowance.steps))
    else:
        for _ in range(2):  # The tokens set the batch, which in turn sets the speed.
            each = Cost(workload, recipe, plain_architecture(traits, recipe)).training_seconds(1)
            tokens = min(useful - trained_tokens, seconds / each)
            recipe = make_recipe(traits, corpus, tokens, workload.gpu)
        sharing = min(seconds, _RUNS_A_COMPILE * tokens * each)
        recipe = replace(recipe, compiled=workload.gpu and sharing >= _WORTH_COMPILING_SECONDS)
    start = plain_architecture(
        traits, recipe, usual_dropout(traits, corpus, trained_tokens + tokens)
    )
    total = round(trained_tokens + tokens)
    return BasePlan(
        workload=workload,
        recipe=recipe,
        start=start,
        tokens=total,
        useful_tokens=useful,
        training_seconds=seconds,
    )


def _started(plain: BasePlan, strategy: Strategy, space: Space) -> BasePlan:
    """From the strategy's start, whose speed changes how many tokens the time buys."""
    base = replace(plain, start=strategy.start(plain, space))
    if not base.training_seconds:
        return base
    tokens = round(base.training_seconds / cost(base).training_seconds(1))
    return replace(base, tokens=min(tokens, base.useful_tokens))


def _with_rounds(
    base: BasePlan, strategy: Strategy, space: Space, left: Allowance, words: int
) -> BasePlan:
    finish = cost(base).finish_seconds(left.alone_seconds, words)
    left = _scaled(left, 1 - finish / max(finish, left.alone_seconds))
    return replace(base, rounds=strategy.rounds(base, space, left, cost(base).check_seconds(words)))


def _scaled(allowance: Allowance, share: float) -> Allowance:
    return replace(
        allowance,
        alone_seconds=max(1, share * allowance.alone_seconds),
        together_seconds=max(1, share * allowance.together_seconds),
    )


def _sample_words(bases: list[BasePlan], allowance: Allowance) -> int:
    """As many as the slowest base scores in a five-hundredth of the time.

    Where whole runs are compared, in a fiftieth of one: that is usually all the validation text.
    """
    if allowance.steps:
        return _MIN_SAMPLE_WORDS
    per_word = max(cost(base).scoring_seconds(base.workload.tokens_per_word) for base in bases)
    words = min(_MAX_SAMPLE_WORDS, allowance.together_seconds / 500 / per_word)
    if all(base.saturated for base in bases):
        run = min(cost(base).training_seconds(base.useful_tokens) for base in bases)
        words = max(words, run / 50 / per_word)
    return int(max(_MIN_SAMPLE_WORDS, round(words, -3)))


def lacking_seconds(plan: Plan, budget_seconds: float) -> float:
    """For a few steps on each base, with their scoring."""
    costs = list(map(cost, plan.in_play))
    needed = max(each.finish_seconds(budget_seconds, plan.sample_words) for each in costs) + sum(
        MIN_STEPS * each.step_seconds + len(costs) * each.check_seconds(plan.sample_words)
        for each in costs
    )
    return needed - plan.allowance.alone_seconds


def check_affordable(plan: Plan, budget_seconds: float) -> None:
    if (lacking := lacking_seconds(plan, budget_seconds)) > 0:
        names = " and ".join(dict.fromkeys(base.start.base for base in plan.in_play))
        enough = 10 * math.ceil(1.3 * (budget_seconds + lacking) / 10)
        raise InputError(
            f"A budget of {format_seconds(budget_seconds)} is too small to start up, train and "
            f"score {names} here. Give at least {format_seconds(enough)}, or a smaller base."
        )
