"""Merging a PEFT LoRA adapter into its base's weights."""

import warnings
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

from cas.errors import InputError
from cas.model.backbones.generic import import_transformers, with_weights
from cas.model.tensor_files import read_weights
from cas.pretrained.hub import adapter_weights, weight_files


def write_merged(base: Path, adapter: Path, config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Write the merged weights into `folder` as `weights-N.safetensors`, and return their config.

    They are float32, since 16 bits would round away much of the adapter's change.
    """
    if not find_spec("peft"):
        raise InputError(f"The adapter in {adapter} needs PEFT: pip install 'cas-lm[lora]'.")
    tensors = read_weights(adapter_weights(adapter))
    try:
        with warnings.catch_warnings(action="ignore"):
            model = _merge(_load_untied(base, config), adapter, tensors)
    except (ValueError, RuntimeError, TypeError, KeyError, OSError, ImportError) as error:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise InputError(
            f"Cannot apply the adapter in {adapter} to the model in {base}: {cause}. "
            "Merge it with PEFT's merge_and_unload(), and give the folder that you save."
        ) from None
    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    if inputs.weight.equal(outputs.weight):
        outputs.weight = inputs.weight
    model.config.tie_word_embeddings = outputs.weight is inputs.weight
    with TemporaryDirectory(dir=folder) as saved:
        model.save_pretrained(saved)
        for index, shard in enumerate(weight_files(Path(saved))):
            shard.rename(folder / f"weights-{index}.safetensors")
    return config | {"dtype": "float32", "tie_word_embeddings": model.config.tie_word_embeddings}


def _load_untied(base: Path, config: dict[str, Any]) -> Any:
    """An adapter on one of two tied embedding tables must leave the other unchanged."""
    transformers = import_transformers()
    settings = transformers.CONFIG_MAPPING[config["model_type"]]
    classes = transformers.MODEL_FOR_MASKED_LM_MAPPING
    if settings not in classes:
        classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    # Given the folder, transformers would also load an adapter that lies in it.
    tensors = {
        name: each for file in weight_files(base) for name, each in read_weights(file).items()
    }
    model, report = with_weights(classes[settings], config, tensors, torch.float32)
    if unfit := report["missing_keys"] or report["mismatched_keys"]:
        raise ValueError(f"the model has no fitting weight for {min(unfit)}")
    head = model.get_output_embeddings()
    head.weight = nn.Parameter(head.weight.detach().clone())
    return model


def _merge(model: Any, adapter: Path, tensors: dict[str, Tensor]) -> Any:
    import peft

    adapted = peft.PeftModel(model, peft.LoraConfig.from_pretrained(str(adapter)))
    report = peft.set_peft_model_state_dict(adapted, tensors)
    if unused := report.unexpected_keys:
        raise ValueError(f"the model has no place for {unused[0]}")
    if missing := [name for name in report.missing_keys if ".lora_" in name]:
        raise ValueError(f"the adapter lacks {missing[0]}")
    return adapted.merge_and_unload(safe_merge=True)
