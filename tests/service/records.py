"""Made-up studies, stored as a search stores them."""

import uuid
from dataclasses import replace
from random import Random

from cas.data.lexicon import Conventions
from cas.records.metrics import Gain, Metrics
from cas.records.studies import Best
from cas.records.trials import Point, Progress, Proposal, Schedule, Trial, Verdict
from cas.values import to_json
from cas_spaces.architecture import Architecture, describe_move
from cas_spaces.coordinates.rnn import Rnn
from tests.controller.world import World
from tests.store import records

START = Architecture(base="bert-base", depth=12)


def add_study(studies, name, trials=(), state="finished", **values):
    base = trials[0].architecture.base if trials else START.base
    conventions = (Conventions(end_id=0, unknown_id=1),)
    settings = replace(
        records.SETTINGS, bases=(base,), corpus=name, conventions=conventions, fingerprint="made up"
    )
    plan = World("none", 600).plan
    starts = {
        each.source: each for each in (replace(START, base=base), *(t.architecture for t in trials))
    }
    plans = (replace(plan.bases[0], start=each) for each in starts.values())
    budget = {"budget_kind": "wall", "total_seconds": 600.0, "spent_seconds": 300.0}
    study = studies.create(name, uuid.uuid4().hex[:16], records.START, **budget, settings=settings)
    values |= {"plan": replace(plan, bases=tuple(plans), sample_words=3000), "start": None}
    studies.save(study, trials, state=state, best=_best(trials), **values)
    return studies.get(name)


def _best(trials):
    scored = [trial for trial in trials if trial.word_perplexity]
    if not scored:
        return None
    best = min(scored, key=lambda trial: trial.word_perplexity)
    valid = best.progress.metrics
    return to_json(Best(trial=best.number, architecture=best.architecture, valid=valid))


def make_trial(number, architecture=START, state="complete", nats=5.0, gain=0.02, **values):
    """Rounds have three trials, of which the first is the control and is kept."""
    first = number - number % 3
    proposal = Proposal(
        stage="round",
        round=number // 3,
        coordinate="freeze",
        move=describe_move(START, architecture),
        architecture=architecture,
        parent=first - 3 if first else None,
        control=None if number == first else first,
        schedule=Schedule(steps=1),
    )
    interval = None if number == first else Gain(mean=gain, low=gain - 0.01, high=gain + 0.01)
    verdict = Verdict(kept=number == first, measured=interval)
    scored = {"progress": _progress(number, nats), "verdict": verdict}
    values = (scored if state in ("complete", "pruned") else {}) | values
    return Trial(
        number=number, state=state, proposal=proposal, seed=0, spent_seconds=number + 1, **values
    )


def _progress(number, nats):
    curve = tuple(
        Point(
            tokens=1000 * (2 * (number // 3) + step),
            train_seconds=step,
            nats_per_word=nats + 0.1 * (2 - step),
            blocks=(nats,) * 16,
        )
        for step in (1, 2)
    )
    return Progress(
        tokens=2000,
        device_seconds=number * 7 % 5 + 0.5,
        peak_memory_bytes=1_500_000_000,
        trainable_parameters=3_000_000_000 + number % 4,
        curve=curve,
        metrics=Metrics(nats=nats * 100, words=100, tokens=120, bytes=600),
    )


def random_trials(count, seed=0):
    """In every state, and with ties in every sort."""
    rng, trials = Random(seed), []
    for number in range(count):
        rnns = [Rnn(kind=kind, width=64, position=12) for kind in ("lstm", "gru")]
        architecture = Architecture(
            base=START.base,
            depth=START.depth,
            frozen=frozenset(rng.sample(range(START.depth), rng.randint(0, 4))),
            rnns=tuple(rng.sample(rnns, rng.randint(0, 1))),
            readout=rng.choice(("shift", "query")),
            head=rng.choice(("pretrained", "pretrained", "mixture")),
        )
        state = rng.choice(("complete",) * 4 + ("pruned", "failed", "running", "waiting"))
        nats, gain = rng.randint(400, 400 + count // 2) / 100, rng.uniform(-0.1, 0.1)
        trials.append(make_trial(number, architecture, state, nats, gain))
    return trials
