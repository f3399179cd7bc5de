"""A base's tokenizer: as published, in whichever form, or made from a corpus for random weights."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from cas.data.lexicon import UNKNOWN_WORD, read_tokenizer
from cas.data.text import Corpus
from cas.errors import InputError
from cas.model.backbones.generic import import_transformers
from cas.model.tensor_files import read_torch_data
from cas.pretrained.hub import TOKENIZER_FILES, read_json

END_MARK = "<eos>"
_SPECIAL = [END_MARK, UNKNOWN_WORD]
_MAX_WORDS = 270_000
_MAX_PIECES = 16_000
_MAX_SEGMENTS_READ = 500_000


def load_tokenizer(folder: Path, config: dict[str, Any]) -> Tokenizer:
    present = {name for name in TOKENIZER_FILES if (folder / name).is_file()}
    if not present:
        raise InputError(
            f"{folder} has no tokenizer files. Save the tokenizer into the model's folder."
        )
    if "tokenizer.json" in present:
        tokenizer = read_tokenizer(folder / "tokenizer.json")
    elif "vocab.bin" in present:
        tokenizer = _word_list(read_torch_data(folder / "vocab.bin").get("idx2sym"), folder)
    elif present == {"vocab.json"} and not (folder / "merges.txt").is_file():
        ids = read_json(folder / "vocab.json")
        words = {index: word for word, index in ids.items() if isinstance(index, int)}
        tokenizer = _word_list([words.get(index) for index in range(len(ids))], folder)
    else:
        tokenizer = _convert(folder, config["model_type"])
    _follow_case(tokenizer, folder, is_guess="tokenizer.json" not in present)
    # Gemma 3's tokenizer has special tokens for images, which its text models have no rows for.
    rows, added = config["vocab_size"], tokenizer.get_added_tokens_decoder()
    if spare := {index for index, token in added.items() if token.special and index >= rows}:
        data = json.loads(tokenizer.to_str())
        data["added_tokens"] = [token for token in data["added_tokens"] if token["id"] not in spare]
        tokenizer = Tokenizer.from_str(json.dumps(data))
    size = max(tokenizer.get_vocab().values(), default=-1) + 1
    if not rows / 2 <= size <= rows:
        raise InputError(
            f"The tokenizer in {folder} has {size} entries, but the model has {rows}. "
            "Save the model's own tokenizer into that folder."
        )
    return tokenizer


def named_end_id(tokenizer: Tokenizer, folder: Path) -> int | None:
    """That of the `eos_token` in the tokenizer's settings."""
    for file in (folder / "tokenizer_config.json", folder / "special_tokens_map.json"):
        if token := file.is_file() and read_json(file).get("eos_token"):
            name = token.get("content") if isinstance(token, dict) else token
            return tokenizer.token_to_id(str(name))
    return None


def _follow_case(tokenizer: Tokenizer, folder: Path, is_guess: bool) -> None:
    """`tokenizer_config.json` overrules the tokenizer. Without either, the vocabulary shows."""
    if not isinstance(tokenizer.normalizer, normalizers.BertNormalizer):
        return
    file = folder / "tokenizer_config.json"
    lowers = read_json(file).get("do_lower_case") if file.is_file() else None
    if lowers is None and is_guess:
        lowers = not any(re.fullmatch("[A-Z][a-z]*", piece) for piece in tokenizer.get_vocab())
    if isinstance(lowers, bool):
        tokenizer.normalizer.lowercase = lowers


def _word_list(words: object, folder: Path) -> Tokenizer:
    """Transformer-XL's whole words. A byte-pair `vocab.json` without its merges is not that."""
    if isinstance(words, list) and END_MARK in words and all(isinstance(w, str) for w in words):
        return word_tokenizer(words)
    raise InputError(
        f"The vocabulary in {folder} is not a list of words with {END_MARK}, and has no "
        "merges.txt. Save the model's whole tokenizer into that folder."
    )


def _convert(folder: Path, model_type: str) -> Tokenizer:
    """From files older than tokenizer.json."""
    transformers = import_transformers()
    try:
        config = transformers.AutoConfig.for_model(model_type)  # The folder's may name no type.
        loaded = transformers.AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False
        )
        return loaded.backend_tokenizer
    except Exception as error:  # Each tokenizer's converter raises errors of its own.
        raise InputError(
            f"Cannot read the {model_type} tokenizer in {folder}: {error}. "
            "Save it there again, as tokenizer.json."
        ) from None


def word_tokenizer(words: Iterable[str]) -> Tokenizer:
    """One token for each of `words`, which must include the end mark and `<unk>`."""
    ids = {word: index for index, word in enumerate(words)}
    tokenizer = Tokenizer(models.WordLevel(ids, unk_token=UNKNOWN_WORD))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(_SPECIAL)
    return tokenizer


def learn_words(corpus: Corpus) -> Tokenizer:
    """Whole words by falling frequency, or single bytes where the unit is not the word."""
    if corpus.unit != "word":
        return _learn_merges([], size=0)
    counts = Counter(word for text in _texts(corpus) for word in text.split())
    common = (word for word, _ in counts.most_common(_MAX_WORDS))
    return word_tokenizer(dict.fromkeys([*_SPECIAL, *common]))


def learn_pieces(corpus: Corpus) -> Tokenizer:
    """Byte-pair pieces, which can spell any text."""
    texts = (" " + text.replace(UNKNOWN_WORD, "").strip() for text in _texts(corpus))
    return _learn_merges(texts, _MAX_PIECES)


def _learn_merges(texts: Iterable[str], size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        min_frequency=2,
        special_tokens=_SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def _texts(corpus: Corpus) -> Iterator[str]:
    for segment in islice(corpus.splits["train"](), _MAX_SEGMENTS_READ):
        yield segment.text.encode(errors="replace").decode()
