"""Keeping the texts that a model finds most like its own."""

import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import tee
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from cas.caches import reserve
from cas.data.lexicon import UNKNOWN_WORD
from cas.data.reading.formats import read_rows
from cas.data.reading.rows import Column, Copying
from cas.data.reading.source import RowOptions, Source
from cas.data.shards import Shard
from cas.data.text import UNSPACED
from cas.errors import InputError
from cas.files import atomic_file, short_hash
from cas.inference.memorised import levelled, were_trained_on
from cas.inference.scoring import score_texts
from cas.model.devices import choose_device
from cas.model.model import Loaded
from cas.model.precision import set_precision
from cas.progress import Observer
from cas.records.metrics import perplexity
from cas_spaces.coordinates.precision import Precision

By = Literal["word", "token", "byte"]
Costs = NDArray[np.float64]
"""Each row's nats for a word, token or byte, less the other model's. Or one of these three."""
_BLANK, _DEGENERATE, _BAD = math.nan, math.inf, -math.inf
Scores = NDArray[np.float64]
"""[rows, models, 2]: a model's own cost for a row, and 1 if it was trained on that row."""

_SHARE = r"(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?\s*%?"
_LONG_WORD = 12


@dataclass(frozen=True, slots=True)
class Cut:
    """Exactly one of the two is given."""

    band: tuple[float, float] | None
    """Shares of the rows, from the best: where those that are kept begin and end."""
    threshold: float | None
    """The highest perplexity to keep, or the highest ratio of two models' perplexities."""


def parse_cut(keep: str | float | None, threshold: float | None) -> Cut:
    if (keep is None) == (threshold is None):
        raise InputError("Say what to keep: give either --keep, as in 20%, or --threshold.")
    if threshold is not None and not 0 < threshold < math.inf:
        raise InputError(f"--threshold is a perplexity, so it must be above 0, not {threshold}.")
    return Cut(None if keep is None else _parse_band(str(keep).strip()), threshold)


def _parse_band(text: str) -> tuple[float, float]:
    if match := re.fullmatch(rf"(?:({_SHARE})\s*-\s*)?({_SHARE})", text):
        # The second's per cent sign serves both, as in 10-60%.
        low, high = (
            float(each.rstrip("%")) / (100 if "%" in each + match[2] else 1)
            for each in match.groups("0")
        )
        if 0 <= low < high <= 1:
            return low, high
    raise InputError(
        f"--keep takes a share such as 20% or 0.2, or a band such as 10%-60%, not {text!r:.40}."
    )


def is_degenerate(text: str) -> bool:
    """Easy for a model, and of no use: repetition, mostly `<unk>`, or no word at all."""
    words = text.split()
    unknown = sum(word.lower() in (UNKNOWN_WORD, "[unk]") for word in words)
    if 2 * unknown > len(words) or not any(map(str.isalnum, text)):
        return True
    if len(words) < 4 and (UNSPACED.search(text) or max(map(len, words)) >= _LONG_WORD):
        return _repeats(list(text), 4)
    return _repeats([word.lower() for word in words], 2 if len(words) < 50 else 4)


def _repeats(units: list[str], order: int) -> bool:
    grams = list(zip(*(units[start:] for start in range(order)), strict=False))
    return len(set(grams)) < len(grams) / 2


@dataclass(frozen=True, slots=True, kw_only=True)
class Ranker:
    model: Loaded
    against: Loaded | None = None
    by: By = "word"
    keep_degenerate: bool = False

    def __post_init__(self) -> None:
        if self.by not in get_args(By):
            raise InputError(f"Cannot rank by {self.by!r}: choose word, token or byte.")

    def costs(self, texts: Iterable[str | None]) -> Costs:
        return costs_of(self.scores(texts))

    def scores(self, texts: Iterable[str | None]) -> Scores:
        """None stands for a broken row."""
        models = [each for each in (self.model, self.against) if each]
        marks, *streams = tee(((text, self._mark(text)) for text in texts), 1 + len(models))
        # What is not ranked is scored as empty, so that no long run of such rows is held.
        columns = [
            self._scores(model, (text if text and mark is None else "" for text, mark in stream))
            for model, stream in zip(models, streams, strict=True)
        ]
        rows = (
            [own, *others] if mark is None else [(mark, False), *[(0, False) for _ in others]]
            for (_, mark), own, *others in zip(marks, *columns, strict=True)
        )
        return np.fromiter(rows, np.dtype((np.float64, (len(models), 2))))

    def _scores(self, loaded: Loaded, texts: Iterable[str]) -> Iterator[tuple[float, bool]]:
        """By the network alone: the n-grams recite their own text, and the cache likes repeats."""
        network, (scored, looked_up) = (
            replace(loaded, model=loaded.model.without_blend()),
            tee(texts),
        )
        costs = (-s.logprob / getattr(s, f"{self.by}s") for s in score_texts(network, scored))
        return zip(costs, were_trained_on(loaded, looked_up), strict=True)

    def _mark(self, text: str | None) -> float | None:
        if text is None or not text.strip():
            return _BAD if text is None else _BLANK
        return _DEGENERATE if not self.keep_degenerate and is_degenerate(text) else None

    def score_files(self, shards: Sequence[Shard], reading: RowOptions) -> list[Path]:
        """Where their scores wait until the whole run is done. Any change gives another name."""
        models = [_fingerprint(each) for each in (self.model, self.against) if each]
        run = short_hash(models, self.by, self.keep_degenerate, {**asdict(reading), "note": None})
        keys = (
            short_hash(run, s.source.path.resolve(), s.source.member, s.version) for s in shards
        )
        return reserve("scores", [f"{key}.npy" for key in keys])

    def shard_scores(
        self, source: Source, reading: RowOptions, file: Path, observer: Observer
    ) -> tuple[Scores, bool]:
        """And whether its `file` had them."""
        try:
            return np.load(file, allow_pickle=False), True
        except (OSError, ValueError, EOFError):
            rows = observer.counting(read_rows(source, reading), f"rows of {source.name}")
        scores = self.scores(None if row.is_bad else row.text for row in rows)
        with atomic_file(file) as scratch, scratch.open("wb") as out:
            np.save(out, scores)
        return scores, False


def costs_of(scores: Scores) -> Costs:
    """Of all the rows that are ranked together."""
    own, *others = (levelled(each[:, 0], each[:, 1] > 0) for each in scores.swapaxes(0, 1))
    return own - sum(others)


@dataclass
class RemoteRanker:
    """Writes a shard's scores to its file, on a worker that opens the models for itself."""

    openers: Sequence[Callable[[str], Loaded]]
    precision: Precision | None
    device: str
    reading: RowOptions
    by: By
    keep_degenerate: bool

    @cached_property
    def _ranker(self) -> Ranker:
        model, *others = (opener(choose_device(self.device)) for opener in self.openers)
        for each in (model, *others) if self.precision else ():
            set_precision(each.model, self.precision)
        against = others[0] if others else None
        return Ranker(
            model=model, against=against, by=self.by, keep_degenerate=self.keep_degenerate
        )

    def __call__(self, shard: tuple[Source, Path]) -> None:
        self._ranker.shard_scores(shard[0], self.reading, shard[1], Observer())


def _fingerprint(loaded: Loaded) -> object:
    """From some values of every tensor: training moves them all."""
    model, crc = loaded.model, 0
    for tensor in (*model.state_dict().values(), *(model.blend.buffers() if model.blend else ())):
        if tensor.is_contiguous():
            crc = zlib.crc32(
                tensor.flatten()[:: 1 + tensor.numel() // 64].double().cpu().numpy().copy(), crc
            )
    return crc, model.spec, loaded.lexicon.conventions, loaded.seen and loaded.seen.digest


@dataclass(frozen=True, slots=True)
class Selection:
    costs: Costs
    kept: NDArray[np.bool_]

    def report(self) -> dict[str, Any]:
        """`threshold` is that of the worst row kept."""
        kept = self.costs[self.kept]
        return {
            "rows": len(self.costs),
            "blank": int(np.isnan(self.costs).sum()),
            "degenerate": int((self.costs == _DEGENERATE).sum()),
            "bad": int((self.costs == _BAD).sum()),
            "kept": len(kept),
            "threshold": perplexity(kept.max()) if len(kept) else None,
        }

    def copying(self, start: int, kept: bool, score_field: str | None) -> Copying:
        """For the file whose first row is at `start`: those that are `kept`, or the others."""

        def value(index: int) -> float | None:
            cost = self.costs[start + index]
            return float(f"{perplexity(cost):.6g}") if math.isfinite(cost) else None

        column = Column(score_field, value) if score_field else None
        return Copying(lambda index: bool(self.kept[start + index]) == kept, column)


def select(costs: Costs, cut: Cut) -> Selection:
    """Shares are of the rows that have text, with the degenerate last. Ties go to the earlier."""
    is_ranked = np.isfinite(costs)
    if cut.threshold is not None:
        return Selection(costs, is_ranked & (costs <= math.log(cut.threshold)))
    assert cut.band is not None
    bad, kept = np.count_nonzero(costs == _BAD), np.zeros(len(costs), np.bool_)
    start, stop = (
        bad + math.floor(share * np.count_nonzero(costs > _BAD) + 0.5) for share in cut.band
    )
    kept[costs.argsort(kind="stable")[start:stop]] = True
    return Selection(costs, kept & is_ranked)
