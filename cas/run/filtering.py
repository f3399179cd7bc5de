"""`cas filter`: rank the rows of some files together, and write those that are kept."""

import logging
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from cas.data.reading.formats import read_rows
from cas.data.reading.rows import listed
from cas.data.reading.source import RowOptions
from cas.data.records import is_pipe
from cas.data.shards import (
    Shard,
    check_copyable,
    check_never_read,
    check_packable,
    copy_rows,
    find_shards,
    outputs_in,
    packing,
)
from cas.errors import InputError
from cas.inference.filtering import (
    By,
    Cut,
    Ranker,
    RemoteRanker,
    Scores,
    Selection,
    costs_of,
    select,
)
from cas.inference.opening import find_model
from cas.inference.scoring import round_on
from cas.outputs import Output, check_files, other_files, output_file
from cas.progress import Observer
from cas.records.studies import Hardware
from cas_spaces.coordinates.precision import Precision

_log = logging.getLogger("cas")
Sink = Output | Path | IO[bytes]
"""A file to put in place, a named pipe or device, or an open stream."""
Sinks = dict[bool, Sequence[Sink]]
"""For the kept rows, under True, and for the rejects: one sink for each shard."""


@dataclass(frozen=True, slots=True, kw_only=True)
class FilterJob:
    patterns: Sequence[str]
    reading: RowOptions
    models: Sequence[str]
    """The one that ranks, and any that it is set against."""
    cut: Cut
    by: By
    keep_degenerate: bool
    keep_whitespace: bool
    precision: Precision | None
    score_field: str | None
    out: Path | IO[bytes] | None
    rejects: Path | None
    other_inputs: Sequence[Path]
    """Files that are read, but not by way of `patterns`."""
    hardware: Hardware
    storage: str | None


def filter_files(job: FilterJob, observer: Observer) -> dict[str, Any]:
    """Returns the counts that `--json` prints. No file is replaced unless all can be."""
    shards = find_shards(job.patterns, job.reading)
    sinks = _sinks(job, shards)
    _check_outputs(job, shards, sinks)
    for shard in shards:
        check_copyable(shard, job.reading, job.score_field)
    ranker, remote = _open_rankers(job, shards[0])
    score_files = ranker.score_files(shards, job.reading)
    scores, resumed = _score(job, shards, score_files, ranker, remote, observer)
    selection = select(costs_of(np.concatenate(scores)), job.cut)
    _write(job, shards, scores, selection, sinks)
    for file in score_files:
        file.unlink(missing_ok=True)
    counts = {"files": len(shards), "files_resumed": resumed}
    return selection.report() | counts | {"other_files": _announce_other_files(job, sinks)}


def _sinks(job: FilterJob, shards: Sequence[Shard]) -> Sinks:
    """A path is a folder for several files, and for a folder or glob unless it has a suffix."""
    has_suffix = isinstance(job.out, Path) and job.out.suffix
    is_tree = len(shards) > 1 or not (Path(job.patterns[0]).is_file() or has_suffix)
    sinks: Sinks = {}
    for is_kept, place in ((True, job.out), (False, job.rejects)):
        if isinstance(place, Path) and is_pipe(place) and len(shards) == 1:
            sinks[is_kept] = [place]
        elif isinstance(place, Path) and (is_tree or place.is_dir()):
            sinks[is_kept] = outputs_in(place, shards)
        elif isinstance(place, Path):
            check_packable(place)
            sinks[is_kept] = [Output(place)]
        elif place and len(shards) > 1:
            raise InputError(f"There are {len(shards)} files: give --out a folder for them.")
        elif place:
            sinks[is_kept] = [place]
    return sinks


def _files(sinks: Sinks) -> list[Output]:
    return [sink for each in sinks.values() for sink in each if isinstance(sink, Output)]


def _check_outputs(job: FilterJob, shards: Sequence[Shard], sinks: Sinks) -> None:
    inputs = [*(shard.source.path for shard in shards), *job.other_inputs]
    check_files(_files(sinks), inputs)
    check_never_read(_files(sinks), job.patterns)


def _open_rankers(job: FilterJob, first: Shard) -> tuple[Ranker, RemoteRanker]:
    """For this process, and for a cluster's workers, to which any GPU is then left."""
    device = "cpu" if job.hardware.ray_address else job.hardware.device
    found = [find_model(name, device, job.storage, job.keep_whitespace) for name in job.models]
    models, openers = zip(*found, strict=True)
    for model in models:
        texts = (row.text or "" for row in read_rows(first.source, job.reading))
        round_on(model, job.precision, texts)
    against = models[1] if models[1:] else None
    quiet = replace(job.reading, note=RowOptions().note)
    return (
        Ranker(model=models[0], against=against, by=job.by, keep_degenerate=job.keep_degenerate),
        RemoteRanker(
            openers, job.precision, job.hardware.device, quiet, job.by, job.keep_degenerate
        ),
    )


def _score(
    job: FilterJob,
    shards: Sequence[Shard],
    score_files: Sequence[Path],
    ranker: Ranker,
    remote: RemoteRanker,
    observer: Observer,
) -> tuple[list[Scores], int]:
    """Each shard's scores, and how many shards an earlier run had scored."""
    pairs = [(shard.source, file) for shard, file in zip(shards, score_files, strict=True)]
    unscored = [(replace(s, path=s.path.absolute()), f) for s, f in pairs if not f.exists()]
    if job.hardware.ray_address and unscored:
        from cas_workers.executors.spreading import spread

        done = spread(remote, unscored, job.hardware)
        deque(observer.counting(done, f"of {len(unscored)} files"), maxlen=0)
    scored = [ranker.shard_scores(source, job.reading, file, observer) for source, file in pairs]
    resumed = min(sum(was_saved for _, was_saved in scored), len(shards) - len(unscored))
    return [scores for scores, _ in scored], resumed


def _write(
    job: FilterJob,
    shards: Sequence[Shard],
    scores: Sequence[Scores],
    selection: Selection,
    sinks: Sinks,
) -> None:
    _check_outputs(job, shards, sinks)  # The scoring may have taken hours.
    start = 0
    with ExitStack() as pending:
        for index, shard in enumerate(shards):
            shard.check_unchanged()
            for is_kept, own in sinks.items():
                copying = selection.copying(start, is_kept, job.score_field)
                try:
                    with _opened(own[index], pending) as file:
                        copy_rows(shard.source, job.reading, copying, file)
                finally:
                    shard.check_unchanged()
            start += len(scores[index])


def _opened(sink: Sink, pending: ExitStack) -> AbstractContextManager[IO[bytes]]:
    """A file is put in place only when `pending` closes."""
    if isinstance(sink, Output):
        return packing(pending.enter_context(output_file(sink)), sink.path.suffix)
    return sink.open("wb") if isinstance(sink, Path) else nullcontext(sink)


def _announce_other_files(job: FilterJob, sinks: Sinks) -> int:
    """Those in the output folders that this run did not write. Returns how many there are."""
    found: set[Path] = set()
    for folder in (job.out, job.rejects):
        if isinstance(folder, Path) and (others := other_files(folder, _files(sinks))):
            names = listed([str(file.relative_to(folder)) for file in others])
            _log.warning("%s also holds files that this run did not write: %s.", folder, names)
            found.update(file.resolve() for file in others)
    return len(found)
