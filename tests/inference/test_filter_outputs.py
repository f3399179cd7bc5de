"""What `cas filter` and `cas rescore` do to the files around them."""

import json
import shutil
import zipfile
from pathlib import Path
from unittest.mock import Mock

import pytest
from typer.testing import CliRunner

from cas import caches
from cas.cli.main import app
from cas.errors import InputError
from cas.run import filtering
from tests import tiny

pytestmark = pytest.mark.usefixtures("fresh_home")


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch, exported):
    """A model `m`, and four shards of ten lines in `in`."""
    shutil.copytree(exported(), tmp_path / "work" / "m")
    monkeypatch.chdir(tmp_path / "work")
    Path("in").mkdir()
    for number in range(4):
        Path(f"in/{number}.txt").write_text("\n".join(tiny.sentences(10, seed=number)) + "\n")


def run(line):
    result = CliRunner().invoke(app, [*line.split(), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def snapshot(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_refused(line, says):
    before = snapshot()
    with pytest.raises(InputError, match=says):
        run(line)
    assert snapshot() == before


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("in/0.txt --out m/model.safetensors", "a model's"),
        ("in/0.txt --out kept.txt --rejects m/tokenizer.json", "a model's"),
        ("in/0.txt --out same.txt --rejects ./same.txt", "Two of the outputs"),
        ("in/0.txt --out m --rejects m/0.txt", "Two of the outputs"),
        ("in --out o --rejects o/0.txt", "Two of the outputs"),
        ("in --out o --rejects o", "Two of the outputs"),
        ("in/0.txt in/1.txt --out in", "also an input"),
        ("in --out in/kept", "among the input"),
        ("in/**/*.txt --out in/kept", "among the input"),
        ("in/* --out o --rejects in/no", "among the input"),
        ("in/0*.txt --out in/0-kept.txt", "among the input"),
        ("in --out in/0.txt", "Cannot write"),
    ],
)
def test_an_output_that_would_lose_or_mix_files_is_refused(arguments, says):
    assert_refused(f"filter m {arguments} --keep 50%", says)


def test_a_glob_that_cannot_reach_the_output_may_lie_beside_it():
    for _ in range(2):
        assert run("filter m in/*.txt --out in/kept --keep 50%")["rows"] == 40


def test_an_archive_is_not_filtered_over_its_originals():
    with zipfile.ZipFile("in.zip", "w") as archive:
        for file in Path("in").iterdir():
            archive.write(file, file.name)
    assert_refused("filter m in.zip --out . --keep 20%", "not an earlier output")


def test_standard_input_is_an_input_too(cas):
    before = snapshot()
    with Path("in/0.txt").open() as file:
        done = cas("filter", "m", "--keep", 0.5, "--out", "in/0.txt", stdin=file, status=2)
    assert "also an input" in done.stderr and snapshot() == before


def test_rescoring_replaces_neither_the_model_nor_its_lists():
    Path("lists.jsonl").write_text(json.dumps({"hyps": [{"text": "the cat", "score": 0}]}))
    for out, says in (("m/config.json", "a model's"), ("lists.jsonl", "also an input")):
        assert_refused(f"rescore m lists.jsonl --weight 1 --length-bonus 0 --out {out}", says)


def test_a_second_run_keeps_modes_and_names_the_files_that_it_did_not_write(caplog):
    assert run("filter m in --out o --rejects o/no --keep 50%")["other_files"] == 0
    Path("o/0.txt").chmod(0o600)
    counts = run("filter m in/0.txt in/1.txt --out o --keep 100%")
    assert (counts["kept"], counts["other_files"]) == (20, 6)
    assert "did not write: '2.txt', '3.txt', 'no/0.txt'" in caplog.text
    assert Path("o/0.txt").read_bytes() == Path("in/0.txt").read_bytes()
    assert Path("o/0.txt").stat().st_mode & 0o777 == 0o600
    shutil.copytree("in", "other")
    assert_refused("filter m other --out o --keep 50%", "not an earlier output")


@pytest.mark.parametrize("step", ["select", "copy_rows"])
def test_a_shard_that_changes_after_it_is_scored_is_scored_again(monkeypatch, step):
    run(line := "filter m in --out o --keep 50%")
    before, real = snapshot("o"), getattr(filtering, step)
    changed = "\n".join(tiny.sentences(25, seed=7)) + "\n"

    def change_first(*arguments):
        if step == "select" or arguments[0].name == "2.txt":
            Path("in/2.txt").write_text(changed)
        return real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"2\.txt changed"):
        patch.setattr(filtering, step, change_first)
        run("filter m in --out o --keep 20%")
    assert snapshot("o") == before
    counts = run(line)
    assert (counts["rows"], counts["files_resumed"]) == (55, 3)


def test_the_cache_is_walked_once_however_many_files_there_are(monkeypatch):
    monkeypatch.setattr(caches, "_entries", walk := Mock(wraps=caches._entries))
    assert (run("filter m in --keep 50%")["files"], walk.call_count) == (4, 1)
