"""The conformance suite. Registering a coordinate enrols it."""

import shlex
from dataclasses import fields, replace
from functools import reduce
from random import Random

import pytest
import torch
import typer
from hypothesis import given, settings
from hypothesis import strategies as st

from cas.cli.main import app
from cas.controller.costs import Cost
from cas.data.tokens import open_tokens
from cas.pretrained.weights import base_traits
from cas.records.plans import Recipe
from cas.values import from_json, to_json
from cas_spaces.architecture import (
    Architecture,
    describe_move,
    in_words,
    parameters,
    parse_flags,
    train_flags,
)
from cas_spaces.coordinates import COORDINATES
from cas_spaces.coordinates.interface import Range
from cas_spaces.coordinates.pruning import Width
from cas_spaces.space import PRESETS, Space, load_space
from cas_workers.training.trainer import Trainer, first_checkpoint, model_spec
from cas_workers.training.worker import set_up
from tests.controller.world import workload
from tests.spaces.test_space import TRAITS
from tests.training.prepared import job_inputs

pytestmark = pytest.mark.parametrize("coordinate", COORDINATES.values(), ids=COORDINATES)

START = Architecture(base="b", depth=6, memory=16, readout="query", dropout=0.1)
RECIPE = Recipe(window=16, stride=16, batch_tokens=64, l2sp_rate=10)
TRAIN = typer.main.get_command(app).commands["train"]

SETTLED = st.fixed_dictionaries(
    {},
    optional={
        "keep_blocks": st.just((0, 1, 2, 5, 7, 8)),
        "feed_forward": st.just(0.5),
        "vocabulary": st.just("corpus"),
        "precision": st.just("int8"),
        "target": st.just("onnx"),
    },
)


@st.composite
def architectures(draw, space=None):
    """Wherever a walk of moves leads."""
    space, rng = space or Space(), Random(draw(st.integers(0, 99)))
    at = space.nearest(START, TRAITS)
    for name in draw(st.lists(st.sampled_from(list(COORDINATES)), max_size=8)):
        at = rng.choice(space.neighbours(name, at, TRAITS, rng) or [at])
    settled = draw(SETTLED)
    if "feed_forward" not in settled and draw(st.booleans()):
        settled["widths"] = (Width(2, 0), Width(0, 16), *[Width(4, 64)] * 4)
    return replace(at, **settled)


def own_fields(coordinate):
    return set(coordinate.parse(coordinate.format(START)))


def changed(old, new):
    return {f.name for f in fields(old) if getattr(old, f.name) != getattr(new, f.name)}


def test_it_shares_no_name_with_another(coordinate):
    others = [other for other in COORDINATES.values() if other is not coordinate]
    for other in others:
        assert own_fields(coordinate).isdisjoint(own_fields(other))
        assert coordinate.parameters(START).keys().isdisjoint(other.parameters(START))
        assert coordinate.title != other.title and coordinate.order != other.order
    assert coordinate.title in in_words(START)
    claimed = own_fields(coordinate).union(*map(own_fields, others))
    assert vars(START).keys() - claimed == {"base", "depth"}


@settings(max_examples=settings().max_examples // 2)
@given(data=st.data(), preset=st.sampled_from(PRESETS))
def test_its_moves_are_sound_and_named_and_stay_in_the_space(coordinate, data, preset):
    space = load_space(preset)
    at = data.draw(architectures(space))
    for moved in space.neighbours(coordinate.name, at, TRAITS, Random(0)):
        TRAITS.check(moved)
        assert changed(at, moved) & own_fields(coordinate)
        assert space.nearest(moved, TRAITS) == moved
        assert coordinate.describe(at, moved) and describe_move(at, moved) != "control"
        assert parameters(moved) != parameters(at)


@settings(max_examples=settings().max_examples // 2)
@given(architectures())
def test_it_survives_json_its_keyword_and_a_printed_command(coordinate, at):
    def own(values):
        return {name: values[name] for name in own_fields(coordinate)}

    assert from_json(Architecture, to_json(at), "test") == at
    assert own(parse_flags({coordinate.keyword: coordinate.format(at)})) == own(vars(at))
    words = [*shlex.split(train_flags(at)), "--budget", "1h", "--out", "model"]
    typed = TRAIN.make_context("train", words).params[coordinate.keyword]
    flags = {coordinate.keyword: typed} if coordinate.words(at) else {}
    again = Architecture(base="b", depth=6, **parse_flags(flags))
    assert own(vars(again)) == own(vars(at))


@settings(max_examples=settings().max_examples // 2)
@given(architectures(), architectures())
def test_its_parameters_lie_in_ranges_that_never_change(coordinate, one, other):
    ours, theirs = coordinate.parameters(one), coordinate.parameters(other)
    for name, (value, domain) in ours.items():
        assert domain.low <= value <= domain.high if isinstance(domain, Range) else value in domain
        assert theirs.get(name, (None, domain))[1] == domain


@pytest.mark.parametrize("preset", PRESETS)
def test_a_sampler_reaches_only_what_the_space_allows(coordinate, preset):
    space, rng = load_space(preset), Random(0)
    start = space.nearest(START, TRAITS)
    edits = coordinate.dimensions(start, space, TRAITS).values()
    drawn = {reduce(lambda at, own: rng.choice(own)(at), edits, start) for _ in range(40)}
    assert all(changed(start, each) <= own_fields(coordinate) for each in drawn)
    moves = space.neighbours(coordinate.name, start, TRAITS, rng)
    assert (len({space.nearest(each, TRAITS) for each in drawn}) > 1) == bool(moves)


@pytest.fixture(scope="module")
def trainer(tiny_base, corpus_folder):
    """XLNet has every coordinate. Gives a trainer from the first checkpoint, or from `parent`."""
    inputs = job_inputs(tiny_base("xlnet"), corpus_folder)
    train, base = open_tokens(inputs.tokens_folder, "train"), set_up(inputs, "cpu")

    def make(architecture, parent=None):
        spec = model_spec(inputs, architecture, RECIPE)
        start = parent or first_checkpoint(spec, train)
        return Trainer(spec, base, start, train, RECIPE, 0, torch.float32)

    make.traits = base_traits(inputs.base)
    make.start = replace(START, depth=make.traits.depth, learning_rate=3e-3)
    return make


def likeliest_move(coordinate, trainer):
    if not coordinate.is_searched:
        pytest.skip("It is settled before training: tests/search/test_limited.py tries it.")
    return Space().neighbours(coordinate.name, trainer.start, trainer.traits, Random(0))[0]


def log_probs(model):
    with torch.no_grad():
        return model.softmax.log_probs(model.eval()(torch.arange(5, 13)[None])[0][0])


def trained(trainer, steps=8):
    for _ in range(steps):
        trainer.train_step(1)
    return trainer


def test_its_move_changes_what_training_gives(coordinate, trainer):
    moved = likeliest_move(coordinate, trainer)
    plain, other = (log_probs(trained(trainer(a)).model) for a in (trainer.start, moved))
    assert not torch.allclose(plain, other, atol=1e-4)


def test_its_cost_follows_the_weights_that_it_trains(coordinate, trainer):
    def counts(architecture):
        model = trainer(architecture).model
        built = sum(
            p.numel()
            for name, p in model.named_parameters()
            if p.requires_grad and not name.startswith(("head.", "inputs.", "backbone.embeddings"))
        )
        sized = replace(workload(), traits=trainer.traits, classes=0)
        return built, Cost(sized, RECIPE, architecture).trainable_parameters

    moves = Space().neighbours(coordinate.name, trainer.start, trainer.traits, Random(0))
    for built, foretold in map(counts, moves[:3]):
        assert foretold == pytest.approx(built, rel=0.05)
