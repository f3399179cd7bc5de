"""The cost model's memory, against what autograd really keeps."""

from dataclasses import replace

import pytest
import torch

from cas.controller.costs import Cost
from cas.data.lexicon import Conventions
from cas.model.model import LanguageModel, ModelSpec
from cas.pretrained.weights import random_tensors, traits_of
from cas.records.plans import Recipe
from cas_spaces.architecture import Architecture
from tests.controller.world import workload

SHAPE = {"d_model": 256, "d_embed": 256, "d_inner": 1024, "n_head": 4, "d_head": 64, "n_layer": 2}


@pytest.mark.parametrize("memory", [64, 1600])
def test_the_activations_of_a_memory_are_counted(memory):
    config = SHAPE | {"model_type": "transfo-xl", "vocab_size": 50}
    architecture = Architecture(base="b", depth=2, memory=memory)
    shared = {"window": 64, "stride": 64}
    spec = ModelSpec(
        config=config,
        vocabulary_size=50,
        conventions=Conventions(end_id=0, unknown_id=1),
        architecture=architecture,
        **shared,
    )
    model = LanguageModel(spec, random_tensors(config, 0), {"kept": torch.arange(9)}, True).train()
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(torch.zeros(4, 64, dtype=torch.long))
    weights = {each.untyped_storage().data_ptr() for each in model.parameters()}
    held = sum(kept[at].untyped_storage().nbytes() for at in kept.keys() - weights)
    sized = replace(workload(), traits=traits_of("b", config, 50))
    foretold = Cost(sized, Recipe(batch_tokens=256, **shared), architecture).block_activation_bytes
    assert 2 * foretold == pytest.approx(held, rel=0.25)
