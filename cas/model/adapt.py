"""Dynamic evaluation (Krause et al. 2018): the network learns from the text as it scores it."""

from collections.abc import Iterator
from copy import deepcopy

import torch
from torch import Tensor, nn

from cas.data.tokens import Tokens
from cas.model.backbones.interface import State
from cas.model.blend.blend import Scored
from cas.model.evaluation import Sample
from cas.model.heads import row_slices
from cas.model.model import LanguageModel
from cas.model.windows import Chunk, OnWindow, as_runs, collect_nats, split_into_chunks
from cas.records.metrics import Metrics, Protocol

_STEP_TOKENS = 32
"""At least: a step waits for the end of a window."""
_RATE_TIMES_WIDTH = 0.04
"""On PTB's validation text, near the best for bert-tiny and on the safe side for distilgpt2."""
_DECAY = 0.01
"""The share of the way back to the trained weights that each step goes."""
_AVERAGED_STEPS = 500


def evaluate_adapting(
    model: LanguageModel,
    tokens: Tokens,
    words: int | None = None,
    protocol: Protocol | None = None,
    on_window: OnWindow | None = None,
    rate: float | None = None,
) -> Metrics:
    """As `evaluate`, but a copy of the network trains on each window after scoring it.

    The text is read in order, and what is learnt carries over from one document to the next. Any
    blend is mixed in as it stands. By default the step size, `rate`, follows from the width.
    """
    rate = _RATE_TIMES_WIDTH / model.backbone.width if rate is None else rate
    learner = _Learner(model, protocol or model.spec.protocol, rate, on_window)
    sample = Sample(tokens, words)
    return sample.evaluation(
        collect_nats(learner.runs(sample), model.blend, sample.targets)
    ).metrics


class _DampedRms:
    """Krause's rule, with running averages in place of statistics of the training text."""

    def __init__(self, origins: dict[nn.Parameter, nn.Parameter], rate: float) -> None:
        """`origins` gives each weight that is to learn the value that it decays towards."""
        self._origins, self._rate, self._steps = origins, rate, 0
        self._squares = {own: torch.zeros_like(own) for own in origins}
        for own in origins:
            own.requires_grad_().grad = None

    @torch.no_grad()
    def step(self) -> None:
        self._steps += 1
        share = 1 / min(self._steps, _AVERAGED_STEPS)
        for own, squares in self._squares.items():
            if own.grad is not None:
                scale = squares.mul_(1 - share).addcmul_(own.grad, own.grad, value=share).sqrt()
                # Undamped, a weight that seldom has a gradient leaps: Adam gained a third as much.
                scale += scale.mean() + 1e-8
                own.lerp_(self._origins[own], _DECAY).addcdiv_(own.grad, scale, value=-self._rate)
                own.grad = None


class _Learner:
    def __init__(
        self, model: LanguageModel, protocol: Protocol, rate: float, on_window: OnWindow | None
    ) -> None:
        self._protocol, self._on_window = protocol, on_window
        # The base's own tables are large, and where there is a head they serve only rare tokens.
        shared = {id(part): part for part in (model.blend, model.vocabulary) if part is not None}
        self._model = deepcopy(model, shared).eval()
        for module in self._model.modules():
            if isinstance(module, nn.RNNBase):
                module.train().flatten_parameters()  # cuDNN has no gradient in evaluation mode.
        pairs = zip(self._model.named_parameters(), model.parameters(), strict=True)
        origins = {
            own: origin for (name, own), origin in pairs if not name.startswith("vocabulary.")
        }
        self._optimiser, self._unlearnt = _DampedRms(origins, rate), 0

    def runs(self, sample: Sample) -> Iterator[Scored]:
        sequences = (ids for group in sample.sequences() for ids in group)
        for chunks in split_into_chunks(sequences, self._protocol):
            for chunk in chunks:
                yield from self._read(chunk)

    @torch.enable_grad()
    def _read(self, chunk: Chunk) -> Iterator[Scored]:
        """Windows fall where static scoring puts them, so a rate of 0 gives its figure."""
        model, protocol = self._model, self._protocol
        ids = torch.tensor(chunk.ids, dtype=torch.long, device=model.device)[None]
        length = len(chunk.ids) - 1
        all_features, all_nats = [], []
        state: State = {}
        start = done = 0
        while done < length:
            stop = min(start + protocol.window, length)
            options = model.options(
                skip=done - start, stride=protocol.stride, memory=protocol.memory
            )
            features, state = model(ids[:, start:stop], state, options)
            state = {key: value.detach() for key, value in state.items()}
            is_new = stop > length - len(chunk.scored)
            all_nats.append(self._score(features[0], ids[0, done + 1 : stop + 1], is_new))
            all_features.append(features.detach())
            start, done = start + protocol.stride, stop
        return as_runs([chunk], [0], ids, torch.cat(all_features, 1), torch.cat(all_nats)[None])

    def _score(self, features: Tensor, targets: Tensor, learn: bool) -> Tensor:
        head = self._model.softmax
        nats = torch.cat(
            [head.nats(features[r], targets[r]) for r in row_slices(features, head.size)]
        )
        if learn:
            nats.sum().backward()
            self._unlearnt += len(targets)
            if self._on_window:
                self._on_window(len(targets))
        if self._unlearnt >= _STEP_TOKENS:
            self._optimiser.step()
            self._unlearnt = 0
        return nats.detach()
