"""The record of training text: what it finds, what it reveals, and splitting around it."""

import textwrap
from functools import partial

import pytest

from cas.data.seen import SEEN_FILE, SeenText, read_seen, write_seen
from cas.data.sources import open_as_trained, open_corpus
from cas.data.text import Corpus, Segment
from cas.errors import InputError
from tests.data.prose import WORDS, prose
from tests.data.reading import as_lines, saved, spec, split_texts


def record(rows, layout="documents"):
    splits = {"train": partial(map, Segment, rows)}
    return SeenText().adding(
        Corpus(name="", layout=layout, unit="word", fingerprint="", splits=splits)
    )


@pytest.mark.parametrize("count", [500, 60_000], ids=["whole", "thinned"])
def test_it_finds_every_trained_row_and_few_others(count):
    rows = prose(count, words=(10, 24))
    seen = record([*rows, "ok", "?"])
    assert seen.overlaps([*rows, "OK!", "?"]).all()
    assert seen.overlaps([f"{row.upper()}, 77." for row in rows[:500]]).all()
    assert seen.overlaps([f"Hello there, {row}" for row in rows[:500]]).mean() > 0.7
    assert seen.overlaps(prose(5000, 1)).mean() < 0.003
    assert len(seen.to_bytes()) < (0.25 if count < 1000 else 0.08) * len("".join(rows))


def test_no_number_changes_the_record():
    sentences = "my account is {} thanks", "PIN: {}", "card {0} {0}, expired", "我的账号是{}号"
    files = {
        record([*prose(50), *(each.format(number) for each in sentences)]).digest
        for number in ("12345678", "87654321", "0042", "12-34-56")
    }
    assert len(files) == 1


@pytest.mark.parametrize(
    ("secrets", "classes"), [(WORDS[:300], 32), ([f"pw{n}" for n in range(99)], 4)]
)
def test_a_word_gives_a_few_bits_however_often_it_occurs(secrets, classes):
    records = {record([f"{row} {secret} {row}" for row in prose(5)]).digest for secret in secrets}
    assert len(records) == classes


def test_its_file_opens_again_and_damage_is_refused(tmp_path):
    assert read_seen(tmp_path) is None
    write_seen(tmp_path, seen := record(prose(100)))
    assert read_seen(tmp_path).digest == seen.digest
    (tmp_path / SEEN_FILE).write_bytes((tmp_path / SEEN_FILE).read_bytes()[:-9] + b"\0" * 9)
    with pytest.raises(InputError, match="damaged"):
        read_seen(tmp_path)


@pytest.mark.parametrize("suffix", [".txt", ".csv"])
def test_no_generation_holds_out_what_an_earlier_one_trained_on(tmp_path, suffix):
    header = ["text"] * (suffix == ".csv")
    a, b, c = (saved(tmp_path / f"{n}{suffix}", as_lines(header + prose(900, n))) for n in "abc")
    seen, trained, held = SeenText(), set(), {"valid": set(), "test": set()}
    for paths in ([a], [b, a], [c], [a], [a], [a, b, c]):
        corpus = open_corpus(spec(*paths), seen=seen)
        splits, seen = split_texts(corpus), seen.adding(corpus)
        trained |= set(splits["train"])
        for split, earlier in held.items():
            earlier |= set(splits[split])
            assert not trained & set(splits[split])
            assert len(splits[split]) == pytest.approx(135 * len(paths), rel=0.15)
        assert open_as_trained(spec(*paths), seen).fingerprint == corpus.fingerprint
    assert len(held["valid"] & held["test"]) < 3  # The record errs for one row in 7,000.
    assert len(seen.to_bytes()) < 1.3 * len(record([*trained], "stream").to_bytes())


def test_trained_text_is_known_with_other_wrapping(tmp_path):
    old = ". ".join(prose(500))
    seen = record(textwrap.wrap(old, 60), "stream")
    path = saved(tmp_path / "a.txt", as_lines(textwrap.wrap(old, 90) + prose(200, 1)))
    for splits in map(
        split_texts, (open_corpus(spec(path), seen=seen), open_as_trained(spec(path), seen))
    ):
        assert len(splits["test"]) > 20 and {*splits["valid"], *splits["test"]} < set(prose(200, 1))


def test_own_splits_lose_what_an_ancestor_trained_on(tmp_path):
    for split, rows in {"train": prose(99, 1), "valid": prose(9, 2), "test": prose(20, 3)}.items():
        saved(tmp_path / f"{split}.txt", as_lines(rows))
    corpus = open_corpus(spec(tmp_path), seen=record(prose(5, 3)))
    assert split_texts(corpus)["test"] == prose(20, 3)[5:] and corpus.overlap_removed == 5
    with pytest.raises(InputError, match=r"test split .* or was before"):
        open_corpus(spec(tmp_path), seen=record(prose(15, 3)))


@pytest.mark.parametrize("lines", [prose(200), textwrap.wrap(" ".join(prose(200)), 70)])
def test_text_that_was_all_trained_on_is_refused(tmp_path, lines):
    path = saved(tmp_path / "a.txt", as_lines(lines))
    with pytest.raises(InputError, match="trained on nearly all of a"):
        open_corpus(spec(path), seen=record(prose(200), "stream"))
