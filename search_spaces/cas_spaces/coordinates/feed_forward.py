"""What share of each feed-forward layer's units is kept. Those that add least to it go."""

from dataclasses import dataclass

from cas_spaces.coordinates.interface import Range, Settled


@dataclass(frozen=True, kw_only=True)
class Value:
    feed_forward: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Choices:
    feed_forwards: tuple[float, ...] = (1.0, 0.5, 0.25)


class FeedForward(Settled):
    name, title, key, order = "feed forward", "Feed-forward share", "feed_forwards", 120
    flag_type, help = float, "The share of each feed-forward layer to keep, as 0.5."
    domain, unsaid = Range(0.01, 1.0), 1.0


COORDINATE = FeedForward()
