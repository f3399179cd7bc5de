"""N-best lists: `{"id": ..., "ref": ..., "hyps": [{"text": ..., "score": ...}]}`."""

import json
import logging
import os
from collections import Counter
from collections.abc import Iterable, Sequence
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
from cas.data.text import clean_line, split_units, unescape
from cas.errors import InputError
from cas.inference.rescore.recognisers import Located, Options, Position, located_lists
from cas.schemas.requests import RescoreOptions

Lists = str | os.PathLike[str] | Iterable[dict[str, Any]]

_log = logging.getLogger("cas")
_FORM = 'Each list is {"id": ..., "ref": "...", "hyps": [{"text": "...", "score": -1.5}]}.'
_MAX_SCORE = 1e30


def _writable(value: Any) -> Any:
    json.dumps(value, allow_nan=False, default=str)
    return value


class Hypothesis(BaseModel, frozen=True, extra="allow"):
    text: str
    score: Annotated[float, Field(allow_inf_nan=False, ge=-_MAX_SCORE, le=_MAX_SCORE)]
    """The recogniser's own. Higher is better."""


class NBest(BaseModel, extra="allow"):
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
    return split_units(clean_line(unescape(text)))


def read_lists(
    source: Lists,
    asked: RescoreOptions | None = None,
    refs: Path | None = None,
    for_tuning: bool = False,
) -> list[NBest]:
    """From a recogniser's file or folder, or from dicts."""
    asked = asked or RescoreOptions()
    reading = RowOptions(encoding=asked.encoding, note=cache(_log.warning))
    lines = _reference_lines(refs, reading) if refs else []
    options = Options(reading, asked.beam_size, asked.acoustic_scale, len(lines))
    located = [(place, _parse(value, place)) for place, value in _located(source, options)]
    if not (lists := [nbest for _, nbest in located]):
        label = source if isinstance(source, str | os.PathLike) else "The input"
        raise InputError(f"{label} holds no n-best lists. {_FORM}")
    if refs:
        for nbest, ref in zip(lists, _references(lists, lines, refs), strict=True):
            nbest.ref = nbest.ref if ref is None else ref
    for place, nbest in located:
        if for_tuning and nbest.ref is None:
            raise InputError(
                f'{place} has no "ref". Tuning needs the true text of every list: see --tune-refs.'
            )
    return lists


def _located(source: Lists, options: Options) -> Located:
    if isinstance(source, str | os.PathLike):
        with rereadable(Path(source), has_fields=False) as path:
            yield from located_lists(path, options)
    else:
        yield from ((f"List {number}", value) for number, value in enumerate(source, 1))


def _reference_lines(path: Path, reading: RowOptions) -> list[str]:
    """The lines of a text file, or the texts of NeMo's manifest."""
    with rereadable(path, has_fields=False) as file:
        lines = [line.strip() for _, line in as_text(one_source(file), reading).lines()]
    while lines and not lines[-1]:
        lines.pop()
    if not (lines and lines[0].startswith('{"')):
        return lines
    rows = (value for _, value, _ in line_values(enumerate(lines, 1), str(path)))
    texts = [row.get("text") if isinstance(row, dict) else None for row in rows]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f'{path} is read as a manifest, but not every line has a "text".')
    return list(map(str, texts))


def _references(lists: list[NBest], lines: list[str], path: Path) -> Sequence[str | None]:
    """Each list's own: by its id, as in a Kaldi `text`, or else by its position."""
    written = list(filter(None, lines))
    by_id = dict(map(split_id, written))
    if not _are_ids(list(by_id), lists[0].id, len(lines)):
        if starts_with_ids(written, ""):
            raise InputError(
                f"The lines of {path} start with ids that the lists do not have. Remove "
                "them, and give the references in the order of the lists."
            )
        if len(lists) != len(lines):
            raise InputError(
                f"{path} has {len(lines):,} references for {len(lists):,} lists that have "
                "no ids. Give one for each."
            )
        return lines
    if len(by_id) < len(written):
        ((key, count),) = Counter(split_id(line)[0] for line in written).most_common(1)
        raise InputError(
            f"{count:,} lines of {path} start with {key!r:.60}. Give a Kaldi text file, in "
            "which each line starts with a list's id."
        )
    found = [by_id.get(str(nbest.id)) for nbest in lists]
    if (missing := found.count(None)) == len(lists):
        raise InputError(f"No line of {path} starts with a list's id. Give a Kaldi text file.")
    if missing:
        _log.warning("%s has no reference for %d of the lists.", path.name, missing)
    return found


def _are_ids(first_words: list[str | None], key: object, lines: int) -> bool:
    """Whether the lines open with ids like `key`. A reference may itself open with a number."""
    if key is None or isinstance(key, str):
        return key is not None
    if isinstance(key, Position):
        return lines > 2 and first_words == [str(n) for n in range(lines)]
    return str(key) in first_words and all(str(each).isdigit() for each in first_words)


def _parse(value: object, place: str) -> NBest:
    try:
        return NBest.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        cause = "expected an object" if first["type"] == "model_type" else first["msg"]
        raise InputError(f"{': '.join(filter(None, [place, key, cause]))}. {_FORM}") from None
