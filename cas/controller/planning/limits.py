"""Limits on latency and size: reading them, and what they leave to the network."""

import math
import re

from cas.errors import InputError
from cas.records.metrics import ServingCost

_AMOUNT = re.compile(r"(\d{1,12}\.?\d{0,9}|\.\d{1,9})\s*([a-zµ]+)", re.ASCII)
_SECONDS = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0}
_BYTES = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_LATENCY_SHARE = 0.85
"""Of the limit, which a shape and its blend aim for, since the next timing will differ. On a noisy
machine, the slowest of four finished models took 1.15 times its aim."""
_BLEND_SHARE = 0.25
"""Of a limit on size, at most, that is kept from the network for the n-gram tables."""
_BLEND_BYTES_PER_TOKEN = 40


def parse_limits(latency: str | None, size: str | None) -> ServingCost:
    return ServingCost(
        latency_seconds=None if latency is None else _amount(latency, _SECONDS, "latency", "20ms"),
        size_bytes=None if size is None else math.ceil(_amount(size, _BYTES, "size", "100MB")),
    )


def _amount(text: str, units: dict[str, float] | dict[str, int], kind: str, usual: str) -> float:
    match = _AMOUNT.fullmatch(text.strip().lower())
    if not (match and match[2] in units and float(match[1])):
        raise InputError(
            f"Cannot read {text[:40]!r} as --max-{kind}: give a number above 0 with its unit, "
            f"as {usual}."
        )
    return float(match[1]) * units[match[2]]


def format_serving(serving: ServingCost, up: bool = False) -> str:
    """As the flags take it. Rounded `up`, it is a limit that this would meet."""

    def shown(value: float) -> str:
        step = 10 ** (math.floor(math.log10(value)) - 2)
        return f"{(math.ceil if up else round)(value / step) * step:g}"

    latency, size, parts = serving.latency_seconds, serving.size_bytes, []
    if latency:
        parts.append(f"{shown(1e3 * latency)}ms")
    if size:
        parts.append(f"{shown(size / 1e6)}MB" if size >= 1e6 else f"{shown(size / 1e3)}kB")
    return " and ".join(parts)


def limited(serving: ServingCost, limits: ServingCost) -> ServingCost:
    """Only the measures that have a limit."""
    return ServingCost(
        latency_seconds=limits.latency_seconds and serving.latency_seconds,
        size_bytes=limits.size_bytes and serving.size_bytes,
    )


def network_limits(
    limits: ServingCost, least_seconds: float, blend_seconds: float, blended_tokens: int
) -> ServingCost:
    """What a network should keep to, so that a blend of so many tokens has room beside it.

    The margin for timing never takes over half of what is left above the least possible network.
    """
    latency, size = limits.latency_seconds, limits.size_bytes
    if latency:
        halfway = (least_seconds + latency - blend_seconds) / 2
        latency = max(_LATENCY_SHARE * latency - blend_seconds, halfway, latency / 2)
    return ServingCost(
        latency_seconds=latency,
        size_bytes=size
        and size - int(min(_BLEND_SHARE * size, _BLEND_BYTES_PER_TOKEN * blended_tokens)),
    )


def with_room_for_a_blend(network: ServingCost, limits: ServingCost) -> ServingCost:
    """The `limits` of a smaller model on the front, whose n-grams must not undo its saving."""
    size = limits.size_bytes and int((network.size_bytes or 0) / (1 - _BLEND_SHARE))
    return ServingCost(latency_seconds=limits.latency_seconds, size_bytes=size)
