"""What goes when a study is deleted, and what its children are told."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

import cas
from cas import caches
from cas.errors import InputError
from cas.run import manage
from cas.store.studies import open_studies
from tests import tiny
from tests.service.records import add_study

pytestmark = pytest.mark.usefixtures("fresh_home", "without_ray")
SECRET = "the account is 31415926"


@pytest.fixture
def train(tiny_base, tmp_path):
    def run(name, data, base=None):
        return cas.train(
            base or tiny_base(), "10min", tmp_path / name, data=data, study=name, steps=2
        )

    return run


@pytest.fixture
def private(tmp_path):
    (path := tmp_path / "private.txt").write_text("\n".join([*tiny.sentences(900, seed=3), SECRET]))
    return path


def delete(name):
    with open_studies() as studies:
        manage.delete(studies, name)


def holding_the_secret(home):
    files = (file for file in home.rglob("*") if file.is_file())
    return {f.relative_to(home).parts[1] for f in files if SECRET.encode() in f.read_bytes()}


def test_only_what_a_remaining_study_uses_stays_in_the_caches(
    train, private, corpus_folder, fresh_home
):
    train("other", corpus_folder)
    others = set(caches.paths("text", "tokens"))
    train("parent", private)
    train("child", private, base="parent")
    assert len(list(fresh_home.glob("cache/bases/*/model.safetensors"))) == 1
    delete("parent")
    assert holding_the_secret(fresh_home) == {"text"}
    assert not list(fresh_home.glob("cache/bases/*/model.safetensors"))
    with pytest.raises(InputError, match="went on from the study 'parent', which is gone"):
        cas.train(None, "10min", fresh_home.parent / "like", like="child", data=private)
    delete("child")
    assert not holding_the_secret(fresh_home)
    assert set(caches.paths("text", "tokens")) == others


OTHER_PROCESS = """
import sys, cas
from cas.data.sources import DataSpec, open_corpus
given = cas.texts(open(sys.argv[1]).read().splitlines())
open_corpus(DataSpec(paths=(str(given),)))
print(given, flush=True)
sys.stdin.read()
"""


def test_text_that_another_process_uses_is_announced_and_goes_with_the_next_deletion(
    train, private, corpus_folder, fresh_home, caplog
):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", OTHER_PROCESS, private], **pipes) as other:
        train("first", given := other.stdout.readline().strip())
        delete("first")
        assert "cas cache --clear" in caplog.text
        assert holding_the_secret(fresh_home) == {"given", "text"}
    train("second", given)
    train("third", corpus_folder)
    delete("third")
    assert holding_the_secret(fresh_home) == {"given", "text"}
    delete("second")
    assert not holding_the_secret(fresh_home)


def test_an_upload_goes_with_the_last_study_that_trained_on_it(train, private, fresh_home):
    used, unused = (fresh_home / "uploads" / name / "a.txt" for name in ("0" * 16, "1" * 16))
    for upload in (used, unused):
        upload.parent.mkdir(parents=True)
        upload.write_bytes(private.read_bytes())
    for name in ("first", "second"):
        train(name, used)
    delete("first")
    assert used.exists()
    delete("second")
    assert (used.exists(), unused.exists()) == (False, True)


def test_lists_stay_for_a_study_that_has_no_copy_of_them_yet(fresh_home):
    (lists := fresh_home / "cache" / "given" / "key" / "lists.jsonl").parent.mkdir(parents=True)
    lists.touch()
    with open_studies() as studies:
        add_study(studies, "other")
        study = add_study(studies, "refused", state="failed")
        studies.update(study, settings=replace(study.settings, tune_on=str(lists)))
    delete("other")
    assert lists.exists()
    delete("refused")
    assert not lists.exists()


def test_a_base_from_the_hub_stays_and_a_copy_of_a_local_one_goes(train, corpus_folder, fresh_home):
    train("study", corpus_folder)
    for name, revision in (("hub", "a1b2"), ("local", None)):
        (folder := fresh_home / "cache" / "bases" / name).mkdir()
        (folder / "base.json").write_text(json.dumps({"revision": revision, "pretrained": True}))
    delete("study")
    assert {"hub", "local"}.intersection(path.name for path in caches.paths("bases")) == {"hub"}
