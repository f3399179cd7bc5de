"""The learning rate of an adapter."""

from types import SimpleNamespace

import pytest
import torch

from cas.model.adapter import Adapted
from cas_workers.training.optimiser import Optimiser

RATE = 1e-4


@pytest.mark.parametrize(
    ("width", "age", "boost"),
    [(128, 0, 8), (576, 0, 18), (768, 500, 24), (768, 2000, 12), (768, 10**6, 8), (2048, 0, 24)],
)
def test_an_adapter_learns_faster_in_a_wide_base_while_it_is_young(width, age, boost):
    layer = Adapted(torch.nn.Linear(width, 2), rank=4)
    model = torch.nn.ModuleDict({"layer": layer})
    model.spec = SimpleNamespace(architecture=SimpleNamespace(learning_rate=RATE))
    model.backbone, model.device = SimpleNamespace(width=width), torch.device("cpu")
    optimiser, bias = Optimiser(model, 0.0, torch.float32), layer.bias.detach().clone()
    optimiser.age = age
    for parameter in (layer.lora_up, layer.bias):
        parameter.grad = torch.ones_like(parameter)
    optimiser.step(1.0)
    # Adam's first step is as long as the learning rate.
    assert -layer.lora_up.mean().item() == pytest.approx(boost * RATE, rel=1e-2)
    assert (bias - layer.bias).mean().item() == pytest.approx(RATE, rel=1e-2)
