"""`--encoding`, and the note that names a detected encoding, in the commands that read rows."""

import json

import pytest

from cas.inference.model import Model

TEXT = "Почему мой платёж был отклонён?"
NOTE = "was read as cp1251"


def test_score_names_the_encoding_unless_it_is_given(cas, exported, learned, tmp_path):
    path = tmp_path / "a.txt"
    path.write_text(f"{TEXT}\n", "cp1251")
    detected = cas("score", exported(), path)
    named = cas("score", exported(), path, "--encoding", "cp1251")
    (expected,) = Model(learned()).score([TEXT])
    assert json.loads(detected.stdout) == json.loads(named.stdout) == pytest.approx(expected)
    assert NOTE in detected.stderr and NOTE not in named.stderr


@pytest.mark.slow
def test_filter_keeps_bytes_that_only_the_named_encoding_reads(cas, exported, tmp_path):
    path, out = tmp_path / "a.csv", tmp_path / "kept.csv"
    path.write_bytes(b"text,n\ncaf\xc3\xa9 a,1\ncaf\xe9 b,2\n")
    command = "filter", exported(), path, "--keep", "100%", "--out", out
    assert "line 3" in cas(*command, "--encoding", "utf-8", status=2).stderr
    cas(*command, "--encoding", "latin-1")
    assert out.read_bytes() == path.read_bytes()


@pytest.mark.slow
def test_rescore_reads_both_files_alike(cas, exported, learned, tmp_path):
    nbest = {"ref": TEXT, "hyps": [{"text": TEXT, "score": 0}]}
    lists, tuning = tmp_path / "lists.jsonl", tmp_path / "tuning.jsonl"
    for path in (lists, tuning):
        path.write_text(json.dumps(nbest, ensure_ascii=False), "cp1251")
    done = cas("rescore", exported(), lists, "--tune-on", tuning)
    assert json.loads(done.stdout)["text"] == TEXT and done.stderr.count(NOTE) == 2
    for path in (lists, tuning):
        path.write_text(json.dumps(nbest, ensure_ascii=False), "utf-7")
    done = cas("rescore", exported(), lists, "--tune-on", tuning, "--encoding", "utf-7")
    (chosen,) = Model(learned()).rescore(lists, tune_on=tuning, encoding="utf-7")["chosen"]
    assert chosen == json.loads(done.stdout) and chosen["text"] == TEXT
