"""Studies and trials to store, and other processes to share a database with."""

import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

from cas.records.metrics import Metrics
from cas.records.studies import Start
from cas.records.trials import Point, Progress, Proposal, Schedule, Trial
from cas.run.manage import settings_for
from cas.schemas.requests import StudyRequest
from cas_spaces.architecture import Architecture
from cas_spaces.coordinates.rnn import Rnn

ARCHITECTURE = Architecture(
    base="bert", depth=2, frozen=frozenset({1}), rnns=(Rnn(kind="gru", width=8, position=2),)
)
METRICS = Metrics(nats=500.0, words=100, tokens=120, bytes=600)
BUDGET = {"budget_kind": "wall", "total_seconds": 60.0}
SETTINGS = settings_for(StudyRequest.of(base="bert", budget="1min"))
START = Start(after="stopped", hardware=SETTINGS.hardware, data=SETTINGS.data)


def create(studies, name="study", key="key"):
    study = studies.create(name, key, START, **BUDGET, settings=SETTINGS)
    studies.update(study, state="running", start=None)
    return studies.get(name)


def trial(number, state="complete"):
    proposal = Proposal(
        stage="round",
        round=1,
        move="add a GRU",
        architecture=ARCHITECTURE,
        schedule=Schedule(steps=1),
    )
    point = Point(tokens=2**40, train_seconds=1, nats_per_word=5, blocks=(4.0, 6.0))
    scored = Progress(tokens=2**40, curve=(point,), metrics=METRICS)
    return Trial(
        number=number,
        state=state,
        proposal=proposal,
        seed=0,
        progress=scored if state in ("complete", "pruned") else Progress(),
        error="It diverged." if state == "failed" else None,
    )


def planted(cause, rng, count=60):
    """Trials that differ in every way, though only `cause` changes their perplexity."""
    for number in range(count):
        position, rate = rng.randrange(3), rng.choice((5e-4, 1e-3, 2e-3))
        rnn = Rnn(kind=rng.choice(("lstm", "gru")), width=rng.choice((8, 16)), position=position)
        architecture = replace(
            ARCHITECTURE,
            frozen=frozenset(block for block in (0, 1) if rng.random() < 0.5),
            rnns=(rnn,) * (cause == "rnn_position" or rng.random() < 0.5),
            learning_rate=rate,
            dropout=rng.choice((0.0, 0.1)),
        )
        steps = rng.choice((10, 100))
        helps = {
            "rnn_position": position == 2,
            "freeze_1": 1 in architecture.frozen,
            "learning_rate": rate == 2e-3,
            "steps": steps == 100,
        }
        own, metrics = trial(number), replace(METRICS, nats=rng.gauss(500 - 20 * helps[cause], 2))
        proposal = replace(own.proposal, architecture=architecture, schedule=Schedule(steps=steps))
        yield replace(own, proposal=proposal, progress=replace(own.progress, metrics=metrics))


@contextmanager
def process(code, *arguments):
    """Runs `code`, which talks to the test through its standard streams."""
    command = [sys.executable, "-c", code, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:
        try:
            yield run
        finally:
            run.kill()
