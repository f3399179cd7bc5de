"""A step has static shapes and never waits for the device, as far as a CPU can show."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from cas.data.tokens import open_tokens
from cas.model.backbones import FAMILIES, interface, layers
from cas.model.devices import is_out_of_memory
from cas.records.plans import Recipe
from cas_spaces.architecture import Architecture
from cas_spaces.coordinates.pruning import Width
from cas_workers.training.batches import Batch
from cas_workers.training.fast_paths import COMPILED, wanted_paths
from cas_workers.training.step import add_gradients, make_step
from cas_workers.training.trainer import Trainer, first_checkpoint, model_spec
from cas_workers.training.worker import set_up
from tests.controller.world import World, workload
from tests.model.models import pin, shaken, tunable
from tests.training import mock_gpu

WEIGHT = torch.tensor(0.1)
RECIPE = Recipe(window=16, stride=8, batch_tokens=64, sampled_classes=12, l2sp_rate=0.3)
CASES = [(name, {"readout": family.readouts[-1]}) for name, family in FAMILIES.items()]
CASES += [("bert", {"rnns": ("gru:8@1", "lstm:8@3"), "head": "mixture", "adapter": 2})]


def batch_of(model, seed, rows=9, inputs=7):
    rng = np.random.default_rng(seed)
    ids = rng.integers(model.spec.vocabulary_size, size=(rows, inputs + 1))
    return Batch(ids, rng.integers(1, inputs + 1, rows), fresh=True, is_ragged=True)


def outcome(model, step):
    model.zero_grad()
    nats, _ = add_gradients(model, torch.float32, step)
    return nats, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize(("family", "choices"), CASES)
@pytest.mark.quick_for("bert", "llama", "modernbert", "transfo-xl", "xlnet")
def test_one_graph_without_waits_serves_other_batches(tiny_base, family, choices):
    model = shaken(tunable(pin(tiny_base(family)), **choices)).train()
    first, other = batch_of(model, 0), batch_of(model, 1, rows=10)
    static = [make_step(model, each.padded(8), {}, WEIGHT, static=True) for each in (first, other)]
    assert static[0].loss_shape == static[1].loss_shape

    def work(tensors):
        return outcome(model, static[0]._replace(tensors=tensors))

    with mock_gpu.Graph():
        work(static[0].tensors)
    replayed = make_fx(work)(static[0].tensors)(static[1].tensors)
    plain = outcome(model, make_step(model, other, {}, WEIGHT))
    torch.testing.assert_close(replayed, plain, atol=1e-4, rtol=1e-4)


@pytest.fixture
def trainer(inputs):
    def make(dropout=0, **recipe):
        made, recipe = inputs(), replace(RECIPE, **recipe)
        architecture = Architecture(base=made.base.name, depth=3, readout="query", dropout=dropout)
        spec, train = (
            model_spec(made, architecture, recipe),
            open_tokens(made.tokens_folder, "train"),
        )
        start = first_checkpoint(spec, train)
        return Trainer(spec, set_up(made, "cpu"), start, train, recipe, 0, torch.float32)

    return make


def losses(trainer):
    return [float(trainer.train_step(1)) for _ in range(4)]


def test_sampling_dropout_and_the_update_do_not_wait(trainer, monkeypatch):
    monkeypatch.setattr(layers, "_POOL_SIZE", 0)  # Masks are drawn, as on a GPU.
    made = trainer(dropout=0.1)
    losses(made)
    batch = batch_of(made.model, 0, rows=1)
    step = make_step(made.model, batch, {}, WEIGHT, static=True)
    assert step.loss_shape.is_sampled
    with mock_gpu.Graph():
        add_gradients(made.model, torch.float32, step)
        made._optimiser.step(1)
        made._l2sp.decay(1)
        made.average.update(1, 4)


def test_blocks_compile_whole_and_once_for_all_trials(trainer, monkeypatch, caplog):
    mock_gpu.trace_only(monkeypatch, graphs := [])
    for _ in range(2):
        assert losses(trainer(compiled=True)) == pytest.approx(losses(trainer()), rel=1e-5)
    assert (len(graphs), "without" in caplog.text) == (2, False)  # The last block has fewer rows.


def test_blocks_of_many_shapes_are_not_compiled(trainer):
    model = trainer().model
    assert wanted_paths(model, torch.float32, compiled=True) == [COMPILED]
    for units, block in zip((8, 16), model.backbone.blocks, strict=False):
        block.narrow(Width(4, units))
    assert wanted_paths(model, torch.float32, compiled=True) == []


@pytest.mark.parametrize(("lead", "query", "skip"), [(2, False, 0), (2, True, 0), (0, True, 2)])
def test_the_rule_for_fused_attention_is_the_mask(lead, query, skip):
    options = interface.ForwardOptions(query=query, skip=skip)
    mask = layers.causal_frame(torch.empty(1, 6, 1), options, 0, lead).mask
    for rows in (len(mask), 6 - skip):
        rule = layers._block_mask(lead, lead + 6, len(mask) - lead - 6, rows, mask.device).mask_mod
        seen = rule(None, None, torch.arange(rows)[:, None], torch.arange(len(mask)))
        assert torch.equal(seen, mask[-rows:] == 0)


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "CUDA error: out of memory",
    ],
)
def test_a_library_s_failure_to_allocate_is_a_lack_of_memory(message):
    assert is_out_of_memory(RuntimeError(message))
    assert not is_out_of_memory(RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED"))


@pytest.mark.parametrize("rnn", ["lstm:8x2@1", "gru:8@1"])
def test_an_rnn_in_bfloat16_follows_float32(tiny_base, rnn):
    model = shaken(tunable(pin(tiny_base()), rnns=[rnn])).train()
    fresh = make_step(model, batch_of(model, 0), {}, WEIGHT)
    carried = make_step(
        model, batch_of(model, 1), add_gradients(model, torch.float32, fresh)[1], WEIGHT
    )
    for step in (fresh, carried):
        found = []
        for model.rnns[rnn].casts_itself in (False, True):
            with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
                model.zero_grad()
                add_gradients(model, torch.bfloat16, step)
            found.append(model.rnns[rnn].cell.weight_hh_l0.grad)
        assert 0 < (found[1] - found[0]).norm() < 0.05 * found[0].norm()


def test_blocks_are_compiled_only_where_a_gpu_s_budget_repays_it():
    def compiled(seconds=3600, tokens=10**8, gpu=True):
        large = workload(depth=12, width=768, train_tokens=tokens, speed=1e14, gpu=gpu)
        return World("start", seconds, [large]).plan.bases[0].recipe.compiled

    assert compiled()
    assert not any([compiled(seconds=120), compiled(tokens=10**5), compiled(gpu=False)])
