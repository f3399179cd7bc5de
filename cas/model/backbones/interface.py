"""What a family of models provides so that it can be searched, trained and scored."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask

from cas.model.backbones.published import Config, Published
from cas.model.heads import BaseVocabulary, FlatVocabulary
from cas_spaces.coordinates.prediction import Objective, Readout

C = TypeVar("C", bound=Config)
WIDTHS_KEY = "cas_widths"
"""In the configuration of a model whose blocks differ: each one's heads and units."""
_MOST_COMPILED = 200
"""Each dropout rate, adapter and readout that a search tries is compiled apart."""
State = dict[str, Tensor]
"""What a model carries from one window to the next. Every tensor is [batch, ...]."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ForwardOptions:
    """How one forward pass reads its window of inputs."""

    query: bool = False
    skip: int = 0
    """Leading inputs that are context only, and get no output."""
    stride: int | None = None
    """Where the next window starts, if it overlaps this one."""
    memory: int = 0
    cache: bool = False
    """Keep keys and values, so that the next call can go on within the same window."""
    shared: State | None = None
    """Keys and values [1, time, ...] that come before those of every text in the batch."""
    positions: bool = True
    order: Tensor | None = None
    """[inputs + 1]: each input's position in the text, then the last target's, if not ascending."""
    prefixes: Tensor | None = None
    """[batch, inputs]: a number for the text up to each input, where texts have a common start."""
    invariant: bool = False
    """No bit of a row may depend on the batch, as a quantised model needs."""
    compiled: bool = False
    """Run the blocks through `torch.compile`, which takes seconds for each new shape."""


def distinct(labels: Tensor) -> tuple[Tensor, Tensor]:
    """One flat index for each different label, and for every label its index among those."""
    found, owners = labels.unique(return_inverse=True)
    places = torch.arange(labels.numel(), device=labels.device)
    firsts = torch.full_like(found, len(places)).scatter_reduce_(0, owners.ravel(), places, "amin")
    return firsts, owners


@dataclass(frozen=True, slots=True, kw_only=True)
class Frame:
    """What the rows of a window are: `sinks` fixed rows, the content stream, the query stream.

    The last `outputs` rows, whichever stream they are in, predict the tokens that follow the
    last `outputs` inputs.
    """

    options: ForwardOptions
    inputs: int
    sinks: int = 0
    mask: Tensor
    """[rows, keys], added to the attention scores."""
    block_masks: dict[int, BlockMask] = field(default_factory=dict)
    """What FlexAttention takes in place of the mask, by how many of the last rows attend."""
    geometry: tuple[Tensor, ...] = ()
    """Whatever else the family's blocks need to know about positions."""
    shared: Tensor | None = None
    """The present block's part of `ForwardOptions.shared`."""
    _distinct: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    @property
    def outputs(self) -> int:
        return self.inputs - self.options.skip

    @property
    def content_stop(self) -> int:
        return self.sinks + self.inputs

    def once(self, layer: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        """`layer`, which takes each row by itself, on the last `rows`: once for each prefix."""
        if (prefixes := self.options.prefixes) is None:
            return layer(rows)
        if (count := rows.shape[1]) not in self._distinct:
            sinks = torch.arange(-self.sinks, 0, device=prefixes.device).expand(len(prefixes), -1)
            streams = [sinks, 2 * prefixes]
            streams += [2 * prefixes[:, self.options.skip :] + 1] * self.options.query
            self._distinct[count] = distinct(torch.cat(streams, 1)[:, -count:])
        firsts, owners = self._distinct[count]
        result = layer(rows.flatten(0, 1).index_select(0, firsts))
        return result.index_select(0, owners.flatten()).unflatten(0, owners.shape)


Between = Callable[[int, Tensor, Frame], Tensor]
"""Given the rows that enter a block, or after the last block the outputs, returns what goes on."""


def _call(block: nn.Module, rows: Tensor, frame: Frame, past: Tensor | None, wanted: int) -> Any:
    return block(rows, frame, past, wanted)


@cache
def _compiled_call() -> Callable[..., Any]:
    """The weights are its inputs, so all blocks share the code, and so do later trials.

    Dropout draws what a plain step would, so that the two can be compared.
    """
    options: Any = {"fallback_random": True}
    compiled = torch.compile(_call, dynamic=False, fullgraph=True, options=options)
    return torch._dynamo.config.patch(recompile_limit=_MOST_COMPILED)(compiled)


class Backbone(nn.Module, ABC, Generic[C]):
    """`embeddings` and each of `blocks` can be frozen; `output` always trains."""

    config_type: ClassVar[type[Config]]
    readouts: ClassVar[tuple[Readout, ...]] = ("shift",)
    objectives: ClassVar[tuple[Objective, ...]] = ("causal",)
    end_tokens: ClassVar[tuple[str, ...]] = ()
    """Names that the end mark may have, for when the configuration gives no id."""

    is_decoder: ClassVar[bool] = False
    """Whether transformers reads it as CAS does. If so, it can `publish`."""
    depth_key: ClassVar[str] = "num_hidden_layers"
    inner_key: ClassVar[str] = "intermediate_size"
    """The configuration's keys that pruning changes."""
    allows_widths: ClassVar[bool] = True
    """Whether each block can have its own number of heads and units, under `WIDTHS_KEY`."""
    allows_sharing: ClassVar[bool] = True
    """Whether its attention heeds `Frame.shared`."""
    keeps_invariance: ClassVar[bool] = True
    """Whether its own code heeds `ForwardOptions.invariant`. If not, it is made to, more slowly."""

    has_output_bias = False
    """Whether a decoder's published head has one."""
    embeddings: nn.Module
    blocks: nn.ModuleList
    """Each is called as a `layers.Block` is."""
    output: nn.Module
    """From the last rows to the features that a head reads."""
    width: int
    inner: int
    """How many units a feed-forward layer has, or 0 if that is not known."""
    max_window: int
    memory: int = 0
    tied: bool = True
    """Whether the output table is the input table."""

    def __init__(self, config: C, window: int) -> None:
        super().__init__()
        self.config, self.window = config, window

    @cached_property
    def feature_width(self) -> int:
        return self.width

    @property
    def longest_window(self) -> int:
        """That it can be evaluated with. The position of an encoder's [SEP] follows `window`."""
        return self.max_window if self.is_decoder or self.memory else self.window

    def vocabulary(self, size: int) -> BaseVocabulary:
        """The base's own input and output tables, with `size` entries."""
        return FlatVocabulary(size, self.width, self.tied)

    @abstractmethod
    def convert(self, published: Published) -> dict[str, Tensor]:
        """Published weights under our names, which start with `backbone.` or `vocabulary.`."""

    def publish(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The inverse of `convert`, under the names of transformers' own model."""
        raise NotImplementedError

    def pruned_config(
        self, config: dict[str, Any], blocks: Sequence[int], inner: int
    ) -> dict[str, Any]:
        """`config`, which is this model's, with only these blocks and so many `inner` units."""
        kinds = config.get("layer_types")
        listed = {"layer_types": [kinds[block] for block in blocks]} if kinds else {}
        return config | listed | {self.depth_key: len(blocks), self.inner_key: inner}

    @abstractmethod
    def open(self, vectors: Tensor, options: ForwardOptions, past: int) -> tuple[Tensor, Frame]:
        """The first block's rows for token `vectors` [batch, inputs, width] after `past` keys."""

    def forward(
        self, vectors: Tensor, options: ForwardOptions, before: State, between: Between
    ) -> tuple[Tensor, State]:
        """Features [batch, outputs, width], and the state that the next call needs."""
        depth, after = len(self.blocks), State()
        pasts = [before.get(f"block.{index}") for index in range(depth)]
        known = [each["block.0"] for each in (options.shared, before) if each and "block.0" in each]
        rows, frame = self.open(vectors, options, sum(each.shape[1] for each in known))
        run = _compiled_call() if options.compiled else _call
        for index, block in enumerate(self.blocks):
            rows = between(index, rows, frame)
            wanted = frame.outputs if index == depth - 1 else rows.shape[1]
            if options.shared:
                frame = replace(frame, shared=options.shared.get(f"block.{index}"))
            rows, past = run(block, rows, frame, pasts[index], wanted)
            if past is not None:
                after[f"block.{index}"] = past
        return frame.once(self.output, between(depth, rows, frame)), after
