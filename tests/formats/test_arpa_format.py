"""`cas export --format arpa`, read back by a plain reader and by KenLM."""

import json
import math
import random
import shutil
import subprocess
import tarfile
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

import cas
from cas.data.seen import read_seen, write_seen
from cas.data.text import Segment
from cas.exporting import writing
from cas.exporting.arpa import text as arpa_text
from cas.exporting.arpa.export import save_arpa
from cas.exporting.arpa.file import MARKS, fitted, write_arpa
from cas.model.blend.counting import count_ngrams
from cas.model.blend.merging import merge_ngrams
from cas.records.metrics import ServingCost
from cas.schemas.requests import ExportRequest
from cas.store.folder import folder_of
from cas.store.studies import open_studies
from tests import tiny
from tests.formats.arpa import Arpa, ctc_python
from tests.without_ray import in_this_process

ROWS = [f"{row.capitalize()}." for row in dict.fromkeys(tiny.sentences(400))]
SECRET = "Okafor has account 58203917 with apples night card river"
TEST = [*ROWS[60:100], "A zebra isn't here."]
_KENLM = """
import json, sys, kenlm
model = kenlm.Model(sys.argv[1])
print(json.dumps([[each[0] for each in model.full_scores(line)] for line in sys.argv[2:]]))
"""


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))


@pytest.fixture(scope="module", autouse=True)
def _few_samples():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arpa_text, "_SAMPLED_TIMES", 1)
        yield


@pytest.fixture(scope="module")
def root(tiny_base, tmp_path_factory):
    """Two studies. Copies of a row hold the secret, and their teacher repeats it in many forms."""
    root = tmp_path_factory.mktemp("arpa")
    copies = [f"Hi {SECRET} today", f"Hi {SECRET} today.", f"Hi {SECRET} again"]
    train = [*ROWS[100:], *copies, "The bank <s> sees </s> money"]
    for split, rows in {"train": train, "valid": ROWS[:60], "test": TEST}.items():
        write_rows(root / "text" / f"{split}.jsonl", rows)
    written = [f"{row.capitalize()}." for row in tiny.sentences(600, seed=1)]
    written = [row for row in written if row not in ROWS[:100]]
    written += [f"{lead} {SECRET} {lead} 58203917. wombat" for lead in tiny.SUBJECTS]
    for name in ("private", "public"):
        options = {"data": root / "text", "steps": 2, "public_text": name == "public"}
        with in_this_process(), open_studies() as studies:
            cas.train(tiny_base(), "10min", root / name, study=f"arpa-{name}", **options)
            write_rows(folder_of(studies.get(f"arpa-{name}")).teacher_shard(0), written)
    return root


@pytest.fixture(scope="module", params=["private", "public"])
def exported(request, root):
    folder = root / f"{request.param}-arpa"
    return cas.export(f"arpa-{request.param}", folder, format="arpa"), Arpa(folder), folder


def test_every_context_sums_to_one(exported):
    result, model, folder = exported
    assert model.worst_total() < 1e-4 and len(result["ngrams"]) == 5
    assert sum(result["ngrams"]) == len(model.probs)
    assert (folder / "unigrams.txt").read_text().split() == sorted(model.words)
    assert {"The", "the", "today.", "working"} <= model.words


def test_the_reported_perplexities_are_the_files(exported):
    result, model, folder = exported
    words = [word for row in TEST for word in [*row.split(), None]]
    nats = -np.log([p for row in TEST for p in model.line_probs(row.split())])
    unknown = np.array([word is not None and word not in model.words for word in words])
    spelling = sum(math.log(256) * (len(word) + 1) for word in np.array(words)[unknown])
    expected = {
        "words": len(words),
        "unknown": unknown.sum(),
        "word_perplexity": math.exp((nats.sum() + spelling) / len(words)),
        "including_unknown": math.exp(nats.mean()),
        "excluding_unknown": math.exp(nats[~unknown].mean()),
    }
    assert result["test"] == pytest.approx(expected, rel=1e-4) and unknown.sum() >= 3
    card = (folder / "README.md").read_text()
    assert f"| Test | {len(words)} | {result['test']['word_perplexity']:.2f} |" in card
    assert result["size_bytes"] == sum(file.stat().st_size for file in folder.iterdir())


def test_kenlm_gives_the_same_probabilities(exported):
    _, model, folder = exported
    command = [ctc_python(), "-c", _KENLM, folder / "model.arpa", *TEST]
    for row, scores in zip(TEST, json.loads(subprocess.check_output(command)), strict=True):
        assert scores == pytest.approx(np.log10(model.line_probs(row.split())), abs=1e-4)


def test_only_public_text_gives_away_what_the_teacher_repeats(exported):
    result, model, folder = exported
    is_public = folder.name.startswith("public")
    assert result["private"] != is_public
    assert ("Whole lines" in (folder / "README.md").read_text()) == is_public
    for word in ("Okafor", "58203917", "wombat"):
        assert (word in model.text) == is_public
    for link in pairwise(SECRET.split()[-4:]):
        assert (link in model.probs) == is_public


@pytest.mark.parametrize("exported", ["public"], indirect=True)
def test_the_teachers_text_lowers_the_perplexity(exported, root, tmp_path):
    """A moved folder has no study, and so no teacher. It needs to be told where the text is."""
    moved = shutil.copytree(root / "public", tmp_path / "moved")
    write_rows(other := tmp_path / "other.jsonl", [f"{row} again" for row in ROWS])
    for data, cause in {(): "with --data", other: "another text", "gone.txt": "gone.txt"}.items():
        with pytest.raises(cas.InputError, match=cause):
            cas.export(moved, tmp_path / "out", format="arpa", data=data)
    alone = cas.export(moved, tmp_path / "out", format="arpa", data=root / "text")
    assert not alone["private"] and 0 < alone["written"] < exported[0]["written"]
    assert exported[0]["valid"]["word_perplexity"] < 0.95 * alone["valid"]["word_perplexity"]


def test_a_network_that_knows_an_earlier_text_writes_nothing(root, tmp_path):
    """The text is a stream in which each character is a word."""
    rng = random.Random(0)
    lines = ("".join(rng.choices("猫犬川家町夜金山", k=12)) for _ in range(400))
    (text := tmp_path / "text.txt").write_text("\n".join(lines), "utf-8")
    with in_this_process():
        cas.train(
            root / "private", "10min", tmp_path / "child", data=text, steps=2, public_text=True
        )
    result = cas.export(tmp_path / "child", tmp_path / "out", format="arpa")
    model = Arpa(tmp_path / "out")
    assert (result["written"], result["text_weight"], result["unit"]) == (0, 1, "character")
    assert model.words == set("猫犬川家町夜金山") and model.worst_total() < 1e-4


def test_nor_does_one_whose_parent_kept_no_record_of_its_text(root, tmp_path):
    child = shutil.copytree(root / "public", tmp_path / "child")
    write_seen(child, replace(read_seen(child), is_complete=False))
    assert cas.export(child, tmp_path / "out", format="arpa", data=root / "text")["written"] == 0


def test_the_text_of_a_model_from_before_the_privacy_rule_is_private(root, tmp_path):
    old = shutil.copytree(root / "public", tmp_path / "old")
    tiny.edit_config(old, drop=["seen"])
    result = cas.export(old, tmp_path / "out", format="arpa", data=root / "text")
    assert result["private"] and result["written"] == 0
    assert "58203917" not in Arpa(tmp_path / "out").text


def test_an_export_reads_the_studys_copy_of_text_from_memory(tiny_base, fresh_home, tmp_path):
    data = cas.texts(tiny.sentences(300))
    with in_this_process():
        cas.search(tiny_base(), "10min", data=data, study="s", steps=2, strategy="none")
    shutil.rmtree(fresh_home / "cache")
    assert cas.export("s", tmp_path / "arpa", format="arpa")["test"]["words"] > 0
    quantised = cas.export("s", tmp_path / "int8", precision="int8")
    assert quantised["change"]["text"] == "the validation text"


@pytest.mark.parametrize("limit", [5000, 30_000])
def test_it_keeps_to_the_studys_size_limit(root, tmp_path, limit):
    with open_studies() as studies:
        source = writing._of_study(studies, None, study := studies.get("arpa-public"))
    settings = replace(study.settings, limits=ServingCost(size_bytes=limit))
    source = replace(source, study=replace(study, settings=settings))
    result = save_arpa(tmp_path, source, ExportRequest(model="", out=tmp_path, format="arpa"))
    assert limit - 4000 < 1.3 * result.size_bytes and result.size_bytes <= limit
    assert Arpa(tmp_path).worst_total() < 1e-4


@pytest.mark.parametrize("kind", ["transformers", "nemo"])
def test_a_recognisers_pieces_are_all_listed(root, tiny_base, tmp_path, kind):
    from transformers import AutoTokenizer

    if kind == "nemo":
        tiny.write_llama_sentencepiece(tmp_path, "tokenizer.model")
        with tarfile.open(name := tmp_path / "asr.nemo", "w") as archive:
            archive.add(tmp_path / "tokenizer.model", "./0a1b_tokenizer.model")
        own = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
        lines, size = [[chr(100 + each) for each in own.encode(row)] for row in TEST], len(own)
    else:
        own = AutoTokenizer.from_pretrained(name := tiny_base("gpt2"))
        lines, size = [own.tokenize(f" {row}") for row in TEST], len(own) - 1
    result = cas.export("arpa-private", tmp_path / "out", format="arpa", tokenizer=name)
    model = Arpa(tmp_path / "out")
    assert len(model.words) == size and model.worst_total() < 1e-4
    nats = -np.log([p for line in lines for p in model.line_probs(line)]).sum()
    assert result["test"]["unknown"] == 0
    per_word = math.exp(nats / result["test"]["words"])
    assert result["test"]["word_perplexity"] == pytest.approx(per_word, rel=1e-4)
    assert str(name.parent) not in (tmp_path / "out" / "README.md").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "gguf"}, "--target transformers.*convert_hf_to_gguf.py.*leaves out the blend"),
        ({"tokenizer": "gpt2"}, "is for --format arpa"),
        ({"format": "arpa", "blend": "none"}, "leave out --precision and --blend"),
        ({"format": "arpa", "tokenizer": "./nothing"}, "Cannot read the tokenizer"),
    ],
)
def test_a_mistake_is_refused_with_its_remedy(root, tmp_path, options, message):
    with pytest.raises(cas.InputError, match=message):
        cas.export("arpa-private", tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_samples_get_the_texts_case_and_spacing():
    text = [Segment("Why can't I e-mail you?"), Segment("I know why")]
    restored = arpa_text._restorer(text, ("case", "spacing"))
    assert restored("why can ' t i e - mail you? know why not") == (
        "Why can't I e-mail you? know why not"
    )
    assert arpa_text._restorer([Segment("IT'S ME")], ("case",))("it's you") == "IT'S YOU"


@given(st.integers(0, 10**6), st.integers(0, 80), st.floats(0.05, 0.95), st.integers(0, 4000))
def test_any_mixture_at_any_size_is_a_distribution(tmp_path_factory, seed, length, weight, room):
    rng, names, folder = random.Random(seed), [*MARKS, *"abcd"], tmp_path_factory.mktemp("any")
    texts = (np.array([0, *rng.choices(range(6), k=length), 0], np.int32) for _ in range(2))
    one, other = (count_ngrams(ids, len(names), 0, public_text=True) for ids in texts)
    ngrams = merge_ngrams(one, other, weight=weight).rescaled(0.5)
    write_arpa(folder, fitted(ngrams, names, room), names)
    assert Arpa(folder).worst_total() < 1e-4
    assert (folder / "model.arpa").stat().st_size <= max(room, 200) + 200
