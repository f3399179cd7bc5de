"""What is to be exported: a model, with all that is known of it."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from cas.errors import InputError
from cas.exporting.card import History, card_history, study_history
from cas.exporting.folder import load_export
from cas.exporting.names import resolve_model
from cas.exporting.paths import spec_without_paths
from cas.exporting.study import Trained, latest, only_export, read_trial
from cas.model.model import Loaded
from cas.pretrained.hub import ALIASES, is_export
from cas.records.studies import Best, Study
from cas.store.folder import is_exported
from cas.store.studies import Studies
from cas_spaces.coordinates.precision import Precision


@dataclass(frozen=True, slots=True, kw_only=True)
class Source:
    loaded: Loaded
    history: History
    scored_in: Precision
    """The precision that the known metrics were measured in."""
    study: Study | None
    best: Best | None
    """The study's record of this model, if its metrics are known."""


def named_source(studies: Studies, name: str, trial: int | None) -> Source:
    """In the order of `resolve_model`.

    But only a study has trials, and a study's own export in another format does not hide it.
    """
    study, folder = studies.find(name), Path(name).expanduser().resolve()
    maker = next((each for each in studies.all() if _wrote(each, folder)), None)
    if study and trial is not None:
        return study_source(studies, name, trial)
    if maker and maker.settings.target != "cas" and maker.name == name:
        return study_source(studies, name, trial)
    if maker and maker.settings.target != "cas" and not study:
        remedy = f"Name the study that made it: cas export {shlex.quote(maker.name)} DIR"
        raise _other_format(name, maker.settings.target, remedy)
    found = resolve_model(name, studies.find)
    if found is None and name in ALIASES:
        raise InputError(f"{name} is an untuned base. Train it with `cas train --base {name}`.")
    if not isinstance(found, Path):
        return study_source(studies, name, trial)
    if not is_export(folder):
        remedy = (
            "It hides the study of the same name: rename it, or run this from another folder."
            if study
            else "Name the study that it came from, which `cas status` lists, or train it first."
        )
        raise _other_format(name, "transformers", remedy)
    if trial is not None:
        raise InputError(f"{name} is one model: --trial chooses among a study's.")
    return _folder_source(folder, maker if maker and only_export(maker) else None)


def study_source(studies: Studies, name: str, trial: int | None) -> Source:
    study = studies.get(name)
    if trial is not None and not (study.best and trial == study.best.trial):
        return trained_source(study, read_trial(studies, study, trial))
    if folder := only_export(study):
        return _folder_source(folder, study)
    trained = latest(studies, name, "cpu")
    return trained_source(studies.get(name), trained)


def trained_source(study: Study, trained: Trained) -> Source:
    """A finished study is scored in its final precision, and a trial in float32."""
    loaded, best = trained.loaded, trained.best
    loaded.model.spec = spec_without_paths(loaded.model.spec)
    return Source(
        loaded=loaded,
        history=study_history(study, best, trained.base, loaded),
        scored_in=best.architecture.precision if best.is_scored else "float32",
        study=study,
        best=best,
    )


def _folder_source(folder: Path, study: Study | None) -> Source:
    loaded, best = load_export(folder), study.best if study else None
    loaded.model.spec = spec_without_paths(loaded.model.spec)
    history = card_history(folder, loaded)
    if study and best:  # Only the card has the base's revision, once the study's files are gone.
        recorded = study_history(study, best, None, loaded)
        history = replace(recorded, origin=history.origin | recorded.origin)
    return Source(
        loaded=loaded, history=history, scored_in=loaded.model.precision, study=study, best=best
    )


def _wrote(study: Study, folder: Path) -> bool:
    training = study.settings.training
    return training is not None and training.out.resolve() == folder and is_exported(study)


def _other_format(name: str, form: str, remedy: str) -> InputError:
    return InputError(
        f"{name} holds a model in the {form} format, which cannot be exported again. {remedy}"
    )
