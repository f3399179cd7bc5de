"""The n-gram model, against one written plainly from Chen and Goodman's formulas."""

from collections import Counter, defaultdict
from functools import partial

import numpy as np
import pytest
import torch

from cas.model.blend import counting
from cas.model.blend.merging import merge_ngrams
from cas.model.blend.ngrams import ORDER
from cas.model.blend.parts import Text

SIZE, END = 300, 7
count_ngrams = partial(counting.count_ngrams, public_text=True)


def made_up(tokens, seed=0):
    """Lines of common and rare phrases, so that every order has counts of 1, 2, 3 and 4."""
    phrases = np.random.default_rng(0).zipf(1.3, (300, 4)) % (SIZE - 20)
    phrases[::4, -1] = END
    chosen = np.random.default_rng(seed).zipf(1.2, tokens // 4) % len(phrases)
    return np.array([END, *phrases[chosen].flat, END], np.int32)


class Reference:
    def __init__(self, ids):
        seen, line = Counter(), [END]
        for token in ids[1:].tolist():
            line.append(token)
            seen.update(tuple(line[-n:]) for n in range(1, min(ORDER, len(line)) + 1))
            line = [END] if token == END else line
        preceded = Counter(gram[1:] for gram in seen)
        self.after, spectra = defaultdict(dict), defaultdict(Counter)
        for gram, count in seen.items():
            whole = len(gram) == ORDER or (len(gram) > 1 and gram[0] == END)
            self.after[gram[:-1]][gram[-1]] = count = count if whole else preceded[gram]
            spectra[len(gram)][count] += 1
        self.discounts = {}
        for order, n in spectra.items():
            y = n[1] / (n[1] + 2 * n[2])
            ones, twos, more = (
                1 - 2 * y * n[2] / n[1],
                2 - 3 * y * n[3] / n[2],
                3 - 4 * y * n[4] / n[3],
            )
            self.discounts[order] = [0, ones, twos, more]

    def chance(self, context, token):
        lower = self.chance(context[1:], token) if context else 1 / SIZE
        if not (counts := self.after.get(context)):
            return lower
        discounts, count = self.discounts[len(context) + 1], counts.get(token, 0)
        freed = sum(discounts[min(each, 3)] for each in counts.values())
        return (count - discounts[min(count, 3)] + freed * lower) / sum(counts.values())


def contexts_of(ngrams, ids):
    ids = torch.tensor(ids[None, :-1]).long()
    text = Text(ids, torch.arange(ids.shape[1]), torch.empty(*ids.shape, 0))
    return ngrams.contexts(text, ids.shape[1])


def probs(ngrams, ids):
    return ngrams.evidence(contexts_of(ngrams, ids), torch.tensor(ids[1:]).long()).probs


def assert_proper(ngrams, ids):
    """Every order sums to one, and gives each target what looking it up alone does."""
    contexts, looked_up = contexts_of(ngrams, ids), probs(ngrams, ids)
    for order, weights in enumerate(torch.eye(ORDER)):
        whole = ngrams.distribution(contexts, weights.expand(len(contexts), -1))
        assert whole.min() > 0
        np.testing.assert_allclose(whole.sum(1), 1, atol=1e-5)
        at_targets = whole[range(len(whole)), ids[1:].tolist()]
        np.testing.assert_allclose(at_targets, looked_up[:, order], rtol=1e-5)


@pytest.mark.parametrize("branch_tokens", [500, 1 << 20])
def test_every_order_equals_the_reference(monkeypatch, branch_tokens):
    monkeypatch.setattr(counting, "_BRANCH_TOKENS", branch_tokens)
    train, held = made_up(8000), made_up(400, seed=1)
    held[::37] = SIZE - 1  # Never seen, and no end mark at the start.
    reference, ngrams, tokens = Reference(train), count_ngrams(train, SIZE, END), held.tolist()
    expected = [
        [reference.chance(tuple(tokens[max(0, at - n) : at]), tokens[at]) for n in range(ORDER)]
        for at in range(1, len(tokens))
    ]
    np.testing.assert_allclose(probs(ngrams, held), expected, rtol=1e-5)
    assert ngrams.count == sum(len(after) for context, after in reference.after.items() if context)
    assert_proper(ngrams, held)


def test_no_ngram_crosses_a_line():
    ngrams = count_ngrams(made_up(8000), SIZE, END)
    held = made_up(400, seed=1)
    for start in np.flatnonzero(held == END)[1:6]:
        assert probs(ngrams, held[start:]).equal(probs(ngrams, held)[start:])


@pytest.mark.parametrize("most", [0, 300, 3000])
def test_pruning_keeps_to_its_limit_and_leaves_a_distribution(monkeypatch, most):
    train, held = made_up(8000), made_up(400, seed=1)
    at_once = count_ngrams(train, SIZE, END, most_ngrams=most)
    monkeypatch.setattr(counting, "_BRANCH_TOKENS", 500)
    ngrams = count_ngrams(train, SIZE, END, most_ngrams=most)
    assert 0.5 * most <= ngrams.count <= most
    assert ngrams.keys.equal(at_once.keys)
    assert_proper(ngrams, held)
    unigram, *_, highest = probs(ngrams, held).log().mean(0)
    assert not most or highest > unigram + 0.5


def test_excerpts_come_from_all_of_the_text():
    train = np.array([END, *np.repeat(np.arange(100, 120), 1000)], np.int32)
    ngrams = count_ngrams(train, SIZE, END, most_tokens=2000)
    assert (ngrams.log_counts[100:120] > 0).all()
    assert_proper(ngrams, train[::500])


@pytest.mark.parametrize("text", [[END], [END] * 9, [1, END], [1] * 50, [1, 2, 3, END] * 50])
def test_text_too_odd_for_estimated_discounts(text):
    ids = np.array([END, *text], np.int32)
    assert_proper(count_ngrams(ids, SIZE, END), np.concatenate([ids, made_up(20)]))


def test_the_largest_ids_do_not_overflow():
    size, train, held = 270_000, made_up(4000), made_up(40, seed=1)
    small = count_ngrams(train, SIZE, END)
    large = count_ngrams(size - 1 - train, size, size - 1 - END)
    assert large.count == small.count
    expected = small.signals(contexts_of(small, held))
    assert large.signals(contexts_of(large, size - 1 - held)).allclose(expected)


def test_rescaling_multiplies_the_odds_of_backing_off_and_leaves_a_distribution():
    ngrams = count_ngrams(made_up(4000), SIZE, END)
    rescaled, is_context = ngrams.rescaled(0.25), ngrams.backoffs < 1
    before, after = (each.backoffs[is_context].logit().exp() for each in (ngrams, rescaled))
    torch.testing.assert_close(after, before / 4, rtol=1e-4, atol=0)
    assert_proper(rescaled, made_up(300, seed=1))


@pytest.mark.parametrize("scale", [1, 0.25])
def test_a_model_merged_with_itself_is_the_same(scale):
    ngrams, held = count_ngrams(made_up(4000), SIZE, END), made_up(300, seed=1)
    merged = merge_ngrams(ngrams.rescaled(scale), ngrams)
    torch.testing.assert_close(probs(merged, held), probs(ngrams, held))


@pytest.mark.parametrize("most", [0, 300, 3000, 10**6])
def test_merged_models_are_a_distribution_close_to_that_of_both_texts(most):
    one, other, held = made_up(4000), made_up(2000, seed=2), made_up(600, seed=1)
    other[other != END] = (other[other != END] + 10) % 7 + 20
    merged = merge_ngrams(*(count_ngrams(ids, SIZE, END) for ids in (one, other)), most=most)
    assert_proper(merged, held)
    whole = count_ngrams(np.concatenate([one, other[1:]]), SIZE, END)
    assert merged.count == min(most, whole.count)
    if most > whole.count:
        assert merged.keys.equal(whole.keys)
        ours, theirs = (probs(each, held)[:, -1].log().mean() for each in (merged, whole))
        assert float(ours) == pytest.approx(float(theirs), rel=0.03)
