from dataclasses import replace
from functools import cache

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from cas.exporting.folder import save_export
from cas.inference.model import Model
from cas.model.model import LanguageModel, Loaded
from cas.pretrained.weights import base_traits
from tests import tiny
from tests.model.models import lexicon_of, pin, spec_for, weights

LINES = (
    "he is a 62-year-old man",
    "pressure 120/80 today",
    "send an e-mail now",
    "i don't know",
    "well, maybe not",
    "she is unbelievable today",
    "привет мир",
    "नमन करना",
    "我的人生",
)


@pytest.fixture(scope="session")
def pinned(tiny_base):
    return cache(lambda family: pin(tiny_base(family)))


@pytest.fixture(scope="session")
def learned(pinned):
    """Gives a family's tiny model, with an RNN, after a moment's training on the toy sentences."""

    @cache
    def loaded(family="bert", lines=None, **conventions):
        base = pinned(family)
        lexicon = lexicon_of(base, **conventions)
        spec = spec_for(base, window=16, rnns=["lstm:16@2"], readout=base_traits(base).readouts[-1])
        end = lexicon.conventions.end_id
        rows = [lexicon.spell(lexicon.split(line)).ids for line in lines or tiny.sentences(400)]
        rows = [torch.tensor([end, *ids, end][: spec.window + 1]) for ids in rows]
        torch.manual_seed(0)
        model = LanguageModel(
            replace(spec, conventions=lexicon.conventions),
            weights(base),
            {"kept": torch.cat(rows).unique()},
            trainable=True,
        )
        _fit(model, pad_sequence(rows, batch_first=True, padding_value=-1))
        return Loaded(model, lexicon)

    return loaded


@pytest.fixture(scope="session")
def exported(learned, tmp_path_factory):
    @cache
    def folder(family="bert"):
        path = tmp_path_factory.mktemp("export")
        save_export(path, learned(family))
        return path

    return folder


@pytest.fixture(scope="session")
def reciting(published):
    """Gives a model that has learned some lines by heart."""

    @cache
    def model(family, lines=LINES, **conventions):
        base = pin(published(family))
        lexicon = lexicon_of(base, **conventions)
        spec = spec_for(base, window=32, readout=base_traits(base).readouts[0])
        spec, end = replace(spec, conventions=lexicon.conventions), lexicon.conventions.end_id
        rows = [torch.tensor([end, *lexicon.spell(lexicon.split(line)).ids, end]) for line in lines]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
        torch.manual_seed(0)
        network = LanguageModel(spec, weights(base), {"kept": torch.cat(rows).unique()}, True)
        optimiser = torch.optim.Adam([p for p in network.parameters() if p.requires_grad], lr=0.01)
        for _ in range(100):
            features, real = network(ids[:, :-1].clamp(0))[0], ids[:, 1:] >= 0
            network.softmax.nats(features[real], ids[:, 1:][real]).mean().backward()
            optimiser.step()
            optimiser.zero_grad()
        return Model(Loaded(network.requires_grad_(False), lexicon))

    return model


def _fit(model, rows, steps=60):
    optimiser = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01)
    for _ in range(steps):
        ids = rows[torch.randint(len(rows), (16,))]
        features, _ = model.train()(ids[:, :-1].clamp(0))
        real = ids[:, 1:] >= 0
        model.softmax.nats(features[real], ids[:, 1:][real]).mean().backward()
        optimiser.step()
        optimiser.zero_grad()
    model.eval().requires_grad_(False)
