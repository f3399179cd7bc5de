"""The scripts in examples/speech, with tiny random recognisers and recordings of noise."""

import re
import runpy
import sys

import numpy as np
import pytest
import soundfile

from tests.docs.blocks import ROOT
from tests.docs.workspace import sentences
from tests.formats.arpa import ctc_python
from tests.without_ray import in_this_process

FOLDER = ROOT / "examples" / "speech"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("speech"), np.random.default_rng(0)
    (root / "text.txt").write_text("".join(f"{line.upper()}!\n" for line in sentences(200)))
    for split in ("tune", "test"):
        (root / split).mkdir()
        lines = [f"{split}{n} {line.upper()}" for n, line in enumerate(sentences(2, split))]
        (root / split / "text").write_text("\n".join(lines))
        for line in lines:
            path = root / split / f"{line.split()[0]}.wav"
            soundfile.write(path, rng.normal(0, 0.1, 4000), 16_000)
    return root


@pytest.fixture
def script(data, tiny_base, monkeypatch, capsys):
    def printed(name, *flags):
        given = [data / "text.txt", data / "tune", data / "test", "--work", data / "work"]
        given += ["--base", tiny_base(), "--steps", 20, *flags]
        monkeypatch.syspath_prepend(FOLDER)
        monkeypatch.setattr(sys, "argv", [name, *map(str, given)])
        with in_this_process():
            runpy.run_path(str(FOLDER / name), run_name="__main__")
        return capsys.readouterr().out

    return printed


def test_errors_are_counted_and_compared_in_pairs(capsys):
    own = runpy.run_path(str(FOLDER / "recordings.py"))
    assert own["plain"]("It's well-known, Ann!") == "it's well known ann"
    spoken = ["a b c d", "e f g h"]
    before, after = (own["errors"](spoken, heard) for heard in (["a b", ""], ["a b x d", "e"]))
    assert (before.tolist(), after.tolist()) == ([[2, 4], [4, 4]], [[1, 4], [3, 4]])
    own["report"]({"old": before, "new": after}, "old")
    assert capsys.readouterr().out.splitlines() == [
        "old: WER 75.00%",
        "new: WER 50.00%, 33.3% fewer errors than old (95%: 25.0% to 50.0%)",
    ]


@pytest.mark.slow
def test_wav2vec2_goes_from_audio_and_text_to_error_rates(script, published, data):
    flags = "--recogniser", published("wav2vec2"), "--ctc-python", ctc_python()
    printed = script("wav2vec2.py", *flags)
    systems = re.findall(r"^(.+): WER \d", printed, re.M)
    assert systems == ["no model", "ARPA", "ARPA and rescoring"]
    assert "card" in (data / "work" / "arpa" / "unigrams.txt").read_text().split()


@pytest.mark.slow
def test_whisper_takes_the_weight_with_the_fewest_errors_on_tune(script, published):
    printed = script("whisper_fusion.py", "--recogniser", published("whisper"), "--weights", 0, 1)
    rates = {float(w): float(rate) for rate, w in re.findall(r"([\d.]+)% at ([\d.]+)", printed)}
    assert len(rates) == 2 and f"Fusion at {min(rates, key=rates.get)}: WER" in printed
