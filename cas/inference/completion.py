"""The likeliest words by beam search: after a text, or to finish the word that is being typed."""

import heapq
import math
import unicodedata
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from cas.data.lexicon import Lexicon
from cas.data.text import UNSPACED
from cas.inference.writing import PART_OF_A_CHARACTER, Pieces, is_inside_a_word, spell_prompt
from cas.model.cursor import read_prompt
from cas.model.model import Loaded

_MAX_PIECES = 32
_MAX_TYPED_CHARACTERS = 100
_WIDE_BEAM = 32
_BRANCHES = 3


class Offer(NamedTuple):
    text: str
    probability: float
    needs_space: bool
    """Whether a space has to go between the punctuation mark that ends the prompt, and this."""


class _Prefix(NamedTuple):
    ids: tuple[int, ...]
    logprob: float


def next_words(loaded: Loaded, pieces: Pieces, text: str, count: int) -> list[Offer]:
    """Up to `count` words that may follow the clean `text`, whose last word is taken as whole.

    A word's probability is that of its pieces, times that of nothing carrying it on.
    """
    before = text + _separator(loaded.lexicon, text)
    return _Search(loaded, pieces, before, "", count, max(_WIDE_BEAM, 3 * count)).run()[0]


def completions(
    loaded: Loaded, pieces: Pieces, text: str, count: int, max_words: int
) -> list[Offer]:
    """Phrases that go on from the last character of `text`, and start with any word being typed.

    Probabilities are given what has been typed. A phrase stops where an end mark is likelier than
    any word. The beam is narrow, so that an answer comes between two keys.
    """
    typed = _being_typed(text)
    before = text.removesuffix(typed)
    growing = _Search(loaded, pieces, before, typed, count, count + 3).run()[0]
    ended = []
    for _ in range(max_words - 1):
        longer = []
        for offer in growing:
            phrase = offer.text + _separator(loaded.lexicon, offer.text)
            so_far = before + " " * offer.needs_space + phrase
            search = _Search(loaded, pieces, so_far, "", _BRANCHES, _BRANCHES + 3, heals=False)
            words, ending = search.run()
            if not words or ending > words[0].probability:
                ended.append(offer)
            else:
                longer += [
                    Offer(phrase + " " * spaced + word, offer.probability * own, offer.needs_space)
                    for word, own, spaced in words
                ]
        growing = heapq.nlargest(count, longer, key=lambda each: each.probability)
    return heapq.nlargest(count, ended + growing, key=lambda each: each.probability)


def _being_typed(text: str) -> str:
    """The letters, digits and inner apostrophes that end `text`, in a script that has spaces."""
    last = reversed(text[-_MAX_TYPED_CHARACTERS:])
    letters = takewhile(lambda each: is_inside_a_word(each) and not UNSPACED.match(each), last)
    return "".join(letters)[::-1].lstrip(f"'’{PART_OF_A_CHARACTER}")


def _is_unspaced(lexicon: Lexicon, text: str) -> bool:
    return lexicon.conventions.unit == "character" or bool(UNSPACED.match(text[-1:]))


def _separator(lexicon: Lexicon, text: str) -> str:
    """What stands between `text` and its next word."""
    return "" if not text or _is_unspaced(lexicon, text) else " "


class _Search:
    """For the words that come straight after `before` and start with `typed`.

    The last token of `before` may be only the start of the usual one: Qwen has a token for `-mail`.
    So a search that `heals` takes that token back, and predicts it again (token healing).
    """

    def __init__(
        self,
        loaded: Loaded,
        pieces: Pieces,
        before: str,
        typed: str,
        count: int,
        width: int,
        heals: bool = True,
    ) -> None:
        self._loaded, self._pieces, self._typed = loaded, pieces, typed
        self._count, self._width, lexicon = count, width, loaded.lexicon
        # Text without spaces has no word's end to wait for: any whole characters will do.
        self._unspaced = _is_unspaced(lexicon, before + typed)
        self._ids, owes_space = spell_prompt(lexicon, before)
        words = lexicon.split(before)
        self._stem = words[-1] if before[-1:].strip() else ""
        """What stands since the last space, such as `e-`. It is tokenised with what follows."""
        self._opens_line = len(words) == bool(self._stem) and not owes_space
        self._stem_ids, self._healed = self._spell(self._stem), ""
        if heals and self._stem and pieces.keeps_spacing:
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
        self._found: dict[str, tuple[float, bool]] = {}

    def run(self) -> tuple[list[Offer], float]:
        """The words, and the probability of an end mark in place of their first token."""
        log_probs, cursor = read_prompt(self._loaded, self._ids)
        ending = math.exp(log_probs[0, self._loaded.lexicon.conventions.end_id])
        beam, continues = [_Prefix((), 0.0)], self._pieces.continues
        for _ in range(_MAX_PIECES):
            rows, beam = self._extend(beam, log_probs)
            if not beam:
                break
            if not continues.any():  # Every token is a whole word.
                self._collect(beam, torch.zeros(len(beam)))
                break
            last = torch.tensor([prefix.ids[-1:] for prefix in beam])
            log_probs, cursor = cursor.select(rows).predict(last)
            self._collect(beam, log_probs[:, ~continues].logsumexp(1))
        return [
            Offer(word, min(1, math.exp(logprob - self._given)), spaced)
            for word, (logprob, spaced) in self._best()
        ], ending

    def _spell(self, text: str) -> tuple[int, ...]:
        lexicon = self._loaded.lexicon
        return tuple(lexicon.spell(lexicon.split(text), self._opens_line).ids)

    def _first_tokens(self, owes_space: bool) -> Tensor:
        pieces = self._pieces
        if self._healed:
            return pieces.opens if self._healed[0] == " " else pieces.writable & ~pieces.opens
        if owes_space:
            return pieces.opens
        if not self._ids or self._unspaced:
            return pieces.writable
        if not pieces.keeps_spacing:
            return pieces.opens
        return pieces.continues if self._typed else pieces.opens | pieces.continues

    def _best(self) -> list[tuple[str, tuple[float, bool]]]:
        return heapq.nlargest(self._count, self._found.items(), key=lambda item: item[1])

    def _extend(self, beam: list[_Prefix], log_probs: Tensor) -> tuple[Tensor, list[_Prefix]]:
        """The likeliest prefixes one piece longer, and the row of `beam` that each comes from."""
        totals = log_probs + torch.tensor([[prefix.logprob] for prefix in beam])
        allowed = torch.stack([self._as_typed(*each) for each in zip(beam, totals, strict=True)])
        totals = totals.masked_fill(~allowed, -math.inf).flatten()
        values, places = totals.topk(min(len(totals), self._width))
        best = self._best()
        hopeful = values > (best[-1][1][0] if len(best) == self._count else -math.inf)
        rows, ids = places[hopeful] // allowed.shape[1], places[hopeful] % allowed.shape[1]
        longer = zip(rows.tolist(), ids.tolist(), values[hopeful].tolist(), strict=True)
        return rows, [_Prefix((*beam[row].ids, token), value) for row, token, value in longer]

    def _collect(self, beam: list[_Prefix], ending: Tensor) -> None:
        """Note the prefixes that are words. `ending` is the log-probability that each stops."""
        for prefix, stop in zip(beam, ending.tolist(), strict=True):
            if text := self._word(prefix.ids):
                spaced = bool(self._stem) and not self._typed and text[0] == " "
                found = prefix.logprob + (0 if self._unspaced else stop), spaced
                rest = text.strip()[len(self._pieces.folded(self._typed)) :]
                word = unicodedata.normalize("NFC", self._typed + rest)
                self._found[word] = max(found, self._found.get(word, found))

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
