from dataclasses import replace
from functools import cache

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from cas.exporting.folder import save_export
from cas.model.model import LanguageModel, Loaded
from cas.pretrained.weights import base_traits
from tests import tiny
from tests.model.models import lexicon_of, pin, spec_for, weights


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
