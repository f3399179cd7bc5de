"""Choosing by the user's own measure, of which lower is better.

The driver takes it, since a function cannot be sent to a worker or stored without pickling.
"""

import math
from dataclasses import replace
from typing import Any

from cas.errors import InputError
from cas.exporting.study import load_best
from cas.inference.model import Model
from cas.inference.rescore.lists import read_lists
from cas.inference.rescore.rescore import tuned_error_rate
from cas.model.devices import choose_device
from cas.records.studies import Best, Study
from cas.store.folder import folder_of


def measure(study: Study, function: Any, best: Best) -> float:
    """Of the model that exporting `best` would give: by `function`, or on the study's lists."""
    settings = study.settings
    device = choose_device("cpu" if settings.hardware.device == "cpu" else "auto")
    loaded = load_best(replace(study, best=best), device)
    if settings.tune_on:
        lists = folder_of(study).copy_of(settings.tune_on) or settings.tune_on
        value: Any = tuned_error_rate(loaded, read_lists(lists))
    else:
        value = function(Model(loaded))
    if not (hasattr(value, "__float__") and math.isfinite(value)):
        raise InputError(f"select: {settings.select} must give a finite number, not {value!r:.60}.")
    return float(value)
