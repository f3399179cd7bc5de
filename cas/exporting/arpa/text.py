"""The text of an ARPA model: cut into words or a recogniser's pieces, and sampled from a model."""

import logging
import tarfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
from sentencepiece import SentencePieceProcessor

from cas.data.lexicon import UNKNOWN_WORD, Loss, without
from cas.data.text import Segment, split_units
from cas.data.tokens import Ids, Tokens
from cas.errors import InputError
from cas.exporting.arpa.file import MARKS
from cas.exporting.folder import parameter_count
from cas.machine import set_up_for_scoring
from cas.model.backbones.generic import import_transformers
from cas.model.model import Loaded
from cas.model.precision import set_precision
from cas.model.sampling import sample_texts

_RESERVED = ("<s>", "</s>", "<UNK>")
_NEMO_OFFSET = 100
"""NeMo writes a token as the character with its id plus this."""
_SAMPLED_TIMES, _WORK, _OVERHEAD = 20, 3e13, 6e7
"""Samples are at most so many times the text, and cost at most so many multiply-adds, which is
about three minutes of one core. Drawing a token costs as much as `_OVERHEAD` parameters do."""
_BATCH, _LONGEST_TOKENS, _WORD_PARTS = 256, 1024, 5


class Symbols:
    """Numbers the words of texts as they come, or else the pieces of a recogniser's tokenizer."""

    def __init__(self, tokenizer: str | None) -> None:
        self._split, pieces = _read_tokenizer(tokenizer) if tokenizer else (split_units, [])
        self.numbers = {name: number for number, name in enumerate(MARKS)}
        self.pieces = [*map(self._number, pieces)]

    def encode(self, segments: Iterable[Segment]) -> Ids:
        """An end mark comes first, and after each line."""
        lines = ([*map(self._number, self._split(text))] + [0] * ends for text, ends in segments)
        return np.insert(np.fromiter((each for line in lines for each in line), np.int32), 0, 0)

    def _number(self, name: str) -> int:
        name = UNKNOWN_WORD if name in _RESERVED or len(name.encode().split()) != 1 else name
        return self.numbers.setdefault(name, len(self.numbers))


def _read_tokenizer(name: str) -> tuple[Callable[[str], list[str]], list[str]]:
    """How it splits a line, and all of its pieces."""
    try:
        if name.endswith(".nemo"):
            with tarfile.open(Path(name).expanduser()) as archive:
                (member,) = (each for each in archive if each.name.endswith("tokenizer.model"))
                file = archive.extractfile(member)
                model = SentencePieceProcessor(model_proto=file.read() if file else None)
            marks = [chr(index + _NEMO_OFFSET) for index in range(len(model))]
            return lambda text: [marks[index] for index in model.encode(text)], marks
        own = import_transformers().AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # Each library has errors of its own.
        raise InputError(
            f"Cannot read the tokenizer {name!r}: give the recogniser's Hub id, its folder or its "
            f".nemo file. The cause: {str(error).partition(chr(10))[0]}"
        ) from None
    # Whisper opens a line with a space, as it does every word.
    space = " " * (len(own.tokenize(" a")) == len(own.tokenize("a")))
    pieces = own.get_vocab().keys() - own.added_tokens_encoder.keys()
    encode = partial(own.encode, add_special_tokens=False, split_special_tokens=True)
    return lambda text: own.convert_ids_to_tokens(encode(space + text)), sorted(pieces)


def sampled_lines(loaded: Loaded, train: Tokens, segments: Iterable[Segment]) -> Iterator[str]:
    """The network's own writing, with the case and spacing of the training text's `segments`.

    There is none if the text is longer than what can be sampled, which would then add little.
    """
    model, lengths, drawn = loaded.model.without_blend(), np.diff(train.marks), count()
    tokens = min(_SAMPLED_TIMES * len(train), int(_WORK / (parameter_count(model) + _OVERHEAD)))
    if tokens < len(train):
        return
    logging.getLogger("cas").info("Sampling %s tokens from the model, to count.", f"{tokens:,}")
    set_up_for_scoring()
    set_precision(model, "int8")
    longest = int(min(lengths.max(initial=0) or len(train), _LONGEST_TOKENS))
    rows = min(_BATCH, 1 + int(len(lengths) * tokens / len(train)))
    restored = _restorer(segments, loaded.lexicon.losses)
    while (seed := next(drawn)) < tokens:
        texts = sample_texts(replace(loaded, model=model), rows, longest, seed, drawn.__next__)
        yield from (restored(text) for text, _ in texts)


def _restorer(segments: Iterable[Segment], losses: tuple[Loss, ...]) -> Callable[[str], str]:
    """What turns `don ' t` into `Don't`: each word's commonest form, first in a line or later."""
    if not losses:
        return str
    counts = Counter((not n, w) for text, _ in segments for n, w in enumerate(text.split()))
    forms = {(without(w, losses), first): w for (first, w), _ in counts.most_common()[::-1]}
    is_upper = 2 * sum(n for (_, word), n in counts.items() if word.isupper()) > counts.total()

    def restored(text: str) -> str:
        parts, words = without(text, losses).split(), list[str]()
        while parts:
            for length in range(_WORD_PARTS, 0, -1):
                key = " ".join(parts[:length])
                if word := forms.get((key, not words)) or forms.get((key, bool(words))):
                    break
            words.append(word or (key.upper() if is_upper else key))
            del parts[:length]
        return " ".join(words)

    return restored
