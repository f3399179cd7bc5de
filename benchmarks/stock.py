"""The peer: `BertLMHeadModel(is_decoder=True)` fine-tuned in a plain PyTorch loop.

    python -m benchmarks stock --seconds 300

All of the time goes to training: loading and scoring are free. It is scored on the same words as
CAS, with the same window and stride, and a table's rows are separate documents. `<unk>` is one
token, and [SEP] is the end mark.
"""

import argparse
import json
import math
import time

import torch
import torch.nn.functional as F
import transformers
from torch.nn.utils.rnn import pad_sequence

from cas.model.devices import autocast
from cas.pretrained.hub import locate

WINDOW, STRIDE, BATCH_TOKENS = 64, 32, 1024
PADDING = -100


def open_data(data):
    """Imported here, since the GPU benchmark runs without the readers' libraries."""
    from cas.data.sources import DataSpec, open_corpus

    return open_corpus(DataSpec(paths=(data,)))


def read(tokenizer, corpus, split):
    """The split as sequences of ids that open with an end mark, and its length in words."""
    lines = [segment.text for segment in corpus.splits[split]()]
    texts = [line.replace("<unk>", tokenizer.unk_token) for line in lines]
    end = [tokenizer.sep_token_id]
    rows = [ids + end for ids in tokenizer(texts, add_special_tokens=False)["input_ids"]]
    if corpus.layout == "stream":
        rows = [[token for row in rows for token in row]]
    return [torch.tensor(end + row) for row in rows], sum(len(line.split()) + 1 for line in lines)


def load(base, **config):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    folder = locate(base).folder
    model = transformers.BertLMHeadModel.from_pretrained(folder, is_decoder=True, **config)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def batches(sequences, window=WINDOW, batch_tokens=BATCH_TOKENS):
    """Shuffled for ever. Short rows go with others of about their length, to spare padding."""
    rows = [ids[at : at + window + 1] for ids in sequences for at in range(0, len(ids) - 1, window)]
    count = round(batch_tokens * len(rows) / sum(len(row) - 1 for row in rows))
    while True:
        order = sorted(torch.randperm(len(rows)).tolist(), key=lambda row: len(rows[row]))
        for first in (count * torch.randperm(-(-len(rows) // count))).tolist():
            yield pad_sequence([rows[row] for row in order[first : first + count]], True, PADDING)


def make_optimiser(model, rate):
    return torch.optim.AdamW(model.parameters(), lr=rate, fused=True)


def loss_of(model, batch):
    logits = model(batch[:, :-1].clamp(min=0), use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


def step(model, optimiser, batch, precision=torch.float32, loss_of=loss_of):
    """Returns how many tokens it trained on. It never waits for a GPU."""
    sent = batch.pin_memory() if model.device.type == "cuda" else batch
    with autocast(model.device, precision):
        loss = loss_of(model.train(), sent.to(model.device, non_blocking=True))
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimiser.step()
    optimiser.zero_grad()
    return int((batch[:, 1:] != PADDING).sum())


def train(model, sequences, seconds, rate, stages=1):
    """AdamW with 5% warm-up and linear decay. Yields the tokens so far after each stage."""
    optimiser, stream = make_optimiser(model, rate), batches(sequences)
    done, tokens = 0.0, 0
    for stage in range(1, stages + 1):
        while done < stage / stages:
            began = time.perf_counter()
            optimiser.param_groups[0]["lr"] = rate * min(done / 0.05, (1 - done) / 0.95)
            tokens += step(model, optimiser, next(stream))
            done += (time.perf_counter() - began) / seconds
        yield tokens


@torch.no_grad()
def total_nats(model, ids):
    model.eval()
    nats, done = 0.0, 0
    for start in range(0, len(ids) - 1, STRIDE):
        window = ids[start : start + WINDOW + 1]
        if new := start + len(window) - 1 - done:
            logits = model(window[None, :-1], use_cache=False, logits_to_keep=new).logits[0]
            nats += F.cross_entropy(logits, window[-new:], reduction="sum").item()
            done += new
    return nats


def figures(model, sequences, words):
    nats = sum(total_nats(model, ids) for ids in sequences)
    tokens = sum(len(ids) - 1 for ids in sequences)
    return {"words": words, "tokens": tokens, "word_perplexity": math.exp(nats / words)}


def make_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--base", default="bert-tiny")
    parser.add_argument("--data", default="ptb")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seed", type=int, default=0)
    return parser


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--learning-rate", type=float, default=2e-3)
    parser.add_argument("--checks", type=int, default=1, help="the best one counts")
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    corpus = open_data(options.data)
    model, tokenizer = load(options.base)
    (text, _), valid = (read(tokenizer, corpus, split) for split in ("train", "valid"))
    stages = train(model, text, options.seconds, options.learning_rate, options.checks)
    checks = {tokens: figures(model, *valid) for tokens in stages}
    best = min(checks.values(), key=lambda check: check["word_perplexity"])
    speed = round(max(checks) / options.seconds)
    print(json.dumps(vars(options) | {"tokens_per_second": speed, "valid": best}))


if __name__ == "__main__":
    main()
