"""A model and its lexicon, ready to score: from a checkpoint, an export or a bare base."""

import json
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from cas.corpus.lexicon import Lexicon
from cas.errors import InputError
from cas.lm.base import Base, blank_tensors
from cas.lm.checkpoint import Checkpoint, read_checkpoint
from cas.lm.hub import read_json
from cas.lm.model import LanguageModel, ModelSpec
from cas.lm.tensor_files import read_tensors, write_tensors
from cas.values import check_format, from_json, to_json
from cas_spaces.architecture import Architecture

FORMAT = 1
MODEL_TYPE = "cas"


@dataclass(frozen=True, slots=True)
class Loaded:
    model: LanguageModel
    lexicon: Lexicon


def load_checkpoint(
    base: Base, path: Path, device: str = "cpu", checkpoint: Checkpoint | None = None
) -> Loaded:
    """`checkpoint` is what `path` holds, if that has been read already."""
    checkpoint = checkpoint or read_checkpoint(path)
    model = LanguageModel(checkpoint.spec, base.load(device), checkpoint.weights)
    _check_whole(model, path)
    return Loaded(model, Lexicon(base.tokenizer_file, checkpoint.spec.conventions))


def load_untuned(base: Base, window: int, stride: int, device: str = "cpu") -> Loaded:
    """The base as published, with its full softmax. A masked model reads through its queries."""
    manifest, traits = base.manifest, base.traits
    spec = ModelSpec(
        config=manifest.config,
        vocabulary_size=manifest.vocabulary_size,
        conventions=replace(manifest.conventions, leading_space=False),
        architecture=Architecture(
            base=base.name, depth=traits.depth, readout=traits.readouts[-1], memory=traits.memory
        ),
        window=window,
        stride=stride,
    )
    model = LanguageModel(spec, base.load(device))
    return Loaded(model, Lexicon(base.tokenizer_file, spec.conventions))


def is_export(folder: Path) -> bool:
    try:
        return read_json(folder / "config.json").get("model_type") == MODEL_TYPE
    except InputError:
        return False


def save_export(folder: Path, loaded: Loaded) -> None:
    """Write the configuration, every tensor and the tokenizer into `folder`."""
    config = {"model_type": MODEL_TYPE, "format": FORMAT, "spec": to_json(loaded.model.spec)}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    write_tensors(folder / "model.safetensors", loaded.model.state_dict())
    copy_tokenizer(loaded.lexicon, folder)


def copy_tokenizer(lexicon: Lexicon, folder: Path) -> None:
    with suppress(shutil.SameFileError):
        shutil.copyfile(lexicon.file, folder / "tokenizer.json")


def export_lexicon(folder: Path) -> Lexicon:
    return Lexicon(folder / "tokenizer.json", _export_spec(folder).conventions)


def load_export(folder: Path, device: str = "cpu") -> Loaded:
    spec, weights = _export_spec(folder), folder / "model.safetensors"
    tuned = {name: tensor.to(device) for name, tensor in read_tensors(weights)[0].items()}
    blanks = blank_tensors(spec.config, spec.vocabulary_size)
    if any(name not in tuned or tuned[name].shape != blanks[name].shape for name in blanks):
        raise _mismatch(weights)
    base = {name: tuned.pop(name) for name in blanks}
    model = LanguageModel(spec, base, tuned)
    _check_whole(model, weights)
    if not tuned or tuned.keys() - model.state_dict().keys():
        raise _mismatch(weights)
    return Loaded(model, export_lexicon(folder))


def _export_spec(folder: Path) -> ModelSpec:
    config = read_json(folder / "config.json")
    check_format(config.get("format"), FORMAT, f"The model in {folder}")
    return from_json(ModelSpec, config.get("spec"), str(folder / "config.json"))


def _check_whole(model: LanguageModel, path: Path) -> None:
    if model.fresh:
        raise _mismatch(path)


def _mismatch(path: Path) -> InputError:
    return InputError(f"The weights in {path} do not match the model's configuration. Restore it.")
