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
                # The cache has run past the overlap, so the full window is read again in one pass.
                options = model.options(skip=cursor.skip, stride=stride)
                opening, overlap = (
                    model(cursor.ids, cursor.opening, options)[1],
                    cursor.ids[:, stride:],
                )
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


def read_prompt(loaded: Loaded, ids: Sequence[int]) -> tuple[Tensor, Cursor]:
    """As `Cursor.predict`, for one text read from a fresh start."""
    end = loaded.lexicon.conventions.end_id
    return Cursor.fresh(loaded.model).predict(torch.tensor([[end, *ids]]))
