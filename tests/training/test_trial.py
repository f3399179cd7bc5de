import errno
import math
import threading
from dataclasses import replace

import pytest
import torch

from cas.data.tokens import open_tokens
from cas.model.checkpoint import read_checkpoint
from cas.model.evaluation import evaluate
from cas.model.model import LanguageModel
from cas.pretrained.weights import load_checkpoint
from cas.records.plans import Recipe
from cas.records.trials import Schedule
from cas_spaces.architecture import Architecture
from cas_spaces.coordinates.rnn import parse_rnn
from cas_workers.jobs import AverageJob, TrainJob
from cas_workers.training.optimiser import Optimiser
from cas_workers.training.trainer import Trainer, first_checkpoint, model_spec
from cas_workers.training.worker import loaded_base, run_job, set_up

RECIPE = Recipe(
    window=16, stride=16, batch_tokens=128, interleaved_streams=3, warmup_steps=3, l2sp_rate=0.3
)


def architecture(**changes):
    plain = {"learning_rate": 3e-3, "dropout": 0.1, "rnns": (parse_rnn("lstm:8@1"),)}
    return Architecture(base="tiny", depth=3, **plain | changes)


@pytest.fixture
def job(inputs, tmp_path):
    def make(name="one", family="bert", **changes):
        usual = {"architecture": architecture(), "schedule": Schedule(steps=20, checks=2)}
        return TrainJob(
            inputs=inputs(family),
            device="cpu",
            checkpoint=tmp_path / f"{name}.safetensors",
            snapshot=tmp_path / f"{name}.snapshot",
            recipe=RECIPE,
            seed=0,
            sample_words=300,
            check_seconds=0.1,
            **{"exact": True} | usual | changes,
        )

    return make


@pytest.fixture
def trainer(inputs):
    def make(precision=torch.float32):
        made = inputs()
        spec = model_spec(made, architecture(dropout=0), RECIPE)
        train, base = open_tokens(made.tokens_folder, "train"), set_up(made, "cpu")
        return Trainer(spec, base, first_checkpoint(spec, train), train, RECIPE, 0, precision)

    return make


def run(job):
    return run_job(job, lambda report: None)


def reloaded(job):
    base = job.inputs.base
    return load_checkpoint(base, read_checkpoint(job.checkpoint)).model, open_tokens(
        job.inputs.tokens_folder, "valid"
    )


def test_training_learns_and_the_checkpoint_scores_what_was_reported(job):
    made = job(schedule=Schedule(steps=60, checks=3))
    progress = run(made).progress
    assert progress.curve[-1].nats_per_word < progress.curve[0].nats_per_word
    assert (progress.steps, progress.tokens) == (60, 60 * 128)
    assert evaluate(*reloaded(made), 300).metrics.nats == pytest.approx(progress.metrics.nats)


@pytest.mark.parametrize(("family", "memory"), [("bert", 0), ("xlnet", 12)])
@pytest.mark.parametrize("at", [10, 14, 20], ids=["before a check", "between", "before the last"])
def test_a_trial_stopped_and_run_again_ends_as_if_in_one_go(job, family, memory, at):
    given = {"family": family, "architecture": architecture(memory=memory)}
    whole, steps, stop = run(job("whole", **given)), [], threading.Event()
    stopped = run_job(job("broken", **given), lambda r: r.progress.steps == at and stop.set(), stop)
    assert (stopped.state, stopped.error) == ("waiting", None)
    again = run_job(job("broken", **given), lambda report: steps.append(report.progress.steps))
    assert at <= min(steps) <= at + 1
    assert len(again.progress.curve) == 2
    assert again.progress.metrics == whole.progress.metrics


@pytest.mark.parametrize("checks", [1, 2, 4])
def test_final_training_improves_on_the_weights_that_it_inherits(job, checks):
    parent = run(job("parent")).progress.metrics
    schedule = Schedule(steps=40, checks=checks)
    child = job("child", parent=job("parent").checkpoint, schedule=schedule)
    assert run(child).progress.metrics.nats < 0.95 * parent.nats


def test_a_child_with_a_larger_batch_starts_its_state_afresh(job):
    run(job("parent"))
    child = job("child", parent=job("parent").checkpoint)
    assert run(replace(child, recipe=replace(RECIPE, batch_tokens=256))).error is None


def test_a_late_failure_leaves_the_best_weights_so_far(job, monkeypatch):
    made, step = job(schedule=Schedule(steps=40, checks=4)), Trainer.train_step
    monkeypatch.setattr(
        Trainer, "train_step", lambda t, rate: step(t, rate) if t.step < 25 else math.nan
    )
    report = run(made)
    assert (report.state, report.ending) == ("failed", "divergence")
    assert evaluate(*reloaded(made), 300).metrics == report.progress.metrics


def test_a_finished_trial_is_not_trained_again(job):
    first, reports = run(job()), []
    assert run_job(job(), reports.append).progress.metrics == first.progress.metrics
    assert not reports


def test_a_damaged_snapshot_is_passed_over(job):
    job().snapshot.write_bytes(b"half a fi")
    assert run(job()).progress.steps == 20


def test_a_child_goes_on_from_its_parents_place_in_the_text(job):
    assert run(job("parent")).ending == "length"
    assert run(job("child", parent=job("parent").checkpoint)).progress.curve[-1].tokens == 40 * 128


def test_a_run_with_an_adapter_warms_up_and_has_a_young_adapters_rate(job, monkeypatch):
    seen, step = [], Optimiser.step
    run(job("control"))
    monkeypatch.setattr(Optimiser, "step", lambda o, s: seen.append((o.age, s)) or step(o, s))
    run(job("move", architecture=architecture(adapter=4)))
    assert seen[0] == (0, pytest.approx(1 / RECIPE.warmup_steps))


def test_the_base_stays_loaded_and_unchanged_between_trials(job):
    run(job("one"))
    base, loads = set_up(job().inputs, "cpu"), loaded_base.cache_info().misses
    copy = {name: tensor.clone() for name, tensor in base.items()}
    run(job("other"))
    assert loaded_base.cache_info().misses == loads
    assert all(torch.equal(base[name], copy[name]) for name in copy)


def test_learning_rate_10_fails_as_diverged(job):
    made = job(architecture=architecture(learning_rate=10))
    report = run(made)
    assert (report.state, report.ending) == ("failed", "divergence")
    assert not made.checkpoint.exists()


def test_a_leaking_candidate_fails_before_it_trains(job, monkeypatch):
    monkeypatch.setattr("cas.model.backbones.layers.additive", lambda visible: 0.0 * visible)
    report = run(job(architecture=architecture(readout="query")))
    assert (report.state, report.progress.steps) == ("failed", 0)
    assert "sees later tokens" in report.error


def test_the_time_limit_ends_a_trial_with_a_model(job):
    made = job(schedule=Schedule(steps=10**9), seconds=1, exact=False)
    assert run(made).ending == "deadline"
    assert made.checkpoint.exists()


def test_a_full_disk_leaves_the_trial_waiting(job, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("cas.model.checkpoint.write_checkpoint", full)
    report = run(job())
    assert (report.state, "No space left" in report.error) == ("waiting", True)


def starve(monkeypatch, most_rows):
    forward = LanguageModel.forward

    def limited(model, ids, *rest):
        if model.training and len(ids) > most_rows:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(model, ids, *rest)

    monkeypatch.setattr(LanguageModel, "forward", limited)


def test_running_out_of_memory_splits_the_batch_and_changes_nothing_else(trainer, monkeypatch):
    roomy = trainer()
    expected = [float(roomy.train_step(1)) for _ in range(6)]
    starve(monkeypatch, most_rows=3)
    cramped = trainer()
    assert [float(cramped.train_step(1)) for _ in range(6)] == pytest.approx(expected, rel=1e-4)
    assert cramped.micro_batch_tokens == 2 * RECIPE.window


def test_if_one_window_does_not_fit_only_that_trial_fails(job, monkeypatch):
    with monkeypatch.context() as patched:
        starve(patched, most_rows=0)
        report = run(job())
    assert (report.state, "Out of memory" in report.error) == ("failed", True)
    assert run(job()).state == "complete"


def test_the_head_is_calibrated_alike_in_16_and_32_bits(trainer):
    low, full = (trainer(kind).model.head.bias for kind in (torch.bfloat16, torch.float32))
    torch.testing.assert_close(low, full, atol=0.05, rtol=0)


def test_an_average_holds_the_mean_of_its_runs_by_their_counts(job, tmp_path):
    whole = Schedule(steps=10)
    jobs = [job(name, schedule=whole, shuffle=order) for order, name in enumerate("ab")]
    for each in jobs:
        run(each)
    shared = {key: getattr(jobs[0], key) for key in ("inputs", "device", "recipe", "sample_words")}
    members = (jobs[0].checkpoint, 1), (jobs[1].checkpoint, 3)
    report = run_job(AverageJob(**shared, checkpoint=tmp_path / "c", members=members), print)
    one, three, mean = map(read_checkpoint, (*(path for path, _ in members), tmp_path / "c"))
    assert not torch.equal(one.weights["head.bias"], three.weights["head.bias"])
    for name, weight in mean.weights.items():
        torch.testing.assert_close(weight * 4, one.weights[name] + 3 * three.weights[name])
    model, valid = reloaded(replace(jobs[0], checkpoint=tmp_path / "c"))
    assert report.progress.metrics == evaluate(model, valid, jobs[0].sample_words).metrics


@pytest.mark.parametrize("precision", [torch.float32, torch.float16])
def test_the_optimiser_steps_as_pytorchs_class_does(trainer, precision):
    ours, theirs = trainer().model, trainer().model
    optimiser = Optimiser(ours, 0.1, precision)
    trained = [p for p in theirs.parameters() if p.requires_grad]
    rates = dict.fromkeys(theirs.rnns.parameters(), 0.4 / theirs.backbone.width)
    groups = [
        {"params": [p], "lr": rates.get(p, 3e-3) / 2, "weight_decay": 0.1 * (p.ndim > 1)}
        for p in trained
    ]
    reference = torch.optim.AdamW(groups, betas=(0.9, 0.98))
    for _ in range(3):
        for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            if own.requires_grad:
                other.grad = torch.randn_like(other)
                own.grad = other.grad * optimiser.loss_scale
        optimiser.step(0.5)
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
