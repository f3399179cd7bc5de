"""A base pinned in a folder of our own, which no later download or edit changes.

torch is imported only to write a pin, so a search on a base that is pinned already starts sooner.
"""

import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models

from cas.caches import cached_folder
from cas.data.lexicon import UNKNOWN_WORD, Conventions
from cas.data.text import Corpus
from cas.errors import InputError
from cas.files import checksum, link_or_copy, short_hash
from cas.pretrained.hub import Check, Source, read_config, read_json, weight_files
from cas.pretrained.tokenizer import learn_pieces, learn_words, load_tokenizer, named_end_id
from cas.values import check_format, from_json, to_json
from cas_spaces.architecture import Architecture

FORMAT = 3
MANIFEST = "base.json"
_TABLES = [
    re.compile(rf"(^|\.)({names})\.weight$")
    for names in (
        "wte|embed_tokens|embed_in|(word|tok)_embeddings",
        "lm_head|embed_out|decoder|vocab_projector",
    )
]
_SHAPE = {"d_model": 192, "d_inner": 768, "d_head": 48, "n_head": 4, "n_layer": 4, "mem_len": 64}
_RECIPES: dict[str, tuple[dict[str, Any], Callable[[Corpus], Tokenizer]]] = {
    "transfo-xl-small": (_SHAPE | {"model_type": "transfo-xl", "d_embed": 192}, learn_words),
    "xlnet-small": (_SHAPE | {"model_type": "xlnet"}, learn_pieces),
}
"""Each base with random weights: its configuration, and how its vocabulary is learned."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Manifest:
    format: int = FORMAT
    revision: str | None
    pretrained: bool
    """If not, the weights are already under our own names."""
    config: dict[str, Any]
    vocabulary_size: int
    conventions: Conventions
    sizes: dict[str, int]
    """Every other file in the folder, with its length in bytes."""
    checksums: dict[str, str] = field(default_factory=dict)
    """Of the same files. Format 1 has none."""
    earlier: Architecture | None = None
    """If given, the folder is an export of a model with this architecture."""
    is_cut: bool = False
    """Whether it is a part of a base. If so, the weights are under our own names."""


@dataclass(frozen=True)
class Base:
    name: str
    folder: Path

    @cached_property
    def manifest(self) -> Manifest:
        path = self.folder / MANIFEST
        data = read_json(path)
        check_format(data.get("format"), FORMAT, str(path))
        return from_json(Manifest, data, str(path))

    @property
    def tokenizer_file(self) -> Path:
        return self.folder / "tokenizer.json"


def pin_published(name: str, source: Source, check: Check = len) -> Base:
    def write(folder: Path) -> None:
        from torch import Tensor

        from cas.model.backbones import empty_backbone
        from cas.model.tensor_files import read_torch_data, write_tensors
        from cas.pretrained.lora import write_merged

        config = read_config(source.folder)
        config = empty_backbone(config).config_type.corrected(config)
        check(config)
        if not (weights := weight_files(source.folder)):
            raise InputError(
                f"{source.folder} has no model.safetensors or pytorch_model.bin, or lacks one of "
                "their shards. Give a whole model folder."
            )
        tokenizer = load_tokenizer(source.tokenizer_folder, config)
        if source.adapter:
            config, weights = write_merged(source.folder, source.adapter, config, folder), []
        for index, file in enumerate(weights):
            target = folder / f"weights-{index}.safetensors"
            if file.suffix == ".bin":
                data = read_torch_data(file)
                write_tensors(target, {k: v for k, v in data.items() if isinstance(v, Tensor)})
            else:
                # The Hub's cache never changes a file, but a user may save over their own.
                (link_or_copy if source.revision else shutil.copyfile)(file, target)
        if config.get("eos_token_id") is None:
            config["eos_token_id"] = named_end_id(tokenizer, source.tokenizer_folder)
        if _has_two_tables(folder):
            config["tie_word_embeddings"] = False
        _describe(folder, config, tokenizer, source.revision, pretrained=True)

    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in source.files]
    return Base(name, cached_folder("bases", short_hash(FORMAT, stamps), write, is_whole))


def pin_scratch(name: str, corpus: Corpus, seed: int) -> Base:
    """A small model with random weights, and a vocabulary learned from the training split."""

    def write(folder: Path) -> None:
        from cas.model.tensor_files import write_tensors
        from cas.pretrained.weights import random_tensors

        shape, learn_vocabulary = _RECIPES[name]
        tokenizer = learn_vocabulary(corpus)
        config = shape | {"vocab_size": tokenizer.get_vocab_size()}
        write_tensors(folder / "weights-0.safetensors", random_tensors(config, seed))
        _describe(folder, config, tokenizer, None, pretrained=False)

    key = short_hash(FORMAT, name, corpus.fingerprint, corpus.unit, seed)
    return Base(name, cached_folder("bases", key, write, is_whole))


def _has_two_tables(folder: Path) -> bool:
    """Where the two differ, transformers unties them, whatever the configuration says."""
    from cas.model.tensor_files import read_tensors

    stored = [each for file in folder.iterdir() for each in read_tensors(file)[0].items()]
    found = [tensor for table in _TABLES for name, tensor in stored if table.search(name)]
    return len(found) == 2 and not found[0].equal(found[1])


def is_whole(folder: Path) -> bool:
    try:
        sizes = Base("", folder).manifest.sizes
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (InputError, OSError):
        return False


def _describe(
    folder: Path,
    config: dict[str, Any],
    tokenizer: Tokenizer,
    revision: str | None,
    pretrained: bool,
) -> None:
    from cas.model.backbones import empty_backbone

    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    unknown = _special_id(tokenizer, (UNKNOWN_WORD, "[UNK]"))
    backbone = empty_backbone(config)
    end = _special_id(tokenizer, backbone.end_tokens)
    if end is None:
        listed = config.get("eos_token_id")
        end = listed[0] if listed and isinstance(listed, list) else listed
    if not isinstance(end, int) or not 0 <= end < config["vocab_size"]:
        raise InputError("The base has no end token: set eos_token_id in its config.json.")
    unknown = tokenizer.get_vocab_size() if unknown is None else unknown
    begin = config.get("bos_token_id")
    leans = not (backbone.memory or backbone.readouts[1:]) and begin != end
    conventions = Conventions(
        end_id=end,
        unknown_id=unknown,
        begin_id=begin if leans and _opens_texts(tokenizer, begin, config) else None,
        splits_punctuation=pretrained and isinstance(tokenizer.model, models.WordLevel),
    )
    write_manifest(
        folder,
        revision=revision,
        pretrained=pretrained,
        config=config,
        vocabulary_size=max(config["vocab_size"], unknown + 1),
        conventions=conventions,
    )


def write_manifest(folder: Path, **facts: Any) -> None:
    """Once every other file is in `folder`."""
    files = sorted(folder.iterdir())
    manifest = Manifest(
        **facts,
        sizes={file.name: file.stat().st_size for file in files},
        checksums={file.name: checksum(file) for file in files},
    )
    (folder / MANIFEST).write_text(json.dumps(to_json(manifest), indent=1))


def _opens_texts(tokenizer: Tokenizer, begin: object, config: dict[str, Any]) -> bool:
    """Llama's and Mistral's tokenizers add it, though not all their files say so."""
    if not isinstance(begin, int) or not 0 <= begin < config["vocab_size"]:
        return False
    return config["model_type"] in ("llama", "mistral") or tokenizer.encode("a").ids[:1] == [begin]


def _special_id(tokenizer: Tokenizer, names: tuple[str, ...]) -> int | None:
    return next((index for index in map(tokenizer.token_to_id, names) if index is not None), None)
