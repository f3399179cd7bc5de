"""The entry point. Commands import what they need when they run, so that `--help` is quick."""

import gc
import os
import sys
from importlib.metadata import version
from typing import Annotated

from typer import Exit, Option, Typer

from cas.cli import cache, ranking, search, serve, studies, use
from cas.cli.output import errors, show_notices
from cas.errors import CasError, InputError

app = Typer(
    help="Turn a pretrained model into the best left-to-right language model that your text "
    "and budget allow. Add --debug to any command for a traceback.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for group in (search, studies, use, ranking, serve, cache):
    app.add_typer(group.app)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"cas {version('cas-lm')}")
        raise Exit


_VERSION = Option("--version", callback=_print_version, is_eager=True, help="Print the version.")


@app.callback()
def _options(_: Annotated[bool, _VERSION] = False) -> None:
    pass


def main() -> None:
    arguments = sys.argv[1:]
    options = arguments[: arguments.index("--")] if "--" in arguments else arguments
    debug = "--debug" in options
    if debug:
        arguments.remove("--debug")
    show_notices(debug)
    gc.set_threshold(100_000)  # At its usual pace the collector takes a fifth of the imports' time.
    try:
        app(arguments, prog_name="cas")
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        if debug:
            raise
        sys.exit(_explain(error))


def _explain(error: Exception) -> int:
    """Print the error, and return the exit status."""
    known = isinstance(error, CasError | OSError)
    message = str(error) if known else f"{type(error).__name__}: {error} (--debug shows where)"
    errors.print(f"Error: {message}", style="red", soft_wrap=True)
    return 2 if isinstance(error, InputError) else 1
