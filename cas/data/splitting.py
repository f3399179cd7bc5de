"""Splitting a user's text into train, valid and test, so that no held-out text is trained on."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from cas.data.first_edition import split_exactly
from cas.data.holding_out import hold_out, lowest_keys, trained_on, usable_rules
from cas.data.overlap import Matcher, Rule
from cas.data.prepared import Draft, SplitLines
from cas.data.seen import SeenText
from cas.data.shingles import Rows
from cas.data.spool import BLANK, DROPPED, MIN_ROWS, TEST, TRAIN, VALID, Places, Spool
from cas.data.text import SPLITS, Segment, Split, take
from cas.errors import InputError

_INDEXED_WORDS = 2_000_000
"""How much of a user's held-out split is indexed at once. More takes further passes over train."""


def split_up(
    draft: Draft,
    texts: Mapping[Split, Iterable[Segment]],
    folder: Path,
    seen: SeenText,
    edition: int,
) -> SplitLines:
    """Every line with its split. A held-out split that is not given comes out of train."""
    with TemporaryDirectory(dir=folder) as scratch:
        given = {split: Spool(text, Path(scratch, split)) for split, text in texts.items()}
        if draft.layout == "stream" and len(given) < len(SPLITS):
            given["train"] = given["train"].in_short_lines()
        # Only the first notes are shown, and those on the splits matter more than those on files.
        on_files, draft.notes = draft.notes, []
        yield from split_exactly(draft, given) if edition == 1 else _split(draft, given, seen)
        draft.notes += on_files


def _split(draft: Draft, given: Mapping[Split, Spool], seen: SeenText) -> SplitLines:
    train, missing = given["train"], []
    rules = usable_rules(train, draft.layout == "stream")
    if len(given) > 1 and rules[0].value:
        draft.notes.append(rules[0].value)
    for split in (VALID, TEST):
        name = SPLITS[split]
        if name in given and (places := _without_overlap(draft, given, split, rules[0], seen)):
            yield from given[name].placed(places, split, draft)
            continue
        missing.append(split)
        if len(given) > 1:
            draft.notes.append(f"The {name} split was taken from the training text.")
    if missing:
        yield from train.placed(_held_out(draft, train, missing, rules, seen), TRAIN, draft)
    else:
        yield from (("train", line) for line in train.lines())


def _without_overlap(
    draft: Draft, given: Mapping[Split, Spool], split: int, rule: Rule, seen: SeenText
) -> list[Places] | None:
    """The places of a user's own held-out rows. None if the test rows are all in valid."""
    name, is_stream = SPLITS[split], draft.layout == "stream"
    places, words, trained_words, trained_rows = [], 0, 0, 0
    batches = given[name].batches()
    while part := take(batches, lambda rows: len(rows.words), _INDEXED_WORDS):
        rows = Rows.joined(part)
        matcher, is_written = Matcher(rows, rule, is_stream), rows.keys > 0
        is_trained = matcher.repeated_in(given["train"].batches)
        is_trained = is_written & (is_trained | trained_on(rows, rule, seen, is_stream))
        is_dropped = is_trained
        if split == TEST and "valid" in given:
            is_dropped = is_trained | matcher.repeated_in(given["valid"].batches)
        places.append(np.select([~is_written, is_dropped], [BLANK, DROPPED], split).astype(np.int8))
        words += (rows.lengths + 1)[is_written].sum()
        trained_words += (rows.lengths + 1)[is_trained].sum()
        trained_rows += is_trained.sum()
    trained_text = "text that is trained on" + (" now or was before" if seen.generations else "")
    if 2 * trained_words > words:
        raise InputError(
            f"{trained_words / words:.0%} of the {name} split of {draft.name} repeats "
            f"{trained_text}, exactly or nearly, so its perplexity would be far too good. Give "
            f"other {name} text, or leave its files out to have some held out of train."
        )
    if not any(split in each for each in places):
        draft.overlap_removed += sum(int(np.sum(each == DROPPED)) for each in places)
        draft.notes.append(f"The {name} files hold no text that is not in another split.")
        return None
    if trained_rows:
        draft.notes.append(
            f"Lines or rows of {name} that repeat {trained_text} were dropped "
            f"({trained_rows:,}, or {trained_words / words:.1%} of its words)."
        )
    return places


def _held_out(
    draft: Draft, text: Spool, wanted: Sequence[int], rules: Sequence[Rule], seen: SeenText
) -> Iterator[Places]:
    count = len(lowest_keys((rows.keys[rows.keys > 0] for rows in text.batches()), MIN_ROWS))
    if count == MIN_ROWS and (found := hold_out(text, wanted, rules, seen, draft.layout)):
        rule, places = found
        draft.notes += [rule.value] if rule.value else []
        return places
    if count == MIN_ROWS and seen.generations:
        raise InputError(
            f"The base was trained on nearly all of {draft.name}, or on text that differs "
            f"only in its numbers, so none can be held out. Add {MIN_ROWS} or more new "
            "lines or rows, or the base's own valid and test files."
        )
    raise InputError(
        f"{draft.name} has too little text to set some aside for validation and test: "
        f"{MIN_ROWS} different lines or rows are needed, and it has {count}. "
        "Give more text, or a folder with train, valid and test files."
    )
