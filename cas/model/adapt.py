"""Dynamic evaluation (Krause et al. 2018): the network learns from the text as it scores it."""

from collections.abc import Iterator
from copy import deepcopy
from itertools import chain

import torch
from torch import Tensor, nn

from cas.data.tokens import Tokens
from cas.model.blend.blend import Scored
from cas.model.evaluation import Sample
from cas.model.model import LanguageModel
from cas.model.windows import OnWindow, as_runs, collect_nats, read_windows, split_into_chunks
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
    protocol: Protocol | None = None,
    on_window: OnWindow | None = None,
) -> Metrics:
    """As `evaluate`, but a copy of the network trains on each window after scoring it.

    The text is read in order, and what is learnt carries over from one document to the next. Any
    blend is mixed in as it stands.
    """
    sample = Sample(tokens)
    runs = _adapting_runs(model, sample, protocol or model.spec.protocol, on_window)
    return sample.evaluation(collect_nats(runs, model.blend, sample.targets)).metrics


@torch.enable_grad()
def _adapting_runs(
    model: LanguageModel, sample: Sample, protocol: Protocol, on_window: OnWindow | None
) -> Iterator[Scored]:
    """Windows fall where static scoring puts them, so a rate of 0 gives its perplexity."""
    # The base's own tables are large, and where there is a head they serve only rare tokens.
    shared = {id(part): part for part in (model.blend, model.vocabulary) if part is not None}
    learner = deepcopy(model, shared).eval()
    for module in learner.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()  # cuDNN wants them in one piece, and a copy's are not.
    pairs = zip(learner.named_parameters(), model.parameters(), strict=True)
    origins = {own: origin for (name, own), origin in pairs if not name.startswith("vocabulary.")}
    optimiser = _DampedRms(origins, _RATE_TIMES_WIDTH / model.backbone.width)
    sequences = chain.from_iterable(sample.sequences())
    for chunk in chain.from_iterable(split_into_chunks(sequences, protocol)):
        ids = torch.tensor(chunk.ids, dtype=torch.long, device=model.device)[None]
        length, all_features, all_nats = len(chunk.ids) - 1, [], []
        for new, features in read_windows(learner, ids, torch.tensor([length]), protocol):
            nats = learner.softmax.nats(features[0], ids[0, 1:][new])
            if new.stop > length - len(chunk.scored):  # Earlier windows only fill the memory.
                optimiser.learn(nats)
                if on_window:
                    on_window(len(nats))
            all_features.append(features.detach())
            all_nats.append(nats.detach())
        yield from as_runs([chunk], [0], ids, torch.cat(all_features, 1), torch.cat(all_nats)[None])


class _DampedRms:
    """Krause's rule, with running averages in place of statistics of the training text."""

    def __init__(self, origins: dict[nn.Parameter, nn.Parameter], rate: float) -> None:
        """`origins` gives each weight that is to learn the value that it decays towards."""
        self._origins, self._rate, self._steps, self._tokens = origins, rate, 0, 0
        self._squares = {own: torch.zeros_like(own) for own in origins}
        for own in origins:
            own.requires_grad_().grad = None

    @torch.no_grad()
    def learn(self, nats: Tensor) -> None:
        """Add the gradient of these tokens' nats, and take a step once there are enough."""
        nats.backward(torch.ones_like(nats))
        self._tokens += len(nats)
        if self._tokens < _STEP_TOKENS:
            return
        self._steps, self._tokens = self._steps + 1, 0
        share = 1 / min(self._steps, _AVERAGED_STEPS)
        for own, squares in self._squares.items():
            if own.grad is not None:
                scale = squares.mul_(1 - share).addcmul_(own.grad, own.grad, value=share).sqrt()
                # Undamped, a weight that seldom has a gradient leaps: Adam gained a third as much.
                scale += scale.mean() + 1e-8
                own.lerp_(self._origins[own], _DECAY).addcdiv_(own.grad, scale, value=-self._rate)
                own.grad = None
