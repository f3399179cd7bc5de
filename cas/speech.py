"""Shallow fusion with Whisper's beam search in transformers, by whole words."""

import math
import os
import re
from collections.abc import Iterator
from itertools import pairwise, takewhile
from typing import Any

from torch import Tensor
from transformers import LogitsProcessor

from cas.data.text import split_units
from cas.errors import InputError
from cas.inference.model import Model
from cas.inference.scoring import score_texts
from cas.library import Name, load
from cas.model.sampling import sample_texts

_CANDIDATES, _MARGIN_NATS = 8, 6
"""A beam's likeliest tokens are scored, if Whisper puts them this near its best."""
_BONUS, _MOST_COST_NATS = 0.8, 6
"""A word gets back this share of a usual word's nats, and then costs at most so many, since it may
be unfinished, or new. Both were chosen on speechocean's tuning audio, with whisper-tiny."""
_CONTEXT_TOKENS, _REMEMBERED_TEXTS = 32, 10_000
_SENTENCE_END = re.compile(r"[.!?。！？]")
_MARK = re.compile(r"[^\w\s']|(?<!\w)'")


class WhisperFusion(LogitsProcessor):  # type: ignore[misc]
    """Adds `weight` × the log-probability of the words that a token writes, and a bonus for each.

    `model` is what `cas.load` takes or returns, and `tokenizer` is Whisper's. The two share no
    tokens, so the model reads each hypothesis as text, in the case and punctuation that it knows.
    """

    def __init__(self, model: Model | Name, tokenizer: Any, weight: float) -> None:
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # A processor will do.
        if "<|notimestamps|>" not in getattr(tokenizer, "get_vocab", dict)():
            raise InputError(f"`tokenizer` must be Whisper's, not a {type(tokenizer).__name__}.")
        if not (isinstance(weight, int | float) and 0 <= weight < math.inf):
            raise InputError(f"`weight` must be a number from 0 up, such as 0.15, not {weight!r}.")
        self.weight, self._tokenizer = weight, tokenizer
        self._loaded = (load(model) if isinstance(model, str | os.PathLike) else model)._loaded
        self._specials = range(
            tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids("<|notimestamps|>") + 1
        )
        """Text comes before these ids, and timestamps after them."""
        self._scored: dict[str, list[tuple[str, float]]] = {}
        # The model's own writing shows its style, and what it usually charges for a word.
        own = [text for text, _ in sample_texts(self._loaded, 32, _CONTEXT_TOKENS, seed=0)]
        text, scores = " ".join(own), list(score_texts(self._loaded, own))
        self._usual_nats = -sum(s.logprob for s in scores) / sum(s.words for s in scores)
        upper, lower = (sum(map(test, text)) for test in (str.isupper, str.islower))
        self._case = str.upper if upper > lower else str.lower if 200 * upper < lower else str
        self._has_marks = 50 * len(_MARK.findall(text)) > len(split_units(text))

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not self.weight:
            return scores
        fused, size = scores.clone(), self._specials.start
        best = scores[:, :size].topk(_CANDIDATES)
        is_near = best.values > scores.amax(1, keepdim=True) - _MARGIN_NATS
        rows, tokens = is_near.nonzero()[:, 0], best.indices[is_near]
        spoken = [self._spoken(ids) for ids in input_ids.tolist()]
        longer = [
            [*spoken[row], new] for row, new in zip(rows.tolist(), tokens.tolist(), strict=True)
        ]
        before, after = scores.new_tensor([*self._gains(spoken + longer)]).tensor_split(
            [len(spoken)]
        )
        fused[:, :size] -= self.weight * _MOST_COST_NATS
        fused[rows, tokens] = scores[rows, tokens] + self.weight * (after - before[rows])
        return fused

    def _spoken(self, ids: list[int]) -> list[int]:
        """The last text tokens, without timestamps, and without a prompt."""
        own = takewhile(lambda each: each not in self._specials, reversed(ids))
        return [each for each in own if each < self._specials.start][:_CONTEXT_TOKENS][::-1]

    def _gains(self, hypotheses: list[list[int]]) -> Iterator[float]:
        """For each, the sum over its words of their log-probability and the bonus."""
        texts = self._tokenizer.backend_tokenizer.decode_batch(hypotheses)
        sentences = [self._sentences(text) for text in texts]
        if len(self._scored) > _REMEMBERED_TEXTS:
            self._scored = {}
        new = [*{text: None for own in sentences for text in own if text not in self._scored}]
        for text, score in zip(new, score_texts(self._loaded, new, per_word=True), strict=True):
            self._scored[text] = [*score.per_word]
        for own in sentences:
            # The last sentence goes on, so its end mark comes first, and is not counted.
            *words, end = (each for text in own for each in self._scored[text])
            total, pairs = 0.0, set()
            for (before, _), (word, logprob) in pairwise([end, *words]):
                if (before, word) in pairs:  # Or the model would reward Whisper's loops.
                    logprob = min(logprob, -self._usual_nats)
                pairs.add((before, word))
                total += max(logprob + _BONUS * self._usual_nats, -_MOST_COST_NATS)
            yield total

    def _sentences(self, text: str) -> list[str]:
        """A model that knows no punctuation reads a full stop as its end mark."""
        if self._has_marks:
            return [self._case(text).strip()]
        parts = _SENTENCE_END.split(self._case(text))
        *ended, last = (" ".join(_MARK.sub(" ", part).split()) for part in parts)
        return [*filter(None, ended), last]
