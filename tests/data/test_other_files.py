"""The files of speech, chat and data frames, each against the same sentences as plain text."""

import io
import json
import sys

import openpyxl
import pyarrow as pa
import pytest

from cas.data.reading.rows import Column
from cas.data.reading.source import RowOptions
from cas.data.records import read_records
from cas.errors import InputError
from tests.data.reading import (
    arrow,
    as_lines,
    copied,
    open_whole,
    parquet,
    record_texts,
    saved,
    spec,
)

TEXTS = ["my card is lost", "where's my money?", "close the account", "=1+1 is not two"]
ROWS = [{"id": f"u{n}", "text": text} for n, text in enumerate(TEXTS)]


def numbered(form):
    return "".join(form.format(n=n + 1, text=text) for n, text in enumerate(TEXTS))


def workbook(*sheets):
    book, out = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
            sheet.cell(sheet.max_row, len(row)).data_type = "s"
    book.save(out)
    return out.getvalue()


LINES = {
    "text": numbered("spk1-00{n} {text}\n"),
    "marked.txt": numbered("<s> {text} </s>\r\n"),
    "digits.txt": numbered("00001001{n} {text}\n"),
    "padded.txt": numbered("00{n} {text}\n"),
    "kaldi/text": numbered("u{n} {text}\n"),
    "gpt.txt": numbered("<|startoftext|>{text}<|endoftext|>\n"),
    "ended.txt": numbered("{text} </s>\n"),
    "bert.txt": numbered("[CLS] {text} [SEP]\n"),
    "both.txt": numbered("a_0{n}\t<s> {text} </s>\n"),
    "a.srt": numbered("{n}\n00:00:0{n},000 --> 00:00:0{n},900\n<i>{text}</i>\n\n"),
    "a.vtt": "WEBVTT\n\n"
    + numbered("NOTE no\n\ncue-{n}\n00:0{n}.000 --> 00:0{n}.900 line:0\n{text}\n\n"),
    "a.conllu": numbered("# sent_id = {n}\n# text = {text}\n1\tx\tx\tX\t_\t_\t0\troot\t_\t_\n\n"),
}
TABLES = {
    "columns.json": json.dumps(
        {key: {n: row[key] for n, row in enumerate(ROWS)} for key in ROWS[0]}
    ),
    "index.json": json.dumps(dict(enumerate(ROWS))),
    "split.json": json.dumps(
        {"columns": ["id", "text"], "index": [0, 1, 2, 3], "data": [list(r.values()) for r in ROWS]}
    ),
    "lists.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "a.jsonl.zst": pa.compress(as_lines(map(json.dumps, ROWS)).encode(), "zstd", asbytes=True),
    "a.xlsx": workbook(
        *([["id", "text"], *(list(r.values()) for r in part)] for part in (ROWS[:1], ROWS[1:]))
    ),
    "a.tsv": numbered("utt_00{n}\t{text}\n"),
    "wrapped.csv": "id,text\n" + numbered("{n},<s>{text}</s>\n"),
    "a.csv": "id,text\n" + numbered("{n},{text}\n"),
    "a.parquet": parquet(ROWS),
    "a.arrow": arrow(ROWS),
    "a.feather": arrow(ROWS, pa.ipc.new_file),
}


@pytest.mark.parametrize("name", LINES)
def test_ids_times_and_marks_are_not_text_and_a_note_says_so(tmp_path, name):
    path = saved(tmp_path / name, LINES[name])
    corpus = open_whole(spec(path))
    assert (
        corpus.fingerprint
        == open_whole(spec(saved(tmp_path / "plain", as_lines(TEXTS)))).fingerprint
    )
    assert "--read-as text" in corpus.notes[0]
    assert record_texts(path, read_as="text") == LINES[name].splitlines()


@pytest.mark.parametrize("name", LINES | TABLES)
def test_every_row_is_read_and_those_kept_are_written_in_the_same_format(tmp_path, name):
    path = saved(tmp_path / name, (LINES | TABLES)[name])
    assert record_texts(path) == TEXTS
    again = saved(tmp_path / "again" / name.removesuffix(".zst"), copied(path, lambda n: n != 1))
    assert record_texts(again) == [TEXTS[0], *TEXTS[2:]]


@pytest.mark.parametrize("name", sorted(TABLES.keys() - {"a.tsv"}))
def test_a_column_is_added_and_none_is_replaced(tmp_path, name):
    path = saved(tmp_path / name, TABLES[name])
    written = copied(path, lambda n: n != 1, column=Column("my, score", lambda n: n + 0.5))
    rows = read_records(
        saved(tmp_path / "again" / name.removesuffix(".zst"), written),
        RowOptions(others=("my, score",)),
    )
    assert [(row.text, float(row.others[0])) for row in rows] == [
        (TEXTS[n], n + 0.5) for n in (0, 2, 3)
    ]
    with pytest.raises(InputError, match="'id' already"):
        copied(path, lambda _: True, column=Column("id", float))


@pytest.mark.parametrize(
    "first", ["2020-01-0{n}", "{n}", "{n}.", "199{n}", "2020010{n}", "9021{n}", "{n}th"]
)
def test_dates_and_numbered_lists_stay_text(tmp_path, first):
    lines = numbered(first + " {text}\n")
    assert record_texts(saved(tmp_path / "a.txt", lines)) == lines.splitlines()
    assert record_texts(tmp_path / "a.txt", read_as="kaldi") == TEXTS


def test_a_doubtful_header_is_named_and_a_flag_settles_it(tmp_path, caplog):
    path = saved(tmp_path / "a.tsv", "anna\tgood day\nbob\tmy card is lost\n")
    assert record_texts(path, "2") == ["my card is lost"] and "--no-header" in caplog.text
    assert record_texts(path, "2", header=False) == ["good day", "my card is lost"]
    assert record_texts(saved(path, TABLES["a.tsv"]), "2", header=True) == TEXTS[1:]


def test_conllu_without_a_text_is_spelled_from_its_tokens(tmp_path):
    tokens = [
        ("1-2", "zum", "_"),
        ("1", "zu", "_"),
        ("2", "dem", "_"),
        ("3", "Haus", "SpaceAfter=No"),
        ("3.1", "ist", "_"),
        ("4", ".", "_"),
    ]
    lines = ("\t".join([place, form, *"_" * 7, misc]) for place, form, misc in tokens)
    text = as_lines(["# sent_id = 1", *lines])
    for ending in ("\n", "\r\n", "\r"):
        file = saved(tmp_path / "a.conllu", text.replace("\n", ending).encode())
        assert record_texts(file) == ["zum Haus."]


def test_no_turn_of_a_chat_is_lost(tmp_path):
    parts = [
        {"type": "text", "text": "look at"},
        {"type": "image_url", "image_url": {"url": "a"}},
        {"type": "text", "text": "this"},
    ]
    chat = {
        "messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": "I see"}]
    }
    assert record_texts(saved(tmp_path / "a.jsonl", json.dumps(chat))) == ["look at\nthis\nI see"]


def test_the_items_of_a_list_can_be_rows_and_a_note_says_how(tmp_path, caplog):
    data = [
        {"title": t, "parts": [{"context": x} for x in own]}
        for t, own in (("a", TEXTS[:3]), ("b", TEXTS[3:]))
    ]
    path = saved(tmp_path / "a.json", json.dumps({"version": "1", "data": data}))
    assert len(record_texts(path, "parts.context")) == 2 and "'parts[].context'" in caplog.text
    assert record_texts(path, "data[].parts[].context") == TEXTS
    rows = read_records(path, RowOptions(field="parts[].context", others=("title",)))
    assert [row.others[0] for row in rows] == list("aaab")


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.jsonl", '{"text": "a b\n{"text": "c d"}\n7\n'), ("a.csv", "n,text\n1,a,b\n2,c d\n3\n")],
)
def test_broken_rows_are_marked_only_if_asked(tmp_path, name, content):
    rows = read_records(path := saved(tmp_path / name, content), RowOptions(skip_bad=True))
    assert [(row.text, row.is_bad) for row in rows] == [("", True), ("c d", False), ("", True)]
    with pytest.raises(InputError, match="line"):
        record_texts(path)


def test_a_missing_library_is_named_by_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(InputError, match=r"cas-lm\[formats\]"):
        record_texts(saved(tmp_path / "a.xlsx", TABLES["a.xlsx"]))
