"""All that is bound for a GPU. Each test runs on one if there is one, and always on the CPU."""

import errno
import shutil
import threading
from contextlib import contextmanager
from dataclasses import replace
from random import Random

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import cas
from cas.data.tokens import open_tokens
from cas.inference.model import Model
from cas.model import checkpoint
from cas.model.backbones import interface
from cas.model.checkpoint import read_checkpoint
from cas.model.cursor import Reader
from cas.model.devices import autocast, training_precision
from cas.model.evaluation import evaluate
from cas.model.sampling import Draft, sample
from cas.pretrained.weights import base_traits, load_checkpoint, load_untuned
from cas.records.plans import Recipe
from cas.records.studies import Hardware
from cas.records.trials import Schedule
from cas_spaces.architecture import Architecture
from cas_spaces.coordinates.rnn import parse_rnn
from cas_workers.executors.interface import Executor
from cas_workers.jobs import AverageJob, TrainJob
from cas_workers.training import fast_paths
from cas_workers.training.fast_paths import COMPILED, GRAPHS, RNNS
from cas_workers.training.graphs import Graphs, waiting_forbidden
from cas_workers.training.trainer import Trainer, first_checkpoint, model_spec
from cas_workers.training.worker import run_job, set_up
from tests import tiny
from tests.model.models import READERS, read
from tests.training import mock_gpu, runners
from tests.training.prepared import job_inputs
from tests.training.test_trial import starve

RECIPE = Recipe(window=16, stride=16, batch_tokens=128, warmup_steps=3, sampled_classes=48)
RNNS_ADDED = (parse_rnn("gru:8@1"), parse_rnn("lstm:8x2@3"))
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        mock_gpu.install(monkeypatch)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):  # It has few 16-bit RNNs.
        yield request.param


@pytest.fixture
def replays(monkeypatch):
    counted, replay = [], Graphs.replay
    monkeypatch.setattr(Graphs, "replay", lambda *given: counted.append(1) or replay(*given))
    return counted


@pytest.fixture
def job(inputs, tmp_path, device):
    def make(name="first", family="bert", **choices):
        traits = base_traits((made := inputs(family)).base)
        usual = {"memory": traits.memory, "dropout": 0.1, "learning_rate": 3e-3}
        return TrainJob(
            inputs=made,
            device=device,
            checkpoint=tmp_path / f"{name}.safetensors",
            snapshot=tmp_path / f"{name}.snapshot",
            architecture=Architecture(base=traits.name, depth=traits.depth, **usual | choices),
            recipe=RECIPE,
            schedule=Schedule(steps=6, checks=3),
            seed=0,
            sample_words=100,
            check_seconds=0.1,
            exact=True,
        )

    return make


@pytest.fixture(scope="module")
def wide_heads(tiny_base, corpus_folder, tmp_path_factory):
    """Wide enough for FlexAttention."""
    folder = shutil.copytree(tiny_base(), tmp_path_factory.mktemp("wide") / "bert")
    tiny.edit_config(folder, num_attention_heads=2)
    return job_inputs(folder, corpus_folder)


@pytest.fixture
def trainer(wide_heads, device):
    def make(paths=None, precision=None, layout="stream", recipe=RECIPE, **choices):
        """With only these `paths`, or with all that a GPU would try."""
        architecture = Architecture(base="tiny", depth=3, **{"learning_rate": 3e-3} | choices)
        spec = model_spec(wide_heads, architecture, recipe)
        train = open_tokens(wide_heads.tokens_folder, "train")
        train = type(train)(train.ids, train.spans, layout)
        start, base = first_checkpoint(spec, train), set_up(wide_heads, device)
        made = Trainer(spec, base, start, train, recipe, 0, precision)
        if paths is not None:
            made.fast.paths = paths
        return made

    return make


def losses(trainer, steps=6):
    return [float(trainer.train_step(1)) for _ in range(steps)]


def dropped(caplog):
    return [each.partition("without ")[2] for each in caplog.messages if "more slowly" in each]


@pytest.mark.parametrize(("family", "readout"), READERS)
@pytest.mark.quick_for("gpt_neox")
def test_a_lineage_keeps_its_graphs_and_scores_the_same_on_a_cpu(
    job, device, family, readout, replays, caplog
):
    first = job("first", family, readout=readout)
    base, valid = first.inputs.base, open_tokens(first.inputs.tokens_folder, "valid")
    objective = base_traits(base).objectives[-1] if readout == "query" else "causal"
    moves = {"frozen": frozenset({0}), "rnns": RNNS_ADDED, "head": "mixture"}
    second = job("second", family, readout=readout, objective=objective, **moves)
    for each in (first, replace(second, parent=first.checkpoint)):
        report = run_job(each, lambda report: None)
        assert (report.state, report.error, report.lost) == ("complete", None, None)
        saved = read_checkpoint(each.checkpoint)
        on_cpu, on_gpu = (load_checkpoint(base, saved, where) for where in ("cpu", device))
        nats = evaluate(on_cpu.model, valid, 100).metrics.nats
        assert nats == pytest.approx(report.progress.metrics.nats, rel=2e-5)
    assert len(replays) > 6 and not dropped(caplog)
    theirs, ours = (Model(loaded).predict("the") for loaded in (on_cpu, on_gpu))
    assert [word["word"] for word in ours] == [word["word"] for word in theirs]
    assert Model(on_gpu).generate("the", seed=1) == Model(on_gpu).generate("the", seed=1)


@pytest.mark.parametrize("case", ["stream", "documents", "compiled", "compiled-query"])
@pytest.mark.quick_for("stream", "documents")
def test_fast_paths_hold_and_move_the_weights_as_plain_steps_do(trainer, case, replays, caplog):
    choices = {"rnns": RNNS_ADDED[:1], "readout": "query" if "query" in case else "shift"}
    # Padding changes the masks of dropout, and which classes are drawn.
    choices |= {"layout": case, "recipe": replace(RECIPE, sampled_classes=0)}
    if case != "documents":
        recipe = replace(RECIPE, compiled="compiled" in case)
        choices |= {"layout": "stream", "dropout": 0.1, "recipe": recipe}
    plain, fast = trainer([], **choices), trainer(**choices)
    first = {name: each.clone() for name, each in plain.model.tuned_tensors().items()}
    fast.warm_up()
    assert losses(fast, 12) == pytest.approx(losses(plain, 12), rel=0.01)
    ours, theirs = (
        torch.cat([(t - first[n]).flatten() for n, t in each.model.tuned_tensors().items()])
        for each in (fast, plain)
    )
    assert (ours - theirs).norm() < 0.15 * theirs.norm()
    assert (dropped(caplog), COMPILED in fast.fast.paths) == ([], "compiled" in case)
    assert len(replays) > 4


def test_a_checked_step_never_waits(trainer, device):
    made = trainer(dropout=0.1, recipe=replace(RECIPE, l2sp_rate=0.3))
    losses(made, 4)
    with waiting_forbidden() if device == "cuda" else torch.enable_grad():
        late = [made.train_step(1) for _ in range(4)]
    assert all(0 < float(each) < 10 for each in late)


def test_a_graph_that_keeps_its_first_inputs_is_dropped(trainer, monkeypatch, caplog):
    replay = Graphs.replay
    monkeypatch.setattr(Graphs, "replay", lambda g, step: replay(g, g._recorded[step.shape][1]))
    assert losses(trainer([GRAPHS])) == pytest.approx(losses(trainer([])), rel=2e-3)
    (cause,) = dropped(caplog)
    assert cause.startswith("CUDA graphs: the gradient of") and "from a plain step's by" in cause


def test_a_step_that_waits_goes_on_without_graphs(trainer, caplog):
    made = trainer([GRAPHS], dropout=0.1)
    made.model.dropout.register_forward_hook(lambda _, __, out: bool(out.sum()) and None)
    assert losses(made) == pytest.approx(losses(trainer([], dropout=0.1)), rel=2e-3)
    assert dropped(caplog)[0].startswith("CUDA graphs: called a synchronizing CUDA operation")


@pytest.mark.parametrize("cause", ["no C compiler", "the gradient of"])
def test_only_the_path_at_fault_is_dropped(trainer, monkeypatch, caplog, cause, replays):
    def wrong(block, rows, *rest):
        if cause == "no C compiler":
            raise RuntimeError("no C compiler\nat all")
        return block(rows + rows - rows.detach(), *rest)  # Right forward, and wrong backward.

    monkeypatch.setattr(interface, "_compiled_call", lambda: wrong)
    assert losses(trainer([COMPILED, GRAPHS])) == pytest.approx(losses(trainer([])), rel=2e-3)
    assert [each.startswith(f"compiled blocks: {cause}") for each in dropped(caplog)] == [True]
    assert replays


def test_a_path_is_checked_again_once_a_new_rnn_has_a_gradient(trainer, monkeypatch, caplog):
    monkeypatch.setattr(fast_paths, "_CHECKED_USES", (2, 6))
    made = trainer([RNNS], torch.bfloat16, rnns=RNNS_ADDED[:1])
    (rnn,) = made.model.rnns.values()
    rnn.cell.weight_ih_l0.register_hook(lambda own: own * 1000 if rnn.casts_itself else own)
    for _ in range(3):
        made.train_step(0)
    assert made.fast.checked and not dropped(caplog)
    losses(made)
    assert dropped(caplog)[0].startswith("RNNs in bfloat16: the gradient of rnns.")


def test_an_error_of_the_plain_step_is_not_blamed_on_a_fast_path(trainer, caplog):
    losses(made := trainer([RNNS]), 3)
    made.model.dropout.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        made.train_step(1)
    assert not dropped(caplog)


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
def test_16_bit_training_follows_float32(trainer, precision, caplog):
    low, full = (
        losses(trainer(paths, kind, rnns=RNNS_ADDED[1:]), 15)[-1]
        for paths, kind in ((None, precision), ([], torch.float32))
    )
    assert (low, dropped(caplog)) == (pytest.approx(full, rel=0.05), [])


@pytest.mark.parametrize("readout", ["shift", "query"])
def test_attention_has_a_fused_kernel(trainer, readout):
    fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    with sdpa_kernel(fused):
        assert losses(trainer([], torch.float32, readout=readout), 1)[0] < 10


@contextmanager
def half_the_room(trainer, device, monkeypatch):
    """That the activations of a step take."""
    if device == "cpu":
        yield starve(monkeypatch, most_rows=trainer.micro_batch_tokens // RECIPE.window // 4)
        return
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    resting = torch.cuda.memory_reserved()
    losses(trainer, 1)
    room = (resting + torch.cuda.max_memory_reserved()) / 2
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_running_out_of_memory_splits_the_batch(trainer, device, monkeypatch):
    recipe = replace(RECIPE, batch_tokens=1 << 17 if device == "cuda" else 128)
    losses(made := trainer([], recipe=recipe), 1)
    with half_the_room(made, device, monkeypatch):
        assert losses(made, 2)[-1] < 10 and made.micro_batch_tokens < recipe.batch_tokens


def test_a_graph_serves_the_first_part_of_a_split_batch(trainer, replays):
    plain, fast = trainer([], rnns=RNNS_ADDED[:1]), trainer([GRAPHS], rnns=RNNS_ADDED[:1])
    plain.micro_batch_tokens = fast.micro_batch_tokens = RECIPE.batch_tokens // 2
    assert losses(fast) == pytest.approx(losses(plain), rel=2e-3) and replays


def test_training_goes_on_while_a_checkpoint_is_written(job, monkeypatch):
    made, write, went_on, told = job(), checkpoint.write_checkpoint, threading.Event(), {}
    written = []

    def slowly(path, saved):
        assert went_on.wait(60)
        write(path, saved)
        written.append(evaluate(load_checkpoint(made.inputs.base, saved).model, valid, 100).metrics)
        told[len(written)] = saved.progress["metrics"]["nats"]

    def listen(report):
        assert report.progress.metrics is None or made.checkpoint.exists()
        if report.progress.steps == 4:  # Two after the first check.
            went_on.set()

    valid = open_tokens(made.inputs.tokens_folder, "valid")
    monkeypatch.setattr(checkpoint, "write_checkpoint", slowly)
    assert run_job(made, listen).state == "complete"
    assert [each.nats for each in written] == pytest.approx([*told.values()], rel=2e-5)


def test_a_write_that_fails_behind_the_training_leaves_the_trial_waiting(job, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(checkpoint, "write_checkpoint", full)
    report = run_job(job(), lambda report: None)
    assert (report.state, report.progress.metrics) == ("waiting", None)
    assert "No space left" in report.error


def test_runs_are_averaged(job, tmp_path):
    jobs = [replace(job(name), shuffle=order) for order, name in enumerate("ab")]
    for each in jobs:
        run_job(each, lambda report: None)
    shared = {key: getattr(jobs[0], key) for key in ("inputs", "device", "recipe", "sample_words")}
    members = (jobs[0].checkpoint, 1), (jobs[1].checkpoint, 1)
    run_job(AverageJob(**shared, checkpoint=tmp_path / "c", members=members), lambda report: None)
    one, other, mean = map(read_checkpoint, (*(path for path, _ in members), tmp_path / "c"))
    for name, weight in mean.weights.items():
        torch.testing.assert_close(weight * 2, one.weights[name] + other.weights[name])


@pytest.mark.slow
def test_a_fatal_error_is_told_and_the_next_worker_avoids_its_cause(job, device, caplog):
    with Executor("local", Hardware(device=device), f"{runners.__name__}:with_a_fatal_graph") as ex:
        assert ex.run(job()).state == "complete"
    (note,) = [each for each in caplog.messages if "It is replaced" in each]
    assert "CUDA error: device-side assert triggered" in note


@pytest.mark.slow
def test_a_group_of_one_trains_as_one_worker(job, device):
    with Executor("local", Hardware(device=device), f"{runners.__name__}:in_a_group") as executor:
        report = executor.run(job("group", dropout=0))
    alone = run_job(job("alone", dropout=0), lambda report: None)
    assert report.progress.metrics.nats == pytest.approx(alone.progress.metrics.nats, rel=0.01)


@pytest.mark.parametrize("family", ["llama", "bert", "gpt_neox"])
def test_a_batch_is_sampled_from_what_each_text_gives_alone(inputs, device, family):
    model, alone = (load_untuned(inputs(family).base, 32, 16, d).model for d in (device, "cpu"))
    drafts = [Draft(prompt=(9,) * n, max_tokens=4, random=Random(n)) for n in (0, 0, 1, 3)]
    allowed, end = torch.ones(model.spec.vocabulary_size, dtype=bool), model.spec.conventions.end_id
    with autocast(model.device, training_precision(model.device)):
        drawn = [(each.so_far[:-1], row) for each, row in sample(Reader(model), drafts, allowed)]
    for ids, row in drawn:
        wanted = read(alone, torch.tensor([[end, *ids]]))[0][0, -1]
        torch.testing.assert_close(row, wanted, atol=0.1, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "llama"])
@pytest.mark.usefixtures("without_ray", "fresh_home")
def test_a_pruned_and_taught_model_is_what_its_export_is_on_a_cpu(
    tiny_base, corpus_folder, tmp_path, device, family, caplog
):
    given = {"data": corpus_folder, "steps": 4, "device": device, "rnn": "gru:8@1"}
    taught = {"widths": "4/40,2/16,0/8", "teacher": str(tiny_base("llama")), "precision": "int8"}
    # The second is pruned through the first one's RNN.
    cas.train(tiny_base(family), "10min", tmp_path / "whole", blend="none", **given)
    made = cas.train(tmp_path / "whole", "10min", tmp_path / "cut", study="s", **given, **taught)
    assert len(cas.status("s")["trials"]) == 2 and not dropped(caplog)
    again = cas.evaluate(tmp_path / "cut", corpus_folder, split="test", device="cpu")
    assert again["nats"] == pytest.approx(made["test"]["nats"], rel=5e-3)
