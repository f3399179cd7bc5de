"""Pinning a base: copying it into a folder of our own, which no later download or edit changes."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models

from cas.caches import cached_folder
from cas.data.lexicon import UNKNOWN_WORD, Conventions
from cas.data.text import Corpus
from cas.errors import InputError
from cas.files import link_or_copy, short_hash
from cas.model.backbones import empty_backbone
from cas.model.tensor_files import read_weights, write_tensors
from cas.pretrained.base import FORMAT, Base, is_whole, write_manifest
from cas.pretrained.hub import Check, Source, read_config, weight_files
from cas.pretrained.lora import write_merged
from cas.pretrained.tokenizer import learn_pieces, learn_words, load_tokenizer, named_end_id
from cas.pretrained.weights import random_tensors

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


def pin_published(name: str, source: Source, check: Check = len) -> Base:
    def write(folder: Path) -> None:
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
                write_tensors(target, read_weights(file))
            else:
                # The Hub's cache never changes a file, but a user may save over their own.
                (link_or_copy if source.revision else shutil.copyfile)(file, target)
        if config.get("eos_token_id") is None:
            config["eos_token_id"] = named_end_id(tokenizer, source.tokenizer_folder)
        stored = [each for file in folder.iterdir() for each in read_weights(file).items()]
        tables = [tensor for table in _TABLES for name, tensor in stored if table.search(name)]
        if len(tables) == 2 and not tables[0].equal(tables[1]):  # transformers unties them too.
            config["tie_word_embeddings"] = False
        _describe(folder, config, tokenizer, source.revision, pretrained=True)

    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in source.files]
    return Base(name, cached_folder("bases", short_hash(FORMAT, stamps), write, is_whole))


def pin_scratch(name: str, corpus: Corpus, seed: int) -> Base:
    """A small model with random weights, and a vocabulary learned from the training split."""

    def write(folder: Path) -> None:
        shape, learn_vocabulary = _RECIPES[name]
        tokenizer = learn_vocabulary(corpus)
        config = shape | {"vocab_size": tokenizer.get_vocab_size()}
        write_tensors(folder / "weights-0.safetensors", random_tensors(config, seed))
        _describe(folder, config, tokenizer, None, pretrained=False)

    key = short_hash(FORMAT, name, corpus.fingerprint, corpus.unit, seed)
    return Base(name, cached_folder("bases", key, write, is_whole))


def _describe(
    folder: Path,
    config: dict[str, Any],
    tokenizer: Tokenizer,
    revision: str | None,
    pretrained: bool,
) -> None:
    """Write the tokenizer, and the manifest with the ids of its special tokens."""
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    backbone, size = empty_backbone(config), config["vocab_size"]

    def first_id(names: tuple[str, ...], otherwise: Any) -> Any:
        return next(
            (each for each in map(tokenizer.token_to_id, names) if each is not None), otherwise
        )

    listed, begin = config.get("eos_token_id"), config.get("bos_token_id")
    end = first_id(
        backbone.end_tokens, listed[0] if listed and isinstance(listed, list) else listed
    )
    if not isinstance(end, int) or not 0 <= end < size:
        raise InputError("The base has no end token: set eos_token_id in its config.json.")
    unknown = first_id((UNKNOWN_WORD, "[UNK]"), tokenizer.get_vocab_size())
    has_begin = (
        backbone.is_decoder and isinstance(begin, int) and 0 <= begin < size and begin != end
    )
    # Llama's and Mistral's tokenizers open a text with it, though not all their files say so.
    opens = config["model_type"] in ("llama", "mistral") or tokenizer.encode("a").ids[:1] == [begin]
    conventions = Conventions(
        end_id=end,
        unknown_id=unknown,
        begin_id=begin if has_begin and opens else None,
        splits_punctuation=pretrained and isinstance(tokenizer.model, models.WordLevel),
    )
    size = max(size, unknown + 1)
    write_manifest(folder, config, size, conventions, revision=revision, pretrained=pretrained)
