"""Lines of text, which may have Kaldi ids or start and end tokens, and CoNLL-U sentences."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any

from cas.data.reading.decoding import TextFile
from cas.data.reading.rows import Row, choose_field
from cas.data.reading.source import RowOptions, library
from cas.errors import InputError

LineParser = Callable[[str], tuple[str | None, str]]
"""From a line to its id, if it has one, and its text."""

AS_TEXT = "To keep them as text, give --read-as text."
_SAMPLE_LINES, _LEAST_LINES = 200, 3
_ID = re.compile(r"(?=.*\d)(?=.*[A-Za-z_-])\w[\w.-]{2,}\w", re.ASCII)
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d?-\d\d?-\d{4}|\d{4}-\d{4}|\d+(st|nd|rd|th)")
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d")
_GPT_TOKENS = ("<|startoftext|>", "<|endoftext|>", "<|begin_of_text|>", "<|end_of_text|>")
_START_TOKENS = ("<s>", "<bos>", "<sos>", "<BOS>", "<SOS>", "[BOS]", "[CLS]", *_GPT_TOKENS)
_END_TOKENS = ("</s>", "<eos>", "<EOS>", "[EOS]", "[SEP]", *_GPT_TOKENS)
_EDITION_1_WRAPPED = re.compile(r"\s*<s>\s*(.*?)\s*</s>\s*", re.DOTALL)


def split_id(line: str) -> tuple[str | None, str]:
    parts = line.split(None, 1)
    return parts[0] if parts else None, "".join(parts[1:])


def starts_with_ids(lines: Sequence[str], file_name: str, edition: int = 2) -> bool:
    """Whether each line opens with a different utterance id, and not a date or a list number."""
    ids = [split_id(line)[0] or "" for line in lines]
    if not len(set(ids)) == len(ids) >= _LEAST_LINES:
        return False
    if all(_ID.fullmatch(each) and not _DATE.fullmatch(each) for each in ids):
        return True
    if edition == 1:
        return False
    if file_name.partition(".gz")[0] == "text":  # Kaldi's own name for the file.
        return all(re.search(r"\d", each) for each in ids)
    if not all(map(str.isdigit, ids)) or all(map(_COMPACT_DATE.fullmatch, ids)):
        return False
    # Years, postcodes and list numbers are shorter than six digits, and are seldom zero-padded.
    widths = set(map(len, ids))
    return min(widths) >= 6 or (widths in ({3}, {4}, {5}) and min(ids).startswith("00"))


def are_wrapped(texts: Sequence[str]) -> bool:
    """Whether every text has a start and an end token, or each of several has one of them."""
    tokens = [
        text.lstrip().startswith(_START_TOKENS) + text.rstrip().endswith(_END_TOKENS)
        for text in texts
    ]
    return min(tokens, default=0) >= (1 if len(texts) >= _LEAST_LINES else 2)


def unwrap(text: str) -> str:
    """Without a start token before it or an end token after it."""
    if start := next(filter(text.lstrip().startswith, _START_TOKENS), None):
        text = text.lstrip().removeprefix(start).removeprefix(" ")
    text = text.rstrip()
    return text.removesuffix(next(filter(text.endswith, _END_TOKENS), "")).rstrip()


def _unwrap_edition_1(text: str) -> str:
    return found[1] if (found := _EDITION_1_WRAPPED.fullmatch(text)) else text


def line_parser(file: TextFile, options: RowOptions) -> LineParser | None:
    """A function that strips this file's ids and start and end tokens. None if it has none."""
    if options.read_as == "text":
        return None
    sample = [each.text for each in islice(file.segments(), _SAMPLE_LINES) if each.text.strip()]
    name = file.source.name
    has_ids = options.read_as == "kaldi" or starts_with_ids(sample, name, options.edition)
    if has_ids and not options.read_as:
        example = split_id(sample[0])[0]
        options.note(f"{name} was read as Kaldi text, without ids such as {example!r}. {AS_TEXT}")
    texts = [split_id(line)[1] for line in sample] if has_ids else sample
    # GPT's tokens also go around or between documents of several lines.
    borders = sum(t.startswith(_GPT_TOKENS) or t.rstrip().endswith(_GPT_TOKENS) for t in texts)
    is_wrapped, strip = are_wrapped(texts) or borders >= _LEAST_LINES, unwrap
    if options.edition == 1:
        is_wrapped = bool(texts) and all(map(_EDITION_1_WRAPPED.fullmatch, texts))
        strip = _unwrap_edition_1
    if is_wrapped:
        options.note(f"{name} was read without its start and end tokens. {AS_TEXT}")

    def parse(line: str) -> tuple[str | None, str]:
        key, text = split_id(line) if has_ids else (None, line)
        return key, strip(text) if is_wrapped else text

    return parse if has_ids or is_wrapped else None


def id_fields(options: RowOptions, label: str, has_id: bool) -> int:
    """How many extra fields were asked of a format whose only one is `id`. Refuses any other."""
    for name in options.others:
        choose_field({"id": ()} if has_id else {}, name, label)
    return len(options.others)


def line_rows(file: TextFile, options: RowOptions) -> Iterator[Row]:
    parse = line_parser(file, options)
    wanted = id_fields(options, file.source.label, has_id=parse is not None)
    for number, line in file.lines():
        key, text = parse(line) if parse else (None, line)
        yield Row(text, number, line, (key,) * wanted, joint="\t")


def conllu_rows(file: TextFile, options: RowOptions) -> Iterator[Row]:
    """A sentence's `# text`, or else its tokens as they were written."""
    conllu, label = library("conllu", file.source), file.source.label
    wanted, lines = id_fields(options, label, has_id=True), file.lines()
    options.note(f"{file.source.name} was read as CoNLL-U, without its annotations. {AS_TEXT}")
    for is_blank, run in groupby(lines, lambda line: not line[1].strip()):
        if is_blank:
            continue
        numbers, block = zip(*run, strict=True)
        raw = "".join(block).rstrip("\r\n") + 2 * ("\r\n" if block[0].endswith("\r\n") else "\n")
        try:
            (sentence,) = conllu.parse(re.sub(r"\r\n?", "\n", raw))
        except (conllu.exceptions.ParseException, ValueError) as error:
            if not options.skip_bad:
                raise InputError(
                    f"{label}, line {numbers[0]}: this is not CoNLL-U ({error!s:.100}). {AS_TEXT}"
                ) from None
            yield Row("", numbers[0], raw, (None,) * wanted, is_bad=True)
            continue
        text = sentence.metadata.get("text") or _joined_tokens(sentence)
        ids = (sentence.metadata.get("sent_id"),) * wanted
        yield Row(text if sentence else None, numbers[0], raw, ids)


def _joined_tokens(sentence: Any) -> str:
    """A multiword token (`1-2`) replaces its words. An empty node (`3.1`) has no text."""
    parts, covered = [], 0
    for token in sentence:
        place = token["id"]
        if isinstance(place, tuple) and place[1] == "-":
            covered = place[2]
        elif not isinstance(place, int) or place <= covered:
            continue
        is_spaced = (token.get("misc") or {}).get("SpaceAfter") != "No"
        parts.append(token.get("form", "") + " " * is_spaced)
    return "".join(parts)
