"""Near-copies never fall on both sides of a split."""

import json
import random
import textwrap

import pytest

from cas.errors import InputError
from tests import tiny
from tests.data.prose import WORDS, prose
from tests.data.reading import as_lines, corpus_of, saved, split_texts

GREETINGS = ["Hi, ", "Hello there! ", "Good morning. ", ""]
SIGNATURE = "Kind regards from all of us at the help desk, " + prose(1, 99, (40, 40))[0]


def edited(text, rng):
    words = text.split()
    for at in rng.sample(range(len(words)), len(words) // 7):
        words[at] = rng.choice(WORDS)
    return " ".join(words)


VARIANTS = {
    "mark": lambda text, rng: text + rng.choice([".", "!", " ?", "…"]),
    "number": lambda text, rng: f"2024-{rng.randrange(99)} {rng.randrange(99)}:00 {text}",
    "id": lambda text, rng: f"{text} ref:{rng.getrandbits(40):x}",
    "greeting": lambda text, rng: rng.choice(GREETINGS) + text + rng.choice(["", " Thanks"]),
    "words": edited,
    "signature": lambda text, rng: f"{rng.choice(GREETINGS)}{text} {SIGNATURE}",
}


def write(path, rows):
    return saved(path, as_lines(map(json.dumps, rows) if path.suffix == ".jsonl" else rows))


def families(kind, count, copies, seed=0):
    """Each row, with the number of the sentence that it is a copy of."""
    rng, originals = (
        random.Random(seed),
        prose(count, seed, (14, 20) if kind == "words" else (7, 14)),
    )
    rows = [(VARIANTS[kind](t, rng), n) for n, t in enumerate(originals) for _ in range(copies)]
    rng.shuffle(rows)
    return dict(rows)


def sides(corpus, family_of):
    return [{family_of[text] for text in texts} for texts in split_texts(corpus).values()]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
@pytest.mark.parametrize("kind", VARIANTS)
@pytest.mark.parametrize(("count", "copies"), [(300, 2), (30, 3), (40, 25)])
def test_near_copies_fall_on_one_side(tmp_path, name, kind, count, copies):
    family_of = families(kind, count, copies)
    corpus = corpus_of(write(tmp_path / name, family_of))
    train, valid, test = sides(corpus, family_of)
    assert valid and test and len(train) > 0.55 * count
    leaked = (train & (valid | test)) | (valid & test)
    # Two rows with two words of 14 changed in each may have too little left in common.
    assert len(leaked) <= (0.15 * len(valid | test) if kind == "words" else 0)
    assert sum(map(len, split_texts(corpus).values())) + corpus.overlap_removed == len(family_of)


@pytest.mark.parametrize("first", [0x4E00, 0x0E01], ids=["Han", "Thai"])
def test_text_without_spaces(tmp_path, first):
    rng = random.Random(0)
    letters = [chr(first + n) for n in range(2000 if first > 0x1000 else 46)]
    originals = ["".join(rng.choices(letters, k=30 if first > 0x1000 else 70)) for _ in range(200)]
    family_of = {
        "".join(rng.choices(letters, k=size)) + f"，{text}{rng.randrange(999)}。": n
        for n, text in enumerate(originals)
        for size in (2, 3)
    }
    train, valid, test = sides(corpus_of(write(tmp_path / "a.jsonl", family_of)), family_of)
    assert valid and test and not train & (valid | test)
    for split, width in (("train", 37), ("test", 52)):
        write(tmp_path / "own" / f"{split}.txt", textwrap.wrap("。".join(originals), width))
    with pytest.raises(InputError, match="of the test split"):
        corpus_of(tmp_path / "own")


def passages(texts):
    words = " ".join(texts).split()
    return set(zip(*(words[n:] for n in range(5)), strict=False))


@pytest.mark.parametrize("widths", [(50, 78), (60, 900)])
def test_a_text_that_is_given_twice_with_other_wrapping(tmp_path, widths):
    text = ". ".join(prose(600))
    paths = [write(tmp_path / f"{width}.txt", textwrap.wrap(text, width)) for width in widths]
    splits = split_texts(corpus_of(*paths))
    for split in ("valid", "test"):
        held = passages(splits[split])
        assert len(held) > 100 and len(held & passages(splits["train"])) < 0.1 * len(held)


def test_a_template_among_other_text_stays_on_one_side(tmp_path):
    rng, (template,) = random.Random(0), prose(1, 1, (21, 21))
    family_of = dict.fromkeys(prose(600), "other")
    family_of |= {template.replace(template.split()[9], w): "template" for w in WORDS[:200]}
    assert sides(
        corpus_of(write(tmp_path / "a.jsonl", rng.sample(list(family_of), 800))), family_of
    ) == [
        {"other", "template"},
        {"other"},
        {"other"},
    ]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
@pytest.mark.parametrize(
    "rows",
    [
        [f"Dear {name}, your parcel has left our depot and is on its way" for name in WORDS[:400]],
        [f"sensor {n % 7} has sent the reading {n}" for n in range(400)],
        list(dict.fromkeys(tiny.sentences(400))),
    ],
    ids=["template", "numbers", "grammar"],
)
def test_a_formulaic_text_is_split_by_its_rows_and_says_so(tmp_path, name, rows):
    corpus = corpus_of(write(tmp_path / name, rows + [f"{row}!" for row in rows[:200]]))
    train, valid, test = ({t.rstrip("!") for t in ts} for ts in split_texts(corpus).values())
    assert min(len(valid), len(test)) > 25 and len(train) + len(valid) + len(test) == len(rows)
    assert any("hold only for text" in note for note in corpus.notes)


def test_a_log_holds_out_whole_templates_in_many_lines(tmp_path):
    rng, templates = random.Random(0), prose(40, 0, (14, 20))
    drawn = rng.choices(range(40), k=6000)
    family_of = {f"{n} {templates[own]} {rng.choice(WORDS)}": own for n, own in enumerate(drawn)}
    corpus = corpus_of(write(tmp_path / "a.txt", family_of))
    train, valid, test = sides(corpus, family_of)
    assert not train & (valid | test) and len(split_texts(corpus)["test"]) > 5 * len(test)


def test_long_documents_are_compared_by_their_passages(tmp_path):
    rng = random.Random(0)
    books = [" ".join(rng.choices(WORDS[:200], k=3000)) for _ in range(20)]
    family_of = {f"{name} {book}": n for n, book in enumerate(books) for name in prose(2)}
    train, valid, test = sides(corpus_of(write(tmp_path / "a.jsonl", family_of)), family_of)
    assert valid and test and not train & (valid | test)


def test_a_line_that_recurs_all_over_a_stream_stays_in_training(tmp_path):
    lines = [each for line in prose(900) for each in (line, "}")]
    splits = split_texts(corpus_of(write(tmp_path / "a.txt", lines)))
    assert splits["train"].count("}") == 900 and min(map(len, splits.values())) > 40


@pytest.mark.parametrize("suffix", [".txt", ".jsonl"])
@pytest.mark.parametrize("kind", VARIANTS)
def test_overlap_in_own_splits_is_dropped_and_counted_or_refused(tmp_path, suffix, kind):
    rng = random.Random(0)
    train, valid, fresh = (prose(count, count, (14, 20)) for count in (300, 30, 40))
    for name, repeated in (("some", 10), ("most", 80)):
        for split, rows in {
            "train": train,
            "valid": valid,
            "test": fresh + train[:repeated],
        }.items():
            write(tmp_path / name / f"{split}{suffix}", [VARIANTS[kind](row, rng) for row in rows])
    corpus = corpus_of(tmp_path / "some")
    assert list(map(len, split_texts(corpus).values()))[:2] == [300, 30]
    assert len(split_texts(corpus)["test"]) == 50 - corpus.overlap_removed
    assert corpus.overlap_removed in ((8, 9, 10) if kind == "words" else (10,))
    assert any(f"were dropped ({corpus.overlap_removed}," in note for note in corpus.notes)
    with pytest.raises(InputError, match=r"\d\d% of the test split of most repeats"):
        corpus_of(tmp_path / "most")


def test_every_row_of_a_trained_template_is_dropped_from_a_test_split(tmp_path, monkeypatch):
    monkeypatch.setattr("cas.data.shingles._BATCH_CHARACTERS", 2000)
    monkeypatch.setattr("cas.data.splitting._INDEXED_WORDS", 1500)
    rows = [f"please send the parcel to {w} before the shop shuts" for w in WORDS[:100]]
    write(tmp_path / "train.jsonl", prose(500) + rows[:50])
    write(tmp_path / "test.jsonl", rows[50:] + prose(300, 1))
    assert split_texts(corpus_of(tmp_path))["test"] == prose(300, 1)


def test_a_test_file_that_is_the_training_file_wrapped_anew_is_refused(tmp_path):
    for split, width in (("train", 58), ("test", 78)):
        write(tmp_path / f"{split}.txt", textwrap.wrap(". ".join(prose(24)), width))
    with pytest.raises(InputError, match="of the test split"):
        corpus_of(tmp_path)


@pytest.mark.parametrize("lines", [100, 2000])
def test_own_splits_of_a_formulaic_text_are_kept(tmp_path, lines):
    corpus = corpus_of(tiny.write_corpus(tmp_path, lines))
    assert not corpus.overlap_removed and "only exact copies" in corpus.notes[0]


def test_the_size_of_a_batch_does_not_change_a_table_s_splits(tmp_path, monkeypatch):
    rows = families("greeting", 400, 2)
    whole = corpus_of(write(tmp_path / "a.jsonl", rows))
    monkeypatch.setattr("cas.data.shingles._BATCH_CHARACTERS", 700)
    assert corpus_of(write(tmp_path / "b.jsonl", rows)).fingerprint == whole.fingerprint


@pytest.mark.parametrize("seed", range(30))
def test_any_mix_of_odd_rows_is_split_or_refused(tmp_path, seed):
    rng = random.Random(seed)
    odd = [
        "",
        " ",
        "---",
        "12",
        "🙂",
        "卡",
        "a b",
        "a b c",
        "x " * 300,
        *prose(rng.randrange(25), seed),
    ]
    for split in rng.choice([["train"], ["train", "test"], ["train", "valid", "test"]]):
        rows = rng.choices(odd, k=rng.randrange(80)) + prose(rng.randrange(1, 20), split)
        write(tmp_path / f"{split}{'.txt' if seed % 2 else '.jsonl'}", rows)
    try:
        splits = split_texts(corpus_of(tmp_path))
    except InputError as error:
        assert "too little text" in str(error) or "repeats text" in str(error)
    else:
        train, valid, test = ({text.strip() for text in ts} - {""} for ts in splits.values())
        assert train and valid and test and not (train & (valid | test) or valid & test)
