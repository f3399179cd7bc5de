"""The example completer under Node, against `cas complete`."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from typer.testing import CliRunner

import cas
from cas.cli.main import app
from cas.exporting.folder import save_export
from tests.service.servers import installed

EXAMPLE = Path(__file__).parents[2] / "examples" / "completer"
LINES = (
    "Dear Ann,\n\nThanks, it works.",
    "Dear Anton, it is unbelievable today",
    "Dear all, I don't know",
    "well, maybe not",
    "Say no no no no no",
)
PROMPTS = (
    "",
    "De",
    "Dear ",
    "Dear A",
    "Dear Anton, it is unbel",
    "Dear all, I don'",
    "well,",
    "Sa",
)


@pytest.fixture(scope="module")
def node():
    if not (EXAMPLE / "node_modules").exists():
        refuse = pytest.fail if os.environ.get("CAS_TEST_SERVICES") == "required" else pytest.skip
        refuse("Run `npm ci` in examples/completer.")
    return installed("node")


@pytest.mark.slow
@pytest.mark.parametrize(("family", "verbatim"), [("gpt2", True), ("bert", False)])
def test_the_completer_offers_what_cas_does(node, reciting, tmp_path, family, verbatim):
    save_export(tmp_path, reciting(family, LINES, verbatim=verbatim)._loaded)
    cas.export(tmp_path, onnx := tmp_path.with_suffix(".onnx"), format="onnx")
    prompts = [*PROMPTS, "Dear Ann,\n\nTh", "well, maybe not " * 9 + "Dear A"]
    flags = ["--count", "3", "--max-words", "4", "--min-probability", "0.02"]
    command = [node, EXAMPLE / "complete.js", onnx, *prompts, *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    for prompt, line in zip(prompts, done.stdout.splitlines(), strict=True):
        printed = CliRunner().invoke(app, ["complete", str(tmp_path), prompt, "--json", *flags])
        ours = {(o["text"], o["needs_space"]): o["probability"] for o in json.loads(printed.stdout)}
        theirs = {(o["text"], o["needsSpace"]): o["probability"] for o in json.loads(line)}
        assert theirs == pytest.approx(ours, abs=0.01), prompt
        assert ours or prompt not in PROMPTS
