"""The search strategies, by the name that `--strategy` takes."""

from cas.controller.search.coordinate import Coordinate
from cas.controller.search.independent import Paper, RandomSearch, Tpe
from cas.controller.search.single import Given, NoSearch, StartOnly
from cas.controller.search.strategy import Strategy
from cas.errors import InputError
from cas.records.studies import Settings

STRATEGIES: dict[str, Strategy] = {
    "coordinate": Coordinate(),
    "paper": Paper(),
    "random": RandomSearch(),
    "tpe": Tpe(),
    "start": StartOnly(),
    "none": NoSearch(),
}


def strategy_named(name: str) -> Strategy:
    if name not in STRATEGIES:
        raise InputError(f"There is no strategy {name!r}: choose from {', '.join(STRATEGIES)}.")
    return STRATEGIES[name]


def strategy_of(settings: Settings) -> Strategy:
    training = settings.training
    return Given(training.flags) if training else strategy_named(settings.strategy)
