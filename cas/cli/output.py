"""Results go to standard output, and everything else to standard error."""

import json
import logging
import os
import warnings

from rich.console import Console, RenderableType
from rich.text import Text

from cas.schemas.base import View

# Users' text, such as a study's name, must never be read as markup.
results = Console(markup=False, highlight=False, emoji=False)
errors = Console(markup=False, highlight=False, emoji=False, stderr=True)


def print_json(value: object) -> None:
    print(json.dumps(value, allow_nan=False, default=View.plain), flush=True)


def show(value: object, as_json: bool, *lines: RenderableType, on: Console = results) -> None:
    """Lines are left unwrapped, so that flags and paths can be copied."""
    if as_json:
        print_json(value)
    else:
        for line in lines:
            on.print(line, soft_wrap=isinstance(line, str | Text))


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        errors.print(f"Note: {self.format(record)}", style="yellow", soft_wrap=True)


def show_notices(debug: bool) -> None:
    """Ours are shown, and unless debugging, those of libraries are not."""
    logger = logging.getLogger("cas")
    logger.addHandler(_Notices())
    logger.setLevel(logging.DEBUG if debug else logging.INFO)
    logger.propagate = False
    if not debug:
        warnings.simplefilter("ignore")
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
        if not errors.is_terminal:
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
