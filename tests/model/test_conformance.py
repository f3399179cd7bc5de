"""What every registered family must do. Adding one to `FAMILIES` enrols it here."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from cas.exporting.folder import load_export, save_export
from cas.model.backbones import FAMILIES
from cas.model.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from cas.model.evaluation import probe_for_leaks
from cas.model.windows import token_nats
from cas.pretrained.weights import base_traits, load_checkpoint, traits_of
from cas_spaces.coordinates.rnn import parse_rnn
from tests import tiny
from tests.model.models import (
    READERS,
    SAMPLED_READERS,
    assert_close,
    moved,
    predictions,
    random_ids,
    read,
    shaken,
    train,
    tunable,
    untuned,
    weights,
)

# Between them: each head, and each kind of RNN at each position.
SHAPES = {
    "pretrained": ("lstm:8@0", "gru:8@1", "lstm:8x2@2", "gru:8@3"),
    "linear": ("gru:8x2@0", "lstm:8@1", "gru:8@2", "lstm:8@3"),
    "mixture": ("lstm:8:plain@0", "lstm:8:plain@3"),
}
every_family = pytest.mark.parametrize("family", tiny.MAKERS)
every_reader = pytest.mark.parametrize(("family", "readout"), READERS)


SHAPED = [(*reader, "pretrained") for reader in READERS]
SHAPED += [(*reader, head) for reader in SAMPLED_READERS for head in ("linear", "mixture")]


@pytest.fixture(params=SHAPED, ids="-".join)
def shaped(request, pinned):
    family, readout, head = request.param
    base = pinned(family)
    return base, shaken(tunable(base, readout=readout, head=head, rnns=SHAPES[head]))


def test_every_family_has_a_tiny_model():
    assert tiny.OWN.keys() == FAMILIES.keys()


def test_probabilities_sum_to_one_and_agree_with_nats(shaped):
    _, model = shaped
    ids, targets = random_ids(model, 2, 8), random_ids(model, 16, seed=1)
    log_probs = read(model, ids)[0].flatten(0, 1)
    assert log_probs.shape == (16, model.spec.vocabulary_size)
    assert_close(log_probs.logsumexp(-1), torch.zeros(16))
    nats = model.softmax.nats(model(ids)[0].flatten(0, 1), targets)
    assert_close(nats, -log_probs[range(16), targets])


def test_a_token_moves_later_scores_and_no_earlier_ones(shaped):
    """Over three windows, so that carried state and memory are covered too."""
    _, model = shaped
    ids = random_ids(model, 20).int().numpy()
    places = np.arange(1, 20)
    variants = [np.where(np.arange(20) == place, (ids + 7) % 50, ids) for place in places]
    plain, *changed = token_nats(model, [ids, *variants])
    for place, nats in zip(places, changed, strict=True):
        np.testing.assert_allclose(nats[: place - 1], plain[: place - 1], atol=1e-4)
        assert place == 19 or np.abs(nats[place:] - plain[place:]).max() > 1e-6
    probe_for_leaks(model)


@pytest.mark.quick_for(*tiny.SAMPLED)
def test_batch_and_padding_change_no_score(shaped):
    _, model = shaped
    texts = [random_ids(model, length, seed=length).int().numpy() for length in (9, 2, 21, 5, 10)]
    together = token_nats(model, texts)
    for text, nats in zip(texts, together, strict=True):
        np.testing.assert_allclose(token_nats(model, [text])[0], nats, atol=1e-4)


@pytest.mark.quick_for(*tiny.SAMPLED)
def test_a_checkpoint_and_an_export_change_no_score(shaped, tmp_path):
    base, model = shaped
    write_checkpoint(tmp_path / "trial", Checkpoint(spec=model.spec, weights=model.tuned_tensors()))
    loaded = load_checkpoint(base, read_checkpoint(tmp_path / "trial"))
    save_export(tmp_path, loaded)
    for copy in (loaded.model, load_export(tmp_path).model):
        assert copy.spec == model.spec
        assert_close(predictions(copy), predictions(model), 1e-5)


@every_reader
def test_the_untuned_base_is_a_distribution_without_leaks(pinned, family, readout):
    model = untuned(pinned(family), readout=readout)
    assert_close(predictions(model).logsumexp(-1), torch.zeros(2, 8))
    probe_for_leaks(model)


@every_reader
@pytest.mark.quick_for(*tiny.SAMPLED)
def test_a_new_rnn_changes_no_prediction_and_then_learns(pinned, family, readout):
    base = pinned(family)
    model = shaken(tunable(base, readout=readout))
    for rnns in (SHAPES["pretrained"], SHAPES["linear"]):
        grown = moved(model, base, rnns=tuple(map(parse_rnn, rnns)))
        assert_close(predictions(grown), predictions(model), 1e-5)
        before = {name: p.clone() for name, p in grown.rnns.named_parameters()}
        assert not any(p.equal(before[name]) for name, p in train(grown).rnns.named_parameters())


@every_reader
@pytest.mark.quick_for(*tiny.SAMPLED)
def test_skipping_outputs_changes_none_of_the_others(pinned, family, readout):
    model = untuned(pinned(family), readout=readout)
    ids = random_ids(model, 2, 8)
    assert_close(read(model, ids, skip=5)[0], read(model, ids)[0][:, 5:])


@every_reader
def test_going_on_from_the_cache_equals_reading_at_once(pinned, family, readout):
    model = shaken(tunable(pinned(family), readout=readout, rnns=SHAPES["pretrained"]))
    ids, state, parts = random_ids(model, 2, 8), None, []
    for part in ids.split([3, 1, 1, 3], 1):
        log_probs, state = read(model, part, state, cache=True)
        parts.append(log_probs)
    assert_close(torch.cat(parts, 1), read(model, ids)[0])


@every_reader
@pytest.mark.quick_for(*tiny.SAMPLED)
def test_training_mode_differs_only_by_dropout(pinned, family, readout):
    base = pinned(family)
    model = shaken(tunable(base, readout=readout, rnns=("lstm:8@1",)))
    first, second = random_ids(model, 2, 2, 8)

    def after_a_window(model):
        return read(model, second, read(model, first)[1])[0]

    plain = after_a_window(model.eval())
    assert_close(after_a_window(model.train()), plain)
    dropping = moved(model, base, dropout=0.3)
    assert_close(after_a_window(dropping.eval()), plain)
    assert not after_a_window(dropping.train()).allclose(plain, atol=1e-2)


@every_reader
@pytest.mark.quick_for(*tiny.SAMPLED)
def test_low_precision_training_runs_and_stays_close(pinned, family, readout):
    model = shaken(tunable(pinned(family), readout=readout, rnns=SHAPES["pretrained"])).train()
    ids = random_ids(model, 2, 2, 8)
    exact, _ = model(ids[1], model(ids[0])[1])
    with torch.autocast("cpu", torch.bfloat16):
        rough, _ = model(ids[1], model(ids[0])[1])
    rough.square().mean().backward()
    assert (rough - exact).norm() < 0.1 * exact.norm()
    assert all(p.grad.isfinite().all() for p in model.backbone.blocks.parameters())


def _snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def _changed(model, before, prefix):
    tensors = model.state_dict().items()
    return any(
        not tensor.equal(before[name]) for name, tensor in tensors if name.startswith(prefix)
    )


@every_reader
def test_training_moves_exactly_the_unfrozen_blocks(pinned, family, readout):
    # Freezing the middle also shows that gradients pass through a frozen block.
    base = pinned(family)
    model = tunable(base, readout=readout, frozen=frozenset({1}))
    before, embedded = _snapshot(model), predictions(untuned(base))
    train(model)
    blocks = [_changed(model, before, f"backbone.blocks.{block}.") for block in range(3)]
    assert blocks == [True, False, True]
    assert not any(name.startswith("backbone.blocks.1.") for name in model.tuned_tensors())
    assert predictions(untuned(base)).equal(embedded), "Training changed the shared base."


@pytest.mark.parametrize(("family", "head"), sorted({(family, head) for family, _, head in SHAPED}))
@pytest.mark.quick_for(*tiny.SAMPLED)
def test_freezing_the_embeddings_midway_changes_no_prediction(pinned, family, head):
    base = pinned(family)
    model = train(tunable(base, head=head))
    frozen = moved(model, base, frozen_embeddings=True)
    assert_close(predictions(frozen), predictions(model), 1e-5)

    before = _snapshot(frozen)
    train(frozen)
    assert _changed(frozen, before, "head.")
    assert not _changed(frozen, before, ("inputs.", "backbone.embeddings.", "vocabulary."))

    thawed = moved(frozen, base, frozen_embeddings=False)
    assert_close(predictions(thawed), predictions(frozen), 1e-5)
    assert _changed(train(thawed), before, "inputs.")


@every_family
@pytest.mark.quick_for(*tiny.SAMPLED)
def test_a_block_trained_and_then_frozen_keeps_what_it_learned(pinned, family, tmp_path):
    base = pinned(family)
    model = train(moved(train(tunable(base)), base, frozen=frozenset({0, 2})))
    assert _changed(model, weights(base), "backbone.blocks.0.")
    write_checkpoint(tmp_path / "trial", Checkpoint(spec=model.spec, weights=model.tuned_tensors()))
    reloaded = load_checkpoint(base, read_checkpoint(tmp_path / "trial")).model
    assert_close(predictions(reloaded), predictions(model), 1e-5)


@every_reader
@pytest.mark.parametrize(
    ("rnns", "tracked"), [((), [False, False, True]), (("gru:8@1",), [False, True, True])]
)
@pytest.mark.quick_for(*tiny.SAMPLED)
def test_no_backward_pass_below_the_lowest_trainable_weight(pinned, family, readout, rnns, tracked):
    frozen = {"frozen": frozenset({0, 1}), "frozen_embeddings": True}
    model, seen = tunable(pinned(family), readout=readout, rnns=rnns, **frozen), []
    for block in model.backbone.blocks:
        block.register_forward_hook(
            lambda _, __, result: seen.append(result[0].requires_grad), prepend=True
        )
    model.train()(random_ids(model, 2, 8))
    assert seen == tracked


@every_family
@pytest.mark.quick_for(*tiny.SAMPLED)
def test_adapters_alone_train_and_are_merged_on_export(pinned, family, tmp_path):
    base = pinned(family)
    plain = shaken(tunable(base))
    model = moved(plain, base, adapter=4, frozen=frozenset({1}))
    assert_close(predictions(model), predictions(plain), 1e-5)
    before = _snapshot(model)
    after = train(model).state_dict()
    changed = {n for n in after if ".blocks." in n and not after[n].equal(before[n])}
    assert changed == {n for n in after if ".lora_" in n}
    assert {name.split(".")[2] for name in changed} == {"0", "2"}
    for changes in ({"adapter": 0}, {"adapter": 8}, {"frozen": frozenset({0})}):
        assert_close(predictions(moved(model, base, **changes)), predictions(model))
    save_export(
        tmp_path, load_checkpoint(base, Checkpoint(spec=model.spec, weights=model.tuned_tensors()))
    )
    exported = load_export(tmp_path).model
    assert not any("lora" in name for name in exported.state_dict())
    assert_close(predictions(exported), predictions(model))


@pytest.mark.parametrize(
    ("family", "expected"), [("bert", True), ("gpt2", True), ("llama", False), ("qwen3", False)]
)
def test_a_base_takes_dropout_if_it_was_pretrained_with_it_or_not_at_all(pinned, family, expected):
    base = pinned(family)
    assert base_traits(base).takes_dropout is expected
    assert traits_of("blank", base.manifest.config, 50, pretrained=False).takes_dropout


@every_family
def test_traits_describe_the_built_model(pinned, family):
    traits, model = base_traits(pinned(family)), untuned(pinned(family))
    built = sum(p.numel() for p in model.backbone.blocks.parameters())
    assert 0 <= built - traits.parameters < traits.depth
    assert (traits.depth, traits.width) == (3, model.backbone.width)
    assert model(random_ids(model, 1, 2))[0].shape[-1] == model.backbone.feature_width


@every_reader
@pytest.mark.quick_for(*tiny.SAMPLED)
def test_the_longest_window_can_be_read(pinned, family, readout):
    base = pinned(family)
    window = min(base_traits(base).max_window, 200)
    model = untuned(base, readout=readout, window=window)
    ids = random_ids(model, 2 * window + 2).int().numpy()
    (nats,) = token_nats(model, [ids], replace(model.spec.protocol, stride=window))
    assert np.isfinite(nats).all()
