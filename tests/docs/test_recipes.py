"""Every block in the docs is run, in its page's order, or is listed here with the reason why not.

Bases are tiny models with published tokenizers, and files are small stand-ins: see `workspace`.
"""

import re
import shlex
import shutil
from contextlib import ExitStack, contextmanager

import pytest
import typer

from cas.cli.main import app
from cas_spaces.space import load_space
from tests.docs.blocks import PAGES, Block, blocks_of
from tests.docs.forking import STEPS
from tests.docs.workspace import write_downloads, write_named_files
from tests.service.servers import as_command, path, until

NOT_RUN = {
    r"^make ": "It installs the project, and runs these very tests.",
    r"^curl -fLo": "It downloads data. The workspace has stand-ins for the files.",
    r"python -m benchmarks": "A benchmark takes minutes or hours, and a checkout.",
    r"^docker ": "It needs Docker.",
    r"postgresql://": "It needs a database server: tests/store starts one.",
    r"--ray-address|ray_node\.py": "It needs a cluster: tests/search/test_cluster.py starts one.",
    r"^cas train .*--workers": "It needs Ray: tests/search/test_data_parallel.py runs it.",
    r"MLflowCallback": "It needs MLflow: tests/python/test_tools.py runs it.",
    r"lm_eval": "It needs lm-evaluation-harness, and a task's data from the Hub.",
    r"^npm ": "It needs Node's packages: tests/inference/test_javascript.py runs the completer.",
    r"soundfile": "It needs audio: test_speech_examples.py runs the scripts, and so this code.",
    r"convert_hf_to_gguf": "It needs a checkout of llama.cpp.",
    r"^Note: ": "It is what a command prints.",
    r'^"qwen3": ': "It is a line to add to tests/tiny.py.",
}
"""A block in which one of these patterns is found is not run."""
NOT_CODE = ("text", "math", "json", "nginx")
"""Formulas, pseudocode, printed output, and the configuration that tests/service runs."""
MODELS = ("my-model",)
STUDY = "reviews"
"""The exports and the study that a page may use without making them."""
REPLACED = {
    r"\bMODEL\b": "my-model",
    r"--seeds 0,1,2": "--seeds 0,1",
    # Steps end the training, and these two keep a slow machine from being refused.
    r"--max-latency \d+ms": "--max-latency 10s",
    r'(budget |")\d+min\b': r"\g<1>1h",
    r'("budget": )': rf'"steps": {STEPS}, \1',
    r"(?m)^cas serve.*": "",  # `serving` runs it, from the first block that calls it.
}
_SERVER = re.compile(r"(?:http://)?(?:localhost|127\.0\.0\.1):8000")
BLOCKS = [block for page in PAGES for block in blocks_of(page)]


def is_run(block):
    is_listed = any(re.search(pattern, block.code, re.M) for pattern in NOT_RUN)
    return not (is_listed or block.is_synopsis or block.language in NOT_CODE)


def test_each_reason_still_applies_to_a_block():
    assert [
        each for each in NOT_RUN if not any(re.search(each, b.code, re.M) for b in BLOCKS)
    ] == []


def test_each_block_is_of_a_kind_that_can_be_run():
    kinds = ("sh", "", "python", "toml")
    assert [block.place for block in BLOCKS if is_run(block) and block.language not in kinds] == []


def test_every_command_and_flag_exists_even_in_blocks_that_are_not_run():
    known = typer.main.get_command(app).commands
    named = [(block.place, *command) for block in BLOCKS for command in block.commands]
    assert len(named) > len(known)
    for place, name, flags in named:
        assert name in known, place
        own = {flag for each in known[name].params for flag in (*each.opts, *each.secondary_opts)}
        assert set(flags) <= own, place


@pytest.fixture(scope="module")
def my_model(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    write_named_files(folder, "may.csv")
    command = f"cas train --base bert-tiny --data {folder}/may.csv --budget 1h --out {folder}/m"
    run(Block("my-model", "sh", command))
    return folder / "m"


@contextmanager
def serving(code):
    """The page's server, on a free port. A search that the page starts is stopped at the end."""
    line = re.search(r"^cas serve(.*)", code, re.M)
    flags = shlex.split(line[1], comments=True) if line else []
    if "--model" not in flags and "OpenAI(" in code:
        flags += ["--model", "my-model"]
    with as_command(*flags) as client:

        def active():
            studies = client.get("/api/v1/studies").json()
            assert "failed" not in [each["state"] for each in studies]
            return [each["study"] for each in studies if each["state"] in ("starting", "running")]

        try:
            yield str(client.base_url).rstrip("/")
        finally:
            for name in active():
                client.post(path(name, "stop"))
            until(lambda: not active())


def _case(page):
    return pytest.param(
        page, id=page.name, marks=[pytest.mark.slow] * (page.name != "filtering.md")
    )


@pytest.mark.parametrize("page", [_case(p) for p in PAGES if any(map(is_run, blocks_of(p)))])
def test_a_pages_recipes_run(page, run, my_model, hub_cache, fresh_home, tmp_path, monkeypatch):
    blocks = list(filter(is_run, blocks_of(page)))
    code = "\n".join(block.code for block in blocks)
    monkeypatch.chdir(tmp_path)
    places = {"HOME": tmp_path, "CAS_DATA_DIR": tmp_path / "data", "HF_HUB_CACHE": hub_cache}
    for name, place in places.items():
        monkeypatch.setenv(name, str(place))
    (tmp_path / "texts").mkdir()
    write_downloads(tmp_path)
    write_named_files(tmp_path, code)
    for name in MODELS:
        if not re.search(rf"(cas export \S+|--out) {name}(\s|$)", code):
            shutil.copytree(my_model, name)
    if re.search(rf"cas \w+ {STUDY}\s", code) and f"--study {STUDY}" not in code:
        write_named_files(tmp_path, "may.csv")
        line = f"cas search --base bert-tiny --data may.csv --budget 1h --study {STUDY}"
        run(Block(STUDY, "sh", line))
    with ExitStack() as stack:
        server = None
        for block in blocks:
            if not server and _SERVER.search(re.sub("#.*", "", block.code)):
                server = stack.enter_context(serving(code))
            if block.language == "toml":
                (tmp_path / "space.toml").write_text(block.code)
                load_space("space.toml")
                continue
            replaced = _SERVER.sub(server or "", block.code)
            for pattern, replacement in REPLACED.items():
                replaced = re.sub(pattern, replacement, replaced)
            run(block._replace(code=replaced), server)
