"""`cas filter`: rank the rows of some files together, and write those that are kept."""

import logging
import math
import os
import zlib
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from cas.caches import reserve
from cas.data.reading.formats import read_rows
from cas.data.reading.rows import Column, Copying, listed
from cas.data.reading.source import RowOptions, Source
from cas.data.records import is_pipe, noted
from cas.data.shards import check_never_read, check_packable, copy_rows, find_shards, packing
from cas.errors import InputError
from cas.files import atomic_file, short_hash, visible_files
from cas.inference.filtering import BAD, DEGENERATE, Costs, Ranker, Scores, costs_of, select
from cas.inference.opening import Opener, adjusted, find_model
from cas.inference.scoring import change_precision
from cas.model.devices import choose_device
from cas.model.model import Loaded
from cas.outputs import Output, check_files, output_file
from cas.progress import Observer
from cas.records.metrics import perplexity
from cas.records.studies import Hardware
from cas.schemas.requests import FilterRequest
from cas.schemas.results import Filtered
from cas_workers.executors.spreading import spread

_log = logging.getLogger("cas")
Sink = Output | Path | IO[bytes]
"""A file to put in place, a named pipe or device, or an open stream."""


class Filtering:
    """Making one checks the inputs and the outputs. No file is replaced unless all can be."""

    def __init__(
        self,
        patterns: Sequence[str],
        request: FilterRequest,
        stdout: IO[bytes] | None,
        other_inputs: Sequence[Path],
    ) -> None:
        self._patterns, self._request = patterns, request
        self._reading = RowOptions(**request.as_keywords(), skip_bad=request.skip_bad)
        self._noted = noted(self._reading)
        self._shards = find_shards(patterns, self._noted)
        self._inputs = [*(shard.source.path for shard in self._shards), *other_inputs]
        places = {True: request.out or stdout, False: request.rejects}
        self._sinks = {is_kept: self._sinks_at(place) for is_kept, place in places.items() if place}
        self._outputs = [s for own in self._sinks.values() for s in own if isinstance(s, Output)]
        self._check_outputs()
        # Each file is read through now, so that a broken last row does not waste all the scoring.
        column = Column(request.score_field, lambda _: None) if request.score_field else None
        copying = Copying(lambda _: bool(column), column)
        with Path(os.devnull).open("wb") as nowhere:
            for shard in self._shards:
                copy_rows(shard.source, self._noted, copying, nowhere)

    def _sinks_at(self, place: Path | IO[bytes]) -> Sequence[Sink]:
        """One for each shard. A folder or a glob goes to a folder, unless `--out` has a suffix."""
        count, out = len(self._shards), self._request.out
        if count == 1 and (not isinstance(place, Path) or is_pipe(place)):
            return [place]
        if not isinstance(place, Path):
            raise InputError(f"There are {count} files: give --out a folder for them.")
        is_file = count == 1 and (Path(self._patterns[0]).is_file() or (out and out.suffix))
        if place.is_dir() or not is_file:
            return [Output(place / each.name, each.source.resolved.label) for each in self._shards]
        check_packable(place)
        return [Output(place)]

    def _check_outputs(self) -> None:
        check_files(self._outputs, self._inputs)
        check_never_read(self._outputs, self._patterns)

    def run(self, model: str, observer: Observer) -> Filtered:
        request, sources = self._request, [shard.source for shard in self._shards]
        ranker, openers = self._open([model, request.against] if request.against else [model])
        files = self._score_files(ranker)
        pairs = list(zip(sources, files, strict=True))
        unscored = [(replace(s, path=s.path.absolute()), f) for s, f in pairs if not f.exists()]
        if request.ray_address and unscored:
            hardware = Hardware(device=request.device, ray_address=request.ray_address)
            asked = request.model_copy(update={"storage": None})  # It may hold a password.
            worker = _Worker(openers, asked, replace(self._reading, keep_whitespace=True))
            done = spread(worker, unscored, hardware)
            deque(observer.counting(done, f"of {len(unscored)} files"), maxlen=0)
        scores = [_scores(ranker, *pair, self._noted, observer) for pair in pairs]
        costs = costs_of(np.concatenate(scores))
        kept = select(costs, request)
        ends = np.cumsum([len(each) for each in scores])
        self._write(np.split(costs, ends), np.split(kept, ends))
        for file in files:
            file.unlink(missing_ok=True)
        return Filtered(
            rows=len(costs),
            blank=np.isnan(costs).sum(),
            degenerate=(costs == DEGENERATE).sum(),
            bad=(costs == BAD).sum(),
            kept=kept.sum(),
            threshold=perplexity(costs[kept].max()) if kept.any() else None,
            files=len(files),
            files_resumed=len(files) - len(unscored),
            other_files=self._announce_other_files(),
        )

    def _open(self, names: Sequence[str]) -> tuple[Ranker, Sequence[Opener]]:
        """With a cluster, any GPU is left to its workers."""
        request = self._request
        device = "cpu" if request.ray_address else request.device
        found = [find_model(name, device, request.storage) for name in names]
        models = [adjusted(loaded, request.keep_whitespace) for loaded, _ in found]
        for model in models:
            texts = (row.text or "" for row in read_rows(self._shards[0].source, self._noted))
            change_precision(model, request.precision, texts)
        return Ranker(models, request), [opener for _, opener in found]

    def _score_files(self, ranker: Ranker) -> list[Path]:
        """Where the scores wait until the whole run is done. Any change gives another name."""
        options = self._request.model_dump(
            include={"by", "keep_degenerate", "skip_bad", *self._request.as_keywords()}
        )
        run = short_hash([_fingerprint(each) for each in ranker.models], options)
        keys = (short_hash(run, each.source.resolved, each.version) for each in self._shards)
        return reserve("scores", [f"{key}.npy" for key in keys])

    def _write(self, costs: Sequence[Costs], kept: Sequence[NDArray[np.bool_]]) -> None:
        self._check_outputs()  # The scoring may have taken hours.
        with ExitStack() as pending:
            for index, shard in enumerate(self._shards):
                shard.check_unchanged()
                column = _score_column(self._request.score_field, costs[index])
                for is_kept, sinks in self._sinks.items():
                    copying = Copying((kept[index] == is_kept).item, column)
                    try:
                        with _opened(sinks[index], pending) as file:
                            copy_rows(shard.source, self._noted, copying, file)
                    finally:
                        shard.check_unchanged()

    def _announce_other_files(self) -> int:
        """Those in the output folders that this run did not write. Returns how many there are."""
        found, written = set[Path](), {each.path.resolve() for each in self._outputs}
        for folder in filter(None, (self._request.out, self._request.rejects)):
            if others := [file for file in visible_files(folder) if file.resolve() not in written]:
                names = listed([str(file.relative_to(folder)) for file in others])
                _log.warning("%s also holds files that this run did not write: %s.", folder, names)
                found.update(file.resolve() for file in others)
        return len(found)


def _scores(
    ranker: Ranker, source: Source, file: Path, reading: RowOptions, observer: Observer
) -> Scores:
    """From `file`, or else computed and saved there."""
    try:
        return np.load(file, allow_pickle=False)
    except (OSError, ValueError, EOFError):
        rows = observer.counting(read_rows(source, reading), f"rows of {source.name}")
    scores = ranker.scores(None if row.is_bad else row.text for row in rows)
    with atomic_file(file) as scratch, scratch.open("wb") as out:
        np.save(out, scores)
    return scores


@dataclass
class _Worker:
    """Saves a shard's scores, on a cluster's node, where it opens the models for itself."""

    openers: Sequence[Opener]
    request: FilterRequest
    reading: RowOptions

    @cached_property
    def _ranker(self) -> Ranker:
        asked = self.request
        models = (opener(choose_device(asked.device)) for opener in self.openers)
        return Ranker([adjusted(m, asked.keep_whitespace, asked.precision) for m in models], asked)

    def __call__(self, shard: tuple[Source, Path]) -> None:
        _scores(self._ranker, *shard, self.reading, Observer())


def _fingerprint(loaded: Loaded) -> object:
    """From some values of every tensor: training moves them all."""
    model, crc = loaded.model, 0
    for tensor in (*model.state_dict().values(), *(model.blend.buffers() if model.blend else ())):
        if tensor.is_contiguous():
            sample = tensor.flatten()[:: 1 + tensor.numel() // 64]
            crc = zlib.crc32(sample.double().cpu().numpy().copy(), crc)
    return crc, model.spec, loaded.lexicon.conventions, loaded.seen and loaded.seen.digest


def _score_column(name: str | None, costs: Costs) -> Column | None:
    def value(row: int) -> float | None:
        return float(f"{perplexity(costs[row]):.6g}") if math.isfinite(costs[row]) else None

    return Column(name, value) if name else None


def _opened(sink: Sink, pending: ExitStack) -> AbstractContextManager[IO[bytes]]:
    """A file is put in place only when `pending` closes."""
    if isinstance(sink, Output):
        return packing(pending.enter_context(output_file(sink)), sink.path.suffix)
    return sink.open("wb") if isinstance(sink, Path) else nullcontext(sink)
