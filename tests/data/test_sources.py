"""Paths, splits and the cache."""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import pytest

from cas.data.sources import DataSpec, open_whole
from cas.data.text import SEGMENT_CHARACTERS
from cas.errors import CasError, InputError
from cas.files import cache_folder
from tests.data.prose import prose
from tests.data.reading import (
    as_lines,
    corpus_of,
    joined,
    saved,
    spec,
    split_texts,
    whole,
)


def test_text_is_held_out_in_blocks_from_all_over_and_nothing_is_lost(tmp_path):
    lines = prose(12_000)
    splits = split_texts(corpus_of(saved(tmp_path / "a.txt", as_lines(lines))))
    place = {line: number for number, line in enumerate(lines)}
    assert sorted(place[line] for split in splits.values() for line in split) == list(range(12_000))
    for split in ("valid", "test"):
        places = [place[line] for line in splits[split]]
        assert len(places) == pytest.approx(600, rel=0.03)
        assert places == sorted(places)
        assert sum(b - a > 1 for a, b in pairwise(places)) < 16
        assert places[0] < 2000 and places[-1] > 10_000


def test_a_sorted_table_has_every_label_in_every_split(tmp_path):
    rows = [f"{text} label{n // 400},x" for n, text in enumerate(prose(8000))]
    corpus = corpus_of(saved(tmp_path / "a.csv", as_lines(["text,other", *rows])))
    for split, texts in split_texts(corpus).items():
        assert len({text.split()[-1] for text in texts}) == 20
        assert split == "train" or len(texts) == pytest.approx(400, rel=0.15)


@pytest.mark.parametrize(
    ("edition", "name", "expected"),
    [
        (1, "a.txt", [3, 4, 10, 11]),
        (1, "a.csv", [4, 7, 8]),
        (2, "a.txt", [8, 9, 12]),
        (2, "a.csv", [6, 10, 11]),
    ],
)
def test_splits_are_pinned(tmp_path, edition, name, expected):
    # A study that is resumed by a later version must meet the same validation text.
    header = ["text"] * name.endswith("csv")
    path = saved(tmp_path / name, as_lines(header + [f"this is line {n}" for n in range(20)]))
    valid = split_texts(corpus_of(path, edition=edition))["valid"]
    assert [int(line.split()[-1]) for line in valid] == expected


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
@pytest.mark.parametrize("repeated", [60, 600])
def test_held_out_text_stands_nowhere_else(tmp_path, name, repeated):
    lines = prose(600)
    lines += [line.upper().replace(" ", "  ") for line in lines[:: 600 // repeated]]
    corpus = corpus_of(saved(tmp_path / name, as_lines(["text", *lines])))
    splits = {s: [tuple(t.lower().split()) for t in ts] for s, ts in split_texts(corpus).items()}
    held = splits["valid"] + splits["test"]
    assert min(len(splits["valid"]), len(splits["test"])) > 40
    assert len(set(held)) == len(held) and not set(held) & set(splits["train"])
    assert len(set(held + splits["train"]) - {("text",)}) == 600
    assert corpus.overlap_removed > 0


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
@pytest.mark.parametrize("count", [10, 11, 13, 50])
def test_small_files_get_usable_splits(tmp_path, name, count):
    path = saved(tmp_path / name, as_lines(f'"{line}"' for line in prose(count)))
    train, valid, test = map(len, split_texts(corpus_of(path)).values())
    assert train + valid + test == count and count // 10 <= min(valid, test) and train > count / 2


@pytest.mark.parametrize("content", ["a\nb\nc\n", "the same\n" * 500])
def test_too_little_text(tmp_path, content):
    with pytest.raises(InputError, match="too little text"):
        corpus_of(saved(tmp_path / "a.txt", content))


def test_held_out_text_is_capped(tmp_path, monkeypatch):
    monkeypatch.setattr("cas.data.spool._MAX_BYTES", 5000)
    corpus = corpus_of(saved(tmp_path / "a.txt", as_lines(prose(10_000))))
    assert len(joined(corpus, "valid")) == pytest.approx(5000, rel=0.15)


@pytest.mark.parametrize("count", [100, 6000])
def test_one_long_line_is_cut_between_words_and_split(tmp_path, count):
    text = " ".join(prose(count))
    path = saved(tmp_path / "a.txt", text)
    splits = split_texts(corpus_of(path))
    assert all(splits.values())
    assert sorted(w for ts in splits.values() for t in ts for w in t.split()) == sorted(
        text.split()
    )
    assert max(map(len, whole(path))) <= SEGMENT_CHARACTERS
    assert joined(open_whole(spec(path))) == text + "\n"


def test_a_long_document_is_cut_but_stays_in_one_split(tmp_path):
    documents = [" ".join([f"w{n}"] * 30_000) for n in range(10)]
    corpus = corpus_of(saved(tmp_path / "a.csv", as_lines(["text", *documents])))
    assert sorted(d for s in corpus.splits for d in joined(corpus, s).splitlines()) == documents
    assert max(map(len, split_texts(corpus)["train"])) <= SEGMENT_CHARACTERS


def test_bytes_are_kept_exactly(tmp_path):
    text = "a \r\n\n  e\u0301\xa0\0\n" + "xé" * 70_000 + "\n\nno end "
    assert joined(open_whole(spec(saved(tmp_path / "a.txt", text), unit="byte"))) == text


@pytest.mark.parametrize(
    ("line", "unit"),
    [
        ("我的银行卡丢了，想马上挂失。", "character"),
        ("ฉันทำบัตรหาย และต้องการอายัดบัตรทันที", "character"),
        ("我 的 银行卡 丢 了", "word"),
        ("카드를 잃어버려서 바로 정지하고 싶습니다", "word"),
        ("the Donaudampfschifffahrt of 東京", "word"),
    ],
)
def test_unit_is_detected_unless_given(tmp_path, line, unit):
    path = saved(tmp_path / "a.txt", as_lines([line] * 5))
    assert open_whole(spec(path)).unit == unit
    assert open_whole(spec(path, unit="word")).unit == "word"


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "valid.txt", "test.txt"),
        ("wiki.train.tokens", "wiki.dev.tokens", "wiki.test.tokens"),
        ("Train/a.txt", "validation/a.txt", "test/a.txt"),
        ("my_train.md", "my_val.md", "my_test.md"),
    ],
)
def test_a_folder_s_own_splits_lose_only_their_overlap(tmp_path, names):
    train, valid, test = (prose(20, seed) for seed in range(3))
    for name, lines in zip(names, [train, valid + train[:2], valid[:1] + test], strict=True):
        saved(tmp_path / name, as_lines(lines))
    saved(tmp_path / "README.md", "About the data")
    corpus = corpus_of(tmp_path)
    assert spec(tmp_path).has_own_splits()
    assert split_texts(corpus) == {"train": train, "valid": valid, "test": test}
    assert corpus.overlap_removed == 3


@pytest.mark.parametrize("valid_copies_test", [False, True])
def test_a_missing_or_copied_split_comes_out_of_train(tmp_path, valid_copies_test):
    train, given = prose(200), prose(20, seed=1)
    for name, lines in {"train": train, "test": given}.items():
        saved(tmp_path / f"{name}.csv", as_lines(["text", *lines]))
    if valid_copies_test:
        saved(tmp_path / "valid.csv", as_lines(["text", *given]))
    kept, carved = ("valid", "test") if valid_copies_test else ("test", "valid")
    splits = split_texts(corpus_of(tmp_path))
    assert splits[kept] == given and splits[carved]
    assert sorted(splits["train"] + splits[carved]) == sorted(train)


def test_split_folders_may_be_named_one_by_one(tmp_path):
    texts = {"train": prose(50), "valid": prose(9, 1), "test": prose(9, 2)}
    files = [saved(tmp_path / name / "a.txt", as_lines(lines)) for name, lines in texts.items()]
    folders = [file.parent for file in files]
    assert split_texts(corpus_of(*folders)) == split_texts(corpus_of(*files)) == texts
    assert not spec(*folders, edition=1).has_own_splits()
    assert not spec(*folders, saved(tmp_path / "more/a.txt", "a")).has_own_splits()
    assert not spec(folders[0]).has_own_splits()


def test_folders_globs_and_several_paths(tmp_path):
    for name in ("train-times.txt", "blood-test.txt", "sub/c.md", ".hidden.txt", "d.png"):
        saved(tmp_path / "a [1]" / name, name)
    folder = tmp_path / "a [1]"
    assert not spec(folder).has_own_splits()
    assert whole(folder) == ["blood-test.txt", "sub/c.md", "train-times.txt"]
    assert "d.png" in open_whole(spec(folder)).notes[0]
    assert whole(tmp_path / "**/*.md", folder) == ["sub/c.md", "blood-test.txt", "train-times.txt"]


def test_absolute_means_the_same_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(saved(tmp_path / "here [1]/ptb/a.txt", "mine").parents[1])
    specs = [spec(path).absolute() for path in ("./ptb", "ptb/*.txt", "ptb/a.txt")]
    assert DataSpec().absolute() == DataSpec()
    monkeypatch.chdir(tmp_path)
    assert [joined(open_whole(each.absolute())) for each in specs] == ["mine\n"] * 3


def test_files_shows_where_links_lead(tmp_path):
    outside, inside = saved(tmp_path / "outside.txt", "x"), saved(tmp_path / "root/a.txt", "y")
    (tmp_path / "root/link.txt").symlink_to(outside)
    assert spec(tmp_path / "root").files() == [inside, outside]
    assert spec(tmp_path / "root/../gone.txt").files() == [tmp_path / "gone.txt"]
    assert DataSpec().files() == []


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["wikitext2"], "no file or folder wikitext2.*wikitext-2"),
        (["*.nothing"], "no file or folder"),
        (["x" * 5000], "no file or folder"),
        (["a\0b"], "not a path"),
        (["ptb", "a.txt"], "cannot be joined"),
        ([os.devnull], "not an ordinary file"),
        ([], "Give --data"),
    ],
)
def test_bad_paths(paths, message):
    with pytest.raises(InputError, match=message):
        corpus_of(*paths)


def test_fingerprint_follows_the_text_and_not_the_file(tmp_path):
    text = as_lines(prose(50))
    first = corpus_of(saved(tmp_path / "a.txt", text)).fingerprint
    moved = saved(tmp_path / "b/c.txt", text.replace("\n", "\r\n"), "utf-16")
    assert corpus_of(moved).fingerprint == first
    assert corpus_of(saved(tmp_path / "a.txt", text + "more\n")).fingerprint != first


def cached(name) -> Path:
    (path,) = cache_folder("text").glob(f"*/{name}")
    return path


@pytest.mark.parametrize("name", ["train", "manifest.json"])
def test_the_cache_is_reused_until_it_is_truncated(tmp_path, name):
    path = saved(tmp_path / "a.txt", as_lines(prose(50)))
    before, written = split_texts(corpus_of(path)), cached(name).stat().st_mtime_ns
    corpus_of(path)
    assert cached(name).stat().st_mtime_ns == written
    os.truncate(cached(name), 20)
    assert split_texts(corpus_of(path)) == before


def test_truncation_after_opening_is_an_error_and_not_less_text(tmp_path):
    corpus = corpus_of(saved(tmp_path / "a.txt", as_lines(prose(50))))
    os.truncate(cached("train"), 20)
    with pytest.raises(CasError, match="damaged"):
        split_texts(corpus)


def test_opening_at_once_gives_everyone_the_same(tmp_path):
    path = saved(tmp_path / "a.txt", as_lines(prose(3000)))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: split_texts(corpus_of(path)), range(4)))
    assert all(each == results[0] for each in results)
    assert sum(map(len, results[0].values())) == 3000
