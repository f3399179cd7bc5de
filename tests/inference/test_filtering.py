import csv
import gzip
import io
import json
import math
import random
from unittest.mock import Mock

import pytest
from typer.testing import CliRunner

from cas.cli.main import app
from cas.cli.use import destination
from cas.data.shards import packed_file
from cas.errors import InputError
from cas.inference.filtering import Ranker
from cas.inference.model import Model
from cas.inference.opening import open_model
from cas.schemas.requests import FilterOptions
from tests import tiny
from tests.data.reading import record_texts

FLUENT = tiny.sentences(20, seed=9)
JUMBLED = [" ".join(reversed(text.split())) for text in FLUENT]
MIX = random.Random(0).sample(FLUENT + JUMBLED, 40)
WANTED = [text for text in MIX if text in FLUENT]


@pytest.mark.parametrize("family", tiny.SAMPLED)
@pytest.mark.quick_for("bert", "gpt2", "xlnet")
def test_a_share_keeps_the_fluent_texts_in_order(learned, family):
    assert Model(learned(family)).filter(iter(["", *MIX, " "]), "50%") == WANTED


def test_a_threshold_is_a_word_perplexity(learned):
    model = Model(learned())
    perplexities = [math.exp(-score["logprob"] / score["words"]) for score in model.score(MIX)]
    expected = [text for text, each in zip(MIX, perplexities, strict=True) if each <= 5]
    assert 0 < len(expected) < len(MIX)
    assert model.filter(["", *MIX], threshold=5) == expected


def test_against_keeps_what_only_the_first_model_likes(learned):
    model, other = Model(learned()), Model(learned("gpt2", lines=("my card was declined",)))
    texts = ["my card was declined", "our team sees a house after lunch at night"]
    ours, theirs = (each.score(texts)[1] for each in (model, other))
    ratio = math.exp((theirs["logprob"] - ours["logprob"]) / ours["words"])
    assert model.filter(texts, 0.5, against=other) == texts[1:]
    assert other.filter(texts, 0.5, against=model) == texts[:1]
    assert model.filter(texts, threshold=1.01 * ratio, against=other) == texts[1:]
    assert model.filter(texts, threshold=0.99 * ratio, against=other) == []


@pytest.mark.parametrize(
    ("keep", "threshold"),
    [
        ("20", None),
        ("0%", None),
        ("half", None),
        ("60%-10%", None),
        ("nan", None),
        (None, None),
        (1, 5),
        (None, -3),
    ],
)
def test_an_unclear_choice_of_rows_is_refused(keep, threshold):
    with pytest.raises(InputError, match=r"--keep|--threshold"):
        FilterOptions.of(keep=keep, threshold=threshold)


def table(texts):
    file = io.StringIO()
    rows = [(text.replace(" ", "\n", 1), f"=é{MIX.index(text)}") for text in texts]
    csv.writer(file, delimiter=";").writerows([("Text", "label"), *rows])
    return file.getvalue().encode("utf-16")


def test_the_command_keeps_a_tables_bytes(cas, exported, tmp_path):
    source, out = tmp_path / "mix.csv", tmp_path / "kept.csv"
    source.write_bytes(table(MIX))
    figures = cas.json("filter", exported(), source, "--keep", "50%", "--out", out)
    assert (figures["rows"], figures["kept"]) == (40, 20)
    assert out.read_bytes() == table(WANTED)


def test_the_command_filters_a_pipe(cas, exported):
    lines = {text: json.dumps({"n": 1, "q": text}) + "\n" for text in MIX}
    piped = "".join(lines[text] for text in MIX)
    done = cas("filter", exported(), "--field", "q", "--keep", 0.5, input=piped)
    assert done.stdout == "".join(lines[text] for text in WANTED)
    assert "Kept 20 of 40 rows" in done.stderr


def test_no_file_is_lost(tmp_path):
    source, out = tmp_path / "in.txt", tmp_path / "out.txt"
    for path in (source, out):
        path.write_text("precious")
    for bad in (source, tmp_path, tmp_path / "no" / "out.txt", tmp_path / "out.zip"):
        with pytest.raises(InputError), destination(bad, False, source):
            pass
    with pytest.raises(KeyboardInterrupt), destination(out, False, source) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"] * 2


def test_a_band_and_other_units_follow_the_scores(learned):
    model = Model(learned())
    for by, size in (("word", "words"), ("token", "tokens"), ("byte", None)):
        costs = [
            -s["logprob"] / (s[size] if size else len(t) + 1)
            for s, t in zip(model.score(MIX), MIX, strict=True)
        ]
        band = sorted(range(40), key=costs.__getitem__)[4:24]
        assert model.filter(MIX, "10%-60%", by=by) == [MIX[index] for index in sorted(band)]


JUNK = ["buy now " * 9, "the the the the", "<unk> <unk> a", "?! ...", "ha" * 20, "好" * 12]
SOUND = [
    "no",
    "no, no",
    "a <unk> b",
    "Donaudampfschifffahrt",
    "我的银行卡昨天丢了",
    "to be or not to be",
]


def test_degenerate_rows_are_never_kept_unless_asked(learned):
    model = Model(learned())
    assert model.filter(JUNK + SOUND, 1) == model.filter(JUNK + SOUND, threshold=1e300) == SOUND
    assert model.filter(JUNK, 1, keep_degenerate=True) == JUNK


def test_shards_share_one_ranking_keep_their_names_and_outlive_an_interruption(
    exported, tmp_path, monkeypatch
):
    parts = {
        "a.jsonl.gz": JUMBLED[:15],
        "deep/b.jsonl.zst": FLUENT,
        "c.jsonl": [*JUMBLED[15:], "- -"],
    }
    for name, texts in parts.items():
        with packed_file(tmp_path / "in" / name) as file:
            file.write(
                "".join(json.dumps({"text": text}) + "\n" for text in texts).encode() + b"{oops\n"
            )
    monkeypatch.chdir(tmp_path)

    def run(out="out"):
        flags = f"in --keep 49% --skip-bad --score-field ppl --json --out {out} --rejects no"
        line = ["filter", str(exported()), *flags.split()]
        return CliRunner().invoke(app, line, catch_exceptions=False)

    ranker = Ranker([open_model(str(exported()))], FilterOptions(keep="1"))
    first_shard = ranker.scores([*JUMBLED[:15], None])
    with monkeypatch.context() as patch:
        patch.setattr(Ranker, "scores", Mock(side_effect=[first_shard, KeyboardInterrupt]))
        assert run().exit_code == 130
    figures = json.loads(run().stdout)
    assert [figures[key] for key in ("rows", "kept", "bad", "degenerate", "files_resumed")] == [
        44,
        20,
        3,
        1,
        1,
    ]
    assert [record_texts(tmp_path / "out" / name) for name in parts] == [[], FLUENT, []]
    first = json.loads(
        gzip.decompress((tmp_path / "no" / "a.jsonl.gz").read_bytes()).splitlines()[0]
    )
    assert first["text"] == JUMBLED[0] and first["ppl"] > figures["threshold"]
    with pytest.raises(InputError, match="among the input"):
        run(out="in/kept")
