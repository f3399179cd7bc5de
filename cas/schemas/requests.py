"""What a user may ask for."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from cas.controller.budget import parse_budget
from cas.controller.planning.bases import AUTO
from cas.controller.planning.limits import parse_limits
from cas.controller.reporting.comparing import seed_name
from cas.controller.search.strategies import strategy_named
from cas.data.sources import DataSpec
from cas.data.text import Unit
from cas.errors import InputError, about
from cas.records.metrics import ServingCost
from cas.records.studies import MAX_NAME_LENGTH, is_valid_name
from cas.schemas.base import Body
from cas_spaces.coordinates.precision import Precision
from cas_spaces.coordinates.target import Format

MAX_BASES, MAX_SEEDS = 8, 32

Device = Literal["auto", "cpu", "cuda"]


def _check_range(flag: str, value: int | None, lowest: int, highest: int) -> None:
    if value is not None and not lowest <= value <= highest:
        raise InputError(f"{flag} must be from {lowest} to {highest}, not {value}.")


class NewStudy(Body):
    """The flags of `cas search`. Over REST, paths start from the server's `--data-root`."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"base": "bert-tiny", "data": "ptb", "budget": "5min"}]}
    )

    base: str = AUTO
    """An alias, Hub id, folder or study, or auto. Several, between commas, race."""
    budget: str
    """Wall time (45s, 10min, 2h, 1d) or device time (3gpu-hours, 0.5gpu-days)."""
    data: str | list[str] = "ptb"
    field: str | None = None
    unit: Unit | None = None
    encoding: str | None = None
    header: bool | None = None
    read_as: Literal["text", "kaldi"] | None = None
    keep_whitespace: bool = False
    """Whether line breaks and indentation are modelled, and charged for."""
    old_data: str | list[str] | None = None
    """What a base that CAS made was trained on. Its figure on that is given before and after."""
    study: str | None = None
    strategy: str = "coordinate"
    space: str | None = None
    """By default, the strategy's own preset."""
    blend: Literal["auto", "none"] = "auto"
    """Whether the winner is mixed with an n-gram model and a cache, where those help."""
    public_text: bool = False
    """Whether the text holds no secrets, so that the blend may keep its rare phrases."""
    max_latency: str | None = None
    """As 20ms: the most that scoring one text of 32 tokens may take, on one thread of the CPU."""
    max_size: str | None = None
    """As 100MB: the most that the export may take."""
    target: Format = "cas"
    """The export format that the winner must fit."""
    workers: int | None = None
    device: Device = "auto"
    seed: int = 0
    seeds: list[int] | None = None
    """One study for each, in turn, each with the whole budget and named NAME-seedN."""
    steps: int | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        with about("budget"):
            parse_budget(self.budget)
        parse_limits(self.max_latency, self.max_size)
        with about("strategy"):
            strategy_named(self.strategy)
        if self.seeds is not None:
            _check_range("The number of --seeds", len(self.seeds), 1, MAX_SEEDS)
            for seed in self.seeds:
                _check_range("Each of --seeds", seed, 0, 2**32 - 1)
            if self.seed or len(set(self.seeds)) < len(self.seeds):
                raise InputError("Give --seeds different numbers, and leave out --seed.")
        _check_range("--workers", self.workers, 1, 1024)
        _check_range("--seed", self.seed, 0, 2**32 - 1)
        _check_range("--steps", self.steps, 1, 10**9)
        if not 1 <= len(self.bases) <= MAX_BASES:
            raise InputError(f"Give --base from 1 to {MAX_BASES} models, as bert-tiny,gpt2.")
        if AUTO in self.bases and self.bases[1:]:
            raise InputError("--base auto stands alone: give it, or name the bases to race.")
        most = MAX_NAME_LENGTH - (len(seed_name("", max(self.seeds))) if self.seeds else 0)
        name = "any" if self.study is None else self.study
        if not is_valid_name(name) or name in (".", "..") or len(name) > most:
            raise InputError(
                f"Give --study a name of 1 to {most} printable characters, "
                "with no space at either end."
            )
        return self

    @property
    def bases(self) -> list[str]:
        return list(dict.fromkeys(filter(None, map(str.strip, self.base.split(",")))))

    @property
    def limits(self) -> ServingCost:
        return parse_limits(self.max_latency, self.max_size)

    @property
    def data_spec(self) -> DataSpec:
        return self._spec(self.data)

    @property
    def old_data_spec(self) -> DataSpec | None:
        return self._spec(self.old_data) if self.old_data else None

    def _spec(self, data: str | list[str]) -> DataSpec:
        reading = self.model_dump(
            include={"field", "unit", "encoding", "keep_whitespace", "header", "read_as"}
        )
        return DataSpec(paths=(data,) if isinstance(data, str) else tuple(data), **reading)


class StudyRequest(NewStudy):
    """With what only a user of this machine may ask."""

    ray_address: str | None = None
    out: Path | None = None
    """Makes it `cas train`: a study of one trial, which is exported to this folder."""
    flags: dict[str, Any] = Field(default_factory=dict)
    """The coordinates of that trial, by keyword."""

    @property
    def bases(self) -> list[str]:
        return [self.base] if self.out else super().bases


class Resumption(Body):
    """What is left out stays as it was."""

    add_budget: str | None = None
    """More time, as 10min. A finished study needs it."""
    workers: int | None = None
    device: Device | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.add_budget is not None:
            parse_budget(self.add_budget)
        _check_range("--workers", self.workers, 1, 1024)
        return self


class ResumeRequest(Resumption):
    ray_address: str | None = None
    """`local` leaves a cluster."""
    data: tuple[str, ...] = ()
    """Where the same text is now, if it has moved."""


class ExportRequest(Body):
    model: str
    out: Path
    format: Format | None = None
    precision: Precision | None = None
    """Each is by default what the model was made for."""
    blend: Literal["auto", "none"] = "auto"
    """`none` leaves the blend out."""
    trial: int | None = None
    data: tuple[str, ...] = ()
    """What to measure any change on, if not the study's own validation text."""
