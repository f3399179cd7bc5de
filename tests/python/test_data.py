"""Tables in memory as data."""

import os
import shutil
from pathlib import Path

import datasets
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cas
from cas.data.sources import open_corpus, open_whole
from cas.schemas.requests import DataRequest
from tests.docs.workspace import sentences
from tests.without_ray import stopping_after

ROWS = sentences(240)


def spec(data, **options):
    return DataRequest.of(data=data, **options).data_spec


def read(data, **options):
    return [each.text for each in open_whole(spec(data, **options)).splits["test"]()]


def dataset(rows):
    return datasets.Dataset.from_dict({"label": range(len(rows)), "review": rows})


@pytest.mark.parametrize(
    "make",
    [
        dataset,
        lambda rows: dataset(rows[::-1] * 2).select(range(len(rows))[::-1]).with_format("numpy"),
        lambda rows: dataset(rows)["review"],
        lambda rows: datasets.DatasetDict(train=dataset(rows)),
        lambda rows: pd.DataFrame({0: 1.5, "review": rows}, index=rows),
        lambda rows: pd.DataFrame({"review": pd.Categorical(rows), "other": [{1}] * len(rows)}),
        lambda rows: pd.Series(rows),
        lambda rows: [dataset(rows[:3]), pd.Series(rows[3:6]), cas.texts(rows[6:])],
    ],
)
def test_each_kind_of_table_is_read_row_by_row(make):
    assert read(make(ROWS[:9])) == ROWS[:9]


@settings(max_examples=15)
@given(st.lists(st.text("ab é\n\t\"'中😀", max_size=12) | st.none() | st.integers(), max_size=6))
def test_a_frame_is_read_as_its_strings_would_be(cells):
    cells = [*cells, "one plain row"]
    strings = ["" if cell is None else str(cell) for cell in cells]
    assert read(pd.DataFrame({"text": cells}, dtype=object)) == read(cas.texts(strings))


@pytest.mark.parametrize("sound", [{"bytes": b"RIFF" * 1000}, {"array": [0.5] * 1000}])
def test_splits_are_kept_and_audio_is_not_copied(sound):
    audio = sound | {"path": "a.wav"}
    parts = {"train": ROWS[:200], "validation": ROWS[200:220], "test": ROWS[220:]}
    splits = {name: dataset(rows) for name, rows in parts.items()}
    splits = {name: each.add_column("audio", [audio] * len(each)) for name, each in splits.items()}
    data = spec(datasets.DatasetDict(splits | {"../unsupervised": dataset(["left out"])}))
    corpus = open_corpus(data)
    assert [each.text for each in corpus.splits["train"]()] == parts["train"]
    assert {each.text for each in corpus.splits["test"]()} <= set(parts["test"])
    assert not any(b"a.wav" in Path(path).read_bytes() for path in data.paths)


def test_lists_that_arrow_cannot_hold_are_left_out_and_never_read_as_their_repr(caplog):
    chats = [[{"content": ROWS[0]}], [{"content": [{"text": ROWS[1]}]}]]
    assert read(pd.DataFrame({"messages": chats, "title": ROWS[2:4]})) == ROWS[2:4]
    assert "'messages' was left out" in caplog.text


def test_a_cached_table_that_was_cut_short_is_written_again():
    os.truncate(spec(dataset(ROWS[:7])).paths[0], 20)
    assert read(dataset(ROWS[:7])) == ROWS[:7]


def test_a_field_is_asked_for_by_the_columns_names():
    frame = pd.DataFrame({"question": ROWS[:5], "answer": ROWS[5:10]})
    with pytest.raises(cas.InputError, match="'question', 'answer'"):
        read(frame)
    assert read(frame, field="answer") == ROWS[5:10]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (7, "this int. Give a path, a list of paths, a pandas DataFrame"),
        ([{"text": "a row"}], "this str. Give a path"),
        ({"text": ROWS}, "this list. Give a path"),
        (ROWS, r"Strings go in cas.texts\(\)"),
        (dataset(ROWS).to_iterable_dataset(), "this IterableDataset"),
        (dataset(ROWS).with_transform(dict), "has a transform"),
        (pd.DataFrame({"n": [1]}), r"no column of strings, only \['n'\]"),
        (pd.DataFrame([ROWS[:2]], columns=["text", "text"]), "columns are named 'text'"),
        ({"train": dataset(ROWS), "eval": dataset(ROWS)}, "train, and validation or test"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_anything_else_is_refused_with_what_would_do(data, message):
    with pytest.raises(cas.InputError, match=message) as refusal:
        spec(data)
    assert refusal.value.key == "data"


def test_a_study_of_a_data_set_is_resumed_without_it(search, fresh_home):
    data = datasets.DatasetDict(train=dataset(ROWS[:200]), test=dataset(ROWS[200:]))
    with stopping_after(1):
        search(data=data, strategy="random")
    shutil.rmtree(fresh_home / "cache")
    best = cas.resume("s")["best"]
    assert cas.evaluate("s", data, split="test")["nats"] == pytest.approx(best["test"]["nats"])
