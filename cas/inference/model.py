"""The model that `cas.load` returns."""

import os
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from itertools import compress
from typing import Any, get_args

from cas.errors import InputError
from cas.inference.completion import completions, next_words
from cas.inference.filtering import By, Ranker, parse_cut, select
from cas.inference.rescore.lists import Form, Lists, read_lists
from cas.inference.rescore.rescore import Rescored, given_weights, rescore
from cas.inference.scoring import score_texts
from cas.inference.writing import Pieces, Sampling, clean_prompt, continuation
from cas.model.model import Loaded
from cas.progress import Observer

MAX_PREDICTIONS, MAX_WORDS = 100, 10


class Model:
    """Each method does what the command of its name does."""

    def __init__(self, loaded: Loaded) -> None:
        self._loaded = loaded

    def score(
        self, texts: Iterable[str], per_word: bool = False, *, context: str | Iterable[str] = ""
    ) -> list[dict[str, Any]]:
        """`logprob`, `perplexity` and counts. `context` is one for all the texts, or one each."""
        own = list(_cleaned(texts))
        contexts = (
            [_clean(context)] * len(own) if isinstance(context, str) else list(_cleaned(context))
        )
        if len(contexts) != len(own):
            raise InputError(
                f"There are {len(contexts)} contexts for {len(own)} texts: give one each."
            )
        return [score.report() for score in score_texts(self._loaded, own, per_word, contexts)]

    def predict(self, text: str, count: int = 5) -> list[dict[str, Any]]:
        """The likeliest whole words after `text`, each as `word` and `probability`."""
        _check_count("The count", count, MAX_PREDICTIONS)
        words = next_words(self._loaded, self._pieces, _clean(text), count)
        return [{"word": each.text, "probability": each.probability} for each in words]

    def complete(self, text: str, count: int = 5, max_words: int = 1) -> list[dict[str, Any]]:
        """Each `text` starts with the whole of the word being typed, or else with the next."""
        _check_count("The count", count, MAX_PREDICTIONS)
        _check_count("--max-words", max_words, MAX_WORDS)
        found = completions(self._loaded, self._pieces, _prompt(text), count, max_words)
        return [offer._asdict() for offer in found]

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
        prompt = _prompt(text)
        return prompt + continuation(self._loaded, self._pieces, prompt, sampling)

    def filter(
        self,
        texts: Iterable[str],
        keep: str | float | None = None,
        *,
        threshold: float | None = None,
        against: "Model | None" = None,
        by: By = "word",
        keep_degenerate: bool = False,
    ) -> list[str]:
        """The texts of lowest perplexity, in their order. `keep` is as "20%", 0.2 or "10%-60%"."""
        if not isinstance(against, Model | None):
            raise InputError("`against` must be a model: open it with cas.load.")
        cut, given = parse_cut(keep, threshold), list(_several(texts))
        other = against._loaded if against else None
        ranker = Ranker(model=self._loaded, against=other, by=by, keep_degenerate=keep_degenerate)
        return list(compress(given, select(ranker.costs(_cleaned(given)), cut).kept))

    def rescore(
        self,
        lists: Lists,
        *,
        tune_on: Lists | None = None,
        refs: str | os.PathLike[str] | None = None,
        tune_refs: str | os.PathLike[str] | None = None,
        weight: float | None = None,
        length_bonus: float | None = None,
        write: Form = "jsonl",
        beam_size: int | None = None,
        acoustic_scale: float | None = None,
        encoding: str | None = None,
    ) -> dict[str, Any]:
        """The figures, and under `chosen` what `write` asks for. Lists are a path or dicts."""
        if write not in get_args(Form):
            raise InputError(f"Cannot write {write!r}: choose jsonl, nbest, kaldi or trn.")
        weights = given_weights(tune_on is not None, weight, length_bonus)
        read = partial(
            read_lists, encoding=encoding, beam_size=beam_size, acoustic_scale=acoustic_scale
        )
        given = list(read(lists, refs=refs))
        tuning = weights or list(read(tune_on or (), for_tuning=True, refs=tune_refs))
        done: list[Rescored] = []
        figures = rescore(self._loaded, given, tuning, done.append, Observer())
        if write in ("jsonl", "nbest"):
            return figures | {
                "chosen": [each.choice() if write == "jsonl" else each.reranked() for each in done]
            }
        return figures | {"chosen": [each.line(write, number) for number, each in enumerate(done)]}

    @cached_property
    def _pieces(self) -> Pieces:
        return Pieces(self._loaded.lexicon, self._loaded.model.spec.vocabulary_size)


def _check_count(what: str, count: int, most: int) -> None:
    if not 1 <= count <= most:
        raise InputError(f"{what} must be from 1 to {most}, not {count}.")


def _several(texts: Iterable[str]) -> Iterable[str]:
    """A lone string is one text, not a text for each character."""
    return [texts] if isinstance(texts, str) else texts


def _cleaned(texts: Iterable[str]) -> Iterator[str]:
    return map(_clean, _several(texts))


def _clean(text: object) -> str:
    return _prompt(text).rstrip()


def _prompt(text: object) -> str:
    if not isinstance(text, str):
        raise InputError(f"A text must be a string, not {type(text).__name__}: {text!r:.60}.")
    return clean_prompt(text)
