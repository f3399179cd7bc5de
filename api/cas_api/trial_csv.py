"""Trials as a table for a spreadsheet."""

import csv
import io
import math
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from cas.schemas.studies import Trial
from cas_spaces.coordinates import COORDINATES

_COORDINATES = {"rnns" if c.name == "rnn" else c.keyword: c for c in COORDINATES.values()}
_RELEASED = (
    "number", "state", "stage", "round", "coordinate", "parent", "control", "move",
    "word_perplexity", "kept", "gain", "gain_low", "gain_high",
    "projected_gain", "projected_gain_low", "projected_gain_high",
    "base", "freeze", "rnns", "readout", "head", "memory", "objective", "learning_rate", "dropout",
    "seed", "tokens", "device_seconds", "spent_seconds", "peak_memory_bytes",
    "trainable_parameters", "error", "adapter", "l2sp", "keep_blocks", "feed_forward",
    "vocabulary", "precision", "target", "latency_seconds", "size_bytes", "measure",
)  # fmt: skip
_COLUMNS = tuple(dict.fromkeys([*_RELEASED, *_COORDINATES]))
"""No column ever moves: later coordinates come last, and only older studies fill `projected_*`."""
_FORMULA_STARTS = ("=", "+", "-", "@")
_CHUNK_ROWS = 500


def csv_chunks(trials: Iterable[Trial]) -> Iterator[str]:
    rows = chain([_COLUMNS], map(_row, trials))
    while chunk := list(islice(rows, _CHUNK_ROWS)):
        csv.writer(text := io.StringIO()).writerows(chunk)
        yield text.getvalue()


def _row(trial: Trial) -> list[object]:
    architecture, verdict = trial.architecture, trial.verdict
    values = dict(trial) | {"base": architecture.base}
    for column, coordinate in _COORDINATES.items():
        value = coordinate.format(architecture)
        values[column] = " ".join(value) if isinstance(value, list) else value
    if verdict:
        values["kept"] = verdict.kept
        for name, gain in (("gain", verdict.measured), ("projected_gain", verdict.projected)):
            if gain:
                values |= {name: gain.mean, f"{name}_low": gain.low, f"{name}_high": gain.high}
    return [_cell(values.get(column)) for column in _COLUMNS]


def _cell(value: object) -> object:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS):
        return f"'{value}"
    return None if isinstance(value, float) and not math.isfinite(value) else value
