"""The search strategies, by the name that `--strategy` takes."""

from cas.controller.strategies.coordinate import Coordinate
from cas.controller.strategies.independent import NoSearch, Paper, RandomSearch, Tpe
from cas.controller.strategies.interface import Strategy
from cas.errors import InputError

STRATEGIES: dict[str, Strategy] = {
    "coordinate": Coordinate(),
    "paper": Paper(),
    "random": RandomSearch(),
    "tpe": Tpe(),
    "none": NoSearch(),
}


def strategy_named(name: str) -> Strategy:
    if name not in STRATEGIES:
        raise InputError(f"There is no strategy {name!r}: choose from {', '.join(STRATEGIES)}.")
    return STRATEGIES[name]
