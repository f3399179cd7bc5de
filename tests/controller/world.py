"""Whole searches played out against a made-up learning curve."""

from benchmarks.simulation import Simulation
from cas.records.plans import Workload
from cas_spaces.architecture import Traits


def workload(name="small", depth=4, width=128, train_tokens=1_000_000, speed=4e10, gpu=False):
    traits = Traits(
        name=name,
        depth=depth,
        width=width,
        block_parameters=12 * width**2,
        block_sides=18 * width,
        vocabulary_size=30000,
        max_window=512,
        readouts=("shift", "query"),
    )
    return Workload(
        traits=traits,
        train_tokens=train_tokens,
        held_out_tokens=train_tokens // 6,
        valid_words=train_tokens // 13,
        tokens_per_word=1.1,
        classes=9000,
        gpu=gpu,
        device_memory_bytes=10**11,
        training_speed=speed,
        scoring_speed=speed,
    )


class World(Simulation):
    """`penalty` gives an architecture's nats above the plain curve, or None if it diverges."""

    def __init__(self, strategy, seconds, workloads=(), *more, **named):
        super().__init__(strategy, seconds, workloads or [workload()], *more, **named)
        self.penalty = lambda architecture: 0.0

    def nats(self, proposal, tokens, number):
        penalty = self.penalty(proposal.architecture)
        useful = self.plan.of(proposal.architecture).useful_tokens
        return None if penalty is None else 4 + 12 * min(tokens, useful) ** -0.2 + penalty
