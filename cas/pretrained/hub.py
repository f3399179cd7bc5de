"""Finding a base's files: by alias, in a folder, or on the Hugging Face Hub."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from fnmatch import fnmatch
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors

from cas.errors import InputError
from cas.files import home

ALIASES = {
    "bert-tiny": "google/bert_uncased_L-2_H-128_A-2",
    "bert-base": "google-bert/bert-base-uncased",
    "bert-large": "google-bert/bert-large-uncased",
    "roberta-base": "FacebookAI/roberta-base",
    "distilbert-base": "distilbert/distilbert-base-uncased",
    "modernbert-base": "answerdotai/ModernBERT-base",
    "xlm-roberta-base": "FacebookAI/xlm-roberta-base",
    "distilgpt2": "distilbert/distilgpt2",
    "gpt2": "openai-community/gpt2",
    "xlnet-base": "xlnet/xlnet-base-cased",
    "xlnet-large": "xlnet/xlnet-large-cased",
    "transfo-xl": "transfo-xl/transfo-xl-wt103",
}
MODEL_TYPE = "cas"
"""Of an export."""
SCRATCH = ("transfo-xl-small", "xlnet-small")
"""Bases that start from random weights."""
_REVISIONS = {"transfo-xl/transfo-xl-wt103": "40a186da79458c9f9de846edfaea79c412137f97"}
TOKENIZER_FILES = (
    "tokenizer.json", "vocab.txt", "vocab.json", "spiece.model", "tokenizer.model", "vocab.bin",
    "sentencepiece.bpe.model",
)  # fmt: skip
_SMALL_FILES = ("*.json", "merges.txt", *TOKENIZER_FILES)
_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


Check = Callable[[dict[str, Any]], object]
"""Is given a configuration before the weights are touched, and may refuse it."""


@dataclass(frozen=True, slots=True)
class Source:
    folder: Path
    revision: str | None = None
    """The Hub commit, or None for the user's own folder."""
    adapter: Path | None = None
    """The folder of a PEFT LoRA adapter, which is to be merged into the weights."""

    @property
    def tokenizer_folder(self) -> Path:
        return self.adapter if self.adapter and _has_tokenizer(self.adapter) else self.folder

    @property
    def files(self) -> list[Path]:
        folders = filter(None, (self.folder, self.adapter))
        return [file for folder in folders for file in sorted(folder.iterdir()) if file.is_file()]


def weight_files(folder: Path) -> list[Path]:
    """All of a model's weight files, safetensors if there is a choice; none if any is missing."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        index = folder / f"{name}.index.json"
        files = [folder / name]
        if index.is_file() and not files[0].is_file():
            places = read_json(index).get("weight_map")
            shards = places.values() if isinstance(places, dict) else ()
            files = sorted({folder / Path(str(shard)).name for shard in shards})
        if files and all(file.is_file() for file in files):
            return files
    return []


def adapter_weights(folder: Path) -> Path:
    for name in _ADAPTER_WEIGHTS:
        if (folder / name).is_file():
            return folder / name
    raise InputError(
        f"{folder} has {_ADAPTER_CONFIG} but no {_ADAPTER_WEIGHTS[0]}. Give the whole adapter."
    )


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path}: {error}. Give a whole model folder.") from None
    if not isinstance(data, dict):
        raise InputError(f"{path} does not hold a JSON object. Give a whole model folder.")
    return data


def is_export(folder: Path) -> bool:
    try:
        return read_json(folder / "config.json").get("model_type") == MODEL_TYPE
    except InputError:
        return False


def read_config(folder: Path) -> dict[str, Any]:
    """The first BERTs were published before a configuration named its type."""
    config = read_json(folder / "config.json")
    return ({"model_type": "bert"} if "type_vocab_size" in config else {}) | config


def holds_model(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("config.json", _ADAPTER_CONFIG))


def lasting_name(name: str) -> str:
    """A folder goes by its full path, so that a study or a printed command works from anywhere."""
    folder = Path(name).expanduser()
    is_folder = name and name not in (*ALIASES, *SCRATCH, "auto") and holds_model(folder)
    return str(folder.resolve()) if is_folder else name


def locate(name: str, check: Check = len) -> Source:
    """A model, with any adapter. That applies to the weights beside it, or the base it names."""
    own = _locate_folder(name, check)
    if not (file := own.folder / _ADAPTER_CONFIG).is_file():
        return own
    settings = read_json(file)
    if (kind := settings.get("peft_type")) != "LORA":
        raise InputError(
            f"{name} is an adapter of type {kind}, and CAS applies only LoRA. Merge it with "
            "PEFT's merge_and_unload(), and give the folder that you save."
        )
    adapter_weights(own.folder)
    if weight_files(own.folder):
        return replace(own, adapter=own.folder)
    base, revision = str(settings.get("base_model_name_or_path") or ""), settings.get("revision")
    try:
        found = _locate_folder(
            f"{base}@{revision}" if revision and not Path(base).is_dir() else base, check
        )
    except InputError as error:
        raise InputError(
            f"{name} is an adapter for {base!r}: set base_model_name_or_path in its "
            f"{_ADAPTER_CONFIG} to where that model is. {error}"
        ) from None
    return Source(found.folder, own.revision, own.folder)


def _locate_folder(name: str, check: Check) -> Source:
    """Only a model's folder hides a Hub id, and none an alias. What is cached is used at once."""
    folder, is_path = Path(name).expanduser(), not name or name.startswith((".", "/", "~"))
    if name and name not in ALIASES and folder.is_dir() and (is_path or holds_model(folder)):
        return Source(folder.resolve())
    if name not in ALIASES and (is_path or folder.is_file()):
        raise InputError(f"The base {name!r} is not a folder. Give the folder with config.json.")
    try:
        folder = _cached(name) or _download(name, check)
    except InputError as error:
        if name in ALIASES or not folder.is_dir():
            raise
        raise InputError(f"The folder {name} has no config.json. As a Hub id: {error}") from None
    return Source(folder, revision=folder.name)


def is_at_hand(name: str) -> bool:
    return _cached(name) is not None


def _address(name: str) -> tuple[str, str | None]:
    """The repository and the revision of an alias or a Hub id, which may end in `@REVISION`."""
    given, _, revision = name.partition("@")
    repository = ALIASES.get(given, given)
    return repository, revision or _REVISIONS.get(repository)


def _cached(name: str) -> Path | None:
    """Its folder in the Hub's usual cache or in ours, if all its files are there."""
    repository, revision = _address(name)
    for cache, marker in product((None, _own_cache()), ("config.json", _ADAPTER_CONFIG)):
        with suppress(ValueError, InputError):  # An invalid name, or half an adapter.
            file = hub.try_to_load_from_cache(repository, marker, cache, revision)
            if isinstance(file, str):
                if ((folder := Path(file).parent) / _ADAPTER_CONFIG).is_file():
                    adapter_weights(folder)
                has_model = (folder / "config.json").is_file()
                if not has_model or (_has_tokenizer(folder) and weight_files(folder)):
                    return folder
    return None


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / file).is_file() for file in TOKENIZER_FILES)


def _own_cache() -> Path | None:
    """Under `CAS_HOME`, if the Hub's usual cache cannot be written."""
    usual = Path(constants.HF_HUB_CACHE).absolute()
    nearest = next(each for each in (usual, *usual.parents) if os.path.exists(each))  # noqa: PTH110
    is_writable = nearest.is_dir() and os.access(nearest, os.W_OK)
    return None if is_writable else home() / "cache" / "hub"


def _download(name: str, check: Check) -> Path:
    """File by file, as transformers does: some mirrors cannot list a revision's whole tree."""
    from cas.model.backbones import empty_backbone  # `cas stop` imports this module, and no torch.

    repository, revision = _address(name)
    fetch = partial(hub.hf_hub_download, repository, cache_dir=_own_cache())
    try:
        try:
            folder = Path(fetch("config.json", revision=revision)).parent
            empty_backbone(config := read_config(folder))  # Refuses it before its weights come.
            check(config)
        except errors.RemoteEntryNotFoundError:
            folder = Path(fetch(_ADAPTER_CONFIG, revision=revision)).parent
        listed = hub.model_info(repository, revision=revision).siblings or ()
        files = [each.rfilename for each in listed if "/" not in each.rfilename]
        first = (*_SMALL_FILES, *_ADAPTER_WEIGHTS, "model*.safetensors")
        for patterns in (first, ("pytorch_model*.bin",)):
            for file in (file for file in files if any(fnmatch(file, each) for each in patterns)):
                fetch(file, revision=folder.name)
            if weight_files(folder):
                break
    except InputError:
        raise
    except Exception as error:  # The client raises its own errors, and those of its HTTP library.
        is_plain = "/" not in name and name.partition("@")[0] not in ALIASES
        absent = f"There is no study or folder named {name!r}: it may have been deleted. "
        raise InputError(
            f"{absent * is_plain}Cannot get the base {name!r} from the Hugging Face Hub. "
            f"{_explanation(name, error)}"
        ) from None
    return folder


def _explanation(name: str, error: Exception) -> str:
    close = get_close_matches(name, ALIASES.keys() - {name}, n=1, cutoff=0.75)
    hint = f"Did you mean {close[0]}? " if close and name not in ALIASES else ""
    others = f"give a local folder, or use one of: {', '.join([*ALIASES, *SCRATCH])}."
    token = "set HF_TOKEN to a token that may read it"
    if isinstance(error, errors.GatedRepoError):
        return f"It is gated: accept its terms on its page, and {token}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"It has no revision {_address(name)[1]!r}: give a branch, a tag or a commit."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return f"There is no such model. {hint}If it is private, {token}. Or {others}"
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return "It lacks config.json or another file: choose a model in transformers' format."
    if constants.HF_HUB_OFFLINE:
        return f"It is not in the cache, and HF_HUB_OFFLINE is set. {hint}Unset that, {others}"
    return f"The cause is {type(error).__name__}. {hint}Check the name and the network, {others}"
