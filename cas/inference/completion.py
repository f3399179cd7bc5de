"""The likeliest words by beam search: after a text, or to finish the word that is being typed."""

import heapq
import math
import re
import unicodedata
from itertools import pairwise, takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from cas.data.lexicon import Lexicon
from cas.data.text import UNSPACED
from cas.inference.writing import PART_OF_A_CHARACTER, Pieces, is_inside_a_word, spell_prompt
from cas.model.cursor import Cursor, Reader
from cas.schemas.requests import Completing

_MAX_PIECES = 32
_MAX_TYPED_CHARACTERS = 100
_WIDE_BEAM = 32
_SURE = 0.5
"""What a phrase adds to its first word is likelier than not. So only one token can come next."""
_NEXT_WORD = re.compile(rf"\s\S|{UNSPACED.pattern}")


class Offer(NamedTuple):
    text: str
    probability: float
    needs_space: bool
    """Whether a space has to go between the punctuation mark that ends the prompt, and this."""


class _Prefix(NamedTuple):
    ids: tuple[int, ...]
    logprob: float


class _Next(NamedTuple):
    """What may follow an offer, whose text has been read by this `row` of `cursor`."""

    log_probs: Tensor
    cursor: Cursor
    row: int


def next_words(reader: Reader, pieces: Pieces, text: str, count: int) -> list[Offer]:
    """Up to `count` words that may follow the clean `text`, whose last word is taken as whole.

    A word's probability is that of its pieces, times that of nothing carrying it on.
    """
    before = text if not text or _is_unspaced(pieces.lexicon, text) else f"{text} "
    return [*_Search(reader, pieces, before, "", count, max(_WIDE_BEAM, 3 * count), 0).run()]


def completions(reader: Reader, pieces: Pieces, text: str, options: Completing) -> list[Offer]:
    """Phrases that go on from the last character of `text`, and start with any word being typed.

    Probabilities are given what has been typed. The beam is narrow, so that an answer comes between
    two keys. A higher `min_probability` does not narrow it further, and so changes no probability.
    """
    typed, count, least = _being_typed(text), options.count, options.min_probability
    before, hopeless = text.removesuffix(typed), min(least, Completing().min_probability)
    words = _Search(reader, pieces, before, typed, count, count + 3, hopeless).run()
    offers = [each for each in words if each.probability >= least]
    if options.max_words > 1:
        offers = [_phrase(pieces, before, each, words[each], options) for each in offers]
        offers += [] if typed else _after_no_word(reader, pieces, text, options)
    return heapq.nlargest(count, offers, key=lambda each: each.probability)


def _after_no_word(reader: Reader, pieces: Pieces, text: str, options: Completing) -> list[Offer]:
    """A phrase that opens with a punctuation mark or a line break, if the model is sure of one."""
    ids, owes_space = spell_prompt(pieces.lexicon, text)
    (log_probs,), cursor = reader.read(ids)
    allowed = pieces.marks & pieces.opens if owes_space else pieces.marks
    following = _Next(log_probs.masked_fill(~allowed, -math.inf), cursor, 0)
    phrase, probability, _ = _phrase(pieces, text, Offer("", 1, False), following, options)
    needs_space = phrase.startswith(" ") and bool(ids) and not owes_space
    return [Offer(phrase.removeprefix(" "), probability, needs_space)] if phrase else []


def _phrase(pieces: Pieces, before: str, word: Offer, after: _Next, options: Completing) -> Offer:
    """`word` and as much more as the model is sure of, up to the end of a word or a mark."""
    (log_probs, cursor, row), longest = after, word
    least = max(_SURE * word.probability, options.min_probability)
    ids, probability = list[int](), word.probability
    for _ in range(_MAX_PIECES):
        ids.append(int(log_probs.masked_fill(~pieces.writable, -math.inf).argmax()))
        probability *= math.exp(log_probs[ids[-1]])
        added = pieces.text(ids, after=before + word.text)
        joins = bool(pieces.joins[ids[-1]])  # This apostrophe is spaced only until a word follows.
        if probability < least or len(_NEXT_WORD.findall(added)) - joins >= options.max_words:
            break
        cursor = cursor if ids[1:] else cursor.select(torch.tensor([row]))
        (log_probs,), cursor = cursor.predict(torch.tensor([ids[-1:]]))
        is_open = is_inside_a_word(added[-1:]) and not _is_unspaced(pieces.lexicon, added)
        whole = probability * (math.exp(pieces.ending(log_probs)) if is_open else 1)
        if whole >= least and not (PART_OF_A_CHARACTER in added or added.endswith(" ") or joins):
            if _repeats(word.text + added):
                break
            longest = word._replace(text=word.text + added, probability=whole)
    return longest


def _repeats(phrase: str) -> bool:
    """Whether a word stands twice in a row, or any two words or marks in a row come again."""
    pairs = [*pairwise(re.findall(r"\w+|[^ ]", phrase.lower()))]
    return len(set(pairs)) < len(pairs) or any(a == b and a.isalpha() for a, b in pairs)


def _being_typed(text: str) -> str:
    """The letters, digits and inner apostrophes that end `text`, in a script that has spaces."""
    last = reversed(text[-_MAX_TYPED_CHARACTERS:])
    letters = takewhile(lambda each: is_inside_a_word(each) and not UNSPACED.match(each), last)
    return "".join(letters)[::-1].lstrip(f"'’{PART_OF_A_CHARACTER}")


def _is_unspaced(lexicon: Lexicon, text: str) -> bool:
    return lexicon.conventions.unit == "character" or bool(UNSPACED.match(text[-1:]))


class _Search:
    """For the words that come straight after `before` and start with `typed`.

    The last token of `before` may be only the start of the usual one: Qwen has a token for `-mail`.
    So the search takes that token back, and predicts it again (token healing). It gives up any
    prefix whose probability is below `hopeless`.
    """

    def __init__(
        self,
        reader: Reader,
        pieces: Pieces,
        before: str,
        typed: str,
        count: int,
        width: int,
        hopeless: float,
    ) -> None:
        self._reader, self._pieces, self._typed = reader, pieces, typed
        self._count, self._width, lexicon = count, width, pieces.lexicon
        self._hopeless = math.log(hopeless) if hopeless else -math.inf
        # Text without spaces has no word's end to wait for: any whole characters will do.
        self._unspaced = _is_unspaced(lexicon, before + typed)
        self._ids, owes_space = spell_prompt(lexicon, before)
        words = lexicon.split(before)
        self._stem = words[-1] if before[-1:].strip() else ""
        """What stands since the last space, such as `e-`. It is tokenised with what follows."""
        self._opens_line = len(words) == bool(self._stem) and not owes_space
        self._stem_ids, self._healed = self._spell(self._stem), ""
        if self._stem and pieces.keeps_spacing:
            last = pieces.text(self._stem_ids[-1:])
            if last.strip() and self._stem.endswith(last.strip()):
                self._healed = last
                self._ids, self._stem_ids = self._ids[:-1], self._stem_ids[:-1]
        self._first = self._first_tokens(owes_space)
        self._wanted = pieces.folded(self._healed.strip() + typed)
        usual = self._spell(self._stem + " " * owes_space + typed)
        self._typed_ids = usual[len(self._stem_ids) :] if self._wanted else ()
        self._given = -math.inf if self._wanted else 0.0
        """The log-probability of going on as typed, as far as that has been searched."""
        self._found: dict[str, tuple[float, bool, _Next]] = {}

    def run(self) -> dict[Offer, _Next]:
        """The words, likeliest first."""
        beam, (log_probs, cursor) = [_Prefix((), 0.0)], self._reader.read(self._ids)
        cursor = cursor.sharing()
        for _ in range(_MAX_PIECES):
            rows, beam = self._extend(beam, log_probs)
            if not beam:
                break
            last = torch.tensor([prefix.ids[-1:] for prefix in beam])
            log_probs, cursor = cursor.select(rows).predict(last)
            self._collect(beam, log_probs, cursor)
        return {
            Offer(word, min(1, math.exp(logprob - self._given)), spaced): following
            for word, (logprob, spaced, following) in self._found.items()
        }

    def _spell(self, text: str) -> tuple[int, ...]:
        lexicon = self._pieces.lexicon
        return tuple(lexicon.spell(lexicon.split(text), self._opens_line).ids)

    def _first_tokens(self, owes_space: bool) -> Tensor:
        pieces = self._pieces
        if self._healed:
            return pieces.opens if self._healed[0] == " " else pieces.writable & ~pieces.opens
        if owes_space:
            return pieces.opens
        if pieces.lexicon.conventions.verbatim and not (self._stem or self._unspaced):
            return pieces.continues  # At the start of a line, a space would be indentation.
        if not self._ids or self._unspaced:
            return pieces.writable
        if not pieces.keeps_spacing:
            return pieces.opens
        return pieces.continues if self._typed else pieces.opens | pieces.continues

    def _extend(self, beam: list[_Prefix], log_probs: Tensor) -> tuple[Tensor, list[_Prefix]]:
        """The likeliest prefixes one piece longer, and the row of `beam` that each comes from."""
        totals = log_probs + torch.tensor([[prefix.logprob] for prefix in beam])
        allowed = torch.stack([self._as_typed(*each) for each in zip(beam, totals, strict=True)])
        totals = totals.masked_fill(~allowed, -math.inf).flatten()
        values, places = totals.topk(min(len(totals), self._width))
        last = [logprob for logprob, _, _ in self._found.values()][self._count - 1 :]
        hopeful = values > max([self._given + self._hopeless, *last])
        rows, ids = places[hopeful] // allowed.shape[1], places[hopeful] % allowed.shape[1]
        longer = zip(rows.tolist(), ids.tolist(), values[hopeful].tolist(), strict=True)
        return rows, [_Prefix((*beam[row].ids, token), value) for row, token, value in longer]

    def _collect(self, beam: list[_Prefix], log_probs: Tensor, cursor: Cursor) -> None:
        """Note the prefixes that are words, and keep the likeliest of all that are noted."""
        pieces, found = self._pieces, self._found
        for row, prefix in enumerate(beam):
            if text := self._word(prefix.ids):
                rest = text.strip()[len(pieces.folded(self._typed)) :]
                word, stop = unicodedata.normalize("NFC", self._typed + rest), 0.0
                following = log_probs[row]
                if not self._unspaced:
                    stop = float(pieces.ending(following))
                    following = (following - stop).masked_fill(pieces.continues, -math.inf)
                if prefix.logprob + stop > found.get(word, [-math.inf])[0]:
                    spaced = bool(self._stem) and not self._typed and text[0] == " "
                    found[word] = prefix.logprob + stop, spaced, _Next(following, cursor, row)
        self._found = dict(heapq.nlargest(self._count, found.items(), key=lambda item: item[1][0]))

    def _as_typed(self, prefix: _Prefix, totals: Tensor) -> Tensor:
        """The tokens that may follow, and agree with what has been typed."""
        allowed, ids, pieces = self._may_follow(prefix.ids), prefix.ids, self._pieces
        so_far = pieces.folded(pieces.text(ids).replace(" ", "")) if self._wanted else ""
        if so_far.startswith(self._wanted):
            return allowed
        whole, part = pieces.spelling(self._wanted[len(so_far) :])
        if not self._wanted.startswith(so_far):  # It has stopped inside a character.
            whole, part = torch.zeros_like(whole), torch.zeros_like(part)
        if self._typed_ids[: len(ids)] == ids and self._typed_ids[len(ids) :]:
            (part if self._typed_ids[len(ids) + 1 :] else whole)[self._typed_ids[len(ids)]] = True
        covered = totals[whole & allowed].logsumexp(0)
        self._given = float(covered.logaddexp(torch.tensor(self._given)))
        return allowed & (whole | part)

    def _may_follow(self, ids: tuple[int, ...]) -> Tensor:
        pieces = self._pieces
        if not ids:
            return self._first
        if self._unspaced and self._word(ids):
            return torch.zeros_like(pieces.continues)
        if self._healed and not self._typed and pieces.text(ids) == self._healed:
            return pieces.opens | pieces.continues
        return pieces.opens if pieces.joins[ids[-1]] else pieces.continues

    def _word(self, ids: tuple[int, ...]) -> str | None:
        """With any space before it. None for punctuation, and for an unusual tokenisation."""
        pieces = self._pieces
        text = pieces.text(ids, after=self._stem)[len(self._healed) :]
        is_word = any(map(str.isalnum, text)) and len(text.split()) == 1
        is_as_typed = pieces.folded(text.strip()).startswith(pieces.folded(self._typed))
        if PART_OF_A_CHARACTER in text or not (is_word and is_as_typed):
            return None
        is_usual = self._unspaced or self._spell(self._stem + text) == self._stem_ids + ids
        return text if is_usual else None
