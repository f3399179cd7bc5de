"""What a user should know about their text, and about what a tokenizer makes of it."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal

from cas.data.lexicon import UNKNOWN_WORD, Lexicon, Loss, without
from cas.data.text import Corpus, Split
from cas.data.tokens import open_tokens

_SEGMENTS_INSPECTED = 300
_WORDS_INSPECTED = 200
_LAID_OUT_SHARE = 0.05


@dataclass(frozen=True, slots=True, kw_only=True)
class Summary:
    corpus: Corpus
    words: dict[Split, int]
    """In its unit, with one end token for each line or row."""
    pieces_per_word: float
    unknown_rate: float
    """The share of training tokens that are `<unk>`, or that the tokenizer cannot spell."""
    losses: tuple[Loss | Literal["whitespace"], ...]
    """What the tokenizer drops that this text has."""


def in_capitals(corpus: Corpus) -> bool:
    """Whether the training text is written in capitals throughout, as transcripts often are."""
    capitals = characters = 0
    for index, segment in enumerate(corpus.splits["train"]()):
        text = segment.text.replace(UNKNOWN_WORD, "")
        if text != text.upper():
            return False
        if index < _SEGMENTS_INSPECTED:
            capitals, characters = capitals + sum(map(str.isupper, text)), characters + len(text)
        elif 2 * capitals <= characters:  # A script without case.
            break
    return 2 * capitals > characters


def loses_layout(corpus: Corpus, lexicon: Lexicon) -> bool:
    """Whether line breaks or indentation are common in the text, and go unmodelled."""
    segments = islice(next(iter(corpus.splits.values()))(), _SEGMENTS_INSPECTED)
    lost = [lexicon.loses_layout(segment.text) for segment in segments]
    return sum(lost) > _LAID_OUT_SHARE * len(lost)


def summarise(corpus: Corpus, lexicon: Lexicon, tokens_folder: Path) -> Summary:
    train = open_tokens(tokens_folder, "train")
    segments = islice(corpus.splits["train"](), _SEGMENTS_INSPECTED)
    words = {word for segment in segments for word in segment.text.split()[:_WORDS_INSPECTED]}
    words.discard(UNKNOWN_WORD)
    lost = tuple(loss for loss in lexicon.losses if any(without(w, (loss,)) != w for w in words))
    return Summary(
        corpus=corpus,
        words={split: open_tokens(tokens_folder, split).words for split in corpus.splits},
        pieces_per_word=len(train) / train.words,
        unknown_rate=float(train.counts(lexicon.size)[lexicon.conventions.unknown_id]) / len(train),
        losses=(*lost, "whitespace") if loses_layout(corpus, lexicon) else lost,
    )
