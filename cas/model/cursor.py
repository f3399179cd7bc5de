"""Reading a text a few tokens at a time, with cached keys, values and RNN state."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from cas.model.backbones.interface import State
from cas.model.blend.parts import Text
from cas.model.model import LanguageModel

_KEPT_BYTES, _MOST_KEPT = 1 << 30, 32
_UNDONE_TOKENS = 16
"""A long text is also remembered without so many of its last tokens, for a writer who deletes."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Cursor:
    """A position in each of a batch of equally long texts. Moving on leaves this cursor as it was.

    Windows fall where scoring puts them, so both give the same probabilities.
    """

    model: LanguageModel
    ids: Tensor
    """[batch, tokens]: the open window so far."""
    skip: int = 0
    """How many of `ids` are the overlap with the window before."""
    opening: State = field(default_factory=dict)
    """What earlier windows handed on to this one."""
    cache: State | None = None
    shared: State | None = None
    """The keys and values before those in `cache`, which are the same for all rows."""
    text: Text | None = None
    """What the model's blend remembers, which reaches further back than a window."""

    @classmethod
    def fresh(cls, model: LanguageModel, batch: int = 1) -> "Cursor":
        return cls(model=model, ids=torch.zeros(batch, 0, dtype=torch.long, device=model.device))

    @torch.no_grad()
    def read(self, ids: Tensor) -> tuple[Tensor, "Cursor"]:
        """Features [batch, tokens, width] for the token after each of `ids`, and the new cursor."""
        model, cursor, rest, parts = self.model, self, ids, []
        window, stride = model.spec.window, model.spec.stride
        while rest.shape[1]:
            if cursor.ids.shape[1] == window:
                opening, overlap = State(), cursor.ids[:, stride:]
                if model.rnns or model.spec.architecture.memory:
                    # Their state has run past the overlap, so the full window is read again.
                    options = model.options(skip=cursor.skip, stride=stride)
                    opening = model(cursor.ids, cursor.opening, options)[1]
                cursor = Cursor(model=model, ids=overlap, skip=window - stride, opening=opening)
            new, rest = rest.tensor_split([window - cursor.ids.shape[1]], 1)
            read = torch.cat([cursor.ids, new], 1)
            if cursor.cache is None:
                options = model.options(cache=True, skip=cursor.skip)
                features, cache = model(read, cursor.opening, options)
            else:
                options = model.options(cache=True, shared=cursor.shared)
                features, cache = model(new, cursor.cache, options)
            cursor = replace(cursor, ids=read, cache=cache)
            parts.append(features)
        features = torch.cat(parts, 1)
        return features, replace(cursor, text=model.remember(self.text, ids, features))

    def read_in_parts(self, ids: Tensor) -> Iterator[tuple[Tensor, "Cursor"]]:
        """As `read`, a window's length at a time, so that a long text takes flat memory."""
        cursor = self
        for part in ids.to(self.model.device).split(self.model.spec.window, 1):
            features, cursor = cursor.read(part)
            yield features, cursor

    @torch.no_grad()
    def log_probs(self, features: Tensor) -> Tensor:
        """[batch, tokens, vocabulary], from the last `features` of the `read` that led here."""
        return self.model.log_probs(features, self.text)

    def predict(self, ids: Tensor) -> tuple[Tensor, "Cursor"]:
        """Log-probabilities [batch, vocabulary] of the token after `ids`, on the CPU."""
        ((features, cursor),) = deque(self.read_in_parts(ids), maxlen=1)
        return cursor.log_probs(features[:, -1:])[:, 0].cpu(), cursor

    def sharing(self) -> "Cursor":
        """For one text that branches: `select` will copy none of its keys and values so far."""
        if not (self.cache and self.model.backbone.allows_sharing):
            return self
        shared = {key: value for key, value in self.cache.items() if key.startswith("block.")}
        own = self.cache | {key: value[:, :0] for key, value in shared.items()}
        return replace(self, cache=own, shared=shared)

    def select(self, rows: Tensor) -> "Cursor":
        """A cursor for these rows, which may repeat."""
        rows = rows.to(self.model.device)
        opening, cache = (
            {k: v[rows] if len(v) > 1 else v.expand(len(rows), *v.shape[1:]) for k, v in s.items()}
            for s in (self.opening, self.cache or {})
        )
        text = None if self.text is None else self.text.select(rows)
        return replace(self, ids=self.ids[rows], opening=opening, cache=cache or None, text=text)

    @staticmethod
    def joined(cursors: Sequence["Cursor"]) -> "Cursor":
        """One for all the rows of these, which have read equally many tokens and share none."""
        if len(cursors) == 1:
            return cursors[0]
        first, texts = cursors[0], [each.text for each in cursors if each.text is not None]
        opening, cache = (
            {key: torch.cat([state[key] for state in states]) for key in states[0]}
            for states in zip(*((each.opening, each.cache or {}) for each in cursors), strict=True)
        )
        text = None
        if texts:  # Each remembers as much as the blend can use, and some remember more.
            shortest = min(len(each.positions) for each in texts)
            ids, positions, keys = zip(*(each.part(-shortest) for each in texts), strict=True)
            text = Text(torch.cat(ids), positions[0], torch.cat(keys))
        read = torch.cat([each.ids for each in cursors])
        return replace(first, ids=read, opening=opening, cache=cache or None, text=text)


class Reader:
    """Reads prompts from a fresh start, but goes on from a recent one that a new one begins with.

    So the text before an editor's cursor is read once, and not again for each key.
    """

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        kept = min(max(self.fitting(_KEPT_BYTES, model.spec.window), 2), _MOST_KEPT)
        self._recent = deque[tuple[tuple[int, ...], Tensor, Cursor]](maxlen=kept)

    def fitting(self, memory_bytes: int, length: int) -> int:
        """How many texts' keys and values fit: two float32 vectors a token, in each block."""
        backbone, tokens = self.model.backbone, min(length, self.model.spec.window)
        return memory_bytes // (8 * backbone.width * len(backbone.blocks) * tokens)

    def read(self, ids: Sequence[int]) -> tuple[Tensor, Cursor]:
        """As `Cursor.predict`, for one text. The log-probabilities must not be changed."""
        text = (self.model.spec.conventions.end_id, *ids)
        starts = [each for each in self._recent.copy() if each[0] == text[: len(each[0])]]
        fresh = (), torch.empty(0), Cursor.fresh(self.model)
        known, log_probs, cursor = max(starts, key=lambda each: len(each[0]), default=fresh)
        is_long = len(text) - len(known) > 4 * _UNDONE_TOKENS
        for part in [text[:-_UNDONE_TOKENS]] * is_long + [text] * (known != text):
            log_probs, cursor = cursor.predict(torch.tensor([part[len(known) :]]))
            self.keep(known := part, log_probs, cursor)
        return log_probs, cursor

    def keep(self, text: Sequence[int], log_probs: Tensor, cursor: Cursor) -> None:
        """Remember what reading `text`, with its opening end mark, has given."""
        self._recent.append((tuple(text), log_probs, cursor))
