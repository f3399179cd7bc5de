"""N-best lists: `{"id": ..., "ref": ..., "hyps": [{"text": ..., "score": ...}]}`."""

import json
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import jiwer
from pydantic import AfterValidator, BaseModel, Field, ValidationError

from cas.data.reading.decoding import as_text
from cas.data.reading.json_rows import line_values
from cas.data.reading.source import RowOptions
from cas.data.reading.transcripts import split_id, starts_with_ids
from cas.data.records import one_source, rereadable
from cas.data.text import UNSPACED, clean_line, unescape
from cas.errors import InputError
from cas.inference.rescore.recognisers import Located, Options, Position, located_lists
from cas.schemas.requests import RescoreOptions

Lists = str | os.PathLike[str] | Iterable[dict[str, Any]]

_log = logging.getLogger("cas")
_FORM = 'Each list is {"id": ..., "ref": "...", "hyps": [{"text": "...", "score": -1.5}]}.'
_MAX_SCORE = 1e30
_OWN_UNIT = re.compile(rf"{UNSPACED.pattern}|[\u3001-\u303f\uff01-\uff65]")  # CJK punctuation too.


def _writable(value: Any) -> Any:
    json.dumps(value, allow_nan=False, default=str)
    return value


class Hypothesis(BaseModel, frozen=True, extra="allow"):
    text: str
    score: Annotated[float, Field(allow_inf_nan=False, ge=-_MAX_SCORE, le=_MAX_SCORE)]
    """The recogniser's own. Higher is better."""


class NBest(BaseModel, frozen=True, extra="allow"):
    """Other keys are the user's, and are written out again."""

    id: Annotated[Any, AfterValidator(_writable)] = None
    ref: str | None = None
    hyps: Annotated[list[Hypothesis], Field(min_length=1)]

    def word_errors(self) -> list[int]:
        """Each hypothesis's edit distance from the reference. Case and punctuation count."""
        if self.ref is None:
            return [0] * len(self.hyps)
        texts = (self.ref, *(each.text for each in self.hyps))
        reference, *others = (" ".join(units(text)) for text in texts)
        alignments = (jiwer.process_words(reference, each) for each in others)
        return [each.substitutions + each.deletions + each.insertions for each in alignments]


def units(text: str) -> list[str]:
    """What errors are counted in: words, and the characters of scripts written without spaces.

    Escapes are undone, since Moses's references have them as its hypotheses do.
    """
    return _OWN_UNIT.sub(r" \g<0> ", clean_line(unescape(text))).split()


def read_lists(
    source: Lists,
    asked: RescoreOptions | None = None,
    refs: Path | None = None,
    for_tuning: bool = False,
) -> list[NBest]:
    """From a recogniser's file or folder, or from dicts."""
    asked = asked or RescoreOptions()
    reading = RowOptions(encoding=asked.encoding, note=cache(_log.warning))
    references = refs and _References(refs, reading)
    lines = len(references.lines) if references else 0
    options = Options(reading, asked.beam_size, asked.acoustic_scale, lines)
    lists: list[NBest] = []
    for place, value in _located(source, options):
        nbest = _parse(value, place)
        if references:
            nbest = nbest.model_copy(update={"ref": references.of(nbest, len(lists))})
        if for_tuning and nbest.ref is None:
            raise InputError(
                f'{place} has no "ref". Tuning needs the true text of every list: see --tune-refs.'
            )
        lists.append(nbest)
    if not lists:
        label = source if isinstance(source, str | os.PathLike) else "The input"
        raise InputError(f"{label} holds no n-best lists. {_FORM}")
    if references:
        references.check(len(lists))
    return lists


def _located(source: Lists, options: Options) -> Located:
    if isinstance(source, str | os.PathLike):
        with rereadable(Path(source), has_fields=False) as path:
            yield from located_lists(path, options)
    else:
        yield from ((f"List {number}", value) for number, value in enumerate(source, 1))


class _References:
    """A Kaldi `text`, matched by id. For lists without ids, plain lines or NeMo's manifest."""

    def __init__(self, path: Path, reading: RowOptions) -> None:
        self._path, self._reading, self._missing, self._is_in_order = path, reading, 0, False
        with rereadable(path, has_fields=False) as file:
            numbered = list(as_text(one_source(file), reading).lines())
        while numbered and not numbered[-1][1].strip():
            numbered.pop()
        self.lines = [line.strip() for _, line in numbered]
        if self.lines and self.lines[0].startswith('{"'):
            rows = (value for _, value, _ in line_values(iter(numbered), str(path)))
            texts = [row.get("text") if isinstance(row, dict) else None for row in rows]
            if not all(isinstance(text, str) for text in texts):
                raise InputError(f'{path} is read as a manifest, but not every line has a "text".')
            self.lines = list(map(str, texts))
        self._by_id = dict(map(split_id, filter(None, self.lines)))

    def of(self, nbest: NBest, index: int) -> str | None:
        if not index:
            self._is_in_order = not self._is_keyed_by(nbest.id)
            self._check_ids()
        found = self._by_id.get(str(nbest.id))
        if self._is_in_order:
            found = self.lines[index] if index < len(self.lines) else None
        self._missing += found is None
        return nbest.ref if found is None else found

    def _is_keyed_by(self, key: object) -> bool:
        """Whether the lines open with ids like `key`. A reference may itself open with a number."""
        if key is None or isinstance(key, str):
            return key is not None
        keys = list(self._by_id)
        if isinstance(key, Position):
            return len(keys) > 2 and keys == [str(n) for n in range(len(self.lines))]
        return str(key) in keys and all(str(each).isdigit() for each in keys)

    def _check_ids(self) -> None:
        lines = list(filter(None, self.lines))
        if self._is_in_order and starts_with_ids(lines, ""):
            raise InputError(
                f"The lines of {self._path} start with ids that the lists do not have. Remove "
                "them, and give the references in the order of the lists."
            )
        if not self._is_in_order:
            for key, count in Counter(split_id(line)[0] for line in lines).most_common(1):
                if count > 1:
                    raise InputError(
                        f"{count:,} lines of {self._path} start with {key!r:.60}. Give a Kaldi "
                        "text file, in which each line starts with a list's id."
                    )

    def check(self, lists: int) -> None:
        if self._is_in_order and lists != len(self.lines):
            raise InputError(
                f"{self._path} has {len(self.lines):,} references for {lists:,} lists that have "
                "no ids. Give one for each."
            )
        if self._missing == lists:
            raise InputError(
                f"No line of {self._path} starts with a list's id. Give a Kaldi text file."
            )
        if self._missing:
            self._reading.note(
                f"{self._path.name} has no reference for {self._missing:,} of the lists."
            )


def _parse(value: object, place: str) -> NBest:
    try:
        return NBest.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        cause = "expected an object" if first["type"] == "model_type" else first["msg"]
        raise InputError(f"{': '.join(filter(None, [place, key, cause]))}. {_FORM}") from None
