"""Files that edition 1 misread. Its studies must still find the text that they began with."""

import json

import pytest

from cas.data.reading.finding import find, own_splits
from cas.data.reading.formats import read_rows
from cas.data.reading.source import RowOptions, Source
from cas.data.shards import find_shards
from cas.errors import InputError
from tests.data.reading import arrow, as_lines, copied, parquet, record_texts, saved


def subtitles(*cues, mark="."):
    times = (f"00:00:0{n}{mark}000 --> 00:00:0{n + 1}{mark}000" for n in range(len(cues)))
    return "".join(f"{time}\n{cue}\n\n" for time, cue in zip(times, cues, strict=True))


def turns(*texts):
    return [{"role": "user", "content": text} for text in texts]


YOUTUBE = "WEBVTT\n\n" + subtitles(
    " \nwe<00:00:00.300><c> fix</c>",
    "we fix\n ",
    "we fix\na<00:00:02.300><c> red</c><00:00:02.600><c> bike</c>",
    "a red\xa0bike\n ",
)
PREFERENCE = {"messages": turns("where is it"), "chosen": "in the post", "rejected": "no idea"}
# The file's name, then its content, today's texts, and edition 1's.
CASES = {
    "youtube.vtt": (YOUTUBE, ["we fix", "a red bike"], ["", "we fix", "we fix", "", "a red bike"]),
    "roll-up.srt": (
        subtitles("a", "a\nb", "a\nb\nc", "b\nc\nd", mark=","),
        ["a", "b", "c", "d"],
        ["a", "a b", "a b c", "b c d"],
    ),
    "escapes.vtt": (
        subtitles("&lrm;R&amp;D &lt;3 x&region"),
        ["R&D <3 x&region"],
        ["&lrm;R&amp;D &lt;3 x&region"],
    ),
    "bars.csv": (
        'c-1|"Come in,\nc-2|sit down."\n',
        ['"Come in,', 'sit down."'],
        ["Come in,\nc-2|sit down."],
    ),
    "indented.csv": ('n,text,m\n1,  a b, "c, d"\n2,e,f\n', ["  a b", "e"], ["a b", "e"]),
    "column.csv": ("text\na\ntext\n  b\n", ["a", "text", "  b"], ["a", "b"]),
    "ids.txt": (
        "000011 a\n000012 b\n000013 c\n",
        ["a", "b", "c"],
        ["000011 a", "000012 b", "000013 c"],
    ),
    "gpt.txt": ("<|startoftext|>a<|endoftext|>\n", ["a"], ["<|startoftext|>a<|endoftext|>"]),
    "stories.txt": (
        "a\nb\n<|endoftext|>\n" * 3,
        ["a", "b", ""] * 3,
        ["a", "b", "<|endoftext|>"] * 3,
    ),
    "wrapped.jsonl": ('{"text": "<s>a</s>"}\n', ["a"], ["<s>a</s>"]),
    "preference.jsonl": (json.dumps(PREFERENCE), ["where is it\nin the post"], ["where is it"]),
    "preference.parquet": (parquet([PREFERENCE]), ["where is it\nin the post"], ["where is it"]),
}


def texts(path, edition):
    reading = RowOptions(edition=edition, keep_whitespace=True)
    return [row.text for row in read_rows(Source(path), reading)]


def names(folder, edition):
    return [str(each.within) for each in find([str(folder)], RowOptions(edition=edition))]


def splits(folder, edition):
    options = RowOptions(edition=edition)
    return sorted(own_splits(find([str(folder)], options), options))


@pytest.mark.parametrize("name", CASES)
def test_each_edition_gives_its_own_text(tmp_path, name):
    content, today, earlier = CASES[name]
    path = saved(tmp_path / name, content)
    assert (texts(path, 2), texts(path, 1)) == (today, earlier)
    again = saved(tmp_path / "again" / name, copied(path, lambda _: True))
    assert record_texts(again) == today


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.srt", subtitles("No!", "No!", "Why?\nNo!", mark=","), ["No!", "No!", "Why? No!"]),
        ("a.csv", 'n, text\n1, a b\n2, "c, d"\n', ["a b", "c, d"]),
        ("a.csv", 'n|text\n1|"a|b ""c"""\n2|"d\ne"\n', ['a|b "c"', "d\ne"]),
        ("a.csv", 'n,text\n1,"I paid\n2,000 for it"\n', ["I paid\n2,000 for it"]),
        ("a.txt", "a [SEP]\nb <|endoftext|> c\n<s> d\n", ["a [SEP]", "b <|endoftext|> c", "<s> d"]),
        ("a.csv", '"n"|"text"\n"1"|"a\nb|c"\n', ["a\nb|c"]),
        ("a.txt", "<s> a </s>\n", ["a"]),
        (
            "a.jsonl",
            json.dumps({"messages": turns("a b", "c d"), "chosen": turns("a b", "c d")}),
            ["a b\nc d"],
        ),
        ("a.jsonl", json.dumps({"messages": turns("a b"), "chosen": 1}), ["a b"]),
    ],
)
def test_files_that_only_look_like_those_are_read_alike(tmp_path, name, content, expected):
    path = saved(tmp_path / name, content)
    assert texts(path, 2) == texts(path, 1) == expected


@pytest.mark.parametrize("separator", ",;")
def test_a_quotation_that_spans_numbered_rows_is_refused(tmp_path, separator):
    rows = ["id|text", "c-08|Hello", 'c-09|"Come in', 'c-10|sit down."']
    path = saved(tmp_path / "a.csv", as_lines(rows).replace("|", separator))
    with pytest.raises(InputError, match=r"line 3: .* look like rows"):
        texts(path, 2)
    assert texts(path, 1) == ["Hello", f"Come in\nc-10{separator}sit down."]


def test_the_ids_of_such_rows_may_come_last(tmp_path):
    with pytest.raises(InputError, match="look like rows"):
        texts(saved(tmp_path / "a.csv", 'text,id\n"Come in,9\nsit down.",10\n'), 2)


def test_a_saved_dataset_gives_its_rows_and_splits(tmp_path):
    saved(tmp_path / "dataset_dict.json", '{"splits": ["train", "test"]}')
    for split in ("train", "test"):
        saved(tmp_path / split / "data-00000-of-00001.arrow", arrow([{"text": f"{split} row"}]))
        saved(tmp_path / split / "cache-1f.arrow", arrow([{"text": "left by map()"}]))
        saved(tmp_path / split / "dataset_info.json", "{}")
        saved(tmp_path / split / "state.json", '{"_data_files": [{"filename": "data.arrow"}]}')
    assert record_texts(tmp_path) == ["test row", "train row"]
    assert splits(tmp_path, 2) == ["test", "train"]
    assert names(tmp_path, 1) == ["test/state.json", "train/state.json"]


def test_filtering_a_saved_dataset_says_how_to_open_the_result(tmp_path):
    saved(tmp_path / "data-00000-of-00001.arrow", arrow([{"text": "a row"}]))
    for name in ("dataset_info.json", "state.json"):
        saved(tmp_path / name, "{}")
    notes = []
    (shard,) = find_shards([str(tmp_path)], RowOptions(note=notes.append))
    assert shard.name.suffix == ".arrow" and "load_dataset('arrow'" in notes[-1]


def test_only_the_text_of_a_kaldi_data_folder_is_read(tmp_path):
    for name in ("segments", "text", "utt2spk"):
        saved(tmp_path / name, "u1 a\n")
    assert names(tmp_path, 2) == ["text"]
    assert names(tmp_path, 1) == ["segments", "text", "utt2spk"]


@pytest.mark.parametrize(
    ("files", "are_splits"),
    [
        (["billing/a.txt", "testing/a.txt", "training/a.txt"], False),
        (["billing.md", "testing.md", "training.md"], False),
        (["testing/a.txt", "training/a.txt"], True),
        (["labels.txt", "testing.csv", "training.csv"], True),
        (["test/a.txt", "train/a.txt", "unsupervised/a.txt"], True),
    ],
)
def test_training_and_testing_among_other_topics_are_topics(tmp_path, files, are_splits):
    for name in files:
        saved(tmp_path / name, "a\n")
    assert splits(tmp_path, 1) == ["test", "train"]
    assert splits(tmp_path, 2) == ["test", "train"] * are_splits
