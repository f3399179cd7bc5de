"""Small helpers for building, reading and training tiny models."""

from dataclasses import replace
from functools import cache

import torch

from cas.data.lexicon import Lexicon
from cas.data.text import Corpus, Segment
from cas.data.tokens import open_tokens, tokenise
from cas.model.backbones import FAMILIES
from cas.model.model import LanguageModel, ModelSpec
from cas.pretrained.hub import locate
from cas.pretrained.pinning import pin_published
from cas.pretrained.weights import base_traits, load_weights
from cas_spaces.architecture import Architecture
from cas_spaces.coordinates.rnn import parse_rnn
from tests import tiny

READERS = [(name, readout) for name, family in FAMILIES.items() for readout in family.readouts]
READERS += [(name, "shift") for name in tiny.GENERIC]
SAMPLED_READERS = [reader for reader in READERS if reader[0] in tiny.SAMPLED]


def pin(folder):
    return pin_published(str(folder), locate(str(folder)))


@cache
def weights(base):
    return load_weights(base)


def spec_for(base, window=8, stride=None, rnns=(), **choices):
    manifest, traits = base.manifest, base_traits(base)
    choices = {"memory": traits.memory, "rnns": tuple(map(parse_rnn, rnns))} | choices
    architecture = Architecture(base=base.name, depth=traits.depth, **choices)
    traits.check(architecture)
    return ModelSpec(
        config=manifest.config,
        vocabulary_size=manifest.vocabulary_size,
        conventions=manifest.conventions,
        architecture=architecture,
        window=window,
        stride=stride or (window if architecture.memory else window // 2),
    )


def untuned(base, **choices):
    return LanguageModel(spec_for(base, **choices), weights(base))


def tunable(base, **choices):
    """Ready to train, with a head that keeps every other id."""
    torch.manual_seed(0)
    spec = spec_for(base, **choices)
    kept = torch.arange(0, spec.vocabulary_size, 1 if spec.architecture.scores_every_id else 2)
    return LanguageModel(spec, weights(base), {"kept": kept}, trainable=True)


def shaken(model):
    """As if trained: a new RNN adds nothing, and so would hide any fault of its own."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def moved(model, base, **changes):
    """The model that a move makes of this one, with its weights inherited."""
    spec = replace(model.spec, architecture=replace(model.spec.architecture, **changes))
    return LanguageModel(spec, weights(base), model.tuned_tensors(), trainable=True)


def random_ids(model, *shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(model.spec.config["vocab_size"], shape, generator=generator)


@torch.no_grad()
def read(model, ids, state=None, **options):
    """Log-probabilities [batch, outputs, vocabulary], and the next state."""
    features, state = model(ids, state, model.options(**options))
    return model.softmax.log_probs(features.flatten(0, 1)).unflatten(0, features.shape[:2]), state


def predictions(model):
    return read(model.eval(), random_ids(model, 2, 8))[0]


def train(model, steps=2):
    """Plain gradient steps. A new RNN's cell gets its first gradient in the second."""
    optimiser = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.05)
    for step in range(steps):
        ids = random_ids(model, 3, 9, seed=step)
        features, _ = model.train()(ids[:, :-1])
        model.softmax.nats(features.flatten(0, 1), ids[:, 1:].flatten()).mean().backward()
        optimiser.step()
        optimiser.zero_grad()
    return model.eval()


def corpus_of(layout="stream", unit="word", **splits):
    """Each split is a list of lines, or of segments."""
    segments = {
        split: [line if isinstance(line, Segment) else Segment(line) for line in lines]
        for split, lines in splits.items()
    }
    readers = {split: lines.__iter__ for split, lines in segments.items()}
    return Corpus(name="text", layout=layout, unit=unit, fingerprint=repr(splits), splits=readers)


def lexicon_of(base, **conventions):
    return Lexicon(base.tokenizer_file, replace(base.manifest.conventions, **conventions))


def tokens_of(base, lines, layout="stream"):
    return open_tokens(tokenise(corpus_of(layout, test=lines), lexicon_of(base)), "test")


def assert_close(ours, theirs, tolerance=1e-4):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)
