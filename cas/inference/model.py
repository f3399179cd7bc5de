"""The model that `cas.load` returns."""

from collections.abc import Iterable
from functools import cached_property
from itertools import compress
from typing import Any

from cas.errors import InputError
from cas.inference.completion import completions, next_words
from cas.inference.filtering import Ranker, costs_of, select
from cas.inference.rescore.lists import Lists
from cas.inference.rescore.rescore import Rescoring
from cas.inference.scoring import score_texts
from cas.inference.token_by_token import Continuation, TokenByToken
from cas.inference.writing import Pieces, clean_prompt
from cas.model.cursor import Reader
from cas.model.model import Loaded
from cas.progress import Observer
from cas.schemas.base import flattened, shared_fields
from cas.schemas.requests import Completing, FilterOptions, Predicting, RescoreOptions, Sampling


class Model:
    """Each method does what the command of its name does."""

    def __init__(self, loaded: Loaded) -> None:
        self._loaded, self._reader = loaded, Reader(loaded.model)

    def score(
        self, texts: Iterable[str], per_word: bool = False, *, context: str | Iterable[str] = ""
    ) -> list[dict[str, Any]]:
        """A score for each text. `context` is one string for all the texts, or one for each."""
        own, contexts = _cleaned(texts), _cleaned(context)
        contexts *= len(own) if isinstance(context, str) else 1
        if len(contexts) != len(own):
            raise InputError(f"There are {len(contexts)} contexts for {len(own)} texts.")
        return [score.report() for score in score_texts(self._loaded, own, per_word, contexts)]

    @flattened("self", "text", "count")
    def predict(self, text: str, options: Predicting) -> list[dict[str, Any]]:
        """The likeliest whole words after `text`."""
        words = next_words(self._reader, self._pieces, _prompt(text).rstrip(), options.count)
        return [{"word": each.text, "probability": each.probability} for each in words]

    @flattened("self", "text", "count", "max_words")
    def complete(self, text: str, options: Completing) -> list[dict[str, Any]]:
        """Phrases that start with the whole of the word being typed, or else with the next."""
        found = completions(self._reader, self._pieces, _prompt(text), options)
        return [offer._asdict() for offer in found]

    @flattened("self", "text")
    def generate(self, sampling: Sampling, text: str = "") -> str:
        """`text` and a continuation, sampled up to an end mark."""
        begun = self._begin(text, sampling)
        return begun.whole(part for _, part in self._tokens.write([begun]))

    @flattened("self", "texts", "keep")
    def filter(
        self, texts: Iterable[str], options: FilterOptions, against: "Model | None" = None
    ) -> list[str]:
        """The texts of lowest perplexity, in their order."""
        if not isinstance(against, Model | None):
            raise InputError("`against` must be a model: open it with cas.load.")
        given = [texts] if isinstance(texts, str) else list(texts)
        ranker = Ranker([each._loaded for each in (self, against) if each], options)
        return list(compress(given, select(costs_of(ranker.scores(_cleaned(given))), options)))

    @flattened("self", "lists")
    def rescore(
        self, lists: Lists, options: RescoreOptions, tune_on: Lists | None = None
    ) -> dict[str, Any]:
        """The error rates, and under `chosen` what `write` asks for. Lists are a path or dicts."""
        chosen, summary = Rescoring(lists, tune_on, options).run(self._loaded, Observer())
        return summary.plain() | {"chosen": chosen}

    def _begin(self, text: str, sampling: Sampling) -> Continuation:
        return self._tokens.begin(_prompt(text), **shared_fields(Sampling, sampling))

    @cached_property
    def _pieces(self) -> Pieces:
        return Pieces(self._loaded.lexicon, self._loaded.model.spec.vocabulary_size)

    @cached_property
    def _tokens(self) -> TokenByToken:
        return TokenByToken(self._reader, self._pieces)


def _cleaned(texts: Iterable[str]) -> list[str]:
    """A lone string is one text, not a text for each character."""
    return [_prompt(text).rstrip() for text in ([texts] if isinstance(texts, str) else texts)]


def _prompt(text: object) -> str:
    if not isinstance(text, str):
        raise InputError(f"A text must be a string, not {type(text).__name__}: {text!r:.60}.")
    return clean_prompt(text)
