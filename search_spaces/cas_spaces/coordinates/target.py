"""The export format that a model must fit exactly. Only transformers' holds less than CAS's own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, get_args

from cas_spaces.coordinates.interface import Settled, SpaceError

if TYPE_CHECKING:
    from cas_spaces.architecture import Architecture, Traits
    from cas_spaces.space import Space

Format = Literal["cas", "transformers", "onnx"]


@dataclass(frozen=True, kw_only=True)
class Value:
    target: Format = "cas"


@dataclass(frozen=True, kw_only=True)
class Choices:
    pass


def check_decoder(base: str, is_decoder: bool) -> None:
    if not is_decoder:
        raise SpaceError(
            f"transformers cannot read {base} from left to right as CAS does. Use the onnx format, "
            "or start from a decoder, such as distilgpt2."
        )


def beyond_transformers(architecture: Architecture) -> Iterator[str]:
    """The parts of a decoder that it has no place for."""
    yield from (f"the RNN {rnn}" for rnn in architecture.rnns)
    if architecture.widths:
        yield "blocks of unequal widths"
    if architecture.head == "mixture":
        yield "the mixture head"
    if architecture.precision == "int8":
        yield "int8 weights"


class Target(Settled):
    name, title, order = "target", "Made for", 210
    flag_type, help = Format, "The export format that the model must fit."
    domain, unsaid = get_args(Format), "cas"

    def check_base(self, architecture: Architecture, traits: Traits) -> None:
        if architecture.target == "transformers":
            check_decoder(traits.name, traits.is_decoder)
            for part in beyond_transformers(architecture):
                raise SpaceError(f"transformers has no place for {part}: use --target onnx.")

    def nearest(self, architecture: Architecture, space: Space, traits: Traits) -> Architecture:
        if architecture.target != "transformers":
            return architecture
        head = "pretrained" if architecture.head == "mixture" else architecture.head
        return replace(architecture, rnns=(), head=head)


COORDINATES = (Target(),)
