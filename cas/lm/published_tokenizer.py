"""A published model's tokenizer, in whichever form it was saved."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from cas.corpus.lexicon import read_tokenizer
from cas.corpus.vocabulary import word_tokenizer
from cas.errors import InputError
from cas.lm.hub import TOKENIZER_FILES, read_json
from cas.lm.tensor_files import read_torch_data


def load_tokenizer(folder: Path, config: dict[str, Any]) -> Tokenizer:
    present = {name for name in TOKENIZER_FILES if (folder / name).is_file()}
    if not present:
        raise InputError(
            f"{folder} has no tokenizer files. Save the tokenizer into the model's folder."
        )
    if "tokenizer.json" in present:
        tokenizer = read_tokenizer(folder / "tokenizer.json")
    elif "vocab.bin" in present:
        tokenizer = word_tokenizer(read_torch_data(folder / "vocab.bin").get("idx2sym", ()))
    elif present == {"vocab.json"} and not (folder / "merges.txt").is_file():
        ids = read_json(folder / "vocab.json")
        tokenizer = word_tokenizer(sorted(ids, key=ids.__getitem__))
    else:
        tokenizer = _convert(folder, config["model_type"])
    size, rows = tokenizer.get_vocab_size(), config["vocab_size"]
    if not rows / 2 <= size <= rows:
        raise InputError(
            f"The tokenizer in {folder} has {size} entries, but the model has {rows}. "
            "Save the model's own tokenizer into that folder."
        )
    return tokenizer


def _convert(folder: Path, model_type: str) -> Tokenizer:
    import transformers  # Slow to import, and needed only for files older than tokenizer.json.

    transformers.logging.set_verbosity_error()
    try:
        loaded = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return loaded.backend_tokenizer
    except Exception as error:  # Each tokenizer's converter raises errors of its own.
        raise InputError(
            f"Cannot read the {model_type} tokenizer in {folder}: {error}. "
            "Save it there again, as tokenizer.json."
        ) from None
