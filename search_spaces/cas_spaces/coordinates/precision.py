"""How many bits the finished model's matrices have. Trials train and score as before."""

from dataclasses import dataclass
from typing import Literal, get_args

from cas_spaces.coordinates.interface import Settled

Precision = Literal["float32", "bfloat16", "int8"]


@dataclass(frozen=True, kw_only=True)
class Value:
    precision: Precision = "float32"


@dataclass(frozen=True, kw_only=True)
class Choices:
    precisions: tuple[Precision, ...] = ("float32", "bfloat16", "int8")


class Bits(Settled):
    name, title, key, order = "precision", "Precision", "precisions", 200
    flag_type, help = Precision, "Of the finished model's matrices."
    domain, unsaid = get_args(Precision), "float32"


COORDINATES = (Bits(),)
