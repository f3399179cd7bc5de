import math
from dataclasses import replace

import pytest
import torch

from cas.data.tokens import open_tokens
from cas.model.model import LanguageModel
from cas.records.plans import Recipe
from cas_spaces.architecture import Architecture
from cas_spaces.coordinates.rnn import parse_rnn
from cas_workers.training.l2sp import L2SP, STEPS_PER_DECAY
from cas_workers.training.trainer import Trainer, first_checkpoint, model_spec
from cas_workers.training.worker import set_up

RECIPE = Recipe(window=16, stride=16, batch_tokens=128)


def parts(made, **changes):
    architecture = Architecture(base="tiny", depth=3, learning_rate=3e-3, **changes)
    spec, train = model_spec(made, architecture, RECIPE), open_tokens(made.tokens_folder, "train")
    return spec, set_up(made, "cpu"), first_checkpoint(spec, train), train


@pytest.mark.parametrize(
    ("changes", "tables"),
    [
        ({}, {"head.rows"}),
        ({"head": "mixture", "rnns": (parse_rnn("lstm:8@1"),)}, {"head.rows"}),
        ({"head": "linear"}, {"inputs.rows"}),
        ({"frozen": frozenset({1}), "frozen_embeddings": True}, {"head.rows"}),
    ],
)
def test_pretrained_matrices_that_train_are_pulled_back_and_rare_tokens_hardest(
    inputs, changes, tables
):
    spec, base, start, train = parts(inputs(), **changes)
    model = LanguageModel(spec, base, start.weights, trainable=True)
    homes = {name: p.detach().clone() for name, p in model.named_parameters()}
    counts = torch.from_numpy(train.counts(spec.vocabulary_size))
    l2sp = L2SP(model, base, counts, rate=0.02)
    for parameter in model.parameters():
        parameter.data = parameter.data + 1
    l2sp.decay(share_of_peak_rate=0.5)
    force = 0.01 * STEPS_PER_DECAY
    for name, parameter in model.named_parameters():
        away = parameter.detach() - homes[name]
        if name in tables:
            expected = torch.exp(-force * (1 + 45 / (counts[model.kept] + 0.5)))
            torch.testing.assert_close(away[:-1], expected[:, None].expand_as(away[:-1]))
        else:
            held = name.startswith("backbone.") and parameter.requires_grad and away.ndim > 1
            torch.testing.assert_close(away, torch.full_like(away, math.exp(-force * held)))


@pytest.mark.parametrize("family", ["bert", "gpt2", "transfo-xl"])
def test_with_l2sp_a_model_learns_but_strays_less(inputs, family):
    spec, base, start, train = parts(inputs(family))

    def strayed(l2sp_rate):
        trainer = Trainer(spec, base, start, train, replace(RECIPE, l2sp_rate=l2sp_rate), seed=0)
        nats = [float(trainer.train_step(1)) for _ in range(24)]
        assert sum(nats[-4:]) < sum(nats[:4])
        tuned = trainer.model.tuned_tensors()
        return sum((tuned[name] - base[name]).square().sum() for name in tuned.keys() & base.keys())

    assert strayed(l2sp_rate=0.2 * len(train) / RECIPE.batch_tokens) < 0.5 * strayed(l2sp_rate=0)
