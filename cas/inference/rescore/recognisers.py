"""N-best lists as recognisers and decoders write them, each turned into CAS's own form."""

import math
import re
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import jiwer

from cas.data.reading.decoding import TextFile, as_text
from cas.data.reading.json_rows import is_json_lines, line_values, streamed
from cas.data.reading.source import RowOptions, Source
from cas.data.reading.transcripts import split_id
from cas.data.records import one_source
from cas.data.text import unescape
from cas.errors import InputError

Located = Iterator[tuple[str, object]]
"""Each list, after its location for error messages."""

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_TENSOR = re.compile(rf"(?:tensor\(\[?)?({_NUMBER})(?:\]?(?:,.*)?\))?")
_BEAM = re.compile(rf"([^\t]*)\t({_NUMBER})\s*")
_RANKED_ID = re.compile(r"(.+)-(\d{1,9})")
_KALDI_FILES = (("words_text", "acwt", "lmwt.withlm"), ("text", "ac_cost", "lm_cost"))
_BY_RANK = "has no scores, so each hypothesis was given minus its rank."


class Position(int):
    """The id of a list that has only a place in its file, counted from 0."""


class Options(NamedTuple):
    reading: RowOptions
    beam_size: int | None = None
    """Of NeMo's lists."""
    acoustic_scale: float | None = None
    """Of Kaldi's costs."""
    references: int = 0
    """How many lines the file of references has."""


def located_lists(path: Path, options: Options) -> Located:
    """The lists in a file or a folder, whose content shows which tool wrote them."""
    if path.is_dir():
        below = (path, *path.rglob("*best_recog"))
        if ranks := [each for each in below if re.fullmatch(r"\d+best_recog", each.name)]:
            return _espnet(ranks, options)
        for names in _KALDI_FILES:
            if folders := sorted(each.parent for each in path.rglob(names[1])):
                return _kaldi(folders, names, options)
    file = as_text(one_source(path), options.reading)
    first = next((line for _, line in file.lines() if line.strip()), "{")
    if _BEAM.fullmatch(first):
        return _nemo(file, options)
    if first.lstrip()[0] in "{[":
        return _json(file, options)
    if "|||" in first:
        return _moses(file)
    if _RANKED_ID.fullmatch(split_id(first)[0] or ""):
        return _ranked_text(file.source, options)
    raise InputError(
        f"{path} holds no n-best lists that CAS knows. Give JSON, a folder of ESPnet's or Kaldi's, "
        "NeMo's beams or a list of Moses's."
    )


def _table(source: Source, options: Options) -> dict[str, str]:
    """A Kaldi table: a key and its value on each line."""
    found: dict[str, str] = {}
    for number, line in as_text(source, options.reading).lines():
        key, value = split_id(line)
        if key in found:
            raise InputError(f"{source.label}, line {number}: {key!r:.60} is repeated. Remove one.")
        if key is not None:
            found[key] = value.strip()
    return found


def _numbers(path: Path, keys: dict[str, str], options: Options) -> dict[str, float]:
    table, found = _table(Source(path), options), {}
    for key in keys:
        if not (match := _TENSOR.fullmatch(table.get(key, ""))):
            raise InputError(
                f"{path} has no finite number for {key!r:.60}. Decode that again, or remove it."
            )
        found[key] = float(match[1])
    return found


def _espnet(folders: list[Path], options: Options) -> Located:
    """Each job has a folder for each rank. A short list is missing from the later ranks."""
    lists: dict[str, dict[int, object]] = {}
    ranked = sorted((int(each.name.removesuffix("best_recog")), each) for each in folders)
    for rank, folder in ranked:
        texts = _table(Source(folder / "text"), options)
        for key, score in _numbers(folder / "score", texts, options).items():
            if rank in lists.setdefault(key, {}):
                raise InputError(
                    f"{folder} has {key!r:.60} again. Give the folder of one decoding."
                )
            lists[key][rank] = {"text": texts[key], "score": score}
    for key in sorted(lists):
        yield f"The list {key!r:.60}", {"id": key, "hyps": list(lists[key].values())}


def _kaldi(folders: list[Path], names: tuple[str, str, str], options: Options) -> Located:
    """What `nbest-to-linear` writes, with the words spelled out. Lower costs are better."""
    if (scale := options.acoustic_scale) is None:
        scale = 0.1
        options.reading.note(
            "Kaldi's acoustic costs were scaled by 0.1. --acoustic-scale sets that."
        )
    for folder in folders:
        texts = _table(Source(folder / names[0]), options)
        acoustic, graph = (_numbers(folder / name, texts, options) for name in names[1:])
        for key, ranked in _by_utterance(str(folder), texts).items():
            hyps = [{"text": texts[k], "score": -scale * acoustic[k] - graph[k]} for k in ranked]
            yield f"{folder}, the list {key!r:.60}", {"id": key, "hyps": hyps}


def _ranked_text(source: Source, options: Options) -> Located:
    """Kaldi's hypotheses without their costs. A 1-best file's ids can also end in a number."""
    texts = _table(source, options)
    lists = _by_utterance(source.label, texts)
    pairs = [(texts[keys[0]], texts[keys[1]]) for keys in lists.values() if len(keys) > 1]
    is_padded = any(re.search(r"-0\d+$", key) for key in texts)  # Kaldi never pads a rank.
    if is_padded or not pairs or _are_unrelated(pairs):
        raise InputError(
            f"{source.label} seems to have one transcript for each utterance, so there is nothing "
            "to choose from. Give n-best lists, with ids such as utterance-1 and utterance-2."
        )
    options.reading.note(f"{source.name} {_BY_RANK} For Kaldi's costs, give the folder.")
    for key, ranked in lists.items():
        hyps = [{"text": texts[each], "score": -_rank(each)} for each in ranked]
        yield f"{source.label}, the list {key!r:.60}", {"id": key, "hyps": hyps}


def _are_unrelated(pairs: list[tuple[str, str]]) -> bool:
    """Whether the two sentences of each pair differ in most of their words.

    On LibriSpeech, the match error rate is 0.07 between a list's best two hypotheses, and 0.94
    between one utterance and the next.
    """
    sentences = [pair for pair in pairs[:200] if min(len(text.split()) for text in pair) >= 4]
    firsts, seconds = [pair[0] for pair in sentences], [pair[1] for pair in sentences]
    return bool(sentences) and jiwer.mer(firsts, seconds) > 0.75


def _by_utterance(label: str, keys: Iterable[str]) -> dict[str, list[str]]:
    """Each utterance's keys, such as `utterance-1`, in order of rank."""
    lists: dict[str, list[str]] = {}
    for key in keys:
        if not (match := _RANKED_ID.fullmatch(key)):
            raise InputError(f"{label}: {key!r:.60} does not end in a rank, as utterance-1 does.")
        lists.setdefault(match[1], []).append(key)
    return {utterance: sorted(own, key=_rank) for utterance, own in lists.items()}


def _rank(key: str) -> int:
    return int(key.rpartition("-")[2])


def _moses(file: TextFile) -> Located:
    """`number ||| text ||| features ||| total`, and perhaps alignments."""
    rows = ((n, [*map(str.strip, line.split("|||"))]) for n, line in file.lines() if line.strip())
    for key, run in groupby(rows, lambda row: row[1][0]):
        hyps, place = [], ""
        for number, parts in run:
            place = f"{file.source.label}, line {number}"
            if len(parts) < 4:
                raise InputError(f"{place}: expected number ||| text ||| features ||| score.")
            hyps.append({"text": unescape(parts[1]), "score": parts[3], "features": parts[2]})
        is_number = re.fullmatch(r"[0-9]{1,18}", key)
        yield place, {"id": Position(key) if is_number else key, "hyps": hyps}


def _nemo(file: TextFile, options: Options) -> Located:
    """`text<tab>score`, with lists of equal length, and nothing between one and the next."""
    label, beams = file.source.label, list[tuple[str, float]]()
    for number, line in file.lines():
        if match := _BEAM.fullmatch(line):
            beams.append((match[1], float(match[2])))
        elif line.strip():
            raise InputError(f"{label}, line {number}: expected a text, a tab and a score.")
    size = options.beam_size or (options.references and len(beams) // options.references)
    if not size:
        rises = (at for at, (one, other) in enumerate(pairwise(beams), 1) if other[1] > one[1])
        if (size := math.gcd(len(beams), *rises)) == 1:
            raise InputError(f"{label} does not show where its lists end. Give --beam-size.")
        options.reading.note(
            f"{file.source.name}: by its scores, each list has {size} beams. If not, give "
            "--beam-size."
        )
    if size < 1 or len(beams) % size:
        raise InputError(
            f"{label} has {len(beams):,} beams, which are not lists of {size}. Check --beam-size."
        )
    for index, start in enumerate(range(0, len(beams), size)):
        hyps = [{"text": text, "score": score} for text, score in beams[start : start + size]]
        yield f"{label}, list {index + 1}", {"id": Position(index), "hyps": hyps}


def _json(file: TextFile, options: Options) -> Located:
    label = file.source.label
    values = line_values(file.lines(), label) if is_json_lines(file) else streamed(file)
    for number, value, _ in values:
        place, fields = f"{label}, line {number}", value if isinstance(value, dict) else {}
        if fields and all(isinstance(each, dict) and "hyp_1" in each for each in fields.values()):
            for key, each in fields.items():
                yield f"{label}, the list {key!r:.60}", _mlm_scoring(key, each)
        elif "hyps" not in fields and isinstance(fields.get("input"), list):
            yield place, _hyporadise(fields, place, file.source.name, options)
        else:
            yield place, value


def _mlm_scoring(key: str, value: dict[str, Any]) -> object:
    """`{"hyp_1": {"text", "score"}, ..., "ref"}`, where `hyp_10` may come before `hyp_2`."""
    ranked = [name for name in value if re.fullmatch(r"hyp_[0-9]{1,9}", name)]
    ranked.sort(key=lambda name: int(name.removeprefix("hyp_")))
    rest = {name: each for name, each in value.items() if name not in ranked}
    return rest | {"id": key, "hyps": [value[name] for name in ranked]}


def _hyporadise(value: dict[str, Any], place: str, name: str, options: Options) -> object:
    """`{"input": [...], "output"}`. Only some of its sets have a `score`."""
    rest = dict(value)
    texts, scores = rest.pop("input"), rest.pop("score", None)
    if scores is None:
        options.reading.note(f"{name} {_BY_RANK}")
        scores = [-rank for rank in range(len(texts))]
    if not isinstance(scores, list) or len(scores) != len(texts):
        raise InputError(f'{place}: "score" must have one number for each text of "input".')
    hyps = [{"text": text, "score": score} for text, score in zip(texts, scores, strict=True)]
    return {"ref": rest.pop("output", None)} | rest | {"hyps": hyps}
