"""Any attention-based decoder that transformers has, run by transformers' own code.

Its blocks and other layers are registered under CAS's names, so they freeze and are stored as any
family's do. Hooks on the blocks let RNNs in. The vocabulary's tables are CAS's own.
"""

import inspect
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from cas.errors import InputError
from cas.model.backbones.interface import Backbone, Between, ForwardOptions, Frame, State
from cas.model.backbones.layers import Dropout
from cas.model.backbones.published import Config, Published
from cas.model.heads import BaseVocabulary, FlatVocabulary

_BEFORE_THE_BLOCKS = re.compile("emb|wpe|project_in")
_MASKS = re.compile(r"(attn|attention)\.(bias|masked_bias|causal_mask)$")
"""Constants that older checkpoints hold."""
_WINDOW_KEYS = ("max_position_embeddings", "original_max_position_embeddings", "max_seq_len")
_INNER_KEYS = ("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner")
_ATTENTION = ("full_attention", "sliding_attention", "chunked_attention")
_CALL: ContextVar[tuple[Between, Frame]] = ContextVar("call")


class UnsupportedError(ValueError):
    """Says what kind of model this is."""


class WholeConfig(Config):
    data: dict[str, Any]

    @classmethod
    def read(cls, data: Mapping[str, Any]) -> Self:
        model_class(data)  # A model of another kind is better named than its missing keys.
        # An implementation may name a repository, whose code transformers would fetch and run.
        own = {key: value for key, value in data.items() if "_implementation" not in key}
        return super().read({**data, "data": own})


def import_transformers() -> Any:
    """Quiet, and only when it is needed: scoring with CAS's own families goes without it."""
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def with_weights(
    kind: Any, config: dict[str, Any], tensors: Mapping[str, Tensor], dtype: torch.dtype
) -> tuple[Any, dict[str, Any]]:
    """A model of one of transformers' classes, and its report of the weights that did not fit."""
    return kind.from_pretrained(
        None,
        config=kind.config_class.from_dict(deepcopy(config)),
        state_dict=dict(tensors),
        dtype=dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )


def model_class(data: Mapping[str, Any]) -> Any:
    transformers = import_transformers()
    if (name := str(data.get("model_type"))) not in transformers.CONFIG_MAPPING:
        raise UnsupportedError(
            "it needs its repository's own code, which CAS never runs"
            if "auto_map" in data
            else f"transformers {transformers.__version__} does not know that type"
        )
    kind = transformers.CONFIG_MAPPING[name]
    if data.get("is_encoder_decoder", getattr(kind, "is_encoder_decoder", False)):
        raise UnsupportedError("it is an encoder with a decoder")
    if kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UnsupportedError("it is not a left-to-right language model")
    if kind in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        raise UnsupportedError("it is an encoder that CAS has no causal reading of")
    if "text_config" in data or "vocab_size" not in data:
        raise UnsupportedError("it reads more than text")
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[kind]


@contextmanager
def _without_weights() -> Iterator[None]:
    """Parameters go to the meta device. Buffers, such as rotary frequencies, get their values."""
    builder = threading.get_ident()

    def blank(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        is_ours = threading.get_ident() == builder and not parameter.is_meta
        return nn.Parameter(parameter.to("meta"), requires_grad=False) if is_ours else None

    with register_module_parameter_registration_hook(blank), torch.device("cpu"):
        yield


def _build(data: dict[str, Any]) -> Any:
    kind = model_class(data)
    try:
        config = kind.config_class.from_dict(deepcopy(data))
        with _without_weights():
            model = kind(config)
    except Exception as error:  # Each model's constructor raises errors of its own.
        raise ValueError(f"transformers finds a fault: {str(error).strip():.200}") from None
    if any(isinstance(module, nn.Conv1d) for module in model.modules()):
        raise UnsupportedError("it has convolutions or state-space layers")
    if others := set(getattr(config, "layer_types", None) or ()).difference(_ATTENTION):
        raise UnsupportedError(f"it has layers of the kind {min(others)}")
    if getattr(config, "hidden_size_per_layer_input", 0):
        raise UnsupportedError("each of its blocks has token embeddings of its own")
    if model.get_input_embeddings().weight.shape != model.get_output_embeddings().weight.shape:
        raise UnsupportedError("it reads other tokens than it predicts")
    if getattr(config, "use_bidirectional_attention", False):
        raise UnsupportedError("its attention looks both ways")
    if not model._supports_default_dynamic_cache() or not hasattr(config, "use_cache"):
        raise UnsupportedError("it keeps no plain cache of keys and values")
    return model


def _body(model: Any) -> tuple[nn.Module, nn.ModuleList]:
    """The module that runs the blocks, and the blocks."""
    depth = getattr(model.config, "num_hidden_layers", None)
    for module in model.modules():
        lists = [each for each in module.children() if isinstance(each, nn.ModuleList)]
        stacks = [
            each for each in lists if len(each) == depth and any(True for _ in each.parameters())
        ]
        if len(stacks) == 1:
            return module, stacks[0]
    raise UnsupportedError("its layers are not one stack of blocks")


def _enter(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    between, frame = _CALL.get()
    rows = between(0, args[0] if args else kwargs["hidden_states"], frame)
    return ((rows, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": rows})


def _once_per_prefix(feed: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """A feed-forward layer takes each row by itself."""
    if (frame := _CALL.get()[1]).options.prefixes is None:
        return feed(rows)
    return frame.once(lambda own: feed(own[None])[0], rows)


class Generic(Backbone[WholeConfig]):
    config_type, is_decoder = WholeConfig, True
    allows_widths = allows_sharing = keeps_invariance = False

    def __init__(self, config: WholeConfig, window: int) -> None:
        super().__init__(config, window)
        model = _build(config.data)
        body, self.blocks = _body(model)
        for layer in self.blocks.modules():  # Falcon's would bypass a quantised matrix's product.
            if isinstance(layer, nn.Linear) and type(layer).__name__.endswith("Linear"):
                layer.__class__ = nn.Linear
        table, head = model.get_input_embeddings(), model.get_output_embeddings()
        settings = model.config
        others = {n: m for n, m in body.named_children() if m is not table and m is not self.blocks}
        early = {name: each for name, each in others.items() if _BEFORE_THE_BLOCKS.search(name)}
        self.embeddings = nn.ModuleDict(early)
        self.output = nn.ModuleDict({n: m for n, m in others.items() if n not in early})
        self.dropout, self._body = Dropout(), (body,)  # In a tuple, so that it is not saved twice.
        self._names = self._our_names(model, table, head)
        self.width, self.feature_width = settings.hidden_size, table.embedding_dim
        limits = (getattr(settings, key, None) for key in _WINDOW_KEYS)
        self.max_window = min((each for each in limits if each and each > 0), default=2048)
        self.tied, self.has_output_bias = head.weight is table.weight, head.bias is not None
        self._head = next(f"{name}.weight" for name, each in model.named_modules() if each is head)
        self._settings, self._new_cache = settings, import_transformers().DynamicCache
        keys = (key for key in _INNER_KEYS if hasattr(type(settings), key))
        self._inner_key = next((key for key in keys if isinstance(getattr(settings, key), int)), "")
        self.inner = getattr(settings, self._inner_key, 0)
        self._input_scale = float(getattr(table, "embed_scale", 1))
        self._logit_scale = getattr(settings, "logit_scale", None) or 1
        self._logit_scale /= getattr(settings, "logits_scaling", None) or 1
        self._logit_cap = getattr(settings, "final_logit_softcapping", None)
        table.weight = nn.Parameter(torch.empty(0, device="cpu"))  # Asked only for its type.
        self.blocks[0].register_forward_pre_hook(_enter, with_kwargs=True)
        for index, block in enumerate(self.blocks):
            block.register_forward_hook(partial(self._leave, index + 1), with_kwargs=True)
            feed: Any = getattr(block, "mlp", None)
            is_dense = feed is not None and all(each.ndim <= 2 for each in feed.parameters())
            if is_dense and len(inspect.signature(feed.forward).parameters) == 1:
                feed.forward = partial(_once_per_prefix, feed.forward)

    def _our_names(self, model: Any, table: nn.Module, head: nn.Module) -> dict[str, str]:
        """For each of transformers' names."""
        ours = {id(t): n for n, t in self.state_dict(prefix="backbone.", keep_vars=True).items()}
        ours |= {id(head.weight): "vocabulary.output", id(head.bias): "vocabulary.bias"}
        ours[id(table.weight)] = "vocabulary.input"
        theirs = model.state_dict(keep_vars=True)
        if stray := [name for name, tensor in theirs.items() if id(tensor) not in ours]:
            raise UnsupportedError(f"CAS has no place for its weight {stray[0]}")
        return {name: ours[id(tensor)] for name, tensor in theirs.items()}

    def vocabulary(self, size: int) -> BaseVocabulary:
        return FlatVocabulary(size, self.feature_width, self.tied, self._logit_cap)

    def pruned_config(
        self, config: dict[str, Any], blocks: Sequence[int], inner: int
    ) -> dict[str, Any]:
        listed = {
            key: [value[block] for block in blocks]
            for key, value in self._settings.to_dict().items()
            if "layer" in key and isinstance(value, list) and len(value) == len(self.blocks)
        }
        depth_key = self._settings.attribute_map.get(self.depth_key, self.depth_key)
        narrowed = {self._inner_key: inner} if self._inner_key else {}
        return config | listed | narrowed | {depth_key: len(blocks)}

    def publish(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        found = {theirs: tensors[ours] for theirs, ours in self._names.items()}
        return found | {self._head: tensors["vocabulary.output"]}

    def train(self, mode: bool = True) -> Self:
        """The model's own dropout stays off: CAS's, on what each block adds, takes its place."""
        super().train(mode)
        self._body[0].eval()
        return self

    def open(self, vectors: Tensor, options: ForwardOptions, past: int) -> tuple[Tensor, Frame]:
        frame = Frame(options=options, inputs=vectors.shape[1], mask=vectors.new_empty(0))
        return vectors * self._input_scale, frame

    def forward(
        self, vectors: Tensor, options: ForwardOptions, before: State, between: Between
    ) -> tuple[Tensor, State]:
        cache: Any = self._new_cache() if options.cache or "block.0" in before else None
        for index in range(len(self.blocks) if "block.0" in before else 0):
            cache.update(before[f"block.{index}"], before[f"block.{index}.values"], index)
        rows, frame = self.open(vectors, options, 0)
        call = _CALL.set((between, frame))
        try:
            result = self._body[0](inputs_embeds=rows, cache=cache, use_cache=cache is not None)
        finally:
            _CALL.reset(call)
        after: State = {}
        for index, layer in enumerate(cache.layers if options.cache else ()):
            after[f"block.{index}"], after[f"block.{index}.values"] = layer.keys, layer.values
        return result[0][:, options.skip :] * self._logit_scale, after

    def _leave(
        self, position: int, _: nn.Module, args: Any, kwargs: dict[str, Any], result: Any
    ) -> Any:
        (between, frame), is_bare = _CALL.get(), isinstance(result, Tensor)
        rows = result if is_bare else result[0]
        if self.dropout.training and self.dropout.rate:
            entered = args[0] if args else kwargs["hidden_states"]
            rows = entered + self.dropout(rows - entered)
        skip = frame.options.skip if position == len(self.blocks) else 0
        changed = between(position, rows[:, skip:], frame)
        rows = torch.cat([rows[:, :skip], changed], 1) if skip else changed
        return rows if is_bare else (rows, *result[1:])

    def convert(self, published: Published) -> dict[str, Tensor]:
        """transformers renames and joins the weights, as it does when it loads them for itself."""
        published.ignore("")  # transformers does its own checking.
        stored = {name: each for name, each in published.tensors.items() if not _MASKS.search(name)}
        data, dtype = self.config.data, max(stored.values(), key=Tensor.numel).dtype
        model, found = with_weights(model_class(data), data, stored, dtype)
        for key, problem in (
            ("missing_keys", "lacks the weight"),
            ("unexpected_keys", "has the unexpected weight"),
            ("mismatched_keys", "has no fitting weight for"),
        ):
            if found[key]:
                raise published.mismatch(f"{problem} {min(found[key])}")
        tensors = {self._names[name]: tensor for name, tensor in model.state_dict().items()}
        table = tensors["vocabulary.input"]
        tensors.setdefault("vocabulary.bias", table.new_zeros(len(table)))
        if not self._agrees_with(model, tensors):
            raise InputError(
                f"CAS cannot run {published.source}: it does not get transformers' scores from "
                f"this model of type {self.config.model_type!r}. Choose another base."
            )
        return tensors

    @torch.no_grad()
    def _agrees_with(self, model: Any, tensors: dict[str, Tensor]) -> bool:
        """A model may do something outside its blocks that CAS does not know of."""
        with torch.device("meta"):
            twin = nn.ModuleDict({"backbone": Generic(self.config, self.window)})
            twin["vocabulary"] = vocabulary = self.vocabulary(self.config.vocab_size)
        twin.load_state_dict(tensors, assign=True)
        ids, state, parts = torch.arange(1, 7)[None] * vocabulary.size // 8, State(), []
        for part in ids.split(4, 1):
            vectors, options = vocabulary.embed(part), ForwardOptions(cache=True)
            features, state = twin.eval()["backbone"](vectors, options, state, lambda _, x, __: x)
            parts.append(vocabulary.log_probs(features[0]))
        theirs = model(ids).logits[0].float().log_softmax(-1)
        # Each row's mean is taken out, so that the error can be set against the spread.
        error, spread = (each.std(-1).max() for each in (torch.cat(parts) - theirs, theirs))
        return bool(error <= (1e-3 if model.dtype == torch.float32 else 0.2) * spread)
