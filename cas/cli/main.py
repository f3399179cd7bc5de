"""The entry point. A command imports torch only when it runs, so that `--help` is quick."""

import os
import sys
from importlib.metadata import version
from typing import Annotated, Any

from typer import Exit, Option, Typer

from cas.cli import studies, use
from cas.cli.options import with_flags
from cas.cli.output import errors, show_notices
from cas.errors import CasError, InputError

_HELP = """Turn a pretrained model into the best left-to-right language model for your text.

\b
  cas search --data reviews.csv --budget 10min --study reviews
  cas export reviews my-model
  cas complete my-model "the battery la"

Add --help to a command for its flags, and --debug for a traceback.
"""
_GROUPS: dict[str, list[Any]] = {
    "Train a model": [studies.search, studies.train, studies.resume, studies.stop],
    "Inspect studies": [studies.status, studies.compare, studies.report, studies.serve],
    "Use a model": [
        *(use.eval_, use.score, use.filter_, use.rescore),
        *(use.complete, use.predict, use.generate, use.export),
    ],
    "Free disk space": [studies.delete, studies.cache],
}

app = Typer(
    help=_HELP,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for panel, commands in _GROUPS.items():
    for command in commands:
        name, settings = command.__name__.rstrip("_"), {"allow_extra_args": True}
        app.command(name, rich_help_panel=panel, context_settings=settings)(with_flags(command))


@app.callback(invoke_without_command=True)
def _options(
    asked: Annotated[bool, Option("--version", help="Print the version.")] = False,
) -> None:
    if asked:
        print(f"cas {version('cas-lm')}")
        raise Exit


def main() -> None:
    arguments = sys.argv[1:]
    debug = "--debug" in (arguments[: arguments.index("--")] if "--" in arguments else arguments)
    if debug:
        arguments.remove("--debug")
    show_notices(debug)
    try:
        app(arguments, prog_name="cas")
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        if debug:
            raise
        known = isinstance(error, CasError | OSError)
        message = str(error) if known else f"{type(error).__name__}: {error} (--debug shows where)"
        errors.print(f"Error: {message}", style="red", soft_wrap=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
