"""Perplexity of a split or of a fixed sample of it, and the check that makes it meaningful."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch

from cas.data.lexicon import NATS_PER_BYTE
from cas.data.tokens import Ids, Tokens
from cas.errors import CasError
from cas.model.blend.blend import Scored
from cas.model.model import LanguageModel
from cas.model.windows import Nats, OnWindow, collect_nats, network_runs
from cas.records.metrics import Metrics, Protocol, students_t
from cas.records.trials import Point

_BLOCKS = 24
_PASSAGE_WORDS = 250
_MAX_PASSAGES = 32
_LONG_PASSAGE_WORDS, _FEWEST_LONG_PASSAGES = 3000, 4
_GROUP = 4096
_PROBED_TOKENS, _LEAK_NATS = 8, 1e-3


@dataclass(frozen=True, slots=True)
class Evaluation:
    metrics: Metrics
    blocks: tuple[float, ...]
    """Nats per word in parts of about equal length, for comparing two models in pairs."""
    token_nats: float
    """The model's own part of the total, without the bytes that unspellable words pay for."""

    def point(self, tokens: int, train_seconds: float) -> Point:
        nats = self.metrics.nats_per_word
        return Point(
            tokens=tokens, train_seconds=train_seconds, nats_per_word=nats, blocks=self.blocks
        )


def evaluate(
    model: LanguageModel,
    tokens: Tokens,
    words: int | None = None,
    protocol: Protocol | None = None,
    on_window: OnWindow | None = None,
) -> Evaluation:
    """Score all of `tokens`, or a sample of at least `words` words."""
    sample = Sample(tokens, words)
    runs = sample.runs(model, protocol, on_window, features=model.blend is not None)
    return sample.evaluation(collect_nats(runs, model.blend, sample.targets))


class Sample:
    """All of a split, or at least `words` words of it.

    The sample follows from word counts alone, so it is the same text for every tokenizer. A `long`
    one has few passages, so that a cache fills as it does on the whole split. A gate that is
    fitted on short ones misjudges a full cache.
    """

    def __init__(self, tokens: Tokens, words: int | None = None, long: bool = False) -> None:
        self._tokens, self._passages = tokens, _passages(tokens, words or tokens.words, long)
        self._chosen = np.concatenate([np.arange(part.start, part.stop) for part in self._passages])
        self._sizes = np.diff(tokens.spans["stop"], prepend=0)[self._chosen]
        self.targets = int(self._sizes.sum())

    def sequences(self) -> Iterator[list[Ids]]:
        """In the order of the text, some thousands at a time."""
        for first in range(0, len(self._passages), _GROUP):
            yield [self._tokens.sequence(part) for part in self._passages[first : first + _GROUP]]

    def runs(
        self,
        model: LanguageModel,
        protocol: Protocol | None,
        on_window: OnWindow | None,
        *,
        features: bool,
    ) -> Iterator[Scored]:
        """The network's own scores, with places that count through the whole sample."""
        offset = 0
        for group in self.sequences():
            for run in network_runs(model, group, protocol, on_window, features=features):
                yield run._replace(places=run.places + offset)
            offset += sum(len(ids) - 1 for ids in group)

    def evaluation(self, token_nats: Nats) -> Evaluation:
        """From the nats of each of the `targets`."""
        spans = self._tokens.spans[self._chosen]
        nats = np.add.reduceat(token_nats, self._sizes.cumsum() - self._sizes, dtype=np.float64)
        own = float(nats.sum())
        nats += spans["unspelled_bytes"] * NATS_PER_BYTE
        counted = np.cumsum(spans["words"])
        block_of = (counted - 1).clip(0) * _BLOCKS // counted[-1]
        blocks = np.bincount(block_of, nats)[np.unique(block_of)]
        is_complete, margin = len(spans) == len(self._tokens.spans), None
        if not is_complete and (count := len(self._passages)) > 1:
            # Passages are what is sampled: the words of one are alike, so they count as one draw.
            starts = np.cumsum([0, *map(len, self._passages[:-1])])
            residuals = np.add.reduceat(nats - spans["words"] * nats.sum() / counted[-1], starts)
            unseen = 1 - counted[-1] / self._tokens.words
            error = residuals.std(ddof=1) * (count * unseen) ** 0.5 / counted[-1]
            margin = float(students_t(count) * error)
        metrics = Metrics(
            nats=float(nats.sum()),
            words=int(counted[-1]),
            tokens=self.targets,
            bytes=int(spans["bytes"].sum()),
            complete=is_complete,
            margin=margin,
        )
        per_word = (blocks * len(blocks) / metrics.words).round(5)
        return Evaluation(metrics, tuple(per_word.tolist()), own)


def _passages(tokens: Tokens, words: int, long: bool) -> list[range]:
    """Runs of spans, evenly spread, each of which is read from a fresh start."""
    counted = np.concatenate([[0], np.cumsum(tokens.spans["words"])])
    if tokens.layout == "documents":
        bounds = np.concatenate([[0], np.flatnonzero(tokens.spans["ends"]) + 1])
        order = np.random.default_rng(0).permutation(len(bounds) - 1)
        enough = np.searchsorted(np.cumsum(np.diff(counted[bounds])[order]), words) + 1
        return [range(bounds[row], bounds[row + 1]) for row in np.sort(order[:enough])]
    if words >= 0.9 * tokens.words:
        return [range(len(tokens.spans))]
    count = min(_MAX_PASSAGES, max(1, words // _PASSAGE_WORDS))
    if long:
        count = min(count, max(_FEWEST_LONG_PASSAGES, words // _LONG_PASSAGE_WORDS))
    starts = np.unique(np.searchsorted(counted, np.arange(count) * tokens.words // count))
    passages, owed = [], 0.0
    for start, limit in pairwise([*starts[starts < len(tokens.spans)], len(tokens.spans)]):
        owed += words / len(starts)
        stop = min(limit, max(start + 1, np.searchsorted(counted, counted[start] + owed)))
        owed -= counted[stop] - counted[start]
        passages.append(range(start, stop))
    return passages


class LeakError(CasError):
    """A prediction depends on a later token, so the model's perplexity would be meaningless."""


@torch.no_grad()
def probe_for_leaks(model: LanguageModel) -> None:
    """Change later tokens, from several positions on: earlier log-probabilities must not move."""
    model.eval()
    length, size = min(_PROBED_TOKENS, model.spec.window), model.spec.vocabulary_size
    plain = torch.randint(size, (length,), generator=torch.Generator().manual_seed(0))
    changes = torch.tensor([length, 1, length // 2, length - 1])
    same = torch.arange(length) < changes[:, None]
    ids = torch.where(same, plain, (plain + size // 2) % size).to(model.device)
    features, _ = model(ids)
    log_probs = model.log_probs(features, model.remember(None, ids, features))
    moved = (log_probs - log_probs[0]).abs().amax(-1).cpu()[same].max()
    if moved > _LEAK_NATS:
        raise LeakError(f"The model sees later tokens: earlier scores moved by {moved:.3g} nats.")
