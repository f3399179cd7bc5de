"""From ids to vectors, and from features to a distribution over the whole vocabulary.

A trained head scores the corpus's common pieces, and one class for all the rest. A hand-written
gradient and sampled classes make its softmax cheap to train.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cas.model.devices import BITS_PER_NAT
from cas.model.matrix import Matrix

Side = Literal["input", "output"]

_SLICE_LOGITS = {"cpu": 1 << 21, "cuda": 1 << 26}
_MIN_SLICE_ROWS = 128
_TILE_ROWS, _TILE_COLUMNS, _TILE_LOGITS = 512, 512, 1 << 18
_MATRIX_TILES = 1024, 8192
"""Only these, since a rounded table may be packed anew for each."""
_ALIGNED_CLASSES = 64
"""A GPU's fast matrix products need sizes that are multiples of this."""
_MIXTURE_COMPONENTS = 3
_TABLES = ("rows", "bias")


def row_slices(rows: Tensor, classes: int) -> Iterator[slice]:
    """Slices of `rows` whose logits are few enough to hold at once."""
    size = max(_MIN_SLICE_ROWS, _SLICE_LOGITS[rows.device.type] // classes)
    return (slice(start, start + size) for start in range(0, len(rows), size))


def _tiled_nats(features: Tensor, table: Tensor | Matrix, bias: Tensor, targets: Tensor) -> Tensor:
    """A softmax's nats, from so few logits at a time that they stay in the CPU's cache."""
    size = max(_TILE_COLUMNS, _TILE_LOGITS // len(features))
    if isinstance(table, Matrix):
        size = _MATRIX_TILES[size >= _MATRIX_TILES[1]]
        tiles = table.tiles(features, bias, size)
    else:
        pairs = zip(table.split(size), bias.split(size), strict=True)
        tiles = (F.linear(features, *pair) for pair in pairs)
    columns, wanted, peaks, sums = targets[:, None] % size, [], [], []
    for logits in tiles:
        wanted.append(logits.gather(1, columns.clamp(max=logits.shape[1] - 1)))
        peaks.append(logits.amax(1, keepdim=True))
        torch.add(peaks[-1] * -BITS_PER_NAT, logits, alpha=BITS_PER_NAT, out=logits)
        sums.append(logits.clamp_(min=-115).exp2_().sum(1, keepdim=True))
    totals = (torch.cat(peaks, 1) + torch.cat(sums, 1).log()).logsumexp(1)
    return totals - torch.cat(wanted, 1).gather(1, targets[:, None] // size)[:, 0]


def _is_plain_cpu(features: Tensor) -> bool:
    return features.is_cpu and not torch.is_autocast_enabled("cpu")


class Tail(NamedTuple):
    """Rare ids, which are scored as one class, and then within it."""

    holds: Callable[[Tensor], Tensor]
    nats: Callable[[Tensor, Tensor], Tensor]
    """From features and targets. It is finite even for a target that the tail does not hold."""
    size: int


class LossShape(NamedTuple):
    """What decides a step's shapes. It is counted on the host, so nothing waits for the device."""

    tails: tuple[int, ...] = ()
    """How many targets each tail holds, or more."""
    is_sampled: bool = False


def _learn(
    nats: Callable[[Tensor, Tensor], Tensor],
    size: int,
    features: Tensor,
    targets: Tensor,
    weight: Tensor,
    real: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """By autograd, for as many rows at a time as can hold their `size` logits."""
    total, gradients = features.new_zeros((), dtype=torch.float32), []
    for rows in row_slices(features, size):
        chunk = features[rows].detach().requires_grad_()
        each = nats(chunk, targets[rows])
        part = (each if real is None else each.where(real[rows], 0)).sum()
        (part * weight).backward()
        total += part.detach()
        assert chunk.grad is not None
        gradients.append(chunk.grad)
    return total, torch.cat(gradients)


class Head(nn.Module, ABC):
    """Features are [rows, width], and targets [rows]."""

    size: int
    """How many logits one row needs."""

    @abstractmethod
    def log_probs(self, features: Tensor) -> Tensor:
        """[rows, whole vocabulary]"""

    def tails(self) -> list[Tail]:
        return []

    def class_nats(self, features: Tensor, targets: Tensor) -> Tensor:
        """As `nats`, with each tail as one class."""
        return F.nll_loss(self.log_probs(features), targets, reduction="none")

    def nats(self, features: Tensor, targets: Tensor) -> Tensor:
        """[rows]: minus the log-probability of each target."""
        return self._with_tails(self.class_nats(features, targets), features, targets)

    def _with_tails(self, nats: Tensor, features: Tensor, targets: Tensor) -> Tensor:
        for tail in self.tails():
            held = tail.holds(targets).nonzero()[:, 0]
            for rows in (held[part] for part in row_slices(held, tail.size)):
                nats = nats.index_add(0, rows, tail.nats(features[rows], targets[rows]))
        return nats

    @torch.no_grad()
    def score(self, features: Tensor, targets: Tensor) -> Tensor:
        """As `nats`, for any number of rows, and with no gradient."""
        parts = row_slices(features, self.size)
        return torch.cat([self.nats(features[rows], targets[rows]) for rows in parts])

    def loss_shape(self, targets: Tensor) -> LossShape:
        """Of `targets` on the host."""
        return LossShape(tuple(int(tail.holds(targets).sum()) for tail in self.tails()))

    def learn(
        self,
        features: Tensor,
        targets: Tensor,
        weight: Tensor,
        loss_shape: LossShape,
        real: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Add the gradient of `weight` × the `real` rows' total nats to this head's own.

        Returns the total nats, and the gradient with respect to `features`.
        """
        total, gradient = self._learn_classes(features, targets, weight, loss_shape, real)
        for tail, count in zip(self.tails(), loss_shape.tails, strict=True):
            if count:
                held = tail.holds(targets) if real is None else tail.holds(targets) & real
                rows = held.argsort(descending=True, stable=True)[:count]
                nats, own = _learn(
                    tail.nats, tail.size, features[rows], targets[rows], weight, held[rows]
                )
                total, gradient = total + nats, gradient.index_add_(0, rows, own)
        return total, gradient

    def _learn_classes(
        self,
        features: Tensor,
        targets: Tensor,
        weight: Tensor,
        loss_shape: LossShape,
        real: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        return _learn(self.class_nats, self.size, features, targets, weight, real)

    def sample_classes(self, counts: Tensor, most: int) -> None:
        """Let `learn` score only `most` classes a step, drawn by the corpus's token `counts`."""

    def calibrate(self, features: Tensor, counts: Tensor, settled: Tensor | None = None) -> None:
        """Move the average prediction for `features` towards the corpus's token `counts`.

        The `settled` ids have been trained, and stay as they are.
        """


class Vocabulary(Head):
    """A head that also embeds."""

    tied: bool
    """Whether both use the same table."""

    @abstractmethod
    def embed(self, ids: Tensor) -> Tensor:
        """[..., width]"""

    def take_over(self, kept: Tensor, tensors: Mapping[str, Tensor]) -> None:
        """Start from the `tensors` of an earlier model's table, whose ids were `kept`."""
        self.load_state_dict(tensors, strict=False)


class BaseVocabulary(Vocabulary):
    """A base's own tables. They stay frozen: training works on a copy."""

    cap: float | None = None
    """If given, logits are squashed to within this of zero."""

    @abstractmethod
    def output_rows(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Weights [ids, width] and biases with which a plain softmax would come close to this."""

    @abstractmethod
    def tunable(self, kept: Tensor, side: Side) -> Vocabulary:
        """A copy of one side to train, which may leave all but the `kept` ids to the base."""


class Gradients(NamedTuple):
    features: Tensor
    rows: Tensor
    bias: Tensor


@torch.no_grad()
def softmax_gradients(
    features: Tensor, rows: Tensor, bias: Tensor, targets: Tensor, real: Tensor | None
) -> tuple[Tensor, Gradients]:
    """Total cross-entropy of `features @ rows.T + bias` and its gradients, a chunk at a time."""
    total, classes = bias.new_zeros(()), len(rows)
    if features.is_cuda and (spare := -classes % _ALIGNED_CLASSES):
        rows, bias = F.pad(rows, (0, 0, 0, spare)), F.pad(bias, (0, spare), value=-torch.inf)
    result = Gradients(torch.empty_like(features), torch.zeros_like(rows), torch.zeros_like(bias))
    if torch.is_autocast_enabled(features.device.type):
        low = torch.get_autocast_dtype(features.device.type)
        features, rows, bias = features.to(low), rows.to(low), bias.to(low)
    for part in row_slices(features, len(rows)):
        errors = torch.addmm(bias, features[part], rows.T).softmax(-1)
        right = targets[part, None]
        chance = errors.gather(-1, right)
        nats = -chance.float().clamp(min=1e-30).log()
        errors = errors.scatter_(-1, right, chance - 1).to(rows.dtype)
        if real is not None:
            nats, errors = nats * real[part, None], errors.mul_(real[part, None])
        total += nats.sum()
        result.features[part] = errors @ rows
        result.rows.add_(errors.T @ features[part])
        result.bias.add_(errors.sum(0))
    return total, Gradients(result.features, result.rows[:classes], result.bias[:classes])


class Drawn(NamedTuple):
    classes: Tensor
    """Ascending."""
    correction: Tensor
    """Added to each one's logit, so that it also stands for the classes that were not drawn."""


class ClassSampler:
    """Draws a batch's own targets, and other classes by frequency up to a fixed number."""

    def __init__(self, shares: Tensor, most: int) -> None:
        self._shares, self._most = shares, most
        self._weights = shares**0.75

    def suits(self, targets: Tensor) -> bool:
        """Not where sampling would save too little, or the targets might not fit."""
        saves = 2 * self._most <= len(self._shares)
        return saves and len(np.unique(targets.numpy())) <= 0.75 * self._most

    def draw(self, targets: Tensor) -> Drawn:
        # Priority sampling: class i is in the top k with probability weight[i] / threshold.
        priority = self._weights / torch.rand_like(self._weights).clamp(min=1e-12)
        top = priority.index_fill(0, targets, torch.inf).topk(self._most + 1)
        classes = top.indices[:-1].sort().values
        missed = (1 - self._weights[classes] / top.values[-1]).clamp(min=0)
        no_target = torch.exp(-len(targets) * self._shares[classes])
        return Drawn(classes, -torch.log1p(-missed * no_target))


class Shortlist(Vocabulary):
    """A softmax over the `kept` ids and the rest, whose share the frozen base divides."""

    kept: Tensor
    classes: Tensor

    def __init__(self, base: BaseVocabulary, kept: Tensor) -> None:
        super().__init__()
        self._base = (base,)  # In a tuple, so that it is not saved with this head.
        self.size, self.tied = len(kept) + 1, base.tied
        self.is_whole = len(kept) == base.size
        self._sampler: ClassSampler | None = None
        classes = kept.new_full((base.size,), len(kept))
        classes[kept] = torch.arange(len(kept), device=kept.device)
        self.register_buffer("kept", kept, persistent=False)
        self.register_buffer("classes", classes, persistent=False)
        rows, bias = base.output_rows(kept)
        # With nothing left over, the last class must get no probability.
        rest_bias = bias.mean(0, keepdim=True) - (1e4 if self.is_whole else 0)
        self.rows = nn.Parameter(torch.cat([rows, rows.mean(0, keepdim=True)]))
        self.bias = nn.Parameter(torch.cat([bias, rest_bias]))

    def embed(self, ids: Tensor) -> Tensor:
        if self.is_whole:
            return F.embedding(ids, self.rows)
        classes = self.classes[ids]
        in_rest = (classes == len(self.kept))[..., None]
        return torch.where(in_rest, self._base[0].embed(ids), F.embedding(classes, self.rows))

    @torch.no_grad()
    def take_over(self, kept: Tensor, tensors: Mapping[str, Tensor]) -> None:
        classes = F.pad(self.classes[kept], (0, 1), value=len(self.kept))
        own = {name: getattr(self, name).index_copy(0, classes, tensors[name]) for name in _TABLES}
        if self.is_whole:
            own["bias"][-1] = self.bias[-1]
        super().take_over(kept, {**tensors, **own})

    def class_log_probs(self, features: Tensor) -> Tensor:
        if cap := self._base[0].cap:
            return (_capped(F.linear(features, self.rows), cap) + self.bias).log_softmax(-1)
        return F.linear(features, _centred(self.rows), self.bias).float().log_softmax(-1)

    def _within_rest(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            logits = self._base[0].log_probs(features.float())
        return logits.masked_fill(self.classes < len(self.kept), -1e30).log_softmax(-1)

    def _rest_nats(self, features: Tensor, targets: Tensor) -> Tensor:
        return F.nll_loss(self._within_rest(features), targets, reduction="none")

    def log_probs(self, features: Tensor) -> Tensor:
        by_class = self.class_log_probs(features)
        if self.is_whole:
            return by_class[:, :-1]
        within = self._within_rest(features).masked_fill(self.classes < len(self.kept), 0)
        return within + by_class.index_select(-1, self.classes)

    @cached_property
    def _host_classes(self) -> Tensor:
        return self.classes.cpu()

    def _in_rest(self, ids: Tensor) -> Tensor:
        return (self._host_classes if ids.is_cpu else self.classes)[ids] == len(self.kept)

    def tails(self) -> list[Tail]:
        return [] if self.is_whole else [Tail(self._in_rest, self._rest_nats, len(self.classes))]

    def class_nats(self, features: Tensor, targets: Tensor) -> Tensor:
        return F.nll_loss(self.class_log_probs(features), self.classes[targets], reduction="none")

    @torch.no_grad()
    def score(self, features: Tensor, targets: Tensor) -> Tensor:
        if not (self._is_one_softmax and _is_plain_cpu(features)):
            return super().score(features, targets)
        pairs = zip(
            features.split(_TILE_ROWS), self.classes[targets].split(_TILE_ROWS), strict=True
        )
        nats = torch.cat([_tiled_nats(rows, self.rows, self.bias, own) for rows, own in pairs])
        return self._with_tails(nats, features, targets)

    @property
    def _is_one_softmax(self) -> bool:
        return not self._base[0].cap and self.size == len(self.bias)

    def loss_shape(self, targets: Tensor) -> LossShape:
        sampler = self._sampler if self._is_one_softmax else None
        suits = sampler is not None and sampler.suits(self._host_classes[targets])
        return super().loss_shape(targets)._replace(is_sampled=suits)

    def _learn_classes(
        self,
        features: Tensor,
        targets: Tensor,
        weight: Tensor,
        loss_shape: LossShape,
        real: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """With the softmax's gradient written out, so that nothing is kept."""
        if not self._is_one_softmax:
            return super()._learn_classes(features, targets, weight, loss_shape, real)
        rows, bias, classes = self.rows.detach(), self.bias.detach(), self.classes[targets]
        drawn = self._sampler.draw(classes) if self._sampler and loss_shape.is_sampled else None
        if drawn is not None:
            rows, bias = rows.index_select(0, drawn.classes), bias[drawn.classes] + drawn.correction
            classes = torch.searchsorted(drawn.classes, classes)
        total, gradients = softmax_gradients(features, _centred(rows), bias, classes, real)
        if drawn is not None:  # The correction must not flatter the reported loss.
            total += (drawn.correction[classes] * (1 if real is None else real)).sum()
        for parameter, gradient in ((self.rows, gradients.rows), (self.bias, gradients.bias)):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            if drawn is None:
                parameter.grad.addcmul_(gradient, weight)
            else:
                parameter.grad.index_add_(0, drawn.classes, gradient.mul_(weight))
        return total, gradients.features.mul_(weight)

    def class_counts(self, counts: Tensor) -> Tensor:
        """From the corpus's token `counts`, with a half added so that none is zero."""
        return torch.zeros_like(self.bias).index_add_(0, self.classes, counts.float()) + 0.5

    def _class_shares(self, counts: Tensor) -> Tensor:
        totals = self.class_counts(counts)
        return totals / totals.sum()

    def sample_classes(self, counts: Tensor, most: int) -> None:
        self._sampler = ClassSampler(self._class_shares(counts), most)

    @torch.no_grad()
    def calibrate(self, features: Tensor, counts: Tensor, settled: Tensor | None = None) -> None:
        wanted, step = self._class_shares(counts), torch.full_like(self.bias, 0.5)
        if settled is not None:
            step = torch.ones_like(step).index_fill(0, self.classes[settled], 0)
        used = -1 if self.is_whole else self.size
        for _ in range(3):
            parts = row_slices(features, self.size)
            predicted = sum(self.class_log_probs(features[part]).exp().sum(0) for part in parts)
            shift = (wanted * len(features) / (predicted + 1e-12)).log()
            self.bias[:used] += (step * shift)[:used]


def _capped(logits: Tensor, cap: float) -> Tensor:
    return cap * (logits.float() / cap).tanh()


def _centred(rows: Tensor) -> Tensor:
    """The same softmax from smaller logits: GPT-2's are near -100, too coarse in 16 bits."""
    return rows - rows.detach().mean(0) if torch.is_autocast_enabled(rows.device.type) else rows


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

    def class_log_probs(self, features: Tensor) -> Tensor:
        views = features[:, None] + self.shifts(features).unflatten(-1, (_MIXTURE_COMPONENTS, -1))
        prior = self.prior(features).float().log_softmax(-1)
        return (super().class_log_probs(views) + prior[..., None]).logsumexp(1)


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
        if self.cap:
            logits = _capped(F.linear(features, self._table()), self.cap)
            return (logits + self.bias).log_softmax(-1)
        return F.linear(features, self._table(), self.bias).float().log_softmax(-1)

    @torch.no_grad()
    def score(self, features: Tensor, targets: Tensor) -> Tensor:
        if self.cap or not _is_plain_cpu(features):
            return super().score(features, targets)
        pairs = zip(features.split(_TILE_ROWS), targets.split(_TILE_ROWS), strict=True)
        return torch.cat([_tiled_nats(rows, self._table(), self.bias, own) for rows, own in pairs])

    def output_rows(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        return self._table()[ids], self.bias[ids]

    def tunable(self, kept: Tensor, side: Side) -> Vocabulary:
        head = Shortlist(self, kept)
        if side == "input":
            head.rows.data[: len(kept)] = self.input[kept]
        return head
