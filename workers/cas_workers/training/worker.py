"""Running jobs in this process, with the base kept loaded from one to the next."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import torch

from cas.controller.recipe import Recipe
from cas.corpus.tokens import open_tokens
from cas.errors import CasError, DamagedFileError
from cas.lm.base import Base
from cas.lm.checkpoint import read_checkpoint
from cas.lm.devices import choose_device, is_out_of_memory
from cas.lm.model import LanguageModel, ModelSpec, Tensors
from cas.store.trial import Progress, TrialState
from cas_spaces.architecture import Architecture
from cas_workers.training.finishing import score_within
from cas_workers.training.jobs import Job, Materials, Report, ScoreJob, TrainJob
from cas_workers.training.memory import return_freed_memory, reuse_freed_memory
from cas_workers.training.trial import TrialRun

ALL_THREADS = torch.get_num_threads()


class AbandonedError(BaseException):
    """Raised by a job's listener to end it. What the job has saved so far stays."""


@lru_cache(maxsize=1)
def loaded_base(name: str, folder: Path, device: str) -> Tensors:
    return Base(name, folder).load(device)


def release_memory() -> None:
    """For a process that has timed a base, and leaves the training to others."""
    loaded_base.cache_clear()
    return_freed_memory()


def model_spec(materials: Materials, architecture: Architecture, recipe: Recipe) -> ModelSpec:
    manifest = Base(materials.base_name, materials.base_folder).manifest
    return ModelSpec(
        config=manifest.config,
        vocabulary_size=manifest.vocabulary_size,
        conventions=materials.conventions,
        architecture=architecture,
        window=recipe.window,
        stride=recipe.stride,
    )


def set_up(materials: Materials, device: str, sharing: int) -> Tensors:
    """Make this process ready to train, and return the base's weights on its device."""
    reuse_freed_memory()
    torch.set_num_threads(max(1, ALL_THREADS // sharing))
    return loaded_base(materials.base_name, materials.base_folder, choose_device(device))


def run_job(job: Job, listen: Callable[[Report], None]) -> Report:
    """The job's last report. A failure is reported and not raised, so the worker lives on."""
    began, latest = time.monotonic(), Report()

    def on_progress(progress: Progress) -> None:
        nonlocal latest
        latest = Report(progress=progress, beats=latest.beats + 1)
        listen(latest)

    try:
        base = set_up(job.materials, job.device, job.sharing)
        if isinstance(job, ScoreJob):
            return _score(job, base, began, lambda: on_progress(Progress()))
        assert isinstance(job, TrainJob)
        spec = model_spec(job.materials, job.architecture, job.recipe)
        run = TrialRun(job, spec, base, began, on_progress)
        state = run.run()
        return Report(state=state, progress=run.progress)
    except Exception as error:
        logging.getLogger("cas").debug("The job failed.", exc_info=True)
        return replace(latest, state=_state_after(error, latest.progress), error=_explain(error))
    finally:
        return_freed_memory()


def _state_after(error: Exception, progress: Progress) -> TrialState:
    if isinstance(error, OSError | DamagedFileError):
        return "waiting"  # A file is no fault of the trial's, which can go on later.
    return "complete" if progress.metrics else "failed"  # The weights that it has kept still count.


def _explain(error: Exception) -> str:
    if is_out_of_memory(error):
        return "Out of memory. Freeze more, or choose a smaller base."
    known = isinstance(error, CasError | OSError)
    return str(error) if known else f"{type(error).__name__}: {error}"


def _score(job: ScoreJob, base: Tensors, began: float, beat: Callable[[], None]) -> Report:
    checkpoint = read_checkpoint(job.checkpoint)
    model = LanguageModel(checkpoint.spec, base, checkpoint.weights)
    valid, test = (open_tokens(job.materials.tokens_folder, split) for split in ("valid", "test"))
    deadline = began + job.limit_seconds
    share = 0.5 if job.words else len(valid) / (len(valid) + len(test))
    first = score_within(model, valid, job.words, share * (deadline - time.monotonic()), beat)
    second = score_within(model, test, job.words, deadline - time.monotonic(), beat)
    return Report(state="complete", valid=first, test=second)
