"""Running `cas` as a user would."""

import json
import subprocess
import sys


def command(*arguments):
    return [sys.executable, "-m", "cas", *map(str, arguments)]


def run(*arguments):
    """What the command prints with `--json`. Its progress goes to standard error."""
    return json.loads(subprocess.check_output(command(*arguments, "--json")))
