"""The views of `cas.app.views`, with what a page needs to draw and to repeat an architecture."""

import shlex

from cas.app.views import View, study_summary, trial_view
from cas.controller.budget import format_seconds
from cas.store.study import Study
from cas.store.trial import Trial
from cas_spaces.notation import cells, train_flags


def study_details(study: Study) -> View:
    view = study_summary(study)
    if study.best:
        view["best"]["layers"] = cells(study.best.architecture)
    return view


def trial_details(study: Study, trial: Trial) -> View:
    command = f"cas train {train_flags(trial.architecture)} {_study_flags(study)} --out model"
    return trial_view(trial) | {"layers": cells(trial.architecture), "command": command}


def _study_flags(study: Study) -> str:
    """The study's own text and budget."""
    data = study.settings["data"]
    words = ["--data", *data["paths"]]
    for name in ("field", "unit"):
        if data[name]:
            words += [f"--{name}", data[name]]
    hours = f"{study.total_seconds / 3600:.6f}".rstrip("0").rstrip(".")
    is_wall = study.budget_kind == "wall"
    budget = format_seconds(study.total_seconds) if is_wall else f"{hours}gpu-hours"
    return shlex.join([*words, "--budget", budget])
