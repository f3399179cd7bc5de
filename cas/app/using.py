"""The model that `cas.load` returns."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from cas.corpus.segments import clean_line
from cas.errors import InputError
from cas.lm.loading import Loaded
from cas.lm.use.generation import Sampling, continuation
from cas.lm.use.pieces import Pieces
from cas.lm.use.prediction import next_words
from cas.lm.use.scoring import score_texts

MAX_PREDICTIONS = 100


class Model:
    """Each method does what the command of its name does."""

    def __init__(self, loaded: Loaded) -> None:
        self._loaded = loaded

    def score(self, texts: str | Iterable[str], per_word: bool = False) -> list[dict[str, Any]]:
        """`logprob`, `words`, `tokens` and `unknown` for each text, read from a fresh start."""
        return [score.report() for score in score_texts(self._loaded, _cleaned(texts), per_word)]

    def predict(self, text: str, count: int = 5) -> list[dict[str, Any]]:
        """The likeliest whole words after `text`, each as `word` and `probability`."""
        if not 1 <= count <= MAX_PREDICTIONS:
            raise InputError(f"The count must be from 1 to {MAX_PREDICTIONS}, not {count}.")
        words = next_words(self._loaded, self._pieces, _clean(text), count)
        return [{"word": word, "probability": probability} for word, probability in words]

    def generate(
        self,
        text: str = "",
        *,
        max_tokens: int = 100,
        temperature: float = 1.0,
        top_p: float = 0.95,
        seed: int = 0,
    ) -> str:
        """`text` and a continuation sampled up to an end mark. The same seed gives the same one."""
        sampling = Sampling(max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed)
        prompt = _clean(text)
        rest = continuation(self._loaded, self._pieces, prompt, sampling)
        return prompt + rest if prompt else rest.lstrip()

    @cached_property
    def _pieces(self) -> Pieces:
        return Pieces(self._loaded.lexicon, self._loaded.model.spec.vocabulary_size)


def _cleaned(texts: str | Iterable[str]) -> Iterator[str]:
    return map(_clean, [texts] if isinstance(texts, str) else texts)


def _clean(text: object) -> str:
    if not isinstance(text, str):
        raise InputError(f"A text must be a string, not {type(text).__name__}: {text!r:.60}.")
    return clean_line(text)
