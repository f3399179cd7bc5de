"""Reading a published model: the part of its `config.json` that a family needs, and its weights."""

import re
from collections.abc import Callable, Mapping
from itertools import product
from typing import Annotated, Any, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from torch import Tensor

from cas.errors import InputError

Depth = Annotated[int, Field(gt=0, le=512)]
Size = Annotated[int, Field(gt=0, le=10_000_000)]
UNQUANTISED = "CAS trains on weights of 16 or 32 bits: choose the model that it was made from."

LayerNames = dict[str, list[str]]
"""For each of a backbone's layers, the published ones that are stacked to make it.

A published layer that projects queries, keys and values at once stands under `qkv`.
"""


class Section(BaseModel):
    model_config = ConfigDict(strict=True, validate_by_name=True)

    @classmethod
    def read(cls, data: Mapping[str, Any]) -> Self:
        """Other keys are passed over. A ValueError names the first key at fault."""
        try:
            return cls(**data)
        except ValidationError as error:
            first = error.errors()[0]
        if first["type"] == "missing":
            raise ValueError(f"{first['loc'][0]} is missing")
        raise ValueError(f"{first['loc'][0]} cannot be {first['input']!r:.40} ({first['msg']})")


class Config(Section):
    model_type: str
    vocab_size: Size

    @classmethod
    def corrected(cls, data: dict[str, Any]) -> dict[str, Any]:
        """A published configuration, put so that `read` takes it as transformers does."""
        return data


class UsualConfig(Config):
    """With the sizes under the names that most families give them."""

    hidden_size: Size
    num_hidden_layers: Depth
    num_attention_heads: Size
    intermediate_size: Size


def in_blocks(prefix: str, depth: int, names: LayerNames) -> LayerNames:
    """The names of one block's layers, for each block of a stack that is published as `prefix`."""
    return {
        f"blocks.{block}.{ours}": [f"{prefix}.{block}.{name}" for name in theirs]
        for block in range(depth)
        for ours, theirs in names.items()
    }


def _our_names(layer: str, part: str) -> list[str]:
    layers = [layer.replace("qkv", each) for each in ("query", "key_value")]
    return [f"backbone.{each}.{part}" for each in dict.fromkeys(layers)]


def publish_layers(
    tensors: Mapping[str, Tensor], names: LayerNames, transposed: bool = False
) -> dict[str, Tensor]:
    """The inverse of `Published.layers`."""
    found = {}
    for (ours, theirs), part in product(names.items(), ("weight", "bias")):
        if own := [tensors[name] for name in _our_names(ours, part) if name in tensors]:
            for name, piece in zip(theirs, torch.cat(own).chunk(len(theirs)), strict=True):
                found[f"{name}.{part}"] = piece.t() if transposed else piece
    return found


class Published:
    """Weights, handed out by name so that a missing or stray one is noticed."""

    def __init__(
        self, tensors: Mapping[str, Tensor], token_ids: Callable[[str], int | None], source: str
    ) -> None:
        self.tensors, self._token_ids, self.source = dict(tensors), token_ids, source
        self._taken: set[str] = set()
        for key, tensor in tensors.items():
            if key.endswith(".weight") and tensor.itemsize == 1:
                raise InputError(f"{source} is quantised, to {tensor.dtype}. {UNQUANTISED}")

    def __contains__(self, key: str) -> bool:
        return key in self.tensors

    def token_id(self, token: str) -> int:
        if (found := self._token_ids(token)) is None:
            raise InputError(
                f"The tokenizer of {self.source} lacks {token}. "
                "Save the model's own tokenizer into its folder."
            )
        return found

    def rename(self, pattern: str, replacement: str) -> None:
        self.tensors = {re.sub(pattern, replacement, k): v for k, v in self.tensors.items()}

    def ignore(self, pattern: str) -> None:
        """Allow keys that match, such as another task's head, to go unused."""
        self._taken.update(key for key in self.tensors if re.search(pattern, key))

    def take(self, *keys: str) -> Tensor:
        """The first of `keys` that is present. Tied weights are often stored only once."""
        self._taken.update(keys)
        for key in keys:
            if key in self.tensors:
                return self.tensors[key]
        raise self.mismatch(f"lacks the weight {keys[0]}")

    def layers(self, names: LayerNames, transposed: bool = False) -> dict[str, Tensor]:
        """Each layer's weight and any bias, under our names."""
        found: dict[str, Tensor] = {}
        for ours, theirs in names.items():
            for part in ("weight", "bias") if f"{theirs[0]}.bias" in self else ("weight",):
                tensors = [self.take(f"{name}.{part}") for name in theirs]
                tensors = [each.t() for each in tensors] if transposed else tensors
                joined = torch.cat(tensors) if theirs[1:] else tensors[0]
                own = _our_names(ours, part)
                pieces = joined.tensor_split([len(joined) // 3]) if own[1:] else [joined]
                found |= dict(zip(own, pieces, strict=True))
        return found

    def tables(self, tied: bool, inputs: str, outputs: str) -> dict[str, Tensor]:
        """The vocabulary's, with no bias. A tied one may be stored under either name."""
        table = self.take(inputs, outputs) if tied else self.take(inputs)
        found = {"vocabulary.input": table, "vocabulary.bias": torch.zeros(table.shape[:1])}
        return found if tied else found | {"vocabulary.output": self.take(outputs)}

    def check_all_taken(self) -> None:
        if stray := sorted(self.tensors.keys() - self._taken):
            raise self.mismatch(f"has the unexpected weight {stray[0]}")

    def mismatch(self, problem: str) -> InputError:
        return InputError(
            f"{self.source} {problem}, so its weights do not match its config.json. "
            "Download or save the model again."
        )
