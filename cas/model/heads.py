"""Token tables: from ids to vectors, and from features to a distribution over the vocabulary.

A trained head scores the corpus's common tokens, and one class for all the rest.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cas.model.softmax import cross_entropy, draw_classes, linear_logits, linear_nats, row_slices

Side = Literal["input", "output"]
Loss = Callable[[Tensor, Tensor], Tensor]
"""From features [rows, width] and targets [rows] to nats [rows]."""

_MIXTURE_COMPONENTS = 3


class Tail(NamedTuple):
    """Rare ids, which are scored as one class, and then within it."""

    holds: Callable[[Tensor], Tensor]
    nats: Loss
    """Finite even for a target that the tail does not hold."""
    size: int


class LossShape(NamedTuple):
    """What decides a step's shapes. It is counted on the host, so nothing waits for the device."""

    tails: tuple[int, ...]
    """How many targets each tail holds, or more."""
    is_sampled: bool = False


class Vocabulary(nn.Module, ABC):
    """An input table and an output layer. Features are [rows, width], and targets [rows]."""

    size: int
    """How many logits one row needs."""
    tied: bool
    """Whether both sides use the same table."""

    @abstractmethod
    def embed(self, ids: Tensor) -> Tensor:
        """[..., width]"""

    @abstractmethod
    def log_probs(self, features: Tensor) -> Tensor:
        """[rows, whole vocabulary]"""

    @abstractmethod
    def class_nats(self, features: Tensor, targets: Tensor) -> Tensor:
        """As `nats`, with each tail as one class."""

    def tails(self) -> list[Tail]:
        return []

    def nats(self, features: Tensor, targets: Tensor) -> Tensor:
        """[rows]: minus the log-probability of each target."""
        nats = self.class_nats(features, targets)
        for tail in self.tails():
            held = tail.holds(targets).nonzero()[:, 0]
            for rows in (held[part] for part in row_slices(held, tail.size)):
                nats = nats.index_add(0, rows, tail.nats(features[rows], targets[rows]))
        return nats

    def loss_shape(self, targets: Tensor) -> LossShape:
        """For `targets` on the host."""
        return LossShape(tuple(int(tail.holds(targets).sum()) for tail in self.tails()))

    def class_loss(self, targets: Tensor, is_sampled: bool) -> tuple[Loss, int]:
        """What a step trains on in place of `class_nats`, and how many logits a row needs."""
        return self.class_nats, self.size

    def learn(
        self,
        features: Tensor,
        targets: Tensor,
        weight: Tensor,
        shape: LossShape,
        real: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Add the gradient of `weight` × the `real` rows' total nats to this head's own.

        Returns the total nats, and the gradient with respect to `features`. Rows go backward a
        slice at a time, so that a step never holds all of its logits.
        """
        real = torch.ones_like(targets, dtype=torch.bool) if real is None else real
        every = torch.arange(len(targets), device=targets.device)
        terms = [(*self.class_loss(targets, shape.is_sampled), every, real)]
        for tail, count in zip(self.tails(), shape.tails, strict=True):
            held = tail.holds(targets) & real
            terms.append((tail.nats, tail.size, held.argsort(descending=True)[:count], held))
        total, gradient = features.new_zeros((), dtype=torch.float32), torch.zeros_like(features)
        for loss, size, chosen, counts in terms:
            for rows in (chosen[part] for part in row_slices(chosen, size)):
                chunk = features.detach().index_select(0, rows).requires_grad_()
                nats = loss(chunk, targets[rows]).where(counts[rows], 0).sum()
                (nats * weight).backward()
                assert chunk.grad is not None
                total += nats.detach()
                gradient.index_add_(0, rows, chunk.grad)
        return total, gradient

    def sample_classes(self, counts: Tensor, most: int) -> None:
        """Let `learn` score only `most` classes a step, drawn by the corpus's token `counts`."""

    def calibrate(self, features: Tensor, counts: Tensor, settled: Tensor | None = None) -> None:
        """Move the average prediction for `features` towards the corpus's token `counts`.

        The `settled` ids have been trained, and stay as they are.
        """

    def take_over(self, kept: Tensor, tensors: Mapping[str, Tensor]) -> None:
        """Start from the `tensors` of an earlier model's table, whose ids were `kept`."""
        self.load_state_dict(tensors, strict=False)


class BaseVocabulary(Vocabulary):
    """A base's own tables. They stay frozen: training works on a copy."""

    cap: float | None = None

    @abstractmethod
    def output_rows(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Weights [ids, width] and biases with which a plain softmax would come close to this."""

    @abstractmethod
    def tunable(self, kept: Tensor, side: Side) -> Vocabulary:
        """A copy of one side to train, which may leave all but the `kept` ids to the base."""


class FlatVocabulary(BaseVocabulary):
    """One row for each id, and a full softmax."""

    def __init__(self, size: int, width: int, tied: bool, cap: float | None = None) -> None:
        super().__init__()
        self.size, self.tied, self.cap = size, tied, cap
        self.input = nn.Parameter(torch.empty(size, width))
        self.output = None if tied else nn.Parameter(torch.empty(size, width))
        self.bias = nn.Parameter(torch.empty(size))

    def _table(self) -> Tensor:
        return self.input if self.output is None else self.output

    def embed(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.input)

    def log_probs(self, features: Tensor) -> Tensor:
        return linear_logits(features, self._table(), self.bias, self.cap).float().log_softmax(-1)

    def class_nats(self, features: Tensor, targets: Tensor) -> Tensor:
        return linear_nats(features, self._table(), self.bias, targets, self.cap)

    def output_rows(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        return self._table()[ids], self.bias[ids]

    def tunable(self, kept: Tensor, side: Side) -> Vocabulary:
        head = Shortlist(self, kept)
        if side == "input":
            head.rows.data[: len(kept)] = self.input[kept]
        return head


class Shortlist(Vocabulary):
    """A softmax over the `kept` ids and one class for the rest, which the frozen base divides."""

    kept: Tensor
    classes: Tensor
    """The class of each id."""

    def __init__(self, base: BaseVocabulary, kept: Tensor) -> None:
        super().__init__()
        self._base = (base,)  # In a tuple, so that it is not saved with this head.
        self.size, self.tied, self.cap = len(kept) + 1, base.tied, base.cap
        self.is_whole, self._sampled = len(kept) == base.size, 0
        classes = kept.new_full((base.size,), len(kept))
        classes[kept] = torch.arange(len(kept), device=kept.device)
        self.register_buffer("kept", kept, persistent=False)
        self.register_buffer("classes", classes, persistent=False)
        rows, bias = base.output_rows(kept)
        # With nothing left over, the last class must get no probability.
        rest_bias = bias.mean(0, keepdim=True) - (1e4 if self.is_whole else 0)
        self.rows = nn.Parameter(torch.cat([rows, rows.mean(0, keepdim=True)]))
        self.bias = nn.Parameter(torch.cat([bias, rest_bias]))

    @cached_property
    def _host_classes(self) -> Tensor:
        return self.classes.cpu()

    def _in_rest(self, ids: Tensor) -> Tensor:
        return (self._host_classes if ids.is_cpu else self.classes)[ids] == len(self.kept)

    def _centred(self, rows: Tensor) -> Tensor:
        """The same softmax from smaller logits: GPT-2's are near -100, too coarse in 16 bits."""
        is_narrow = torch.is_autocast_enabled(self.bias.device.type) and not self.cap
        return rows - rows.detach().mean(0) if is_narrow else rows

    def _rest_logits(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            logits = self._base[0].log_probs(features.float())
        return logits.masked_fill(self.classes < len(self.kept), -1e30)

    def embed(self, ids: Tensor) -> Tensor:
        if self.is_whole:
            return F.embedding(ids, self.rows)
        classes = self.classes[ids]
        in_rest = (classes == len(self.kept))[..., None]
        return torch.where(in_rest, self._base[0].embed(ids), F.embedding(classes, self.rows))

    def class_log_probs(self, features: Tensor) -> Tensor:
        logits = linear_logits(features, self._centred(self.rows), self.bias, self.cap)
        return logits.float().log_softmax(-1)

    def log_probs(self, features: Tensor) -> Tensor:
        by_class = self.class_log_probs(features)
        if self.is_whole:
            return by_class[:, :-1]
        within = self._rest_logits(features).log_softmax(-1)
        within = within.masked_fill(self.classes < len(self.kept), 0)
        return within + by_class.index_select(-1, self.classes)

    def tails(self) -> list[Tail]:
        def nats(features: Tensor, targets: Tensor) -> Tensor:
            return cross_entropy(self._rest_logits(features), targets)

        return [] if self.is_whole else [Tail(self._in_rest, nats, len(self.classes))]

    def class_nats(
        self, features: Tensor, targets: Tensor, drawn: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """Over all classes, or over those `drawn`, as `draw_classes` gives them."""
        if drawn is None:
            return self._nats(features, self.rows, self.bias, self.classes[targets])
        classes, correction = drawn
        places = torch.searchsorted(classes, self.classes[targets])
        rows, bias = self.rows.index_select(0, classes), self.bias.index_select(0, classes)
        # The target's own correction is taken back, or it would flatter the reported loss.
        return self._nats(features, rows, bias + correction, places) + correction[places]

    def _nats(self, features: Tensor, rows: Tensor, bias: Tensor, classes: Tensor) -> Tensor:
        return linear_nats(features, self._centred(rows), bias, classes, self.cap)

    def sample_classes(self, counts: Tensor, most: int) -> None:
        self._shares = F.normalize(self.class_counts(counts), p=1, dim=0)
        self._sampled = most if 2 * most <= len(self.bias) else 0  # Else it saves too little.

    def loss_shape(self, targets: Tensor) -> LossShape:
        """Classes are sampled only if the targets fill at most three quarters of the sample."""
        distinct = len(np.unique(self._host_classes[targets].numpy()))
        return super().loss_shape(targets)._replace(is_sampled=distinct <= 0.75 * self._sampled)

    def class_loss(self, targets: Tensor, is_sampled: bool) -> tuple[Loss, int]:
        if not is_sampled:
            return self.class_nats, self.size
        drawn = draw_classes(self._shares, self._sampled, self.classes[targets])
        return partial(self.class_nats, drawn=drawn), self.size // len(self.bias) * self._sampled

    def class_counts(self, counts: Tensor) -> Tensor:
        """From the corpus's token `counts`, with a half added so that none is zero."""
        return torch.zeros_like(self.bias).index_add_(0, self.classes, counts.float()) + 0.5

    @torch.no_grad()
    def calibrate(self, features: Tensor, counts: Tensor, settled: Tensor | None = None) -> None:
        wanted = F.normalize(self.class_counts(counts), p=1, dim=0)
        step = torch.full_like(self.bias, 0.5)
        if settled is not None:
            step = torch.ones_like(step).index_fill(0, self.classes[settled], 0)
        used = -1 if self.is_whole else self.size
        for _ in range(3):
            parts = row_slices(features, self.size)
            predicted = sum(self.class_log_probs(features[part]).exp().sum(0) for part in parts)
            shift = (wanted * len(features) / (predicted + 1e-12)).log()
            self.bias[:used] += (step * shift)[:used]

    @torch.no_grad()
    def take_over(self, kept: Tensor, tensors: Mapping[str, Tensor]) -> None:
        classes = F.pad(self.classes[kept], (0, 1), value=len(self.kept))
        rows = self.rows.index_copy(0, classes, tensors["rows"])
        bias = self.bias.index_copy(0, classes, tensors["bias"])
        if self.is_whole:
            bias[-1] = self.bias[-1]
        super().take_over(kept, {**tensors, "rows": rows, "bias": bias})


class Linear(Shortlist):
    """A fresh output layer: the paper's AddLinear."""

    def __init__(self, base: BaseVocabulary, kept: Tensor) -> None:
        super().__init__(base, kept)
        self.tied = False
        nn.init.normal_(self.rows, std=0.01)
        self.bias.data[:-1] = 0


class Mixture(Shortlist):
    """A mixture of softmaxes (Yang et al. 2018), each of which starts near the pretrained one."""

    def __init__(self, base: BaseVocabulary, kept: Tensor) -> None:
        super().__init__(base, kept)
        width = self.rows.shape[1]
        self.shifts = nn.Linear(width, _MIXTURE_COMPONENTS * width, bias=False)
        self.prior = nn.Linear(width, _MIXTURE_COMPONENTS, bias=False)
        nn.init.normal_(self.shifts.weight, std=0.05 / width**0.5)
        nn.init.zeros_(self.prior.weight)
        self.size *= _MIXTURE_COMPONENTS

    def _components(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Their features [rows, components, width] and log-weights [rows, components]."""
        shifts = self.shifts(features).unflatten(-1, (_MIXTURE_COMPONENTS, -1))
        return features[:, None] + shifts, self.prior(features).float().log_softmax(-1)

    def class_log_probs(self, features: Tensor) -> Tensor:
        views, prior = self._components(features)
        return (super().class_log_probs(views) + prior[..., None]).logsumexp(1)

    def _nats(self, features: Tensor, rows: Tensor, bias: Tensor, classes: Tensor) -> Tensor:
        views, prior = self._components(features)
        nats = super()._nats(
            views.flatten(0, 1), rows, bias, classes[:, None].expand_as(prior).ravel()
        )
        return -(prior - nats.view_as(prior)).logsumexp(1)
