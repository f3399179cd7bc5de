"""tokens → embeddings → blocks, with RNNs between → readout → head."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cas.data.lexicon import Conventions, Lexicon
from cas.data.seen import SeenText
from cas.errors import InputError
from cas.model.adapter import DOWN, UP, Adapted, add_adapters, merge_adapters
from cas.model.backbones import empty_backbone
from cas.model.backbones.interface import ForwardOptions, Frame, State
from cas.model.backbones.layers import Dropout
from cas.model.blend.blend import Blend
from cas.model.blend.parts import Text
from cas.model.heads import Linear, Mixture, Shortlist, Side, Vocabulary
from cas.model.invariance import batch_invariant
from cas.model.rnn import Recurrence
from cas.records.metrics import Protocol
from cas_spaces.architecture import Architecture
from cas_spaces.coordinates.precision import Precision

Tensors = Mapping[str, Tensor]
EARLIER = "earlier."
"""Where a base is a trained model, the prefix of its head's and its RNNs' tensors."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSpec:
    """All that a model needs besides its tensors and its tokenizer's file."""

    config: dict[str, Any]
    """The base's `config.json`."""
    vocabulary_size: int
    conventions: Conventions
    architecture: Architecture
    window: int
    stride: int

    @property
    def protocol(self) -> Protocol:
        return Protocol(window=self.window, stride=self.stride, memory=self.architecture.memory)

    def reading(self, protocol: Protocol | None) -> "ModelSpec":
        """With that window and stride, if one is given."""
        return replace(self, window=protocol.window, stride=protocol.stride) if protocol else self


class LanguageModel(nn.Module):
    """A base, shaped by an architecture, with `tuned` tensors in place of the base's own.

    `tuned["kept"]` lists the ids that the head scores one by one; without it the model is the
    untuned base. Anything that `tuned` lacks, such as a new RNN, starts fresh, or as the base's
    `EARLIER` model had it. Frozen tensors share memory with `base`, which is never changed.
    """

    kept: Tensor | None
    precision: Precision = "float32"
    """Of its matrices as they are now. The architecture's is that of the finished model."""
    is_invariant = True
    """Whether, once quantised, it pays for results that do not depend on the batch."""

    def __init__(
        self, spec: ModelSpec, base: Tensors, tuned: Tensors | None = None, trainable: bool = False
    ) -> None:
        super().__init__()
        self.spec, tuned = spec, dict(tuned or {})
        self.backbone = empty_backbone(spec.config, spec.window)
        with torch.device("meta"):
            self.vocabulary = self.backbone.vocabulary(spec.vocabulary_size)
        self.earlier = _under(EARLIER, base)
        self.load_state_dict({n: base[n] for n in base if not n.startswith(EARLIER)}, assign=True)
        if rank := spec.architecture.adapter:
            for index, block in enumerate(self.backbone.blocks):
                add_adapters(block, 0 if index in spec.architecture.frozen else rank)
        tuned = merge_adapters(tuned, base, self.state_dict())
        self.requires_grad_(False)
        device = next(iter(base.values())).device
        self.register_buffer("kept", tuned["kept"].to(device) if "kept" in tuned else None)
        self.head: Vocabulary | None = None
        self.inputs: Vocabulary | None = None
        if self.kept is not None:
            self._add_head(tuned)
        rnns = {str(rnn): Recurrence(rnn, self.backbone.width) for rnn in spec.architecture.rnns}
        self.rnns, self.dropout = nn.ModuleDict(rnns), Dropout()
        self.rnns.load_state_dict(_under("rnns.", self.earlier), strict=False)
        self.blend: Blend | None = None
        """Scoring and cursors mix it in. `forward`, `softmax` and `state_dict` leave it out."""
        self._adopt(tuned, device, trainable)
        self.eval()

    def _add_head(self, tuned: dict[str, Tensor]) -> None:
        self.head = self.first_table("output")
        untied = any(name.startswith("inputs.") for name in tuned)
        was_untied = any(name.startswith("inputs.") for name in self.earlier)
        if untied or was_untied or self.spec.architecture.frozen_embeddings or not self.head.tied:
            self.inputs = self.first_table("input")
            if not untied:
                # Until now the head's table was the input table too.
                shared = self.inputs.state_dict().keys() if self.head.tied else ()
                tuned |= {f"inputs.{n}": tuned[f"head.{n}"] for n in shared if f"head.{n}" in tuned}

    def first_table(self, side: Side) -> Vocabulary:
        """The head or the input table, as it is before any training."""
        assert self.kept is not None
        kind = self.spec.architecture.head
        if side == "input" or kind == "pretrained":
            table = self.vocabulary.tunable(self.kept, side)
        else:
            table = {"linear": Linear, "mixture": Mixture}[kind](self.vocabulary, self.kept)
        if self.earlier:
            own = _under("inputs.", self.earlier) if side == "input" else {}
            table.take_over(self.earlier["kept"], own or _under("head.", self.earlier))
        if self.spec.architecture.target == "transformers" and not self.backbone.has_output_bias:
            table.get_parameter("bias").data[:-1] = 0
        return table

    def _adopt(self, tuned: Tensors, device: torch.device, trainable: bool) -> None:
        self.to(device)
        self.fresh = frozenset(
            name
            for name in self.state_dict()
            if name not in tuned and not name.startswith(("backbone.", "vocabulary."))
        )
        self._inherited = frozenset(tuned)
        narrow = {id(module.weight) for module in self.modules() if isinstance(module, Adapted)}
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(trainable and self._trains(name))
            if name in tuned and tuned[name].shape != parameter.shape:
                raise InputError(f"The stored weight {name} does not fit its architecture.")
            value = tuned.get(name, parameter.data)
            precision = value.dtype if id(parameter) in narrow else torch.float32
            parameter.data = value.to(device, precision, copy=parameter.requires_grad)
        for module in self.modules():
            if isinstance(module, Dropout):
                module.rate = self.spec.architecture.dropout
            elif isinstance(module, nn.RNNBase):
                module.flatten_parameters()

    def _trains(self, name: str) -> bool:
        architecture = self.spec.architecture
        if name.startswith(("inputs.", "backbone.embeddings.")):
            return not architecture.frozen_embeddings
        if name.startswith("backbone.blocks."):
            is_open = not architecture.adapter or name.endswith((DOWN, UP))
            return is_open and int(name.split(".")[2]) not in architecture.frozen
        if name == "head.bias":
            return architecture.target != "transformers"
        return not name.startswith("vocabulary.")

    def tuned_tensors(self) -> dict[str, Tensor]:
        """Every tensor that may differ from the base, including those trained and then frozen."""
        changed = self.fresh | self._inherited
        return {
            name: tensor.detach()
            for name, tensor in self.state_dict(keep_vars=True).items()
            if tensor.requires_grad or name in changed
        }

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def is_whole(self) -> bool:
        """Whether the head has a row for every id, so that the base's own tables go unused."""
        return isinstance(self.head, Shortlist) and self.head.is_whole

    @property
    def softmax(self) -> Vocabulary:
        """The head in use."""
        return self.vocabulary if self.head is None else self.head

    def without_blend(self) -> "LanguageModel":
        """A view of the network alone, which shares its weights."""
        view = copy(self)
        view._modules = dict(self._modules)
        view.blend = None
        return view

    def options(self, **changes: Any) -> ForwardOptions:
        """Those of this architecture, with any `changes`."""
        architecture = self.spec.architecture
        # In the paper, an LSTM before the blocks takes the place of position embeddings.
        replaced = any(rnn.position == 0 and not rnn.residual for rnn in architecture.rnns)
        query = architecture.readout == "query"
        usual = ForwardOptions(query=query, memory=architecture.memory, positions=not replaced)
        invariant = self.is_invariant and self.precision != "float32"
        return replace(usual, invariant=invariant, **changes)

    def sparing_autograd(self) -> AbstractContextManager[object]:
        """A quantised model never learns, and autograd's records are a tenth of a line's time."""
        is_spared = self.precision != "float32" and not torch.compiler.is_compiling()
        return torch.inference_mode() if is_spared else nullcontext()

    def forward(
        self, ids: Tensor, state: State | None = None, options: ForwardOptions | None = None
    ) -> tuple[Tensor, State]:
        """Features [batch, outputs, width] for the token after each input, and the next state."""
        options, before = options or self.options(), state or {}
        after: State = {}
        if (begin := self.spec.conventions.begin_id) is not None and "block.0" not in before:
            ids = F.pad(ids[:, 1:], (1, 0), value=begin)
        rnns: dict[int, Any] = {r.position: self.rnns[str(r)] for r in self.spec.architecture.rnns}

        def between(position: int, rows: Tensor, frame: Frame) -> Tensor:
            rows = rows if position else self.dropout(rows)
            if (rnn := rnns.get(position)) is None:
                return rows
            with batch_invariant(options.invariant):
                if position == len(self.backbone.blocks):
                    return rnn.over_outputs(rows, before, after)
                return rnn.between_blocks(rows, frame, before, after)

        is_forced = options.invariant and not self.backbone.keeps_invariance
        with self.sparing_autograd(), batch_invariant(is_forced):
            vectors = (self.softmax if self.inputs is None else self.inputs).embed(ids)
            features, carried = self.backbone(vectors, options, before, between)
        return self.dropout(features), carried | after

    def remember(self, text: Text | None, ids: Tensor, features: Tensor) -> Text | None:
        """What the blend knows after `text`, or a fresh start, and then `ids`."""
        return None if self.blend is None else self.blend.read(text, ids, features)

    def log_probs(self, features: Tensor, text: Text | None) -> Tensor:
        """[batch, count, vocabulary], from the `features` of the last positions of `text`."""
        network = self.softmax.log_probs(features.flatten(0, 1)).unflatten(0, features.shape[:2])
        if self.blend is None or text is None:
            return network
        return self.blend.log_probs(text, network)


def _under(prefix: str, tensors: Tensors) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


@dataclass(frozen=True, slots=True)
class Loaded:
    model: LanguageModel
    lexicon: Lexicon
    seen: SeenText | None = None
    """What it and its ancestors were trained on. None if untuned, or saved with no such record."""
