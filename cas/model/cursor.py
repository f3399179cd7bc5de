"""Reading a text a few tokens at a time, with cached keys, values and RNN state."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from cas.model.backbones.interface import State
from cas.model.blend.parts import Text
from cas.model.model import LanguageModel, Loaded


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
                features, cache = model(new, cursor.cache, model.options(cache=True))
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

    def select(self, rows: Tensor) -> "Cursor":
        """A cursor for these rows, which may repeat."""
        rows = rows.to(self.model.device)
        opening, cache = (
            {key: value[rows] for key, value in state.items()}
            for state in (self.opening, self.cache or {})
        )
        text = None if self.text is None else self.text.select(rows)
        return replace(self, ids=self.ids[rows], opening=opening, cache=cache or None, text=text)

    @staticmethod
    def joined(cursors: Sequence["Cursor"]) -> "Cursor":
        """One for all the rows of these, which have read equally many tokens."""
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
    """Reads prompts, each from a fresh start."""

    def __init__(self, model: LanguageModel) -> None:
        self.model = model

    def read(self, ids: Sequence[int]) -> tuple[Tensor, Cursor]:
        """As `Cursor.predict`, for one text."""
        end = self.model.spec.conventions.end_id
        return Cursor.fresh(self.model).predict(torch.tensor([[end, *ids]]))


def read_prompt(loaded: Loaded, ids: Sequence[int]) -> tuple[Tensor, Cursor]:
    return Reader(loaded.model).read(ids)
