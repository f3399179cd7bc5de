"""The options for reading a user's files. Flags, Python keywords and REST keys follow from them."""

import codecs
import dataclasses
from typing import Any, Literal, get_args

from cas.errors import InputError

ReadAs = Literal["text", "kaldi"]

# Python lists these among its text encodings, but no file is saved in them.
_ESCAPE_CODECS = ("idna", "punycode", "raw-unicode-escape", "unicode-escape")


def _option(default: Any, **metadata: str) -> Any:
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read files. None leaves the choice to the reader.

    Each field's `metadata` holds its `help`, and a `metavar` if it takes free text.
    """

    field: str | None = _option(None, metavar="NAME", help="The column or key that holds the text.")
    encoding: str | None = _option(
        None, metavar="NAME", help="The files' encoding, such as cp1252. By default, detected."
    )
    header: bool | None = _option(
        None, help="Whether a table's first row names its columns. By default, detected."
    )
    read_as: ReadAs | None = _option(
        None, help="text takes every line as it is; kaldi drops its id. By default, detected."
    )
    keep_whitespace: bool = _option(
        False, help="Model line breaks and indentation, and count them in the perplexity."
    )

    def __post_init__(self) -> None:
        if self.read_as not in (None, *get_args(ReadAs)):
            raise InputError(f"Cannot read files as {self.read_as!r}: choose text or kaldi.")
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
