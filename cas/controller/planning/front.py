"""The front: smaller models that a search under a limit trains beside its winner."""

from collections.abc import Sequence
from dataclasses import replace

from cas.controller.budget import TimeLeft
from cas.controller.costs import cost
from cas.controller.planning.plan import final_evaluation, first_plan
from cas.controller.policy import POLICY
from cas.controller.search.state import best_trial
from cas.controller.search.strategies import StartOnly
from cas.controller.search.strategy import Strategy
from cas.records.plans import BasePlan, Budget, Plan, Workload
from cas.records.studies import Best, Settings
from cas.records.trials import Trial
from cas_spaces.space import Space


def plan_with_front(
    contenders: Sequence[Workload],
    smaller: Sequence[Workload],
    strategy: Strategy,
    space: Space,
    budget: Budget,
    left: TimeLeft,
    steps: int | None = None,
) -> Plan:
    """The last of `smaller` are left out, if a share of the budget would train them too little."""
    whole = first_plan(contenders, strategy, space, budget, left, steps)
    if not smaller:
        return whole

    def alone(workload: Workload, seconds: float) -> BasePlan:
        own = TimeLeft(seconds, seconds)
        return first_plan([workload], StartOnly(), space, budget, own, steps).bases[0]

    def scoring(base: BasePlan) -> float:
        return final_evaluation(base, share, whole.sample_words).seconds

    share = POLICY.front_share * left.alone_seconds
    rough = [alone(each, share) for each in smaller]
    token_seconds = [cost(base).training_seconds(1) for base in rough]
    tokens = (share - sum(map(scoring, rough))) / sum(token_seconds)
    if not steps and tokens < POLICY.least_front_tokens * whole.bases[0].tokens:
        return plan_with_front(contenders, smaller[:-1], strategy, space, budget, left)
    points = []
    for base, each in zip(rough, token_seconds, strict=True):
        if not steps:
            base = alone(base.workload, tokens * each + scoring(base))
            schedule = replace(base.schedule, steps=-(-base.tokens // base.recipe.batch_tokens))
            base = replace(base, schedule=schedule)
        points.append(base)
    taken = sum(cost(base).training_seconds(base.tokens) + scoring(base) for base in points)
    left = left if steps else left.less(taken)
    plan = first_plan(contenders, strategy, space, budget, left, steps)
    return replace(plan, smaller=tuple(points))


def front_models(trials: Sequence[Trial], settings: Settings, winner: Best | None) -> list[Best]:
    """Those that no other beats on both perplexity and what is limited, cheapest first."""
    models = list[Best]()
    for shape in settings.shapes:
        source = shape.architecture.source
        if (winner and winner.architecture.source == source) or shape.role == "contender":
            continue  # A race is too short for its losers' perplexities to mean anything.
        own = {trial.number: trial for trial in trials if trial.architecture.source == source}
        if shape.finished:
            models.append(shape.finished)
        elif best := best_trial(own.values(), own, any_size=True):
            models.append(Best.of(best, best.tokens_trained))
    models += [winner] if winner else []

    def point(model: Best) -> tuple[float, ...]:
        """By its trial, since all trials are scored on one text."""
        serving = settings.serving_of(model.architecture)
        return *serving.against(settings.limits), *trials[model.trial].rank

    def is_beaten(model: Best) -> bool:
        rivals = (other for other in map(point, models) if other != point(model))
        return any(all(a <= b for a, b in zip(e, point(model), strict=True)) for e in rivals)

    kept = sorted((each for each in models if each is winner or not is_beaten(each)), key=point)
    return [replace(m, serving=m.serving or settings.serving_of(m.architecture)) for m in kept]


def front(trials: Sequence[Trial], settings: Settings, winner: Best | None) -> list[int]:
    return [model.trial for model in front_models(trials, settings, winner)]
