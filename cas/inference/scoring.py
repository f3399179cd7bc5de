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
from cas.data.text import UNSPACED, clean_row
from cas.model.model import Loaded
from cas.model.precision import set_precision
from cas.model.windows import Nats, token_nats
from cas.records.metrics import perplexity
from cas_spaces.coordinates.precision import Precision

_SHOWN_END = "</s>"
"""How the end mark is shown among a text's words."""

_FIRST_GROUP_TOKENS = 512
_GROUP_TOKENS = 32768
_ROUNDING_WORDS = 600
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

    @property
    def is_empty(self) -> bool:
        return self.tokens == 1

    def report(self) -> dict[str, Any]:
        totals = {key: getattr(self, key) for key in ("logprob", "words", "tokens", "unknown")}
        totals["perplexity"] = None if self.is_empty else perplexity(-self.logprob / self.words)
        totals["empty"] = self.is_empty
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
    for group in _groups(_in_context(lexicon, text, context) for text, context in pairs):
        sequences = [np.array([end, *before, *own.ids, end], np.int32) for before, own in group]
        for (before, own), nats in zip(group, token_nats(loaded.model, sequences), strict=True):
            yield _score(lexicon, own, nats[len(before) :], per_word)


def _in_context(lexicon: Lexicon, text: str, context: str) -> _Text:
    if not context:
        return [], _spelled(lexicon, text)
    needs_space = lexicon.conventions.verbatim and text[:1].strip() and not UNSPACED.match(text)
    return _spelled(lexicon, context).ids, _spelled(
        lexicon, f" {text}" if needs_space else text, False
    )


def round_on(loaded: Loaded, precision: Precision | None, texts: Iterable[str]) -> Iterator[str]:
    """Set the precision, say what that does to the first of `texts`, and give them all back."""
    texts, was, sample, words = iter(texts), loaded.model.precision, list[str](), 0
    if precision in (None, was):
        return texts
    while words < _ROUNDING_WORDS and (text := next(texts, None)) is not None:
        sample.append(text)
        words += 1 + len(text) // 5
    cut = [text[: 10 * _ROUNDING_WORDS] for text in sample]
    before = list(score_texts(loaded, cut))
    set_precision(loaded.model, precision)
    if units := sum(each.words for each in before):
        old, new = (
            -sum(s.logprob for s in scores) / units for scores in (before, score_texts(loaded, cut))
        )
        logging.getLogger("cas").warning(
            "In %s, perplexity on the first %s %ss is %.2f, against %.2f in %s: %+.2f%%.",
            *(precision, f"{units:,}", loaded.lexicon.conventions.unit),
            *(perplexity(new), perplexity(old), was, 100 * (perplexity(new - old) - 1)),
        )
    return chain(sample, texts)


def _spelled(lexicon: Lexicon, text: str, opens_line: bool = True) -> Spelled:
    if lexicon not in _noted and lexicon.loses_layout(text):
        _noted.add(lexicon)
        logging.getLogger("cas").warning(
            "Line breaks and indentation count as one space. --keep-whitespace charges for them."
        )
    return lexicon.spell(lexicon.split(text), opens_line, _REMEMBERED_WORDS)


def _groups(texts: Iterable[_Text]) -> Iterator[list[_Text]]:
    """Small at first, for a quick first answer; then large, so that like lengths share a batch."""
    group: list[_Text] = []
    tokens, most = 0, _FIRST_GROUP_TOKENS
    for before, spelled in texts:
        group.append((before, spelled))
        tokens += len(before) + len(spelled.ids) + 1
        if tokens >= most:
            yield group
            group, tokens, most = [], 0, min(2 * most, _GROUP_TOKENS)
    if group:
        yield group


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
    loaded: Loaded,
    rows: Iterable[Row],
    fields: Sequence[str],
    per_word: bool,
    precision: Precision | None,
) -> Iterator[dict[str, Any]]:
    """`fields` says what each of a row's other values is: its "id" or its "context"."""
    for_texts, for_contexts, own = tee(rows, 3)
    texts = round_on(loaded, precision, (row.text or "" for row in for_texts))
    found = (dict(zip(fields, row.others, strict=True)).get("context") for row in for_contexts)
    contexts = (clean_row("" if each is None else str(each), indented=True) for each in found)
    for score, row in zip(score_texts(loaded, texts, per_word, contexts), own, strict=True):
        yield ({"id": row.others[fields.index("id")]} if "id" in fields else {}) | score.report()
