"""Strategies replayed against the recorded curves, with timing noise. It takes seconds.

    python -m benchmarks replay [--seeds 20] [--noise 0.2]
    python -m benchmarks replay --mission

The start and the policy were set from these same records, so the replay shows how a budget is
spent, and not what new text would gain. What a record does not hold is modelled:
gains of different coordinates add up, a number's gain is the parabola through its recorded moves,
an unrecorded move loses 1%, and a move's gain does not depend on the length of training.
No record has a teacher: the mission's replay assumes its gain, and shows only where the hours go.
"""

import argparse
import math
from collections import defaultdict
from dataclasses import replace
from random import Random
from statistics import fmean, stdev

import numpy as np

from benchmarks.recorded import move_kind, records
from benchmarks.simulation import Simulation
from cas.controller.budget import format_seconds
from cas.controller.costs import Cost
from cas.controller.planning.recipe import make_recipe, plain_architecture, usual_dropout
from cas.records.plans import BlendCost, Machine, Workload
from cas_spaces.architecture import Traits, train_flags
from cas_spaces.coordinates import COORDINATES

UNRECORDED_GAIN, LEAST_CURVATURE = -0.01, 0.002
TEACHER_GAIN = 0.05
STARTUP_SECONDS = 9
CASES = [
    ("ptb", 60),
    ("ptb", 300),
    *((corpus, 300) for corpus in ("ptb:25000", "libritts:45000", "banking77:20000")),
]
STRATEGIES = ("coordinate", "random", "paper", "none")


def bert(name, depth, width, corpus_tokens, training, scoring, gpu=False):
    """A BERT that trains and scores at these tokens a second, with the shift readout."""
    shape = {"depth": depth, "width": width, "block_parameters": 12 * width**2}
    shape["block_sides"] = 17 * width
    traits = Traits(
        name=name, **shape, vocabulary_size=30522, max_window=512, readouts=("shift", "query")
    )
    held_out = corpus_tokens // 6
    workload = Workload(
        traits=traits,
        train_tokens=corpus_tokens,
        held_out_tokens=held_out,
        valid_words=held_out // 2,
        tokens_per_word=1.1,
        classes=min(9000, corpus_tokens // 12),
        gpu=gpu,
        device_memory_bytes=10**11,
        blend=BlendCost(corpus_tokens / 1e6, 2, 0.3 / scoring),
    )
    recipe = make_recipe(traits, corpus_tokens, 4 * corpus_tokens, gpu)
    price = Cost(workload, recipe, plain_architecture(traits, recipe))
    speeds = training * price.training_work, scoring * price.scoring_work
    return replace(workload, training_speed=speeds[0], scoring_speed=speeds[1])


class Replay(Simulation):
    """Curves are read by epochs, so a record can stand in for a larger corpus."""

    def __init__(self, record, strategy, seconds, workload, noise, **more):
        super().__init__(strategy, seconds - STARTUP_SECONDS, [workload], **more)
        self.record, self.timing_noise = record, noise
        self.block_noise = 1.2 / math.sqrt(self.plan.sample_words)
        self.run_noise = stdev(run.blended for run in record.seeds) if record.seeds[1:] else 0.003
        self.averaging_gain = record.averaging_gain if record.averages else 0
        recipe = self.plan.bases[0].recipe
        self._batch_tokens = recipe.batch_tokens
        dropout = usual_dropout(workload.traits, workload.train_tokens, self.plan.bases[0].tokens)
        plain = plain_architecture(workload.traits, recipe, dropout)
        self.reference = replace(plain, readout=record.reference.architecture.readout)

    def nats(self, proposal, tokens, number):
        record, corpus = self.record, self.plan.bases[0].workload.train_tokens
        places, nats = zip(*record.learning_curve(), strict=True)
        if proposal.taught:  # It gets as far along the curve as its control.
            tokens *= self.plan.bases[0].tokens / proposal.schedule.steps / self._batch_tokens
        places, at = np.log(places), math.log(tokens / corpus * record.corpus_tokens)
        early = max(0, places[0] - at) * (nats[0] - nats[1]) / (places[1] - places[0])
        gain = sum(self._gain(each, proposal.architecture) for each in COORDINATES.values())
        gain += TEACHER_GAIN * proposal.taught
        luck = Random(f"run {self.seed}/{number}").gauss(0, self.run_noise)
        return float(np.interp(at, places, nats)) + early - gain + luck

    def _gain(self, coordinate, architecture):
        at, gains = self.reference, self.record.gains()
        other = replace(at, **coordinate.parse(coordinate.format(architecture)))
        if other == at:
            return 0
        if not coordinate.is_recipe:
            return gains.get(move_kind(at, other), UNRECORDED_GAIN)
        value, own = coordinate.format(at), coordinate.format(other)
        steps = {
            "dropout": lambda: (own - value) / 0.1,
            "l2sp": lambda: math.log(own / value, 4),
            "learning rate": lambda: math.log2(own / value),
        }[coordinate.name]()
        up, down = (gains.get(f"{coordinate.keyword} {way}", 0) for way in ("up", "down"))
        bend = max(LEAST_CURVATURE, -(up + down) / 2)
        return (up - down) / 2 * steps - bend * steps**2


def compare(seeds, noise):
    print("| Corpus | Seconds |", " | ".join(f"`{name}`" for name in STRATEGIES), "|")
    print("|---" * (2 + len(STRATEGIES)) + "|")
    for corpus, seconds in CASES:
        own = [r for r in records() if (r.base, r.corpus) == ("bert-tiny", corpus)]
        record = min(own, key=lambda r: abs(math.log(r.reference.tokens / seconds / 15_000)))
        workload = bert("bert-tiny", 2, 128, record.corpus_tokens, 25_000, 25_000)

        def final(strategy, seed, record=record, seconds=seconds, workload=workload):
            replay = Replay(record, strategy, seconds, workload, noise, seed=seed)
            replay.play()
            return replay.truth[replay.best.number]

        starts = [final("start", seed) for seed in range(seeds)]
        cells = []
        for strategy in STRATEGIES:
            gains = [-math.expm1(final(strategy, s) - start) for s, start in enumerate(starts)]
            cells.append(f"{fmean(gains):+.1%} ({min(gains):+.1%})")
        print(f"| {corpus} | {seconds} |", " | ".join(cells), "|", flush=True)


def mission(noise):
    """`cas search --base bert-large --budget 0.5gpu-days`, at the H200's measured speed."""
    record = max((r for r in records() if r.averages), key=lambda r: r.parameters)
    print(f"The curves are those of {record.base} on {record.corpus}, read by epochs.")
    # Scoring is unmeasured there. In float32, it is put at the plain float32 loop's speed, times 3.
    workload = bert("bert-large", 24, 1024, 1_010_000, 102_371, 3 * 22_288, gpu=True)
    machine = Machine(2 * workload.training_speed, 2 * workload.scoring_speed, 14 * 10**10, True)
    for workers in (1, 8):
        more = {"workers": workers, "by_device": True, "machine": machine}
        replay = Replay(record, "coordinate", 43_200, workload, noise, **more)
        trials, spent = replay.play(), defaultdict(list)
        for trial in trials:
            proposal = trial.proposal
            what = "moves" if proposal.coordinate else {"rerun": "repeats"}.get(proposal.stage)
            what = f"{what}, with its text" if proposal.taught else what
            what = "the first run with its text" if proposal.coordinate == "teacher" else what
            spent[what or proposal.stage].append(replay.spending[trial.number])
        print(f"{workers} GPU, {format_seconds(replay.wall_seconds)} of wall time")
        if teaching := replay.plan.teaching:
            tuning, writing = map(
                format_seconds, (teaching.tuning_seconds, teaching.writing_seconds)
            )
            print(f"  {teaching.name}: {tuning} to tune, {writing} for {teaching.tokens:,} tokens")
        for what, each in spent.items():
            print(f"  {what}: {len(each)} trials, {format_seconds(sum(each))}")
        kept = [t.proposal.move for t in trials if t.verdict.kept and t.proposal.coordinate]
        best, gain = replay.best, replay.truth[0] - replay.truth[replay.best.number]
        print(f"  unspent: {format_seconds(replay.seconds_left - replay.evaluation_seconds)}")
        print(f"  kept: {'; '.join(kept)}\n  winner: {best.proposal.move}")
        print(
            f"  {train_flags(best.architecture)}\n  gain on the first run: {-math.expm1(-gain):.1%}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--noise", type=float, default=0.2, help="in the log of a trial's speed")
    parser.add_argument("--mission", action="store_true")
    options = parser.parse_args()
    mission(options.noise) if options.mission else compare(options.seeds, options.noise)


if __name__ == "__main__":
    main()
