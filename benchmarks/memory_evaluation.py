"""Transformer-XL's evaluation with memory, against recomputing a sliding window for each token.

    cas train --base transfo-xl-small --budget 5min --out FOLDER
    python -m benchmarks.memory_evaluation FOLDER

Both sides are CAS's own scoring, on one sequence. The slow side is timed on a few tokens, and is
spared what it does not need: its last block and its head run for one position only.
"""

import argparse
import json
import time

import torch

from cas.data.sources import DataSpec, open_corpus
from cas.data.tokens import open_tokens, tokenise
from cas.inference.opening import open_model
from cas.model.evaluation import evaluate
from cas.model.windows import token_nats
from cas.records.metrics import Protocol

SEGMENT = 128


def seconds_per_token(model, ids, protocol, windows):
    """Over `windows` windows, after those that it takes to fill the context."""
    warm_up, ends = 1 + protocol.memory // protocol.window, []
    length = protocol.window + (warm_up + windows - 1) * protocol.stride
    if length >= len(ids):
        raise SystemExit(f"The validation text needs over {length} tokens: give longer --data.")
    token_nats(model, [ids[: length + 1]], protocol, 1, lambda _: ends.append(time.perf_counter()))
    return (ends[-1] - ends[-1 - windows]) / (windows * protocol.stride)


def speeds(model, ids, context, slow_tokens):
    """On both sides, the last token of a window attends to `context` tokens."""
    remembering = Protocol(window=SEGMENT, stride=SEGMENT, memory=context - SEGMENT)
    fast = seconds_per_token(model, ids, remembering, windows=16)
    slow = seconds_per_token(model, ids, Protocol(window=context, stride=1), slow_tokens)
    return {
        "context": context,
        "tokens_per_second_with_memory": round(1 / fast, 1),
        "tokens_per_second_recomputing": round(1 / slow, 3),
        "times_faster": round(slow / fast),
    }


def perplexities(model, tokens, words):
    window, memory = model.spec.window, model.spec.architecture.memory or model.backbone.memory
    for stride, length in ((window, 0), (window // 2, 0), (window, memory), (window, 4 * memory)):
        protocol = Protocol(window=window, stride=stride, memory=length)
        metrics = evaluate(model, tokens, words, protocol).metrics
        figures = {"words": metrics.words, "word_perplexity": round(metrics.word_perplexity, 2)}
        yield {"window": window, "stride": stride, "memory": length} | figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a trained Transformer-XL's folder")
    parser.add_argument("--data", default="ptb")
    parser.add_argument("--contexts", type=int, nargs="+", default=[800, 3800])
    parser.add_argument("--slow-tokens", type=int, default=6)
    parser.add_argument("--words", type=int, help="score a sample, not the whole validation split")
    options = parser.parse_args()
    loaded = open_model(options.model, device="cpu")
    if not loaded.model.backbone.memory:
        parser.error("this model keeps no memory")
    corpus = open_corpus(DataSpec(paths=(options.data,)))
    tokens = open_tokens(tokenise(corpus, loaded.lexicon), "valid")
    print(json.dumps({"threads": torch.get_num_threads()}))
    for context in options.contexts:
        print(
            json.dumps(speeds(loaded.model, tokens.ids, context, options.slow_tokens)), flush=True
        )
    for row in perplexities(loaded.model, tokens, options.words):
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
