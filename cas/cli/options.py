"""Flags that several commands share."""

from typing import Annotated, Any, Literal

from typer import Argument, Context, Option

from cas import clock
from cas.errors import InputError

_STARTED = clock.now()

TAKES_PATHS: dict[str, Any] = {"context_settings": {"allow_extra_args": True}}
"""For a command on which `--data a.txt b.txt` works, as a shell's glob gives it."""

Budget = Annotated[
    str, Option(help="Wall time (45s, 10min, 2h, 1d) or device time (3gpu-hours, 0.5gpu-days).")
]
Data = Annotated[
    list[str] | None,
    Option(
        metavar="NAME|PATH...",
        help="ptb (the default), wikitext-2, wikitext-103, enwik8, text8, or files and folders.",
    ),
]
Field = Annotated[str | None, Option(help="The column or key that holds the text.")]
Encoding = Annotated[
    str | None,
    Option(metavar="NAME", help="The files' encoding, such as cp1252. By default it is detected."),
]
Header = Annotated[
    bool | None,
    Option("--header/--no-header", help="Whether a table has one.", show_default="detected"),
]
ReadAs = Annotated[
    Literal["text", "kaldi"] | None,
    Option(
        help="text takes every line as it is; kaldi drops its first word. By default, detected."
    ),
]
KeepWhitespace = Annotated[
    bool,
    Option("--keep-whitespace", help="Model line breaks and indentation, and charge for them."),
]
OldData = Annotated[
    list[str] | None,
    Option(metavar="NAME|PATH", help="What a --base MODEL was trained on, to see what it forgets."),
]
Unit = Annotated[
    Literal["word", "character", "byte"] | None,
    Option(help="What perplexity is counted in, if not what suits the text."),
]
Device = Annotated[Literal["auto", "cpu", "cuda"], Option(help="auto takes a GPU if there is one.")]
Blend = Annotated[
    Literal["auto", "none"],
    Option(help="auto mixes in an n-gram model of the training text and a cache, where they help."),
]
PublicText = Annotated[
    bool,
    Option("--public-text", help="The text holds no secrets, so the blend may keep rare phrases."),
]
Precision = Annotated[
    Literal["float32", "bfloat16", "int8"] | None,
    Option(help="Of the matrices, if not the model's own. The change in perplexity is shown."),
]
Seed = Annotated[int, Option(help="Seeds the moves, the order of the text and dropout.")]
Storage = Annotated[
    str | None,
    Option(metavar="URL", help="The database, if not CAS_STORAGE or SQLite in CAS_HOME."),
]
RayAddress = Annotated[str | None, Option(help="A Ray cluster to use: HOST:PORT, or auto.")]
NewName = Annotated[str | None, Option(metavar="NAME", help="A name for the study.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON value.")]
StudyName = Annotated[str, Argument(metavar="STUDY", show_default=False)]
Model = Annotated[
    str,
    Argument(metavar="MODEL", help="A study, an exported folder or a base.", show_default=False),
]


def seconds_since_start() -> float:
    """Start-up is part of what a budget pays for."""
    return clock.now() - _STARTED


def data_paths(context: Context, data: list[str] | None) -> list[str]:
    if context.args and not data:
        raise InputError(f"Unexpected argument {context.args[0]!r}: files go after --data.")
    return [*(data or ["ptb"]), *context.args]
