"""Opening a study's model, while its search may be replacing the file."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from safetensors import SafetensorError

from cas.data.seen import read_seen
from cas.errors import DamagedFileError, InputError
from cas.exporting.folder import load_export
from cas.files import stamp
from cas.model.blend.blend import read_blend
from cas.model.checkpoint import read_checkpoint
from cas.model.model import Loaded
from cas.model.precision import set_precision
from cas.pretrained.base import Base
from cas.pretrained.weights import load_checkpoint
from cas.records.studies import Best, Study
from cas.store.folder import folder_of, is_exported
from cas.store.studies import Studies
from cas.upgrades import read_progress
from cas_spaces.coordinates.precision import Precision

_ATTEMPTS = 20
_PAUSE_SECONDS = 0.1

T = TypeVar("T")


class _ChangedError(DamagedFileError):
    """A checkpoint could not be read, perhaps because its search has just replaced it."""


def retrying(studies: Studies, name: str, read: Callable[[Study], T]) -> T:
    """What `read` makes of a study, once its files hold still."""
    for _ in range(_ATTEMPTS):
        study = studies.get(name)
        try:
            return read(study)
        except _ChangedError:
            if not study.active and study == studies.get(name):
                break
            time.sleep(_PAUSE_SECONDS)
    return read(studies.get(name))


def load_study(
    studies: Studies, name: str, device: str, precision: Precision | None = None
) -> Loaded:
    """Its best model so far."""
    return retrying(studies, name, lambda study: load_best(study, device, precision))


def load_best(study: Study, device: str, precision: Precision | None = None) -> Loaded:
    """As `load_study`, for a process that has no database."""
    folder = only_export(study)
    loaded = load_export(folder, device) if folder else read_best(study, device)[0]
    set_precision(loaded.model, precision)
    return loaded


def only_export(study: Study) -> Path | None:
    """A finished `cas train` keeps no weights of its own, unless its export is not CAS's."""
    training = study.settings.training
    is_own = study.state == "finished" and study.settings.target == "cas"
    return training.out if training and is_own and is_exported(study) else None


def trial_as_best(studies: Studies, study: Study, number: int) -> Best:
    """A finished model of the front, or else the network alone, with its trial's metrics."""
    trials, saved = studies.trials(study), folder_of(study).checkpoints()
    if number not in saved:
        listed = ", ".join(map(str, sorted(saved))) or "none"
        cause = "has no weights left" if 0 <= number < len(trials) else "does not exist"
        raise InputError(
            f"Trial {number} of {study.name!r} {cause}. Only the best and the front keep theirs, "
            f"without --keep-trials: {listed}."
        )
    finished = (shape.finished for shape in study.settings.shapes)
    own = next((each for each in finished if each and each.trial == number), None)
    return own or folder_of(study).model_of(trials[number])


def read_best(study: Study, device: str) -> tuple[Loaded, Base, Best]:
    """The model, not yet quantised, its base, and the metrics of these very weights.

    safetensors opens a file twice, so it could pair one's header with another's weights. Once
    read, the weights are mapped into memory, and outlive the file.
    """
    if (best := study.best) is None:
        raise InputError(f"The study {study.name!r} has no model yet: no trial has been scored.")
    folder = folder_of(study)
    path = folder.weights_of(best)
    before = stamp(path)
    try:
        checkpoint = read_checkpoint(path)
    except (DamagedFileError, OSError, RuntimeError, SafetensorError) as error:
        raise _ChangedError(folder.lost_best(study) or str(error)) from error
    if stamp(path) != before:
        raise _ChangedError(f"The best model of {study.name!r} keeps changing. Try again.")
    if not best.is_scored:  # A trial may have saved better weights than the database knows of.
        best = replace(
            best, valid=read_progress(checkpoint.progress, str(path)).metrics or best.valid
        )
    name = checkpoint.spec.architecture.base
    base = Base(name, folder.base(study.settings.place_of(checkpoint.spec.architecture)))
    loaded = load_checkpoint(base, checkpoint, device)
    loaded.model.spec = loaded.model.spec.reading(best.protocol)
    if best.blend:
        try:
            loaded.model.blend = read_blend(folder.path / Path(best.blend.file).name, device)
        except DamagedFileError as error:
            advice = "`cas resume --add-budget` makes it again."
            raise _ChangedError(f"The blend of {study.name!r} is gone: {error} {advice}") from error
    return replace(loaded, seen=read_seen(folder.path)), base, best
