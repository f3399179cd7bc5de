"""Every family on a GPU, against the same weights on the CPU."""

from dataclasses import replace

import pytest
import torch

from cas.app.using import Model
from cas.controller.recipe import Recipe
from cas.corpus.tokens import open_tokens
from cas.lm.base import Base
from cas.lm.evaluation import evaluate
from cas.lm.loading import load_checkpoint
from cas.store.trial import Schedule
from cas_spaces.architecture import Architecture
from cas_spaces.notation import parse_rnn
from cas_workers.training.jobs import TrainJob
from cas_workers.training.worker import run_job
from tests.lm.models import READERS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.mark.parametrize(("family", "readout"), READERS)
def test_a_lineage_trained_on_a_gpu_scores_the_same_on_a_cpu(materials, tmp_path, family, readout):
    made = materials(family)
    base = Base(made.base_name, made.base_folder)
    traits = base.traits
    plain = Architecture(
        base=base.name, depth=traits.depth, readout=readout, memory=traits.memory, dropout=0.1
    )
    first = TrainJob(
        materials=made,
        device="cuda",
        checkpoint=tmp_path / "first.safetensors",
        architecture=replace(plain, learning_rate=3e-3),
        recipe=Recipe(window=16, stride=16, batch_tokens=128, warmup_steps=3, sampled_classes=32),
        schedule=Schedule(steps=10, checks=2),
        seed=0,
        sample_words=300,
        check_seconds=0.1,
        limit_seconds=1000,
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
        on_cpu, on_gpu = (load_checkpoint(base, job.checkpoint, device=d) for d in ("cpu", "cuda"))
        nats = evaluate(on_cpu.model, valid, 300).metrics.nats
        assert nats == pytest.approx(report.progress.metrics.nats, rel=1e-4)
    theirs, ours = (Model(loaded).predict("the") for loaded in (on_cpu, on_gpu))
    assert [word["word"] for word in ours] == [word["word"] for word in theirs]
    assert Model(on_gpu).generate("the", seed=1) == Model(on_gpu).generate("the", seed=1)
