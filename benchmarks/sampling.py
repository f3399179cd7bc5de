"""Generating on one thread: in batches beside transformers, and one text beside CTranslate2.

    python -m benchmarks sampling batch [--base HuggingFaceTB/SmolLM2-135M]
    pip install ctranslate2
    python -m benchmarks sampling single [--base distilgpt2]

Both sample at temperature 1 from the whole vocabulary, after an end mark, and count the tokens that
are kept for each CPU second. An untuned base seldom ends a text early, so `batch` gains little from
dropping the rows that have ended. transformers is timed in float32 and bfloat16.
"""

import argparse
import tempfile
import time
from functools import partial
from statistics import median

import torch

from cas.inference.opening import open_model
from cas.model.sampling import sample_texts
from cas.pretrained.hub import locate


def ours(base, precision, rows, tokens):
    loaded = open_model(base, "cpu", precision=precision)

    def write(seed):
        beats = []
        list(sample_texts(loaded, rows, tokens, seed, lambda: beats.append(1)))
        return len(beats)

    return write


def transformers_peer(base, precision, rows, tokens):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(locate(base).folder, dtype=precision)
    ids = torch.full((rows, 1), end := model.config.eos_token_id)
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": tokens, "pad_token_id": end}

    def write(seed):
        torch.manual_seed(seed)
        is_end = model.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, 1:] == end
        return int((is_end.cumsum(1) <= is_end).sum())

    return write


def ctranslate2_peer(base, tokens):
    import ctranslate2

    with tempfile.TemporaryDirectory() as folder:
        converter = ctranslate2.converters.TransformersConverter(str(locate(base).folder))
        converter.convert(folder, quantization="int8", force=True)
        peer = ctranslate2.Generator(folder, compute_type="int8", intra_threads=1)
    options = {"max_length": tokens, "sampling_topk": 0, "include_prompt_in_result": False}

    def write(seed):
        ctranslate2.set_random_seed(seed)
        return len(peer.generate_batch([["<|endoftext|>"]], **options)[0].sequences_ids[0])

    return write


def compare(peers, own, turns):
    """In turns, so that a change in the machine's load falls on all alike."""
    rates = {name: [] for name in peers | own}
    for seed in range(turns):
        for name, write in (peers | own).items():
            began = time.process_time()
            rates[name].append(write(seed) / (time.process_time() - began))
    best = max(median(rates[name]) for name in peers)
    for name, each in rates.items():
        print(
            f"{name}: {median(each):.0f} tokens a second, {median(each) / best:.2f} of the peer's"
        )


def batch(options):
    sizes = options.rows, options.tokens
    base = options.base or "HuggingFaceTB/SmolLM2-135M"
    peer = partial(transformers_peer, base)
    peers = {f"transformers {name}": peer(name, *sizes) for name in ("float32", "bfloat16")}
    compare(peers, {"CAS int8": ours(base, "int8", *sizes)}, options.turns)


def single(options):
    base = options.base or "distilgpt2"
    peers = {"CTranslate2 int8": ctranslate2_peer(base, options.tokens)}
    compare(peers, {"CAS int8": ours(base, "int8", 1, options.tokens)}, 3 * options.turns)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=(tasks := {f.__name__: f for f in (batch, single)}))
    parser.add_argument("--base")
    parser.add_argument("--rows", type=int, default=256, help="texts in a batch")
    parser.add_argument("--tokens", type=int, default=64, help="the most in a text")
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    tasks[options.what](options)


if __name__ == "__main__":
    main()
