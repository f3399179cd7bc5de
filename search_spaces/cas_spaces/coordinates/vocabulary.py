"""The base's whole vocabulary, or only the corpus's pieces and enough others to spell anything."""

from dataclasses import dataclass
from typing import Literal, get_args

from cas_spaces.coordinates.interface import Settled

Extent = Literal["whole", "corpus"]


@dataclass(frozen=True, kw_only=True)
class Value:
    vocabulary: Extent = "whole"


@dataclass(frozen=True, kw_only=True)
class Choices:
    vocabularies: tuple[Extent, ...] = ("whole", "corpus")


class Vocabulary(Settled):
    name, title, key, order = "vocabulary", "Vocabulary", "vocabularies", 130
    flag_type, help = Extent, "corpus drops the pieces that the training text does not use."
    domain, unsaid = get_args(Extent), "whole"


COORDINATE = Vocabulary()
