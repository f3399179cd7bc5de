"""`--base auto`, with tiny models in the Hub's cache under the candidates' names."""

import re
import shutil
from dataclasses import replace

import pytest
from huggingface_hub import constants

import cas
from cas.data.sources import DataSpec, open_corpus
from cas.pretrained.hub import ALIASES
from cas.run import choosing, planning
from cas.run.choosing import describe

pytestmark = pytest.mark.usefixtures("fresh_home", "without_ray")
SMOL = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture
def have(tiny_base, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    def put(name, family):
        folder = tmp_path / "hub" / f"models--{ALIASES.get(name, name).replace('/', '--')}"
        shutil.copytree(tiny_base(family), folder / "snapshots" / ("a" * 40))
        (folder / "refs").mkdir()
        (folder / "refs" / "main").write_text("a" * 40)

    return put


@pytest.fixture
def search(corpus_folder):
    return lambda: cas.search(budget="1h", data=corpus_folder, strategy="start", steps=2)


def test_offline_it_takes_what_is_at_hand_and_says_what_it_could_not_get(have, search, caplog):
    have("bert-tiny", "bert")
    study = search()
    assert (study["state"], study["bases"]) == ("finished", ["bert-tiny"])
    assert f"Downloading {SMOL} (272 MB)" in caplog.text
    assert SMOL in study["choice"].partition("could not be downloaded")[2]


def test_with_nothing_at_hand_it_says_what_to_do(have, search):
    with pytest.raises(cas.InputError, match="give --base a local folder"):
        search()
    assert cas.status() == []


@pytest.mark.parametrize(("own", "taken"), [(120, SMOL), (150, "distilgpt2")])
def test_the_larger_base_is_taken_unless_far_worse_untuned(have, search, monkeypatch, own, taken):
    have("distilgpt2", "gpt2")
    have(SMOL, "llama")
    score = choosing.Chooser._untuned

    def untuned(chooser, inputs):
        assert 1 < score(chooser, inputs) < 10**9
        return own if inputs.base.name == SMOL else 100

    monkeypatch.setattr(choosing.Chooser, "_untuned", untuned)
    study = search()
    assert (study["bases"], f"sample is {own}, and" in study["choice"]) == ([taken], True)


@pytest.fixture
def too_slow(monkeypatch):
    """Makes the plan find the named bases far too slow."""

    def slow(*names):
        def measured(inputs, *others):
            workload = really(inputs, *others)
            return replace(workload, training_speed=1) if inputs.base.name in names else workload

        monkeypatch.setattr(planning, "measured", measured)

    really = planning.measured
    return slow


def test_a_choice_that_the_plan_refuses_gives_way_to_a_smaller_base(have, search, too_slow):
    have("bert-tiny", "bert")
    have(SMOL, "llama")
    too_slow(SMOL)
    study = search()
    assert (study["state"], study["bases"]) == ("finished", ["bert-tiny"])
    assert study["choice"].startswith(f"{SMOL} does not fit after all.")
    assert cas.load(study["study"]).score(["the cat"])


def test_if_the_smallest_base_does_not_fit_the_budget_is_named(have, search, too_slow):
    have("bert-tiny", "bert")
    too_slow("bert-tiny")
    with pytest.raises(cas.InputError, match="too small to start up, train and score bert-tiny"):
        search()
    assert cas.status() == []


def test_under_a_limit_the_bases_are_measured(have, corpus_folder, monkeypatch):
    have("bert-tiny", "bert")
    monkeypatch.setattr(choosing, "CANDIDATES", choosing.CANDIDATES[:1])
    study = cas.search(budget="1h", data=corpus_folder, strategy="start", steps=1, max_size="1MB")
    assert re.search(r"bert-tiny takes \d+% of the limit", study["choice"])
    with pytest.raises(cas.InputError, match="least that can be met"):
        cas.search(budget="1h", data=corpus_folder, steps=1, max_size="1kB")


def test_auto_cannot_race_a_named_base():
    with pytest.raises(cas.InputError, match="stands alone"):
        cas.search("auto,gpt2", "1min")


@pytest.mark.parametrize(
    ("line", "english", "cased"),
    [
        ("the price of the <unk> rose N percent in week {}", True, False),
        ("WHAT IS THE NAME OF ROOM {}", True, False),
        ("How do I top up my card in London with {} pounds?", True, True),
        ("Das Gericht entscheidet in der Sache nach Absatz {}.", False, True),
        ("el tribunal decide sobre la causa número {}", False, False),
    ],
)
def test_a_texts_language_and_case_are_told(tmp_path, line, english, cased):
    (tmp_path / "text.txt").write_text("\n".join(map(line.format, range(300))), "utf-8")
    text = describe(open_corpus(DataSpec(paths=(str(tmp_path / "text.txt"),))))
    assert (text.english, text.cased) == (english, cased)
