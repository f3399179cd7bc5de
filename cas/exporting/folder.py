"""The `cas` format: the configuration, tensors, tokenizer and any blend, with checksums."""

import json
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cas.data.lexicon import Lexicon
from cas.data.seen import SEEN_FILE, SeenText, read_seen, write_seen
from cas.errors import InputError
from cas.files import check_sums, checksum
from cas.model.blend.blend import read_blend, write_blend
from cas.model.matrix import take_matrices, widen_projected
from cas.model.model import LanguageModel, Loaded, ModelSpec
from cas.model.precision import install, set_precision
from cas.model.tensor_files import read_tensors, write_tensors
from cas.pretrained.hub import MODEL_TYPE, read_json
from cas.pretrained.weights import blank_tensors
from cas.values import check_format, from_json, to_json

FORMAT = 5
"""Format 4 added the record of the training text, and 5 uneven blocks and new int8 matrices."""
BLEND_FILE = "blend.safetensors"
_CARD_BYTES, _ENTRY_BYTES, _GRAPH_BYTES = 4000, 62, 100_000


def spec_without_paths(spec: ModelSpec) -> ModelSpec:
    """An export is made to be shared, so a path of this machine gives way to its last part."""

    def shortened(value: Any) -> Any:
        return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value

    def cleaned(config: dict[str, Any]) -> dict[str, Any]:
        return {k: shortened(v) for k, v in config.items() if not k.endswith("name_or_path")}

    config = json.loads(json.dumps(spec.config), object_hook=cleaned)
    architecture = replace(spec.architecture, base=shortened(spec.architecture.base))
    return replace(spec, config=config, architecture=architecture)


def export_config(loaded: Loaded) -> dict[str, Any]:
    config = {"model_type": MODEL_TYPE, "format": FORMAT, "spec": to_json(loaded.model.spec)}
    config["checksums"] = {"tokenizer.json": checksum(loaded.lexicon.file)}
    if loaded.model.blend is not None:
        config["blend"] = list(loaded.model.blend.parts)
    if loaded.seen:
        config["seen"] = True
    return config


def save_export(folder: Path, loaded: Loaded) -> None:
    """Write the configuration, the tensors, the tokenizer, and any blend and record of the text."""
    if loaded.model.blend is not None:
        write_blend(folder / BLEND_FILE, loaded.model.blend)
    else:  # An earlier model's would still give away its training text.
        (folder / BLEND_FILE).unlink(missing_ok=True)
    if loaded.seen:
        write_seen(folder, loaded.seen)
    else:
        (folder / SEEN_FILE).unlink(missing_ok=True)
    (folder / "config.json").write_text(json.dumps(export_config(loaded), indent=2) + "\n")
    write_tensors(folder / "model.safetensors", _stored(loaded.model))
    copy_tokenizer(loaded.lexicon, folder)


def _stored(model: LanguageModel) -> dict[str, Tensor]:
    unused = ("vocabulary.",) if model.is_whole else ()
    return {name: each for name, each in model.state_dict().items() if not name.startswith(unused)}


def parameter_count(model: LanguageModel) -> int:
    stored = _stored(model)
    quantised = [name.removesuffix("values") for name in stored if name.endswith(".values")]
    return sum(
        tensor.numel()
        for name, tensor in stored.items()
        if name.endswith(".values") or not name.startswith(("kept", *quantised))
    )


def export_bytes(loaded: Loaded) -> int:
    """No less than its export will take, and more by only a few thousand."""
    model = loaded.model
    tensors = _stored(model) | (dict(model.blend.named_buffers()) if model.blend else {})
    total = _CARD_BYTES + len(json.dumps(to_json(model.spec), indent=4))
    total += loaded.lexicon.file.stat().st_size
    total += len(loaded.seen.to_bytes()) if loaded.seen else 0
    for name, tensor in tensors.items():
        is_narrow = name.endswith((".values", ".log_counts")) or not tensor.is_floating_point()
        total += tensor.numel() * (tensor.itemsize if is_narrow else 4) + len(name)
    total += len(tensors) * (_ENTRY_BYTES + 2 * len(str(total)))  # Each has two offsets.
    if model.spec.architecture.target == "onnx":
        total += _GRAPH_BYTES * (model.spec.architecture.depth + 4)
    return total


def copy_tokenizer(lexicon: Lexicon, folder: Path) -> None:
    with suppress(shutil.SameFileError):
        shutil.copyfile(lexicon.file, folder / "tokenizer.json")


def export_lexicon(folder: Path) -> Lexicon:
    return Lexicon(folder / "tokenizer.json", _export_spec(folder).conventions)


def export_seen(folder: Path) -> SeenText | None:
    """The model needs no record to run, so a user may have removed it. It is then incomplete."""
    if not read_json(folder / "config.json").get("seen"):
        return None
    return read_seen(folder) or SeenText(is_complete=False)


def load_export(folder: Path, device: str = "cpu") -> Loaded:
    spec, weights = _export_spec(folder), folder / "model.safetensors"
    tuned = {name: tensor.to(device) for name, tensor in read_tensors(weights)[0].items()}
    blanks = blank_tensors(spec.config, spec.vocabulary_size)
    try:
        was_quantised, matrices = widen_projected(tuned), take_matrices(tuned)
    except KeyError:
        raise _mismatch(weights) from None
    if len(tuned.get("kept", ())) == spec.vocabulary_size:
        tables = (name for name in blanks if name.startswith("vocabulary."))
        tuned = {n: torch.zeros((), device=device).expand(blanks[n].shape) for n in tables} | tuned
    if any(name not in tuned or tuned[name].shape != blanks[name].shape for name in blanks):
        raise _mismatch(weights)
    base = {name: tuned.pop(name) for name in blanks}
    model = LanguageModel(spec, base, tuned)
    if model.fresh or not tuned or tuned.keys() - model.state_dict().keys():
        raise _mismatch(weights)
    install(model, matrices)
    if was_quantised:
        set_precision(model)
    if parts := read_json(folder / "config.json").get("blend"):
        model.blend = blend = read_blend(folder / BLEND_FILE, device)
        fits = not blend.ngrams or blend.ngrams.vocabulary_size == spec.vocabulary_size
        fits &= not blend.cache or len(blend.cache.centre) == model.backbone.feature_width
        if list(blend.parts) != parts or not fits:
            raise _mismatch(folder / BLEND_FILE)
    return Loaded(model, export_lexicon(folder), export_seen(folder))


def _export_spec(folder: Path) -> ModelSpec:
    config = read_json(folder / "config.json")
    check_format(config.get("format"), FORMAT, f"The model in {folder}")
    check_sums(folder, from_json(dict[str, str], config.get("checksums", {}), str(folder)))
    return from_json(ModelSpec, config.get("spec"), str(folder / "config.json"))


def _mismatch(path: Path) -> InputError:
    return InputError(f"The weights in {path} do not match the model's configuration. Restore it.")
