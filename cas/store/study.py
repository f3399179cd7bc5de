"""Everything that is recorded about a study, as plain values."""

from dataclasses import dataclass
from typing import Any, Literal

from cas.metrics import Metrics
from cas.store.folder import StudyFolder
from cas_spaces.architecture import Architecture

FORMAT = 1
"""Of the JSON in a study's rows: its settings, plan, best model and trials."""

StudyState = Literal["running", "finished", "stopped", "interrupted", "failed"]
"""A study is interrupted if it was running and its driver is gone."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Best:
    trial: int
    architecture: Architecture
    valid: Metrics
    """Of the validation sample, until the study finishes."""
    test: Metrics | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Study:
    id: int
    name: str
    key: str
    state: StudyState
    created_at: float
    """Seconds since the epoch."""
    budget_kind: Literal["wall", "device"]
    total_seconds: float
    spent_seconds: float
    stop_requested: bool
    driver: str | None
    """The process that ran it last."""
    error: str | None
    settings: dict[str, Any]
    plan: dict[str, Any]
    """As JSON, like the settings: their types belong to the layers above."""
    best: Best | None

    @property
    def folder(self) -> StudyFolder:
        return StudyFolder.of(self.key)
