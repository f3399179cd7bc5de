"""Log-probabilities of separate texts, and of each word in them."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, repeat, tee
from typing import Any
from weakref import WeakSet

import numpy as np

from cas.data.lexicon import NATS_PER_BYTE, Lexicon, Spelled
from cas.data.reading.rows import Row
from cas.data.text import UNSPACED, clean_row, take
from cas.model.model import Loaded
from cas.model.precision import set_precision
from cas.model.windows import Nats, token_nats
from cas.records.metrics import perplexity
from cas.schemas.requests import ScoreRequest
from cas_spaces.coordinates.precision import Precision

_log = logging.getLogger("cas")
_SHOWN_END = "</s>"
"""How the end mark is shown among a text's words."""

_FIRST_GROUP_TOKENS = 512
_GROUP_TOKENS = 32768
"""Groups grow: the first answer is quick, and later ones have like lengths to batch together."""
_SAMPLE_CHARACTERS = 3000
_REMEMBERED_WORDS = 20_000
_Text = tuple[list[int], Spelled]
"""The ids of its context, and the text itself."""
_noted = WeakSet[Lexicon]()


@dataclass(frozen=True, slots=True, kw_only=True)
class Score:
    """Of one text read from a fresh start. All but `unknown` include its end mark."""

    logprob: float
    words: int
    """In the model's unit."""
    tokens: int
    unknown: int
    """Words that are `<unk>`, or that the tokenizer cannot spell in full."""
    bytes: int
    per_word: Sequence[tuple[str, float]] = ()

    def report(self) -> dict[str, Any]:
        totals = {key: getattr(self, key) for key in ("logprob", "words", "tokens", "unknown")}
        totals["perplexity"] = perplexity(-self.logprob / self.words) if self.tokens > 1 else None
        totals["empty"] = self.tokens == 1
        parts = [{"word": word, "logprob": logprob} for word, logprob in self.per_word]
        return totals | {"per_word": parts} if parts else totals


def score_texts(
    loaded: Loaded,
    texts: Iterable[str],
    per_word: bool = False,
    contexts: Iterable[str] | None = None,
) -> Iterator[Score]:
    """One score for each of the clean `texts`, in order and in flat memory.

    Each goes on from its context, as if on the same line. That is read, and not charged for.
    """
    lexicon, end = loaded.lexicon, loaded.lexicon.conventions.end_id
    pairs = zip(texts, repeat("") if contexts is None else contexts, strict=False)
    spelled = (_in_context(lexicon, text, context) for text, context in pairs)
    tokens = _FIRST_GROUP_TOKENS
    while group := take(spelled, lambda text: len(text[0]) + len(text[1].ids) + 1, tokens):
        tokens = min(8 * tokens, _GROUP_TOKENS)
        sequences = [np.array([end, *before, *own.ids, end], np.int32) for before, own in group]
        for (before, own), nats in zip(group, token_nats(loaded.model, sequences), strict=True):
            yield _score(lexicon, own, nats[len(before) :], per_word)


def _in_context(lexicon: Lexicon, text: str, context: str) -> _Text:
    if not context:
        return [], _spelled(lexicon, text)
    needs_space = lexicon.conventions.verbatim and text[:1].strip() and not UNSPACED.match(text)
    text = f" {text}" if needs_space else text
    return _spelled(lexicon, context).ids, _spelled(lexicon, text, opens_line=False)


def change_precision(
    loaded: Loaded, precision: Precision | None, texts: Iterable[str]
) -> Iterator[str]:
    """Set the precision, log its effect on the first of `texts`, and give them all back."""
    texts, was = iter(texts), loaded.model.precision
    if precision in (None, was):
        return texts
    sample = take(texts, lambda text: len(text) + 5, _SAMPLE_CHARACTERS)

    def measured() -> float:
        scores = list(score_texts(loaded, (text[:_SAMPLE_CHARACTERS] for text in sample)))
        return perplexity(-sum(s.logprob for s in scores) / max(1, sum(s.words for s in scores)))

    before = measured()
    set_precision(loaded.model, precision)
    if sample:
        message = "In %s, perplexity on the first %d texts is %.2f, against %.2f in %s."
        _log.warning(message, precision, len(sample), measured(), before, was)
    return chain(sample, texts)


def _spelled(lexicon: Lexicon, text: str, opens_line: bool = True) -> Spelled:
    if lexicon not in _noted and lexicon.loses_layout(text):
        _noted.add(lexicon)
        _log.warning(
            "Line breaks and indentation count as one space. --keep-whitespace charges for them."
        )
    return lexicon.spell(lexicon.split(text), opens_line, _REMEMBERED_WORDS)


def _score(lexicon: Lexicon, spelled: Spelled, nats: Nats, per_word: bool) -> Score:
    unknown = lexicon.conventions.unknown_id
    return Score(
        logprob=-float(nats.sum(dtype=np.float64)) - NATS_PER_BYTE * spelled.unspelled_bytes,
        words=lexicon.count(spelled.words) + 1,
        tokens=len(nats),
        bytes=lexicon.byte_count(spelled.words) + 1,
        unknown=sum(unknown in spelling.ids for spelling in spelled.spellings),
        per_word=_by_word(spelled, nats) if per_word else (),
    )


def _by_word(spelled: Spelled, nats: Nats) -> list[tuple[str, float]]:
    starts = np.cumsum([0, *(len(spelling.ids) for spelling in spelled.spellings)])
    totals = np.add.reduceat(nats, starts, dtype=np.float64)
    totals[:-1] += [NATS_PER_BYTE * spelling.unspelled_bytes for spelling in spelled.spellings]
    return list(zip([*spelled.words, _SHOWN_END], (-totals).tolist(), strict=True))


def score_rows(
    loaded: Loaded, rows: Iterable[Row], request: ScoreRequest
) -> Iterator[dict[str, Any]]:
    """A row's other values are its context and then its id, where the request asks for them."""
    for_texts, for_contexts, own = tee(rows, 3)
    texts = change_precision(loaded, request.precision, (row.text or "" for row in for_texts))
    found = (row.others[0] if request.context_field else None for row in for_contexts)
    contexts = (clean_row("" if each is None else str(each), indented=True) for each in found)
    for score, row in zip(score_texts(loaded, texts, request.per_word, contexts), own, strict=True):
        yield ({"id": row.others[-1]} if request.id_field else {}) | score.report()
