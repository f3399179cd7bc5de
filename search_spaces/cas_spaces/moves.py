"""The architectures that lie one move away from another, coordinate by coordinate."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from random import Random
from typing import TypeVar

from cas_spaces.architecture import MAX_MEMORY, Architecture, Traits
from cas_spaces.notation import format_freeze
from cas_spaces.space import Space

Number = TypeVar("Number", int, float)
Neighbours = Callable[[Architecture, Space, Traits, Random], Iterator[Architecture]]


def _freeze(at: Architecture, space: Space, traits: Traits, rng: Random) -> Iterator[Architecture]:
    trained = [block for block in range(at.depth) if block not in at.frozen]
    share = max(1, at.depth // 4)
    if space.freeze.embeddings:
        yield replace(at, frozen_embeddings=not at.frozen_embeddings)
    if not space.freeze.blocks:
        return
    # Only an unbroken frozen run from the input saves a whole backward pass.
    lowest = at.frozen.union(trained[:share])
    yield replace(at, frozen=lowest, frozen_embeddings=space.freeze.embeddings)
    yield replace(at, frozen=at.frozen.difference(sorted(at.frozen)[-share:]))
    for _ in range(at.depth):
        yield replace(at, frozen=at.frozen ^ set(rng.sample(range(at.depth), share)))


def _rnn(at: Architecture, space: Space, traits: Traits, rng: Random) -> Iterator[Architecture]:
    taken = {rnn.position for rnn in at.rnns}
    free = [position for position in space.rnn.positions(at.depth) if position not in taken]
    added = [rnn for position in free for rnn in space.rnn.choices(traits, position)]
    if len(at.rnns) >= space.rnn.most:
        added = []
    rng.shuffle(added)
    plainest = space.rnn.choices(traits, at.depth)[0]
    added.sort(key=lambda rnn: (rnn != plainest, rnn.width))
    for rnn in added[:1]:
        yield replace(at, rnns=(*at.rnns, rnn))
    for rnn in at.rnns:
        yield replace(at, rnns=tuple(other for other in at.rnns if other != rnn))
    for rnn in added[1:]:
        yield replace(at, rnns=(*at.rnns, rnn))


def _nearest(value: Number, listed: Sequence[Number] | None, usual: list[Number]) -> list[Number]:
    return usual if listed is None else sorted(listed, key=lambda other: abs(other - value))


def _rate(at: Architecture, space: Space, traits: Traits, rng: Random) -> Iterator[Architecture]:
    usual = [float(f"{at.learning_rate * factor:.2g}") for factor in (0.5, 2)]
    for rate in _nearest(at.learning_rate, space.learning_rates, usual):
        yield replace(at, learning_rate=rate)


def _dropout(at: Architecture, space: Space, traits: Traits, rng: Random) -> Iterator[Architecture]:
    usual = [round(min(0.6, at.dropout + 0.1), 2), round(max(0, at.dropout - 0.1), 2)]
    for dropout in _nearest(at.dropout, space.dropouts, usual):
        yield replace(at, dropout=dropout)


def _memory(at: Architecture, space: Space, traits: Traits, rng: Random) -> Iterator[Architecture]:
    if traits.memory:
        usual = [min(MAX_MEMORY, 2 * at.memory or traits.memory), at.memory // 2]
        for memory in _nearest(at.memory, space.memories, usual):
            yield replace(at, memory=memory)


def _objective(at: Architecture, space: Space, traits: Traits, _: Random) -> Iterator[Architecture]:
    for objective in space.objectives_for(traits, at.readout):
        yield replace(at, objective=objective)


def _readout(at: Architecture, space: Space, traits: Traits, rng: Random) -> Iterator[Architecture]:
    for readout in space.readouts_for(traits):
        yield replace(at, readout=readout, objective=space.objectives_for(traits, readout)[0])


def _head(at: Architecture, space: Space, traits: Traits, rng: Random) -> Iterator[Architecture]:
    for head in space.heads:
        yield replace(at, head=head)


COORDINATES: dict[str, Neighbours] = {
    "readout": _readout,
    "head": _head,
    "rnn": _rnn,
    "freeze": _freeze,
    "memory": _memory,
    "objective": _objective,
    "learning rate": _rate,
    "dropout": _dropout,
}


def neighbours(
    coordinate: str, at: Architecture, space: Space, traits: Traits, rng: Random
) -> list[Architecture]:
    """Distinct architectures that differ from `at` in one coordinate, the likeliest first."""
    found = dict.fromkeys(COORDINATES[coordinate](at, space, traits, rng))
    return [other for other in found if other != at]


def describe_move(old: Architecture, new: Architecture) -> str:
    """What changed, in a few words, such as `freeze 0-2` or `add rnn lstm:256@12`."""
    if old.base != new.base:
        return f"base {new.base}"
    embeddings = new.frozen_embeddings - old.frozen_embeddings
    frozen = format_freeze(new.frozen - old.frozen, embeddings > 0)
    thawed = format_freeze(old.frozen - new.frozen, embeddings < 0)
    parts = [f"{verb} {what}" for verb, what in (("freeze", frozen), ("unfreeze", thawed)) if what]
    parts += [f"remove rnn {rnn}" for rnn in old.rnns if rnn not in new.rnns]
    parts += [f"add rnn {rnn}" for rnn in new.rnns if rnn not in old.rnns]
    for name in ("readout", "head", "memory", "objective", "learning_rate", "dropout"):
        if (value := getattr(new, name)) != getattr(old, name):
            parts.append(f"{name.replace('_', ' ')} {value}")
    return ", ".join(parts) or "control"
