"""Live progress on standard error: redrawn in a terminal, and line by line in a log."""

import time
from collections.abc import Sequence
from typing import Self

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from cas.cli import drawing
from cas.cli.output import errors
from cas.controller.reporting.gains import reason
from cas.data.summary import Summary
from cas.progress import Observer
from cas.records.studies import Study
from cas.records.trials import Trial
from cas.schemas.plans import Plan
from cas.schemas.studies import Trial as TrialView


class Display(Observer):
    def __init__(self, prints_plan: bool = True) -> None:
        self._prints_plan = prints_plan
        self._live = Live(console=errors, transient=True, auto_refresh=False, redirect_stdout=False)
        self._running: list[Text] = []
        self._drawn = time.monotonic()
        self._redraw_seconds = 0.5 if errors.is_terminal else 30

    def __enter__(self) -> Self:
        if errors.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def doing(self, what: str) -> None:
        self._live.update(Text(f"{what}...", "dim"), refresh=errors.is_terminal)

    def chose(self, reason: str) -> None:
        errors.print(drawing.pairs([("Base", reason)]))

    def corpus(self, base: str, summary: Summary) -> None:
        errors.print(drawing.corpus_table(base, summary))

    def planned(self, plan: Plan) -> None:
        if self._prints_plan:
            errors.print(drawing.plan_table(plan))

    def studying(self, study: Study) -> None:
        self._study, self._printed, self._judged = study, set[int](), set[int]()
        errors.print(drawing.pairs([("Study", f"{study.name}  (Ctrl-C stops it)")]))

    def trials(self, trials: Sequence[Trial], spent_seconds: float, total_seconds: float) -> None:
        for trial in trials:
            has_ended = trial.finished and not self._study.settings.awaits_measure(trial)
            if has_ended and trial.number not in self._printed:
                self._printed.add(trial.number)
                errors.print(self._line(trial), soft_wrap=True)
            if trial.verdict and trial.verdict.measured and trial.number not in self._judged:
                self._judged.add(trial.number)
                errors.print(f"      Trial {trial.number}. {reason(trial)}", style="dim")
        self._running = [self._line(trial) for trial in trials if trial.state == "running"]
        super().trials(trials, spent_seconds, total_seconds)

    def _line(self, trial: Trial) -> Text:
        return drawing.trial_line(TrialView.of(self._study, trial))

    def advanced(self, label: str, done: float, total: float) -> None:
        if time.monotonic() < self._drawn + self._redraw_seconds:
            return
        self._drawn = time.monotonic()
        if errors.is_terminal:
            bar = Table.grid(padding=(0, 2))
            bar.add_row(ProgressBar(total=total or None, completed=done, width=24), Text(label))
            self._live.update(Group(*self._running, bar), refresh=True)
        else:
            errors.print(*self._running, label, sep="\n", soft_wrap=True)
