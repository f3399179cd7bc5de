"""Architectures as people type and read them."""

import re
import shlex
from collections.abc import Iterable
from itertools import groupby
from typing import Literal, cast

from cas_spaces.architecture import Architecture, Rnn, RnnKind, SpaceError

Cell = Literal["frozen embeddings", "embeddings", "frozen", "trained", "lstm", "gru"]

_BLOCKS = re.compile(r"(\d{1,3})(?:-(\d{1,3}))?", re.ASCII)
_RNN = re.compile(r"(lstm|gru):(\d{1,9})(?:x(\d{1,9}))?(:plain)?@(\d{1,9})", re.ASCII)


def parse_freeze(text: str) -> tuple[frozenset[int], bool]:
    """`embeddings,0-8,11` as the frozen blocks, and whether the embeddings are frozen."""
    blocks: set[int] = set()
    parts = {part.strip().lower() for part in text.split(",")}
    for part in sorted(parts - {"", "none", "embeddings"}):
        match = _BLOCKS.fullmatch(part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not span:
            raise SpaceError(
                f"Cannot read {part[:40]!r} in --freeze: list blocks and rising ranges, "
                "as 0-8 or embeddings,0,2-4."
            )
        blocks.update(span)
    return frozenset(blocks), "embeddings" in parts


def parse_rnn(text: str) -> Rnn:
    """The inverse of `str(rnn)`."""
    match = _RNN.fullmatch(text.strip().lower())
    if not match:
        raise SpaceError(
            f"Cannot read {text[:40]!r} as an RNN: write KIND:WIDTH@POSITION, as lstm:256@12, "
            "or gru:256x2@0 for two layers."
        )
    return Rnn(
        kind=cast(RnnKind, match[1]),
        width=int(match[2]),
        layers=int(match[3] or 1),
        residual=not match[4],
        position=int(match[5]),
    )


def format_freeze(blocks: Iterable[int], embeddings: bool = False) -> str:
    """The inverse of `parse_freeze`."""
    parts = ["embeddings"] if embeddings else []
    for _, pairs in groupby(enumerate(sorted(blocks)), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (block for _, block in pairs)
        parts.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(parts)


def cells(architecture: Architecture) -> list[Cell]:
    """The layers from input to output, for drawing as a strip."""
    strip: list[Cell] = ["frozen embeddings" if architecture.frozen_embeddings else "embeddings"]
    for position in range(architecture.depth + 1):
        strip += [rnn.kind for rnn in architecture.rnns if rnn.position == position]
        if position < architecture.depth:
            strip.append("frozen" if position in architecture.frozen else "trained")
    return strip


def train_flags(architecture: Architecture) -> str:
    """The flags of `cas train` that give this architecture, quoted for a shell."""
    flags = [
        ("--base", architecture.base),
        ("--freeze", format_freeze(architecture.frozen, architecture.frozen_embeddings)),
        *(("--rnn", str(rnn)) for rnn in architecture.rnns),
        ("--readout", architecture.readout),
        ("--head", architecture.head),
        ("--memory", str(architecture.memory or "")),
        ("--objective", "" if architecture.objective == "causal" else architecture.objective),
        ("--learning-rate", f"{architecture.learning_rate:g}"),
        ("--dropout", f"{architecture.dropout:g}"),
    ]
    return shlex.join(word for flag in flags if flag[1] for word in flag)
