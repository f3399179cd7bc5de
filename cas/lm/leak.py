"""The check that a model cannot see the tokens that it predicts."""

import torch

from cas.errors import CasError
from cas.lm.model import LanguageModel

_LENGTH = 8
_TOLERANCE = 1e-3


class LeakError(CasError):
    """A prediction depends on a later token, so the model's figures would be meaningless."""


@torch.no_grad()
def probe_for_leaks(model: LanguageModel) -> None:
    """Change later tokens, at several places: earlier log-probabilities must not move."""
    model.eval()
    length, size = min(_LENGTH, model.spec.window), model.spec.vocabulary_size
    plain = torch.randint(size, (length,), generator=torch.Generator().manual_seed(0))
    cuts = torch.tensor([length, 1, length // 2, length - 1])
    same = torch.arange(length) < cuts[:, None]
    ids = torch.where(same, plain, (plain + size // 2) % size).to(model.device)
    features, _ = model(ids)
    log_probs = model.softmax.log_probs(features.flatten(0, 1)).unflatten(0, ids.shape)
    moved = (log_probs - log_probs[0]).abs().amax(-1).cpu()[same].max()
    if moved > _TOLERANCE:
        raise LeakError(f"The model sees later tokens: earlier scores moved by {moved:.3g} nats.")
