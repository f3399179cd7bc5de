"""Fused AdamW whose state is kept by parameter name, so that a snapshot can hold it."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from cas.model.adapter import DOWN, UP
from cas.model.model import LanguageModel

_BETAS = (0.9, 0.98)
_MAX_GRADIENT_NORM = 1.0
_RNN_RATE_TIMES_WIDTH = 0.4
"""A new RNN has everything to learn, so it does not share a large base's small learning rate."""
_ADAPTER_BOOSTS, _WIDTH_PER_BOOST, _YOUNG_STEPS = (8, 24), 32, 500
_MOMENTS = ("exp_avg", "exp_avg_sq")


def adapter_boost(width: int, age: int) -> float:
    """An adapter's learning rate, as a multiple of the base's.

    Its step moves a matrix far less than the matrix's own step would: the more so in a wide base,
    and while its factors, one of which starts at zero, are still small.
    """
    least, most = _ADAPTER_BOOSTS
    fading = math.sqrt(_YOUNG_STEPS / max(_YOUNG_STEPS, age))
    return max(least, min(most, width / _WIDTH_PER_BOOST) * fading)


class Optimiser:
    def __init__(self, model: LanguageModel, weight_decay: float, precision: torch.dtype) -> None:
        self._parameters = {n: p for n, p in model.named_parameters() if p.requires_grad}
        rate = model.spec.architecture.learning_rate
        self._width = model.backbone.width
        rnn_rate = max(rate, _RNN_RATE_TIMES_WIDTH / self._width)
        groups: dict[tuple[float, float, bool], list[Tensor]] = {}
        for name, parameter in self._parameters.items():
            peak = rnn_rate if name.startswith("rnns.") else rate
            key = peak, weight_decay * (parameter.ndim > 1), name.endswith((DOWN, UP))
            groups.setdefault(key, []).append(parameter)
        listed = [
            {"params": own, "peak": peak, "weight_decay": decay, "is_adapter": is_adapter}
            for (peak, decay, is_adapter), own in groups.items()
        ]
        self._adam = torch.optim.AdamW(listed, betas=_BETAS, fused=True)
        self._scaler = torch.amp.GradScaler(model.device.type, enabled=precision == torch.float16)
        self.age = 0
        """Steps taken since the state was new."""
        self._one = torch.ones((), device=model.device)

    @property
    def loss_scale(self) -> Tensor:
        """What the loss must be multiplied by, so that float16 gradients do not vanish."""
        return self._scaler.scale(self._one)

    def step(self, share_of_peak_rate: float) -> None:
        self._scaler.unscale_(self._adam)
        torch.nn.utils.clip_grad_norm_(self._parameters.values(), _MAX_GRADIENT_NORM, foreach=True)
        for group in self._adam.param_groups:
            boost = adapter_boost(self._width, self.age) if group["is_adapter"] else 1
            group["lr"] = share_of_peak_rate * group["peak"] * boost
        self._scaler.step(self._adam)
        self._scaler.update()
        self.age += 1
        self._adam.zero_grad()

    def tensors(self, exact: bool) -> dict[str, Tensor]:
        """The state, with moments rounded to half the size unless it must be `exact`."""
        return {
            f"{name}/{key}": value if exact or key not in _MOMENTS else value.bfloat16()
            for name, parameter in self._parameters.items()
            for key, value in self._adam.state.get(parameter, {}).items()
        }

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        """Take up whatever state there is for the parameters that train now."""
        for name, parameter in self._parameters.items():
            if f"{name}/step" in tensors:
                self._adam.state[parameter] = {
                    key: tensors[f"{name}/{key}"].to(parameter.device, torch.float32, copy=True)
                    for key in ("step", *_MOMENTS)
                }
                self.age = max(self.age, int(tensors[f"{name}/step"]))
