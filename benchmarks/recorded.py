"""The recorded runs that the policy and the start rest on. `benchmarks.record` makes the table."""

import json
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean

from cas.values import from_json
from cas_spaces.architecture import Architecture, parameters

TABLE = Path(__file__).with_name("curves.json")
LONGER, SHORTER = "length up", "length down"
"""The kinds of move that change only how long a run is."""
_OF_AN_RNN = re.compile(r"rnn\d*_")


def move_kind(old: Architecture, new: Architecture) -> str:
    """What moves on different bases have in common, such as `dropout down` or `readout query`."""
    # A new RNN renumbers those after it, so only their number is compared.
    before, changes = {k: v for k, v in parameters(old).items() if not _OF_AN_RNN.match(k)}, set()
    for name, (value, _) in parameters(new).items():
        if name in before and (was := before[name][0]) != value:
            change = value if isinstance(value, str) else "up" if value > was else "down"
            if isinstance(value, int) and value and was:  # A second RNN is not like the first.
                change += " again"
            changes.add(f"{re.sub(r'_[0-9]+', '', name)} {change}")
    return ", ".join(sorted(changes))


@dataclass(frozen=True, slots=True, kw_only=True)
class Run:
    """A whole run from the base's weights, with its learning rate falling to zero."""

    architecture: Architecture
    curve: tuple[tuple[int, float], ...]
    """Tokens trained on, and the network's nats per word on validation text."""
    blended: float
    """The nats per word of its best weights, with the blend. Gains are reckoned in these."""
    runs: int = 1

    @property
    def tokens(self) -> int:
        return self.curve[-1][0]


@dataclass(frozen=True, slots=True, kw_only=True)
class Record:
    """One base on one corpus."""

    base: str
    parameters: int
    corpus: str
    english: bool
    corpus_tokens: int
    untuned: float
    seeds: tuple[Run, ...]
    """The reference architecture, on the text in different orders."""
    averages: tuple[Run, ...]
    """Of those runs' weights."""
    moves: tuple[Run, ...]
    """Each one move from the reference, for as many steps."""
    lengths: tuple[Run, ...]
    """The reference, as planned for fewer or more tokens."""

    @property
    def reference(self) -> Run:
        return self.seeds[0]

    @property
    def nats(self) -> float:
        return fmean(run.blended for run in self.seeds)

    def gains(self) -> dict[str, float]:
        """In nats per word at equal tokens, by kind of move. Undoing a move undoes its gain."""
        at, length = self.reference.architecture, self.reference.tokens
        undone = {move_kind(run.architecture, at): run.blended - self.nats for run in self.moves}
        made = {move_kind(at, run.architecture): self.nats - run.blended for run in self.moves}
        lengths = {
            LONGER if run.tokens > length else SHORTER: self.nats - run.blended
            for run in self.lengths
        }
        return undone | made | lengths

    def learning_curve(self) -> list[tuple[int, float]]:
        """What runs of each length end at. Without such runs, the checks of the longest."""
        run = self.reference
        if self.lengths:
            return sorted([(run.tokens, self.nats), *((r.tokens, r.blended) for r in self.lengths)])
        share = run.blended / min(nats for _, nats in run.curve)
        return [(tokens, share * nats) for tokens, nats in run.curve]

    @property
    def averaging_gain(self) -> float:
        """From averaging endless runs, if n of them get all but one part in n of it."""
        mean = self.averages[-1]
        return (self.nats - mean.blended) / (1 - 1 / mean.runs)


@cache
def records() -> tuple[Record, ...]:
    return from_json(tuple[Record, ...], json.loads(TABLE.read_bytes()), str(TABLE))
