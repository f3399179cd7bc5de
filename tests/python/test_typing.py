"""What a type checker sees of `import cas`."""

import re
import subprocess
import sys

import pytest

from tests.docs.blocks import ROOT

_PROGRAM = """\
from pathlib import Path
import cas

study = cas.search("gpt2", "1h", data=[Path("a.txt")], seeds=[0, 1], space={"dropouts": [0]})
cas.search(budget="1h", select=lambda model: 1.0, callbacks=[print], progress=False)
cas.train("gpt2", "1h", Path("out"), freeze="0", rnn="lstm:8@0", learning_rate=1e-3)
cas.evaluate(cas.load(study["study"]), cas.texts(["a"]), split="test")
cas.search(budget="1h", sed=1)
cas.search(budget="1h", device="gpu")
cas.train("gpt2", 60, "out")
"""


@pytest.mark.slow
def test_mypy_accepts_right_keywords_and_finds_wrong_ones(tmp_path):
    """Only the stub is copied, since checking all that it imports would take minutes."""
    (package := tmp_path / "cas").mkdir()
    (package / "__init__.pyi").write_text((ROOT / "cas" / "__init__.pyi").read_text())
    aliases = re.findall(r"^(?:Name|Callbacks) = .*", (ROOT / "cas/library.py").read_text(), re.M)
    imports = "import os", "from collections.abc import Callable, Iterable"
    (package / "library.py").write_text("\n".join([*imports, *aliases]))
    (tmp_path / "program.py").write_text(_PROGRAM)
    command = [sys.executable, "-m", "mypy", "--no-site-packages", "--ignore-missing-imports"]
    done = subprocess.run(
        [*command, "program.py"], cwd=tmp_path, env={}, capture_output=True, text=True
    )
    assert re.findall(r"^(.*?): error", done.stdout, re.M) == [
        f"program.py:{n}" for n in (8, 9, 10)
    ]
    assert 'did you mean "seed"' in done.stdout
