"""What the blend and each of its parts are worth, what they cost, and counting at scale.

    cas train --base bert-tiny --data ptb --steps 1500 --budget 1h --blend none --out FOLDER
    python -m benchmarks blend parts FOLDER --data ptb --public-text
    python -m benchmarks blend speed FOLDER --data ptb --public-text
    python -m benchmarks blend count --megabytes 100

`parts` and `speed` fit a new blend, whether or not the export has one, and read only training and
validation text unless given --test. Times are CPU seconds, on one thread.
"""

import argparse
import json
import resource
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

from cas.data.sources import DataSpec, open_corpus
from cas.data.tokens import open_tokens, tokenise
from cas.exporting.folder import load_export
from cas.model.blend.blend import gather_evidence
from cas.model.blend.counting import count_ngrams
from cas.model.blend.fitting import enough_to_fit, fit_blend
from cas.model.evaluation import Sample
from cas.model.windows import collect_nats, network_runs, token_nats

BYTES_PER_TOKEN = 4
VOCABULARY = 50_000


def show(**metrics):
    rounded = {name: round(x, 3) if isinstance(x, float) else x for name, x in metrics.items()}
    print(json.dumps(rounded), flush=True)


def timed(function, *arguments):
    began = time.process_time()
    return function(*arguments), time.process_time() - began


def lines_of(tokens):
    return [tokens.ids[start : stop + 1] for start, stop in pairwise(tokens.marks)]


def prepare(options):
    """The model with a new blend, the splits, the n-grams, and the runs that the gate saw."""
    loaded = load_export(options.model)
    model, end_id = loaded.model, loaded.model.spec.conventions.end_id
    folder = tokenise(open_corpus(DataSpec(paths=(options.data,))), loaded.lexicon)
    splits = {name: open_tokens(folder, name) for name in ("train", "valid", "test")}
    count = partial(count_ngrams, public_text=options.public_text, layout=splits["train"].layout)
    ngrams, counting = timed(count, splits["train"].ids, model.spec.vocabulary_size, end_id)
    held = enough_to_fit(Sample(splits["valid"]).runs(model, None, None, features=True))
    model.blend, fitting = timed(fit_blend, held, ngrams, end_id)
    if model.blend is None:
        raise SystemExit("No blend helps this model on this text.")
    show(parts=model.blend.parts, ngrams=ngrams.count, counting=counting, fitting=fitting)
    return model, splits, ngrams, held


def parts(options):
    """Word perplexities, and token perplexities of the last lines, each from a fresh start."""
    model, splits, ngrams, held = prepare(options)
    end_id = model.spec.conventions.end_id
    blends = {
        "network": None,
        "with_cache": fit_blend(held, None, end_id),
        "blend": model.blend,
    }
    for name in ("valid", "test") if options.test else ("valid",):
        sample = Sample(splits[name])
        runs = list(sample.runs(model, None, None, features=True))
        nats = {key: collect_nats(runs, each, sample.targets) for key, each in blends.items()}
        counted = [
            run._replace(nats=-evidence["ngrams"].probs[:, -1].log())
            for run, evidence in gather_evidence(runs, ngrams, None)
        ]
        nats["ngrams_alone"] = collect_nats(counted, None, sample.targets)
        metrics = {key: sample.evaluation(x).metrics.word_perplexity for key, x in nats.items()}
        show(split=name, **metrics, gain=1 - metrics["blend"] / metrics["network"])
    runs = list(network_runs(model, lines_of(splits["valid"])[-500:], features=True))
    targets = sum(len(run.ids) for run in runs)
    means = {key: collect_nats(runs, each, targets).mean() for key, each in blends.items()}
    show(split="valid lines", **{key: float(np.exp(mean)) for key, mean in means.items()})


def speed(options):
    """With and without the blend by turns, so that both meet the same load."""
    model, splits, _, _ = prepare(options)
    valid, blend = splits["valid"], model.blend
    lines = lines_of(valid)[: np.searchsorted(valid.marks, options.tokens)]
    for name, sequences in (("stream", [valid.ids[: options.tokens + 1]]), ("lines", lines)):
        seconds = np.zeros((5, 2))
        for turn, blended in np.ndindex(seconds.shape):
            model.blend = blend if blended else None
            seconds[turn, blended] = timed(token_nats, model, sequences)[1]
        alone, together = sum(len(ids) - 1 for ids in sequences) / np.median(seconds, 0)
        ratios = np.sort(seconds[:, 0] / seconds[:, 1]).round(2).tolist()
        show(text=name, network_tokens_per_second=alone, blended=together, ratios=ratios)


def made_up(tokens):
    """Lines of Zipfian phrases of Zipfian words: some n-grams are common, and most occur once."""
    rng = np.random.default_rng(0)

    def zipf(size, shape):
        return (size ** rng.random(shape)).astype(np.int32)

    phrases, ids = zipf(VOCABULARY, (1_000_000, 4)), np.zeros(tokens + 1, np.int32)
    phrases[::5, -1] = 0
    for start in range(1, tokens, 1 << 20):
        block = ids[start : start + (1 << 20)]
        block[:] = phrases[zipf(len(phrases), 1 << 18)].ravel()[: len(block)]
    return ids


def count(options):
    def peak_megabytes():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10

    ids = made_up(options.megabytes * 1_000_000 // BYTES_PER_TOKEN)
    before, beats = peak_megabytes(), [time.process_time()]
    ngrams = count_ngrams(
        ids,
        VOCABULARY,
        0,
        beat=lambda: beats.append(time.process_time()),
        public_text=options.public_text,
    )
    show(
        tokens=len(ids) - 1,
        ngrams=ngrams.count,
        table_megabytes=sum(table.nbytes for table in ngrams.buffers()) >> 20,
        seconds=time.process_time() - beats[0],
        longest_silence=float(np.diff(beats).max()),
        peak_megabytes_before=before,
        peak_megabytes=peak_megabytes(),
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands, own = parser.add_subparsers(required=True), {}
    for command in (parts, speed, count):
        own[command] = commands.add_parser(command.__name__)
        own[command].set_defaults(command=command)
        own[command].add_argument("--public-text", action="store_true", help="keep every phrase")
    for command in (parts, speed):
        own[command].add_argument("model", type=Path, help="an exported folder")
        own[command].add_argument("--data", default="ptb")
    own[parts].add_argument("--test", action="store_true", help="also score the test split")
    own[speed].add_argument("--tokens", type=int, default=20_000)
    own[count].add_argument("--megabytes", type=int, default=100)
    options = parser.parse_args()
    torch.set_num_threads(1)
    options.command(options)


if __name__ == "__main__":
    main()
