"""Record the learning curves that the policy and the start rest on. It takes hours, and resumes.

    python -m benchmarks record [PATTERN ...]     record what is missing, as 'bert-tiny/*'
    python -m benchmarks record --write           add them to benchmarks/curves.json

Runs are counted in steps, so the machine's load changes no figure, and two commands can run side
by side. Only validation text is scored, and no corpus here is one that the targets are judged on,
except Penn Treebank.
"""

import argparse
import json
import os
import tempfile
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from random import Random
from typing import NamedTuple

from benchmarks.corpora import data_flag
from benchmarks.recorded import TABLE, Record, Run, move_kind
from cas.controller.budget import Meter
from cas.controller.planning.recipe import (
    make_recipe,
    plain_architecture,
    useful_tokens,
    usual_dropout,
)
from cas.data.tokens import open_tokens
from cas.model.checkpoint import read_checkpoint
from cas.model.model import LanguageModel
from cas.pretrained.weights import base_traits
from cas.progress import Observer
from cas.records.plans import Budget
from cas.records.trials import Schedule
from cas.run.manage import settings_for
from cas.run.preparation import prepare
from cas.schemas.requests import StudyRequest
from cas.values import to_json
from cas_spaces.coordinates import COORDINATES
from cas_workers.jobs import AverageJob, TrainJob, UntunedJob
from cas_workers.training.blending import blend_and_score
from cas_workers.training.worker import run_job, set_up

FOLDER = Path(__file__).parents[1] / "build" / "records"
SMOL, MULTILINGUAL = "HuggingFaceTB/SmolLM2-135M", "google-bert/bert-base-multilingual-cased"
SMOL_LARGER, XLM_R = "HuggingFaceTB/SmolLM2-360M", "xlm-roberta-base"
EVERY = tuple(name for name in COORDINATES if name != "adapter")
LAYERS, RECIPE = ("freeze", "rnn", "readout"), ("learning rate", "dropout", "l2sp")


class Setting(NamedTuple):
    base: str
    corpus: str
    tokens: int | None = None
    """By default, a third of the longest useful training."""
    readout: str = "shift"
    coordinates: tuple[str, ...] = ()
    """The first move of each kind in these gets a run."""
    seeds: int = 1
    lengths: tuple[float, ...] = ()
    """Other runs of the reference, as multiples of `tokens`."""

    @property
    def name(self):
        return f"{self.base}/{self.corpus}/{self.tokens or 'scarce'}"

    @property
    def file(self):
        return FOLDER / f"{self.name.replace('/', '_')}.json"


SMALL = ("ptb:25000", "libritts:45000", "banking77:20000")
SETTINGS = [
    *(Setting("bert-tiny", each, None, "query", EVERY, 4, (0.5, 3)) for each in SMALL),
    Setting("bert-tiny", "ptb", 600_000, "shift", (*LAYERS, *RECIPE[:2]), 2, (0.25,)),
    *(
        Setting(base, corpus, tokens)
        for base, tokens in (("distilgpt2", 30_000), (SMOL, 16_000), (SMOL_LARGER, 8000))
        for corpus in ("ptb", "banking77", "stpo")
    ),
    *(Setting(base, "stpo", 20_000, "query") for base in (MULTILINGUAL, XLM_R)),
    *(Setting("bert-tiny", corpus, 800_000) for corpus in ("banking77", "stpo")),
    Setting("bert-tiny", "ptb", 3_000_000, "shift", ("rnn", "readout"), 1, (0.2,)),
    Setting(SMOL, "ptb:200000", 12_000, "shift", ("freeze", "adapter", "rnn", "learning rate")),
    Setting("bert-base", "ptb", 14_000, "query", ("readout", "adapter")),
    Setting("bert-base", "ptb", 60_000, "query", ("adapter",)),
    Setting("bert-base", "ptb", 240_000, "query", ("adapter",), 1, (0.25,)),
    Setting("bert-tiny", "stpo:25000", None, "query", LAYERS),
]


def done(job):
    report = run_job(job, lambda _: None)
    assert report.state == "complete", report.error
    return report


def record(setting, scratch):
    request = StudyRequest.of(base=setting.base, data=data_flag(setting.corpus), budget="1d")
    settings, (inputs,), _ = prepare(settings_for(request), None, Meter(Budget(1e5)), Observer())
    traits = base_traits(inputs.base)
    train, valid = (open_tokens(inputs.tokens_folder, split) for split in ("train", "valid"))
    tokens = setting.tokens or useful_tokens(traits, len(train)) // 3
    words = 10_000 if traits.parameters < 1e7 else 2000
    shared = {"inputs": inputs, "device": "auto"}

    def plan(tokens):
        recipe = make_recipe(traits, len(train), tokens, gpu=False)
        plain = plain_architecture(traits, recipe, usual_dropout(traits, len(train), tokens))
        return recipe, replace(plain, readout=setting.readout)

    def run_of(job, architecture, runs=1):
        curve, saved = done(job).progress.curve, read_checkpoint(job.checkpoint)
        model = LanguageModel(saved.spec, set_up(inputs, "auto"), saved.weights)
        blended = blend_and_score(
            model, train, valid, valid, words=words, public_text=True
        ).held_out.valid
        points = tuple((point.tokens, round(point.nats_per_word, 4)) for point in curve)
        nats = round(blended.nats_per_word, 4)
        return Run(architecture=architecture, curve=points, blended=nats, runs=runs)

    def train_run(name, recipe, architecture, tokens, shuffle=0, checks=1):
        job = TrainJob(
            **shared,
            checkpoint=scratch / name,
            snapshot=scratch / f"{name}.snapshot",
            architecture=architecture,
            recipe=recipe,
            schedule=Schedule(steps=int(tokens / recipe.batch_tokens), checks=checks),
            seed=0,
            shuffle=shuffle,
            sample_words=words,
            check_seconds=1,
            exact=True,
        )
        return run_of(job, architecture)

    recipe, reference = plan(tokens)
    moves = {}
    for name in setting.coordinates:
        for other in settings.space.neighbours(name, reference, traits, Random(0))[:2]:
            moves.setdefault(move_kind(reference, other), other)
    checks = 1 if moves else 4
    seeds = [train_run(f"s{n}", recipe, reference, tokens, n, checks) for n in range(setting.seeds)]
    averages = []
    for count in range(2, setting.seeds + 1, 2):
        members = tuple((scratch / f"s{n}", 1) for n in range(count))
        job = AverageJob(
            **shared,
            checkpoint=scratch / "mean",
            members=members,
            recipe=recipe,
            sample_words=words,
        )
        averages.append(run_of(job, reference, count))
    return Record(
        base=setting.base,
        parameters=traits.parameters,
        corpus=setting.corpus,
        english=not setting.corpus.startswith("stpo"),
        corpus_tokens=len(train),
        untuned=round(done(UntunedJob(**shared, words=words)).untuned.nats_per_word, 4),
        seeds=tuple(seeds),
        averages=tuple(averages),
        moves=tuple(train_run(f"m{n}", recipe, to, tokens) for n, to in enumerate(moves.values())),
        lengths=tuple(
            train_run(f"l{times}", *plan(times * tokens), times * tokens, checks=4)
            for times in setting.lengths
        ),
    )


def write_table():
    """A new record replaces the one of its base, corpus and length. The others stay."""
    new = [json.loads(setting.file.read_text()) for setting in SETTINGS if setting.file.exists()]
    latest = {
        (each["base"], each["corpus"], each["seeds"][0]["curve"][-1][0]): each
        for each in (*json.loads(TABLE.read_text()), *new)
    }
    lines = (json.dumps(each, separators=(",", ":")) for each in latest.values())
    TABLE.write_text("[\n" + ",\n".join(lines) + "\n]\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="PATTERN")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    if options.write:
        write_table()
        return
    FOLDER.mkdir(parents=True, exist_ok=True)
    for setting in SETTINGS:
        if any(fnmatch(setting.name, p) for p in options.patterns) and not setting.file.exists():
            # Commands started from one shell share the work.
            claim = setting.file.with_suffix(f".{os.getppid()}")
            with suppress(FileExistsError), claim.open("x"), tempfile.TemporaryDirectory() as to:
                print(setting.name, flush=True)
                made = to_json(record(setting, Path(to)))
                setting.file.write_text(json.dumps(made, separators=(",", ":")))


if __name__ == "__main__":
    main()
