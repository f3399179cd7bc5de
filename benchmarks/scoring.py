"""Scoring beside CTranslate2, on one thread: n-best lists and unrelated lines. And rescoring.

    pip install ctranslate2
    python -m benchmarks scoring speed [--every 30]
    python -m benchmarks scoring errors

`speed` takes turns on every 30th list of `dev_other`, and on the first hypotheses of other lists.
`errors` rescores all of `dev_other` in int8, with weights tuned on `dev_clean`.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from statistics import median

import torch

import cas
from cas.pretrained.hub import locate

BASE, TURNS = "distilgpt2", 3


def lists(split):
    path = Path(os.environ["CAS_DATA_DIR"], "librispeech-nbest", f"{split}.nbest.jsonl")
    return [json.loads(line.lower()) for line in path.read_text().splitlines()]


def peer_scorer(folder, lexicon):
    import ctranslate2

    source = str(locate(BASE).folder)
    ctranslate2.converters.TransformersConverter(source).convert(
        folder, quantization="int8", force=True
    )
    peer = ctranslate2.Generator(folder, compute_type="int8", intra_threads=1)

    def score(texts, tokens):
        end = "<|endoftext|>"
        spelled = [[end, *each.tokens, end] for each in map(lexicon.tokenizer.encode, texts)]
        results = peer.score_batch(spelled, max_batch_size=tokens, batch_type="tokens")
        return [sum(each.log_probs) for each in results]

    return score


def timed(score, texts):
    began = time.perf_counter()
    total = sum(score(texts))
    return time.perf_counter() - began, total


def speed(options):
    torch.set_num_threads(1)
    every = lists("dev_other")
    inputs = {
        "n-best": [hyp["text"] for each in every[:: options.every] for hyp in each["hyps"]],
        "unrelated": [each["hyps"][0]["text"] for each in every[:: options.every // 3]],
    }
    models = {name: cas.load(BASE, device="cpu", precision=name) for name in ("float32", "int8")}
    with tempfile.TemporaryDirectory() as folder:
        peer = peer_scorer(folder, models["int8"]._loaded.lexicon)
    scorers = {
        f"CAS {name}": lambda texts, model=model: [each["logprob"] for each in model.score(texts)]
        for name, model in models.items()
    }
    few = inputs["unrelated"][:100]
    best = min((128, 512, 2048), key=lambda n: timed(lambda texts: peer(texts, n), few)[0])
    scorers["CTranslate2 int8"] = lambda texts: peer(texts, best)
    print(f"CTranslate2 is fastest with batches of {best} tokens.")
    for kind, texts in inputs.items():
        turns = [{name: timed(each, texts) for name, each in scorers.items()} for _ in range(TURNS)]
        for name in scorers:
            ratios = [turn["CTranslate2 int8"][0] / turn[name][0] for turn in turns]
            print(
                f"{kind}, {len(texts)} texts, {name}: "
                f"{len(texts) / median(turn[name][0] for turn in turns):.1f} a second, "
                f"ratio {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}), total nats "
                f"{turns[0][name][1] / turns[0]['CAS float32'][1] - 1:+.2%}"
            )


def errors(_):
    model = cas.load(BASE, precision="int8")
    result = model.rescore(lists("dev_other"), tune_on=lists("dev_clean")[::5])
    keys = "lists", "wer_before", "wer_after", "wer_oracle", "wer_gain_interval"
    print({key: result[key] for key in keys})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=(tasks := {f.__name__: f for f in (speed, errors)}))
    parser.add_argument("--every", type=int, default=30)
    options = parser.parse_args()
    tasks[options.what](options)


if __name__ == "__main__":
    main()
