"""The families that CAS runs with its own code, by the `model_type` in their `config.json`."""

from typing import Any

import torch

from cas.errors import InputError
from cas.model.backbones.bert import Bert, DistilBert, Roberta
from cas.model.backbones.generic import Generic, UnsupportedError
from cas.model.backbones.gpt2 import Gpt2
from cas.model.backbones.interface import WIDTHS_KEY, Backbone
from cas.model.backbones.llama import Llama, Qwen2, Qwen3
from cas.model.backbones.modernbert import ModernBert
from cas.model.backbones.published import UNQUANTISED
from cas.model.backbones.transfo_xl import TransfoXl
from cas.model.backbones.xlnet import Xlnet
from cas_spaces.coordinates.pruning import Width

FAMILIES: dict[str, type[Backbone[Any]]] = {
    "bert": Bert,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
    "distilbert": DistilBert,
    "modernbert": ModernBert,
    "gpt2": Gpt2,
    "llama": Llama,
    "mistral": Llama,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "transfo-xl": TransfoXl,
    "xlnet": Xlnet,
}
_DECODERS = [name for name, family in FAMILIES.items() if issubclass(family, Gpt2 | Llama)]
_OTHERS = ", ".join(name for name in FAMILIES if name not in _DECODERS)


def empty_backbone(config: dict[str, Any], window: int = 0) -> Backbone[Any]:
    """The backbone that `config` describes, on the meta device: shapes without weights.

    A decoder with a setting that its family lacks is run as any other decoder is.
    """
    name = config.get("model_type")
    if config.get("quantization_config"):
        raise InputError(f"This {name} model is quantised. {UNQUANTISED}")
    own, causes = FAMILIES.get(str(name)), []
    families: list[type[Backbone[Any]]] = [own] if own else []
    if not own or name in _DECODERS:
        families.append(Generic)
    for family in families:
        try:
            with torch.device("meta"):
                backbone = family(family.config_type.read(config), window)
                if widths := config.get(WIDTHS_KEY):
                    blocks: Any = backbone.blocks
                    for block, width in zip(blocks, widths, strict=True):
                        block.narrow(Width(*width))
            return backbone
        except UnsupportedError as error:
            causes.append(f"{error}. Choose an attention-based decoder, or one of: {_OTHERS}")
        except ValueError as error:
            causes.append(f"in its config.json, {error}. Choose another base")
    raise InputError(f"CAS cannot run this model of type {name!r}: {causes[0]}.")
