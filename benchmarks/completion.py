"""Autocomplete on `clinical-notes`: the keys that it saves, and the time for one more key.

    cas train --base distilgpt2 --data $CAS_DATA_DIR/clinical-notes --keep-whitespace \\
        --public-text --steps 100 --budget 1h --out build/notes
    python -m benchmarks completion keys build/notes
    python -m benchmarks completion time build/notes

`keys` types a passage of each test note, with the note before it as context. After every key the
typist sees three offers, and with one key accepts the longest that is right. The n-gram model is
the blend's own Kneser-Ney 5-gram model, alone, behind the same search.

`time` types on after 400 tokens of a test note, on one thread, and counts CPU time.
"""

import argparse
import json
import os
import re
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np
import torch

import cas
from cas.inference.model import Model
from cas.inference.opening import open_model
from cas.model.blend.ngrams import ORDER

BASE, CONTEXT_TOKENS = "distilgpt2", 400


def notes():
    path = Path(os.environ["CAS_DATA_DIR"], "clinical-notes", "test.jsonl")
    return [json.loads(line)["text"] for line in path.read_text().splitlines()]


def ngrams_alone(folder):
    loaded = open_model(folder, "cpu")
    model, ngrams = loaded.model, loaded.model.blend.ngrams.rescaled(1)
    del model.backbone.blocks[1:]  # Its features go unused.

    def log_probs(features, text):
        contexts = ngrams.contexts(text, features.shape[1])
        highest = torch.eye(ORDER)[-1].expand(len(contexts), -1)
        return ngrams.distribution(contexts, highest).log().unflatten(0, features.shape[:2])

    model.log_probs = log_probs
    return Model(replace(loaded, model=model))


def keys_for(model, note, start, stop, max_words):
    """How many keys it takes to get from `start` to `stop` or beyond, and how far they get."""
    place, keys = start, 0
    while place < stop:
        typed = re.search(r"(\w[\w'’]*)?\Z", note[max(0, place - 100) : place])[0]
        offers = model.complete(note[:place], count=3, max_words=max_words)
        rests = [" " * each["needs_space"] + each["text"][len(typed) :] for each in offers]
        right = [len(rest) for rest in rests if note.startswith(rest, place)]
        place, keys = place + max([1, *right]), keys + 1
    return keys, place - start


def keys(options):
    makers = {
        "tuned": lambda: cas.load(options.model, device="cpu"),
        "untuned": lambda: Model(open_model(BASE, "cpu", keep_whitespace=True)),
        "n-gram": lambda: ngrams_alone(options.model),
    }
    random, passages = Random(0), []
    for note in notes()[: options.notes]:
        start = note.rfind(" ", 0, random.randrange(len(note) - options.characters)) + 1
        passages.append((note, start, start + options.characters))
    draws = np.random.default_rng(0).integers(len(passages), size=(2000, len(passages)))
    first = None
    for name in options.only or makers:
        model = makers[name]()
        counts = np.array([keys_for(model, *each, options.max_words) for each in passages])
        saved = 1 - np.divide(*counts[draws].sum(1).T)
        first = saved if first is None else first
        (low, high), gap = (np.quantile(each, [0.025, 0.975]) for each in (saved, saved - first))
        print(
            f"{name}: {1 - np.divide(*counts.sum(0)):.1%} of {counts[:, 1].sum():,} keys saved "
            f"(95%: {low:.1%} to {high:.1%}; against the first {gap[0]:+.1%} to {gap[1]:+.1%})",
            flush=True,
        )


def milliseconds(call, *arguments, **keywords):
    began = time.process_time()
    call(*arguments, **keywords)
    return 1000 * (time.process_time() - began)


def key_times(options):
    for precision in ("float32", "int8"):
        loaded = open_model(options.model, "cpu", precision=precision)
        note = max(notes(), key=len)
        ids = loaded.lexicon.spell(loaded.lexicon.split(note)).ids[:CONTEXT_TOKENS]
        start = len(loaded.lexicon.tokenizer.decode(ids))
        for max_words in (1, 5):
            model = Model(loaded)
            model.complete("a")  # This builds the tables of pieces.
            whole, *each = (
                milliseconds(model.complete, note[:stop], max_words=max_words)
                for stop in range(start, start + options.characters + 1)
            )
            print(
                f"{precision}, up to {max_words} words: {whole:.0f} ms to read the text, then "
                f"a key {np.median(each):.0f} ms (90th percentile {np.quantile(each, 0.9):.0f})"
            )
    return np.array([[loaded.lexicon.conventions.end_id, *ids]])


def onnx_times(folder, ids):
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    whole = onnxruntime.InferenceSession(folder / "model.onnx", settings)
    again = np.median([milliseconds(whole.run, None, {"input_ids": ids}) for _ in range(3)])
    step = onnxruntime.InferenceSession(folder / "step.onnx", settings)
    names = [each.name for each in step.get_inputs()]
    empty = [np.zeros((1, 0, each.shape[2]), np.float32) for each in step.get_inputs()[2:]]
    _, *state = step.run(None, dict(zip(names, [ids[:, :-1], ids[:, :0], *empty], strict=True)))
    given = dict(zip(names, [ids[:, -1:], *state], strict=True))
    one = np.median([milliseconds(step.run, None, given) for _ in range(20)])
    print(
        f"One more token: model.onnx {again:.0f} ms, step.onnx {one:.1f} ms, {again / one:.0f} to 1"
    )


def times(options):
    ids = key_times(options)
    with tempfile.TemporaryDirectory() as folder:
        if not options.onnx:
            cas.export(options.model, folder, format="onnx")
        onnx_times(Path(options.onnx or folder), ids)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=(tasks := {"keys": keys, "time": times}))
    parser.add_argument("model", help="distilgpt2, trained on the notes")
    parser.add_argument("--notes", type=int, default=40)
    parser.add_argument("--characters", type=int, default=100, help="in a passage")
    parser.add_argument("--max-words", type=int, default=5, help="for `keys`")
    parser.add_argument("--only", nargs="+", choices=("tuned", "untuned", "n-gram"))
    parser.add_argument("--onnx", help="the model's ONNX export, if it has one already")
    options = parser.parse_args()
    torch.set_num_threads(1)
    tasks[options.what](options)


if __name__ == "__main__":
    main()
