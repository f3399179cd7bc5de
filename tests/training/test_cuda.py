"""Every family on a GPU, against the same weights on the CPU."""

from dataclasses import replace

import pytest
import torch

from cas.data.tokens import open_tokens
from cas.inference.model import Model
from cas.model.checkpoint import read_checkpoint
from cas.model.evaluation import evaluate
from cas.pretrained.weights import base_traits, load_checkpoint
from cas.records.plans import Recipe
from cas.records.trials import Schedule
from cas_spaces.architecture import Architecture
from cas_spaces.coordinates.rnn import parse_rnn
from cas_workers.jobs import TrainJob
from cas_workers.training.worker import run_job
from tests.model.models import READERS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.mark.parametrize(("family", "readout"), READERS)
def test_a_lineage_trained_on_a_gpu_scores_the_same_on_a_cpu(inputs, tmp_path, family, readout):
    made = inputs(family)
    base = made.base
    traits = base_traits(base)
    plain = Architecture(
        base=base.name, depth=traits.depth, readout=readout, memory=traits.memory, dropout=0.1
    )
    first = TrainJob(
        inputs=made,
        device="cuda",
        checkpoint=tmp_path / "first.safetensors",
        architecture=replace(plain, learning_rate=3e-3),
        recipe=Recipe(window=16, stride=16, batch_tokens=128, warmup_steps=3, sampled_classes=32),
        schedule=Schedule(steps=10, checks=2),
        seed=0,
        sample_words=300,
        check_seconds=0.1,
        snapshot=tmp_path / "snapshot",
    )
    moved = replace(
        first.architecture,
        frozen=frozenset({0}),
        rnns=(parse_rnn("gru:8@1"), parse_rnn("lstm:8x2@3")),
        head="mixture",
        objective=traits.objectives[-1] if readout == "query" else "causal",
    )
    second = replace(
        first, architecture=moved, parent=first.checkpoint, checkpoint=tmp_path / "next.safetensors"
    )
    valid = open_tokens(made.tokens_folder, "valid")
    for job in (first, second):
        report = run_job(job, lambda report: None)
        assert (report.state, report.error) == ("complete", None)
        on_cpu, on_gpu = (
            load_checkpoint(base, read_checkpoint(job.checkpoint), device=d)
            for d in ("cpu", "cuda")
        )
        nats = evaluate(on_cpu.model, valid, 300).metrics.nats
        assert nats == pytest.approx(report.progress.metrics.nats, rel=1e-4)
    theirs, ours = (Model(loaded).predict("the") for loaded in (on_cpu, on_gpu))
    assert [word["word"] for word in ours] == [word["word"] for word in theirs]
    assert Model(on_gpu).generate("the", seed=1) == Model(on_gpu).generate("the", seed=1)
