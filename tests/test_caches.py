import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from cas import caches
from cas.cli.main import app
from cas.errors import InputError

pytestmark = pytest.mark.usefixtures("fresh_home")
FILL = """
import sys
from pathlib import Path
from cas.caches import cached_folder
for key in sys.argv[1:]:
    cached_folder("tokens", key, lambda f: (f / "ids").write_bytes(bytes(1000)), Path.exists)
print(flush=True)
sys.stdin.read()
"""


def user(*keys):
    """A process that has used these entries, and lives until its input is closed."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen([sys.executable, "-c", FILL, *keys], **pipes)
    process.stdout.readline()
    return process


def kept():
    return sorted(each.path.name for each in caches.entries())


def command(*arguments):
    result = CliRunner().invoke(app, ["cache", *arguments, "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def test_what_was_used_longest_ago_goes_first_but_never_while_in_use(monkeypatch):
    with user("held") as holder:
        user("a", "b", "c", "a").communicate()
        monkeypatch.setenv("CAS_CACHE_LIMIT", "3kB")
        caches.entry("text", "new")
        assert kept() == ["a", "c", "held"]
        assert (command("text", "--clear")["freed_bytes"], len(kept())) == (0, 3)
        cleared = command("--clear")
        assert cleared["caches"]["tokens"] == {"entries": 1, "in_use": 1, "size_bytes": 1000}
        assert (cleared["freed_bytes"], cleared["limit_bytes"]) == (2000, 3000)
        holder.kill()
    assert (command("--clear")["size_bytes"], kept()) == (0, [])


def test_a_file_that_a_study_shares_is_not_counted_and_outlives_its_entry(tmp_path):
    user("a").communicate()
    os.link(caches.entries()[0].path / "ids", tmp_path / "linked")
    assert command()["size_bytes"] == 0
    command("--clear")
    assert (kept(), len((tmp_path / "linked").read_bytes())) == ([], 1000)


def test_mistakes_are_named(monkeypatch):
    with pytest.raises(InputError, match="no cache 'studies'"):
        command("studies", "--clear")
    monkeypatch.setenv("CAS_CACHE_LIMIT", "plenty")
    with pytest.raises(InputError, match="CAS_CACHE_LIMIT"):
        command()
