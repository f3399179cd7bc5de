"""N-gram tables as `model.arpa` and `unigrams.txt`. Symbol 0 is the end mark, and 1 is `<unk>`."""

from pathlib import Path

import torch
from torch import Tensor

from cas.model.blend.ngrams import Ngrams

MARKS = ["</s>", "<unk>"]
LINE_BYTES = 21
"""At most, beside its symbols and a space for each: two numbers and their separators."""


def _probabilities(ngrams: Ngrams) -> Tensor:
    """[nodes]: of each n-gram's last symbol, after the others."""
    probs = ngrams.shares.double()
    for nodes, contexts, suffixes in ngrams.orders():
        probs[nodes] += ngrams.backoffs[contexts] * probs[suffixes]
    return probs


def fitted(ngrams: Ngrams, names: list[str], room_bytes: float) -> Ngrams:
    """With the n-grams that explain most of a text: P(context) × their own share."""
    size, joint = len(names), _probabilities(ngrams)
    lengths = torch.tensor([len(name.encode()) + 1 for name in names])[ngrams.keys % size]
    worth = torch.full_like(joint, torch.inf)
    for nodes, contexts, _ in ngrams.orders():
        worth[nodes] = joint[contexts] * ngrams.shares[nodes]
        joint[nodes] *= joint[contexts]
        lengths[nodes] += lengths[contexts]
    lengths[:size] *= 2  # unigrams.txt repeats them.
    ranks = worth.argsort(descending=True)
    fits = (lengths + LINE_BYTES)[ranks].cumsum(0) <= room_bytes
    return ngrams.pruned(fits[ranks.argsort()], ngrams.private)


def write_arpa(folder: Path, ngrams: Ngrams, names: list[str]) -> list[int]:
    """Returns how many n-grams each order has."""
    size, probs = len(names), _probabilities(ngrams).log10().tolist()
    backoffs = ngrams.backoffs.clamp(min=1e-9).log10().tolist()
    phrases = ["<s>", *names[1:]]
    for key in ngrams.keys[size:-1].tolist():
        phrases.append(f"{phrases[key // size]} {names[key % size]}")
    # KenLM wants a section of bigrams, even an empty one.
    orders = [range(size), *(range(nodes.start, nodes.stop) for nodes, _, _ in ngrams.orders())]
    orders = orders[:2] + [nodes for nodes in orders[2:] if nodes]
    counts = [size + 1, *map(len, orders[1:])]
    end, probs[0] = f"{probs[0]:.5f}\t</s>\t0\n", -99  # The mark opens a line too, as `<s>`.
    with (folder / "model.arpa").open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(["\\data\\\n", *(f"ngram {n}={c}\n" for n, c in enumerate(counts, 1))])
        for order, nodes in enumerate(orders, 1):
            file.write(f"\n\\{order}-grams:\n{end * (order == 1)}")
            for node in nodes:
                backoff = f"\t{backoffs[node]:.5f}" if order < len(orders) else ""
                file.write(f"{probs[node]:.5f}\t{phrases[node]}{backoff}\n")
        file.write("\n\\end\\\n")
    (folder / "unigrams.txt").write_bytes("".join(f"{name}\n" for name in names[2:]).encode())
    return counts
