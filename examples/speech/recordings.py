"""What the speech examples share: their arguments, the audio, the model and the error rates."""

import argparse
import json
from pathlib import Path

import jiwer
import numpy as np
import soundfile

import cas

RATE = 16_000


def parser(description):
    own = argparse.ArgumentParser(description=description)
    own.add_argument("text", type=Path, help="in-domain text, a sentence on each line")
    own.add_argument("tune", type=Path, help="a folder of ID.wav and a `text` of `ID words` lines")
    own.add_argument("test", type=Path, help="another such folder")
    own.add_argument("--work", type=Path, default=Path("speech-work"), help="for all it writes")
    own.add_argument("--base", default="distilgpt2")
    own.add_argument("--budget", default="10min")
    own.add_argument("--steps", type=int)
    own.add_argument("--teacher", default="none")
    own.add_argument("--public-text", action="store_true")
    return own


def plain(text):
    """Lower case, and no punctuation but apostrophes."""
    marks = jiwer.RemovePunctuation()
    return " ".join("'".join(map(marks, text.lower().replace("-", " ").split("'"))).split())


def references(folder):
    lines = (folder / "text").read_text("utf-8").splitlines()
    return {words[0]: " ".join(words[1:]) for words in map(str.split, lines) if words}


def audio(folder, key):
    """Mono. The file may be of any type that soundfile reads."""
    if not (path := next(folder.glob(f"{key}.*"), None)):
        raise SystemExit(f"{folder}/text lists {key}, but there is no such recording.")
    samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    if rate != RATE:
        raise SystemExit(f"{path} is at {rate} Hz. Convert it: ffmpeg -i IN -ar {RATE} OUT")
    return samples.mean(1)


def trained(asked):
    """The model's folder. One that is there already is used again."""
    if not (model := asked.work / "model").exists():
        (text := asked.work / "text").mkdir(parents=True, exist_ok=True)
        lines = filter(None, map(plain, asked.text.read_text("utf-8").splitlines()))
        rows = [json.dumps({"text": line}) + "\n" for line in lines]
        # CAS would hold out more of a small text. Here the recordings are the real test.
        train = [row for number, row in enumerate(rows) if number % 20 and number % 40 != 10]
        for split, own in {"train": train, "valid": rows[::20], "test": rows[10::40]}.items():
            (text / f"{split}.jsonl").write_text("".join(own))
        options = {"steps": asked.steps, "teacher": asked.teacher, "public_text": asked.public_text}
        cas.train(asked.base, asked.budget, model, data=text, **options)
    return model


def errors(spoken, heard):
    """[utterances, 2]: the word errors, and the words of the reference."""
    counts = map(jiwer.process_words, spoken, heard)
    wrong = [each.substitutions + each.deletions + each.insertions for each in counts]
    return np.array([wrong, [len(text.split()) for text in spoken]]).T


def report(systems, control):
    """Each word error rate, and its reduction from the control's, with a paired bootstrap."""
    base = systems[control][:, 0]
    draws = np.random.default_rng(0).integers(len(base), size=(2000, len(base)))
    for name, counts in systems.items():
        wrong, words = counts.T
        gains = 1 - wrong[draws].sum(1) / np.maximum(base[draws].sum(1), 1)
        low, high = np.percentile(gains, [2.5, 97.5])
        gain = f"{1 - wrong.sum() / max(base.sum(), 1):.1%} fewer errors than {control}"
        rest = "" if name == control else f", {gain} (95%: {low:.1%} to {high:.1%})"
        print(f"{name}: WER {wrong.sum() / words.sum():.2%}{rest}", flush=True)
