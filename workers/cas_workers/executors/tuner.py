"""One Tune trial for each of the driver's jobs.

Tune reuses a finished trial's actor for the next, so the base stays loaded there.
"""

import logging
import sys
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from queue import Empty
from typing import Any

from ray import tune

from cas_workers.executors.link import JobThread, Link
from cas_workers.jobs import Report


class Worker(tune.Trainable):  # type: ignore[misc]
    """Each `step` reports how far the job is."""

    def setup(self, config: dict[str, Any]) -> None:
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        setup = new_config["setup"]
        self._job = JobThread(resolve_name(setup.runner), new_config["job"], setup.stop_file)
        return True

    def step(self) -> dict[str, Any]:
        report = self._job.next_report()
        return {"report": report, "done": report.state != "running"}


class _JobSearcher(tune.search.Searcher):  # type: ignore[misc]
    """Suggests each job that the driver sends, and sends its reports back."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link, self._tickets = link, dict[str, int]()

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        with suppress(Empty):
            # With no trial running, Tune would sleep for a second between two questions.
            self._tickets[trial_id], job = self._link.jobs.get(block=not self._tickets)
            return {"job": job, "setup": self._link.setup}
        return None

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        self._link.send((self._tickets[trial_id], result["report"]))

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        if (ticket := self._tickets.pop(trial_id, None)) is not None:
            self._link.send((ticket, Report(lost="died") if error else result["report"]))

    def save(self, checkpoint_path: str) -> None:
        """Nothing: a search resumes from the database."""

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its searcher to disk, and a link cannot be pickled."""
        return {}


class _PrintErrors(tune.Callback):  # type: ignore[misc]
    """The driver quotes the last line of this process's errors, if no worker can start."""

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        print(Path(trial.error_file).read_text(), file=sys.stderr, flush=True)


def run_on_tune(link: Link, resources: dict[str, float]) -> None:
    """Run jobs until the driver ends this process."""
    logging.getLogger("ray").setLevel(logging.CRITICAL)
    tune.Tuner(
        tune.with_resources(Worker, resources),
        tune_config=tune.TuneConfig(
            search_alg=_JobSearcher(link),
            num_samples=-1,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name="tune",
            storage_path=str(link.setup.scratch),
            callbacks=[_PrintErrors()],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            verbose=0,
        ),
    ).fit()
