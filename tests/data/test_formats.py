"""A file as people save it gives the same text as a clean one."""

import bz2
import csv
import gzip
import io
import json
import lzma
import unicodedata

import pytest

from cas.data.sources import open_whole
from cas.errors import InputError
from tests.data.reading import as_lines, parquet, record_texts, saved, spec, whole, zipped

TEXTS = ["Where is my card, please?", 'He said "no"; then\nhe left', "I paid £5 at the café twice"]
ROWS = [{"id": number, "message": text, "label": "a_b"} for number, text in enumerate(TEXTS)]


def table(header=("id", "message", "label"), **dialect):
    out = io.StringIO()
    rows = [list(row.values()) for row in ROWS]
    csv.writer(out, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return out.getvalue()


JSON_LINES = as_lines(map(json.dumps, ROWS))
FORMS = {
    "plain.csv": table(),
    "capitals.CSV": table(("ID", " Message ", "LABEL")),
    "crlf.csv": table().replace("\n", "\r\n"),
    "cr.csv": table().replace("\n", "\r"),
    "semicolons.csv": table(delimiter=";"),
    "bars.csv": table(delimiter="|"),
    "tabs.tsv": table(delimiter="\t"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "hint.csv": "sep=;\n" + table(delimiter=";"),
    "title.csv": "Queries, March\n\n" + table(),
    "padded-title.csv": "Queries,,\n,,\n" + table(),
    "comments.csv": "# Exported: today\n" + table(),
    "empty-rows.csv": table().replace("a_b\n", "a_b\n\n,,\n  \n"),
    "index.csv": table(("", "message", "label")),
    "header-again.csv": table() + "id,message,label\n",
    "decomposed.csv": unicodedata.normalize("NFD", table()),
    "no-break.csv": table().replace("my card", "my\xa0card"),
    "windows.csv": table().encode("cp1252"),
    "marked.csv": table().encode("utf-8-sig"),
    "excel.csv": table(delimiter="\t").encode("utf-16"),
    "wide.csv": table().encode("utf-32"),
    "a.csv.gz": gzip.compress(table().encode()),
    "a.csv.bz2": bz2.compress(table().encode()),
    "a.csv.xz": lzma.compress(table().encode()),
    "a.zip": zipped({"d/a.csv": table(), "__MACOSX/d/._a.csv": "\0", "README.md": "About"}),
    "array.json": json.dumps(ROWS, indent=2),
    "trailing-comma.json": json.dumps(ROWS)[:-1] + ",\n]",
    "not-a-number.json": json.dumps([row | {"id": float("nan")} for row in ROWS]),
    "bare-line-break.json": json.dumps(ROWS).replace("\\n", "\n"),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"tags": ["a"], "data": ROWS}),
    "lines.json": JSON_LINES,
    "one-after-another.json": "".join(json.dumps(row, indent=1) for row in ROWS),
    "lines.jsonl": JSON_LINES.replace("\n", "\r\n\r\n"),
    "array.jsonl": json.dumps(ROWS),
    "wide.jsonl": JSON_LINES.encode("utf-16"),
    "a.parquet": parquet(ROWS),
    "parquet.zip": zipped({"a.parquet": parquet(ROWS)}),
}


@pytest.mark.parametrize("field", [None, "message"])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_table_gives_the_same_corpus(tmp_path, name, field):
    clean = open_whole(spec(saved(tmp_path / "clean.csv", table())))
    corpus = open_whole(spec(saved(tmp_path / name, FORMS[name]), field=field))
    assert whole(tmp_path / name, field=field) == TEXTS
    assert (corpus.layout, corpus.fingerprint) == ("documents", clean.fingerprint)


@pytest.mark.parametrize(
    "content",
    ["a b\n\ncé d\n", "a b\r\n\r\ncé d", "a b \r \rcé d\r\r", "\ufeffa b\0\n\nce\u0301\xa0d\n \n"],
)
def test_text_keeps_blank_lines_between_lines_and_drops_those_at_the_end(tmp_path, content):
    assert whole(saved(tmp_path / "a.md", content)) == ["a b", "", "cé d"]


@pytest.mark.parametrize(
    ("name", "content", "field", "expected"),
    [
        ("a.csv", "text\nYes, I did, twice\nNo, never\n", None, ["Yes, I did, twice", "No, never"]),
        ("a.csv", "Report\n\nreview\nGood enough\nBad\n", None, ["Good enough", "Bad"]),
        (
            "a.tsv",
            "ham\tSee you at noon.\nspam\tWin it now\n",
            None,
            ["See you at noon.", "Win it now"],
        ),
        ("a.csv", "n,text,,\n1,one,,\n2,two,a remark,\n", None, ["one", "two"]),
        ("a.csv", "1,one,x\n2,two,y\n", "2", ["one", "two"]),
        (
            "a.tsv",
            'n\ttext\n1\t"Go," she said\n2\t"open\n3\tshut"\n',
            None,
            ['"Go," she said', '"open', 'shut"'],
        ),
        ("a.tsv", 'n\ttext\n1\t"open\n2\tshut"\n', None, ['"open', 'shut"']),
        ("a.tsv", "text\tn\tnote\nhello there\t1\n", None, ["hello there"]),
        (
            "a.csv",
            "kind,body\ntext,how are you\ntext,see you soon\n",
            None,
            ["how are you", "see you soon"],
        ),
        ("a.csv", "title,text\nA long enough title,Hi\n", None, ["Hi"]),
        ("a.csv", "编号,内容\n1,我的银行卡丢了想马上挂失\n", None, ["我的银行卡丢了想马上挂失"]),
        ("a.jsonl", '{"a": {"b": "x"}, "c": [{"d": "y"}, {"d": "z"}]}\n', "c.d", ["y\nz"]),
        ("a.jsonl", '{"text": "half \\ud83d"}\n{"Text": 7}\n', None, ["half \ufffd", "7"]),
        (
            "a.json",
            r'["half \ud83d", "\ude00 \ud83d\ude00", "\\ud83d"]',
            None,
            ["half \ufffd", "\ufffd \U0001f600", r"\ud83d"],
        ),
        ("a.json", '{"x": [{"text": "a"}], "y": [{"text": "b"}]}', "y.text", ["b"]),
        ("a.json", '{"text": ["a", "b"], "label": [1, 2]}', None, ["a", "b"]),
        (
            "a.parquet",
            parquet([{"m": {"text": "a"}, "n": 1}, {"m": {"text": "b"}}]),
            "m.text",
            ["a", "b"],
        ),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_awkward_tables(tmp_path, name, content, field, expected):
    assert whole(saved(tmp_path / name, content), field=field) == expected


def test_rows_without_text_are_records_but_not_training_text(tmp_path):
    path = saved(tmp_path / "a.jsonl", '{"text": "a"}\n{"text": null}\n{"other": 1}\n')
    assert record_texts(path) == ["a", "", ""]
    assert whole(path) == ["a"]
    assert "(2, the first at line 2)" in open_whole(spec(path)).notes[-1]


@pytest.mark.parametrize(
    ("name", "content", "field", "message"),
    [
        ("a.csv", "q,a\nhow are you,fine thank you\n", None, "--field from: 'q', 'a'"),
        ("a.csv", table(), "txt", "no field 'txt'.*'id', 'message', 'label'"),
        ("a.csv", "text,text\na b,c d\n", None, "--field 1 or 2"),
        ("a.csv", "text,n\na,1\nb, c,2\n", None, "line 3: this row has 3 cells"),
        ("a.csv", "text,n\na,1\nb\nc,2\n", None, "line 3: this row has 1 cell"),
        ("a.csv", 'text,n\n"a\nb",1\n"c,2\nd,3\n', None, "line 4: a quote"),
        (
            "a.csv",
            "id,review\n1,Yes, it is good\n2,No, it is bad\n",
            None,
            "line 2: this row has 3",
        ),
        ("a.csv", "text,n\n", None, "no text"),
        ("a.txt", " \n", None, "no text"),
        ("a.txt", "a\n", "text", "plain text, which has no field"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": \n', None, "line 3: this is not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n{"text" "b"}]', None, "line 3: this is not valid JSON"),
        ("a.json", '[\n"a",\n"b"', None, "line 3.*array is not closed"),
        ("a.json", '[{"text": "a"},\n"b"]', None, "line 2: the rows mix"),
        ("a.json", '[\n{"text": ["a",]}]', None, "line 2: this is not valid JSON"),
        pytest.param("a.json", f'["a",\n{"1" * 5000}]', None, "line 2.*digits", id="long number"),
        ("a.json", '{"x": ["a"], "y": ["b"]}', None, "from: 'x', 'y'"),
        ("a.txt", "a\nb\n".encode("utf-16")[:-1], None, "line 2.*utf-16"),
        ("a.txt", b"%PDF-1.7", None, "a PDF"),
        ("a.txt", bytes(range(256)) * 4, None, "not text"),
        ("a.txt", bytes(1000), None, "not text"),
        ("a.xlsx", zipped({"sheet.xml": "x"}), None, "Office"),
        ("a.txt.gz", gzip.compress(table().encode())[:-12], None, "Cannot unpack"),
        ("a.zip", zipped({"a.txt": "x"})[:-30], None, "Cannot unpack"),
        ("a.zip", zipped({"a.png": "x"}), None, "holds no text"),
        ("a.parquet", parquet(ROWS)[:-20], None, "damaged"),
        ("a.parquet", parquet([{"n": 1}]), None, "no column of strings"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_broken_or_ambiguous_file_is_named_with_the_cause(
    tmp_path, name, content, field, message
):
    with pytest.raises(InputError, match=message) as refusal:
        whole(saved(tmp_path / name, content), field=field)
    assert name in str(refusal.value)
