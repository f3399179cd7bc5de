"""A study's best model so far, read while its search may be replacing or removing the file."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

from cas.errors import CasError, InputError
from cas.lm.base import Base
from cas.lm.checkpoint import Checkpoint, read_checkpoint
from cas.lm.loading import Loaded, load_checkpoint
from cas.store.studies import Studies
from cas.store.study import Best
from cas.store.trial import Progress
from cas.values import from_json

_ATTEMPTS = 20
_PAUSE_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class Leader:
    loaded: Loaded
    base: Base
    best: Best
    """With the figures of these very weights."""


def load_leader(studies: Studies, name: str, device: str) -> Leader:
    for _ in range(_ATTEMPTS):
        study = studies.get(name)
        if study.best is None:
            raise InputError(f"The study {name!r} has no model yet: no trial has been scored.")
        path = study.folder.checkpoint(study.best.trial)
        if checkpoint := _read_unless_changed(path, settled=study.state != "running"):
            base_name = checkpoint.spec.architecture.base
            base = Base(base_name, study.folder.base(study.settings["bases"].index(base_name)))
            loaded = load_checkpoint(base, path, device, checkpoint)
            return Leader(loaded, base, _own_figures(study.best, checkpoint, path))
        time.sleep(_PAUSE_SECONDS)
    raise CasError(f"The best model of {name!r} is missing or keeps changing. Try again.")


def _read_unless_changed(path: Path, settled: bool) -> Checkpoint | None:
    """The library opens a file twice, so it could pair one's header with another's weights.

    Once read, the weights are mapped into memory, and outlive the file.
    """
    before = _identity(path)
    if before is None and not settled:
        return None
    try:
        checkpoint = read_checkpoint(path)
    except (InputError, OSError, RuntimeError):
        if _identity(path) == before:
            raise
        return None
    return checkpoint if _identity(path) == before else None


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns


def _own_figures(best: Best, checkpoint: Checkpoint, path: Path) -> Best:
    """A trial that is still training may have saved better weights than the database knows of."""
    if best.test is not None:
        return best
    return replace(
        best, valid=from_json(Progress, checkpoint.progress, str(path)).metrics or best.valid
    )
