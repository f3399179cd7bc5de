"""The options for reading a user's files. Flags, Python keywords and REST keys follow from them."""

import codecs
import dataclasses
from typing import Any, Literal

from cas.errors import InputError

ReadAs = Literal["text", "kaldi"]

# Python lists these among its text encodings, but no file is saved in them.
_ESCAPE_CODECS = ("idna", "punycode", "raw-unicode-escape", "unicode-escape")
HELP = {
    "field": "The column or key that holds the text.",
    "encoding": "The files' encoding, such as cp1252. By default, detected.",
    "header": "Whether a table's first row names its columns. By default, detected.",
    "read_as": "text takes every line as it is; kaldi drops its id. By default, detected.",
    "keep_whitespace": "Model line breaks and indentation, and count them in the perplexity.",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read files. None leaves the choice to the reader. Each has its line in `HELP`."""

    field: str | None = None
    encoding: str | None = None
    header: bool | None = None
    read_as: ReadAs | None = None
    keep_whitespace: bool = False

    def __post_init__(self) -> None:
        if self.encoding is not None and not _is_text_encoding(self.encoding):
            raise InputError(
                f"There is no text encoding {self.encoding!r}. Give --encoding a name such as "
                "utf-8, utf-16, cp1252 or shift_jis, or leave it out."
            )

    def as_keywords(self) -> dict[str, Any]:
        """These options by name, without the fields that a subclass adds."""
        return {each.name: getattr(self, each.name) for each in dataclasses.fields(ReadOptions)}


def _is_text_encoding(name: str) -> bool:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        return False
    return codecs.lookup(name).name not in _ESCAPE_CODECS
