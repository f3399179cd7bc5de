"""The peer: `BertLMHeadModel(is_decoder=True)` fine-tuned in a plain PyTorch loop.

    python -m benchmarks.stock --seconds 300

All of the time goes to training: loading and scoring are free. It is scored on the same words as
CAS, with the same window and stride. `<unk>` is one token, and [SEP] is the end mark.
"""

import argparse
import json
import math
import time

import torch
import transformers

from cas.corpus.sources import DataSpec, open_corpus
from cas.lm.hub import locate

WINDOW, STRIDE, ROWS = 64, 32, 16


def read(tokenizer, corpus, split):
    """The split as one stream of ids, and its length in words."""
    lines = [segment.text for segment in corpus.splits[split]()]
    texts = [line.replace("<unk>", tokenizer.unk_token) for line in lines]
    end = [tokenizer.sep_token_id]
    ids = tokenizer(texts, add_special_tokens=False)["input_ids"]
    words = sum(len(line.split()) + 1 for line in lines)
    return torch.tensor(end + [token for line in ids for token in line + end]), words


def load(base):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    folder = locate(base).folder
    model = transformers.BertLMHeadModel.from_pretrained(folder, is_decoder=True)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def train(model, ids, seconds, rate):
    """AdamW with 5% warm-up and linear decay. Returns the tokens trained on per second."""
    optimiser = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)
    windows = ids.unfold(0, WINDOW + 1, WINDOW)
    model.train()
    began, tokens = time.perf_counter(), 0
    while True:
        for rows in torch.randperm(len(windows)).split(ROWS):
            done = (time.perf_counter() - began) / seconds
            if done >= 1:
                return tokens / (done * seconds)
            optimiser.param_groups[0]["lr"] = rate * min(done / 0.05, (1 - done) / 0.95)
            batch = windows[rows]
            logits = model(batch[:, :-1], use_cache=False).logits
            torch.nn.functional.cross_entropy(
                logits.flatten(0, 1), batch[:, 1:].flatten()
            ).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
            optimiser.zero_grad()
            tokens += len(batch) * WINDOW


@torch.no_grad()
def total_nats(model, ids):
    model.eval()
    nats, done = 0.0, 0
    for start in range(0, len(ids) - 1, STRIDE):
        window = ids[start : start + WINDOW + 1]
        if new := start + len(window) - 1 - done:
            logits = model(window[None, :-1], use_cache=False, logits_to_keep=new).logits[0]
            nats += torch.nn.functional.cross_entropy(logits, window[-new:], reduction="sum").item()
            done += new
    return nats


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", default="bert-tiny")
    parser.add_argument("--data", default="ptb")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--learning-rate", type=float, default=2e-3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    corpus = open_corpus(DataSpec(paths=(options.data,)))
    model, tokenizer = load(options.base)
    ids, _ = read(tokenizer, corpus, "train")
    speed = train(model, ids, options.seconds, options.learning_rate)
    ids, words = read(tokenizer, corpus, "valid")
    perplexity = math.exp(total_nats(model, ids) / words)
    figures = {"words": words, "tokens": len(ids) - 1, "word_perplexity": perplexity}
    print(json.dumps(vars(options) | {"tokens_per_second": speed, "valid": figures}))


if __name__ == "__main__":
    main()
