"""Views of what a model answers: scores, predictions, and summaries of filtering and rescoring."""

from typing import Literal

from pydantic import Field

from cas.schemas.base import Number, View


class WordScore(View):
    word: str
    logprob: Number


class Score(View):
    """Of one text, read from a fresh start and closed by an end mark."""

    logprob: Number
    """The natural logarithm of its probability, end mark included."""
    words: int
    """Plus one for the end mark. Characters or bytes, for a model trained in that unit."""
    tokens: int
    unknown: int
    """Words that are `<unk>`, or that the tokenizer cannot spell. The latter cost 8 bits a byte."""
    perplexity: Number | None
    """`exp(-logprob / words)`, or null if there was no text."""
    empty: bool
    per_word: list[WordScore] | None = Field(None, exclude_if=lambda value: value is None)
    """If asked for. It ends with the end mark, shown as `</s>`, and sums to `logprob`."""


class Prediction(View):
    word: str
    probability: Number


class Completion(View):
    text: str
    """Starts with the whole of the word being typed, or else with the next word."""
    probability: Number
    needs_space: bool
    """Whether a space has to go between the punctuation mark that ends the prompt, and this."""


class Filtered(View):
    rows: int
    blank: int
    degenerate: int
    bad: int
    kept: int
    threshold: Number | None
    """The perplexity of the worst row that was kept."""
    files: int
    files_resumed: int
    """Those whose scores came from an interrupted run."""
    other_files: int
    """Those in the output folders that this run did not write."""


class ErrorRates(View):
    """Fractions, over the lists that have a reference. Null if none has."""

    wer_before: float | None = None
    wer_after: float | None = None
    wer_oracle: float | None = None
    """Of the best hypothesis in each list."""
    wer_gain: float | None = None
    """Before less after."""
    wer_gain_interval: tuple[float, float] | None = None
    """At 95%, taking the lists as independent."""
    reference_words: int = 0
    unit: Literal["word", "character", "mixed"] = "word"


class RescoreSummary(ErrorRates):
    lists: int
    weight: float
    length_bonus: float
    tuning: ErrorRates | None
    """On the lists of `--tune-on`."""
