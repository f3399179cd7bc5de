"""The readers against plain references, and on damaged files."""

import csv
import gzip
import io
import json
from contextlib import suppress
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from cas.data.prepared import decode, encode
from cas.data.reading import json_rows
from cas.data.text import Segment, clean_row, cut
from cas.errors import InputError
from tests.data.reading import (
    arrow,
    as_lines,
    copied,
    corpus_of,
    json_values,
    parquet,
    record_texts,
    saved,
    sentences,
    split_texts,
    zipped,
)

sharing_a_folder = settings(
    max_examples=max(60, settings().max_examples),
    suppress_health_check=list(HealthCheck),
)
ROWS = [{"id": number, "text": f"{text} é"} for number, text in enumerate(sentences(14))]
TABLE = as_lines(["id,text", *(f'{row["id"]},"{row["text"]}"' for row in ROWS)])
SOUND = {
    "a.txt": as_lines(row["text"] for row in ROWS).encode(),
    "a.csv": TABLE.encode(),
    "wide.csv": TABLE.encode("utf-16"),
    "a.tsv": TABLE.replace(",", "\t").encode("cp1252"),
    "a.json": json.dumps(ROWS, indent=1).encode(),
    "wrapped.json": json.dumps({"data": ROWS}).encode(),
    "a.jsonl": as_lines(map(json.dumps, ROWS)).encode(),
    "a.csv.gz": gzip.compress(TABLE.encode(), mtime=0),
    "a.zip": zipped({"a.csv": TABLE}),
    "a.parquet": parquet(ROWS),
    "a.arrow": arrow(ROWS),
}
SYNTAX = [
    each.encode() for each in [*'",;\t\r\n[]{}:\\\0 ', "\\ud800", "null", "text", "sep=", "1e999"]
]
edits = st.lists(
    st.tuples(
        st.floats(0, 1),
        st.sampled_from([0, 1, 8, 10_000]),
        st.sampled_from(SYNTAX) | st.binary(max_size=4),
    ),
    min_size=1,
    max_size=4,
)
json_data = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=8,
)


def check_result_or_refusal(path, field=None):
    with suppress(InputError):
        json_values(path)
    with suppress(InputError):
        assert all(split_texts(corpus_of(path, field=field)).values())
    try:
        texts = record_texts(path, field)
    except InputError as refusal:
        assert path.name in str(refusal)
        return
    asked = []
    with suppress(InputError):  # Columns that were not read may be damaged.
        copied(path, lambda index: asked.append(index) or True, field)
        assert asked == list(range(len(texts)))


@pytest.mark.parametrize("name", SOUND)
@sharing_a_folder
@given(edits=edits)
def test_a_damaged_file_gives_a_result_or_a_refusal(tmp_path, name, edits):
    content = bytearray(SOUND[name])
    for place, length, replacement in edits:
        start = int(place * len(content))
        content[start : start + length] = replacement
    check_result_or_refusal(saved(tmp_path / name, bytes(content)))


@pytest.mark.parametrize("name", ["a.csv", "a.json"])
@sharing_a_folder
@given(
    parts=st.lists(st.sampled_from([*SYNTAX, b"a b c", b"1"]), max_size=25),
    field=st.sampled_from([None, "text", "1", ""]),
)
def test_a_jumble_of_syntax_gives_a_result_or_a_refusal(tmp_path, name, parts, field):
    check_result_or_refusal(saved(tmp_path / name, b"".join(parts)), field)


@sharing_a_folder
@given(value=json_data)
def test_any_json_gives_a_result_or_a_refusal(tmp_path, value):
    check_result_or_refusal(saved(tmp_path / "a.json", json.dumps(value)))


@sharing_a_folder
@given(
    values=st.lists(json_data, max_size=5),
    ahead=st.integers(50, 80),
    indent=st.sampled_from([None, 1]),
    escaped=st.booleans(),
)
def test_streaming_json_equals_loading_it(tmp_path, values, ahead, indent, escaped):
    path = saved(tmp_path / "a.json", json.dumps(values, indent=indent, ensure_ascii=escaped))
    with patch.object(json_rows, "_AHEAD_CHARACTERS", ahead):  # Still longer than any number.
        assert json.loads(copied(path, lambda _: True)) == values


@sharing_a_folder
@given(
    texts=st.lists(st.text('ab ,;|"\t\n\ré', max_size=12), max_size=8),
    separator=st.sampled_from(",;\t"),
)
def test_what_the_csv_module_writes_is_read_back(tmp_path, texts, separator):
    # In TSV, a cell with both can equally be two rows with stray quotes.
    assume(separator != "\t" or not any("\t" in text and "\n" in text for text in texts))
    out = io.StringIO()
    csv.writer(out, delimiter=separator).writerows([("n", "text"), *enumerate(texts)])
    path = saved(tmp_path / "a.csv", out.getvalue())
    assert record_texts(path) == [clean_row(text, indented=True) for text in texts]
    assert copied(path, lambda _: True) == path.read_bytes()


@sharing_a_folder
@given(text=st.text("ab \né", max_size=60), most=st.integers(1, 9))
def test_cut_segments_join_to_the_text_and_survive_the_cache(text, most):
    parts = list(cut(Segment(text), most))
    assert "".join(part.text for part in parts) == text
    assert [part.ends for part in parts] == [False] * (len(parts) - 1) + [True]
    assert max(len(part.text) for part in parts) <= most
    if all(len(word) < most for word in text.split()):
        assert [word for part in parts for word in part.text.split()] == text.split()
    assert [decode(encode(part)) for part in parts] == parts
