"""An exported model's lexicon behind transformers' interface for tokenizers."""

import os
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar, Self

from transformers import PythonBackend

from cas.data.lexicon import UNKNOWN_WORD, Lexicon
from cas.data.text import clean_line
from cas.exporting.folder import copy_tokenizer, export_lexicon
from cas.inference.writing import Pieces

_OPTIONS = ("padding_side", "truncation_side", "model_max_length", "split_special_tokens")

Folder = str | os.PathLike[str] | None


def made_folder(folder: Folder, options: dict[str, Any]) -> Path:
    """Where `save_pretrained` is to write, under transformers' name for that or ours."""
    path = Path(folder or options["save_directory"])
    path.mkdir(parents=True, exist_ok=True)
    return path


class CasTokenizer(PythonBackend):  # type: ignore[misc]
    """Gives the tokens that training and `cas score` see, after an opening end mark."""

    model_input_names: ClassVar[list[str]] = ["input_ids", "attention_mask"]

    def __init__(self, lexicon: Lexicon, **options: Any) -> None:
        self._lexicon, conventions = lexicon, lexicon.conventions
        self._ids = lexicon.tokenizer.get_vocab()
        if lexicon.tokenizer.id_to_token(conventions.unknown_id) is None:
            self._ids[UNKNOWN_WORD] = conventions.unknown_id
        self._tokens = {index: token for token, index in self._ids.items()}
        end, unknown = self._tokens[conventions.end_id], self._tokens[conventions.unknown_id]
        marks = {"bos_token": end, "eos_token": end, "pad_token": end, "unk_token": unknown}
        options = {"padding_side": "left"} | options
        super().__init__(special_tokens_pattern="bos", **marks, **options)

    @classmethod
    def from_pretrained(cls, folder: str | os.PathLike[str], **options: Any) -> Self:
        known = {name: options[name] for name in _OPTIONS if name in options}
        return cls(export_lexicon(Path(folder)), name_or_path=os.fspath(folder), **known)

    def save_pretrained(self, folder: Folder = None, **options: Any) -> None:
        """It can be loaded again only from beside its model."""
        copy_tokenizer(self._lexicon, made_folder(folder, options))

    @property
    def vocab_size(self) -> int:
        return self._lexicon.size

    def get_vocab(self) -> dict[str, int]:
        return dict(self._ids)

    def tokenize(self, text: str, **options: Any) -> list[str]:
        """The end mark's name stands for the mark, unless special tokens are to be split."""
        lexicon, ids = self._lexicon, list[int]()
        is_text = options.get("split_special_tokens", self.split_special_tokens)
        for line in [text] if is_text else text.split(self.eos_token):
            ids += [self.eos_token_id, *lexicon.spell(lexicon.split(clean_line(line))).ids]
        return [self._tokens[index] for index in ids[1:]]

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return self._decode(self.convert_tokens_to_ids(tokens))

    def _convert_token_to_id(self, token: str) -> int:
        return self._ids.get(token, self._lexicon.conventions.unknown_id)

    def _convert_id_to_token(self, index: int) -> str:
        return self._tokens.get(index, str(self.unk_token))

    def _decode(
        self, token_ids: int | list[int], skip_special_tokens: bool = False, **options: Any
    ) -> str:
        """A word keeps the space before it, unless it follows the opening end mark."""
        ids = [token_ids] if isinstance(token_ids, int) else token_ids
        parts: list[str] = []
        for reserved, run in groupby(ids, self._lexicon.reserved_ids.__contains__):
            if reserved:
                marks = "" if skip_special_tokens else "".join(self._tokens[each] for each in run)
                parts.append(marks)
            else:
                text = self._pieces.text(list(run))
                opens = len(parts) == 1 and ids[0] == self.eos_token_id
                parts.append(text.removeprefix(" ") if opens else text)
        return "".join(parts)

    @cached_property
    def _pieces(self) -> Pieces:
        return Pieces(self._lexicon, self._lexicon.size)
