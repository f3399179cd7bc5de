"""Dealing a user's text into train, valid and test, so that no held-out text is trained on."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args

import numpy as np

from cas.data.holding_out import (
    BLANK,
    DROPPED,
    FEWEST_ROWS,
    Places,
    different_rows,
    hold_out,
    trained_on,
    usable_rules,
)
from cas.data.overlap import Matcher, Rule
from cas.data.prepared import Dealt, Draft
from cas.data.seen import SeenText
from cas.data.shingles import Mask, Rows
from cas.data.spool import Spool
from cas.data.text import Segment, Split
from cas.errors import InputError

_SPLITS: tuple[Split, ...] = get_args(Split)
_INDEXED_WORDS = 2_000_000
"""Of a user's held-out split at a time. A larger one takes further passes over train."""


def split_up(
    draft: Draft, given: Mapping[Split, Iterable[Segment]], folder: Path, seen: SeenText
) -> Dealt:
    """Every line with its split. A held-out split that is not given comes out of train."""
    with TemporaryDirectory(dir=folder) as scratch:
        spools = {split: Spool(text, Path(scratch, split)) for split, text in given.items()}
        # Only the first notes are shown, and those on the splits matter more than those on files.
        on_files, draft.notes = draft.notes, []
        yield from _Dealer(draft, spools, seen, draft.layout == "stream").deal()
        draft.notes += on_files


@dataclass(frozen=True, slots=True)
class _Dealer:
    draft: Draft
    given: Mapping[Split, Spool]
    seen: SeenText
    is_stream: bool

    def deal(self) -> Dealt:
        train, missing = self.given["train"], list[Split]()
        if self.is_stream and len(self.given) < len(_SPLITS):
            train = train.in_short_lines()
        rules = usable_rules(train, self.is_stream)
        self.draft.notes += filter(None, [rules[0].value] * (len(self.given) > 1))
        for split in _SPLITS[1:]:
            if split in self.given and (places := self._checked(split, rules[0])):
                yield from self._placed(self.given[split], places, split)
                continue
            missing.append(split)
            if len(self.given) > 1:
                self.draft.notes.append(f"The {split} split was taken from the training text.")
        if missing:
            yield from self._placed(train, self._carved(train, missing, rules), "train")
        else:
            yield from (("train", line) for line in train.lines())

    def _checked(self, split: Split, rule: Rule) -> list[Places] | None:
        """The places of a user's own held-out rows. None if the test rows are all in valid."""
        places, words, trained_words, trained_rows = [], 0, 0, 0
        for rows in _in_parts(self.given[split]):
            matcher = Matcher(rows, rule, self.is_stream)
            is_trained = _repeated(matcher, self.given["train"])
            is_dropped = is_trained = is_trained | trained_on(rows, rule, self.seen, self.is_stream)
            if split == "test" and "valid" in self.given:
                is_dropped = is_trained | _repeated(matcher, self.given["valid"])
            is_written = rows.keys > 0
            own = np.where(is_dropped, DROPPED, _SPLITS.index(split))
            places.append(np.where(is_written, own, BLANK).astype(np.int8))
            words += (rows.lengths + 1)[is_written].sum()
            trained_words += (rows.lengths + 1)[is_written & is_trained].sum()
            trained_rows += int(np.sum(is_written & is_trained))
        trained_text = "text that is trained on" + " now or was before" * bool(
            self.seen.generations
        )
        if 2 * trained_words > words:
            raise InputError(
                f"{trained_words / words:.0%} of the {split} split of {self.draft.name} repeats "
                f"{trained_text}, exactly or nearly, so its perplexity would be far too good. Give "
                f"other {split} text, or leave its files out to have some held out of train."
            )
        if not any(_SPLITS.index(split) in each for each in places):
            self.draft.overlap_removed += sum(each.tolist().count(DROPPED) for each in places)
            self.draft.notes.append(f"The {split} files hold no text that is not in another split.")
            return None
        if trained_rows:
            self.draft.notes.append(
                f"Lines or rows of {split} that repeat {trained_text} were dropped "
                f"({trained_rows:,}, or {trained_words / words:.1%} of its words)."
            )
        return places

    def _carved(
        self, text: Spool, wanted: Sequence[Split], rules: Sequence[Rule]
    ) -> Iterator[Places]:
        if (count := different_rows(text, FEWEST_ROWS)) == FEWEST_ROWS:
            places = [_SPLITS.index(split) for split in wanted]
            if found := hold_out(text, places, rules, self.seen, self.is_stream):
                self.draft.notes += filter(None, [found[0].value])
                return found[1]
        if count == FEWEST_ROWS and self.seen.generations:
            raise InputError(
                f"The base was trained on nearly all of {self.draft.name}, or on text that differs "
                f"only in its numbers, so none can be held out. Add {FEWEST_ROWS} or more new "
                "lines or rows, or the base's own valid and test files."
            )
        raise InputError(
            f"{self.draft.name} has too little text to set some aside for validation and test: "
            f"{FEWEST_ROWS} different lines or rows are needed, and it has {count}. "
            "Give more text, or a folder with train, valid and test files."
        )

    def _placed(self, text: Spool, places: Iterable[Places], top: Split) -> Dealt:
        """A blank line goes where the line above it went; with none above, to `top`."""
        place = _SPLITS.index(top)
        each = chain.from_iterable(batch.tolist() for batch in places)
        for own, line in zip(each, text.lines(), strict=True):
            place = place if own == BLANK else own
            if place != DROPPED:
                yield _SPLITS[place], line
            elif own == DROPPED:
                self.draft.overlap_removed += 1


def _repeated(held: Matcher, text: Spool) -> Mask:
    return held.overlapping(text.batches()) | held.quoted(text.batches())


def _in_parts(text: Spool) -> Iterator[Rows]:
    part = list[Rows]()
    for rows in text.batches():
        part.append(rows)
        if sum(len(each.words) for each in part) >= _INDEXED_WORDS:
            yield Rows.joined(part)
            part = []
    if part:
        yield Rows.joined(part)
