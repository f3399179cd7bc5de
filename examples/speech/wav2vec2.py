"""Word error rates of wav2vec2: alone, with an ARPA model in its beam, and then rescored."""

import json
import subprocess
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import numpy as np
import recordings
import torch
from transformers import AutoModelForCTC, AutoProcessor

import cas

START = {"alpha": 1.0, "beta": 0.0, "unk_score_offset": -10.0}
TRIED = {
    "unk_score_offset": (-5.0, -10.0, -20.0, -40.0),
    "alpha": (0.0, 0.5, 0.75, 1.0, 1.25, 1.5),
    "beta": (-3.0, -1.5, 0.0, 1.5, 3.0),
}
"""pyctcdecode's weights, which are tuned one after another: for an unknown word, for the n-gram
model, and for each word."""


def parser():
    own = recordings.parser(__doc__)
    own.add_argument("--recogniser", default="facebook/wav2vec2-base-960h")
    own.add_argument("--ctc-python", default="build/ctc/bin/python", help="one with pyctcdecode")
    return own


@torch.no_grad()
def logits_file(asked, split):
    """Computed once, since tuning decodes them many times."""
    folder, path = getattr(asked, split), asked.work / f"{split}.npz"
    if not path.exists():
        processor = AutoProcessor.from_pretrained(asked.recogniser)
        model, logits = AutoModelForCTC.from_pretrained(asked.recogniser), []
        for key in recordings.references(folder):
            samples = recordings.audio(folder, key)
            inputs = processor(samples, sampling_rate=recordings.RATE, return_tensors="pt")
            logits.append(model(**inputs).logits[0].log_softmax(-1).numpy())
        np.savez(path, *logits)
    return str(path)


@contextmanager
def decoder(asked):
    """Gives a function from a split, an ARPA file and weights to lists for `cas rescore`."""
    tokenizer = AutoProcessor.from_pretrained(asked.recogniser).tokenizer
    labels = [each.lower() for each in tokenizer.convert_ids_to_tokens([*range(len(tokenizer))])]
    command = [asked.ctc_python, Path(__file__).with_name("ctc_beams.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:

        @cache
        def n_best(split, arpa, **weights):
            request = {"logits": logits_file(asked, split), "labels": labels, "arpa": arpa}
            child.stdin.write(f"{json.dumps(request | weights)}\n".encode())
            child.stdin.flush()
            spoken = map(recordings.plain, recordings.references(getattr(asked, split)).values())
            lists = json.loads(child.stdout.readline())
            return [{"ref": ref, "hyps": hyps} for ref, hyps in zip(spoken, lists, strict=True)]

        yield n_best


def errors(lists, chosen=None):
    chosen = chosen or [each["hyps"][0] for each in lists]
    return recordings.errors([each["ref"] for each in lists], [each["text"] for each in chosen])


def tuned(n_best, arpa):
    """`n_best` with this model, and the weights that make the fewest errors on `tune`."""
    own, best = partial(n_best, arpa=str(arpa)), START
    for name, values in TRIED.items():
        choices = (best | {name: value} for value in values)
        best = min(choices, key=lambda weights: errors(own("tune", **weights))[:, 0].sum())
    print(f"Tuned for {arpa}: {best}", flush=True)
    return partial(own, **best)


def rescored(model, lists):
    result = cas.load(model, precision="int8").rescore(lists("test"), tune_on=lists("tune"))
    print(f"Tuned for rescoring: {result['weight']} and {result['length_bonus']}", flush=True)
    return errors(lists("test"), result["chosen"])


def systems(asked, n_best):
    """The errors of each on the test recordings."""
    model = recordings.trained(asked)
    if not (arpa := asked.work / "arpa").exists():
        cas.export(model, arpa, format="arpa", data=asked.work / "text")
    lists = tuned(n_best, arpa / "model.arpa")
    return {
        "no model": errors(n_best("test", None)),
        "ARPA": errors(lists("test")),
        "ARPA and rescoring": rescored(model, lists),
    }


if __name__ == "__main__":
    asked = parser().parse_args()
    with decoder(asked) as n_best:
        recordings.report(systems(asked, n_best), "no model")
