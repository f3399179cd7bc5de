"""A private n-gram model holds the phrases that different documents share, and no others."""

from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest

from cas.model.blend import counting, privacy
from cas.model.blend.blend import read_blend, write_blend
from cas.model.blend.counting import count_ngrams
from cas.model.blend.merging import merge_ngrams
from cas.model.blend.ngrams import ORDER
from tests.model.blends import phrases_of, with_random_blend
from tests.model.models import untuned
from tests.model.test_ngram import END, SIZE, assert_proper, made_up

SECRET = [290, 291, 292, 293]
"""Of tokens that `made_up` never uses."""
LINKS = {(290, 291), (291, 292), (292, 293)}


def joined(*parts):
    return np.concatenate(parts, dtype=np.int32)


def private(ids, layout="documents", **options):
    return count_ngrams(ids, SIZE, END, layout=layout, **options)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("branch_tokens", [500, 1 << 20])
def test_it_holds_exactly_the_phrases_of_two_different_lines(monkeypatch, branch_tokens, seed):
    monkeypatch.setattr(counting, "_BRANCH_TOKENS", branch_tokens)
    ids, holders = made_up(3000, seed), defaultdict(set)
    counts, marks = np.bincount(ids), np.flatnonzero(ids == END)
    for start, stop in pairwise(marks):
        line = ids[start : stop + 1].tolist()
        rarest = tuple(sorted(set(line), key=lambda token: (counts[token], token))[:3])
        for order in range(2, ORDER + 1):
            for at in range(len(line) - order + 1):
                holders[tuple(line[at : at + order])].add(rarest)
    ngrams = private(ids)
    assert phrases_of(ngrams) == {phrase for phrase, lines in holders.items() if len(lines) > 1}
    assert 100 < ngrams.count < len(holders) / 2
    assert_proper(ngrams, made_up(300, seed=9))


@pytest.mark.parametrize("layout", ["documents", "stream"])
def test_pruning_a_public_model_gives_the_private_one(layout):
    ids = made_up(3000, 0)
    public = count_ngrams(ids, SIZE, END, public_text=True)
    pruned = privacy.Sharing(ids, SIZE, END, layout).private_part(public, ids)
    assert pruned.private
    for name, table in private(ids, layout).named_buffers():
        np.testing.assert_allclose(getattr(pruned, name), table, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("seed", range(3))
def test_written_text_adds_nothing_that_contains_a_phrase_of_one_document(seed):
    ids = joined(made_up(1500, seed), [1, 2, *SECRET, END])
    written = joined(made_up(3000, seed + 9), *[[n, *SECRET, n, END] for n in range(1, 30)])
    real, added = (count_ngrams(each, SIZE, END, public_text=True) for each in (ids, written))
    mixed = merge_ngrams(added, real, weight=0.7)
    assert_proper(mixed, made_up(300, seed=5))
    ngrams = privacy.Sharing(ids, SIZE, END, "documents").private_part(mixed, ids)
    unshared = phrases_of(real) - phrases_of(private(ids))

    def parts(phrase):
        return {phrase[start:stop] for stop in range(len(phrase) + 1) for start in range(stop)}

    assert phrases_of(ngrams) == {each for each in phrases_of(mixed) if not parts(each) & unshared}
    assert unshared > LINKS and phrases_of(ngrams) - phrases_of(real)
    assert_proper(ngrams, made_up(300, seed=5))


PLANTED = {
    "once": [[1, 2, *SECRET, END]],
    "repeated in its document": [[*SECRET, *[1, 2, 3] * 500, *SECRET, 4, *SECRET, END]],
    "in exact copies": [[1, 2, *SECRET, END]] * 3,
    "in copies with another greeting or mark": [
        [1, 2, *SECRET, END],
        [3, 2, *SECRET, END],
        [1, 2, *SECRET, 4, END],
    ],
}


@pytest.mark.parametrize("layout", ["documents", "stream"])
@pytest.mark.parametrize("lines", PLANTED.values(), ids=PLANTED)
def test_no_two_tokens_of_a_secret_are_linked(layout, lines):
    ids = joined(*(joined(made_up(2000, seed), line) for seed, line in enumerate(lines)))
    assert phrases_of(private(ids, layout, public_text=True)) >= LINKS
    assert not any(set(SECRET) & set(phrase) for phrase in phrases_of(private(ids, layout)))


def test_in_running_text_a_passage_counts_as_one_document():
    one, other = [280, 281, 282, *SECRET, END], [283, 284, 285, *SECRET, END]
    near, far = made_up(100), made_up(privacy.PASSAGE_TOKENS)
    letter = joined([END], one, near, other)
    assert not LINKS & phrases_of(private(joined(far, letter), "stream"))
    assert not LINKS & phrases_of(private(joined(letter, far, letter), "stream"))
    assert phrases_of(private(joined([END], one, far, other), "stream")) >= LINKS
    assert phrases_of(private(letter, "documents")) >= LINKS


def test_excerpts_of_one_document_do_not_count_as_several():
    rng = np.random.default_rng(0)
    long = joined(*([*SECRET, *rng.integers(20, 280, 12)] for _ in range(500)))
    ids = joined(made_up(8000), long, [END])
    assert phrases_of(private(ids, most_tokens=4000, public_text=True)) >= LINKS
    ngrams = private(ids, most_tokens=4000)
    assert ngrams.count > 100
    assert not LINKS & phrases_of(ngrams)
    assert private(joined([END], long), most_tokens=4000).count == 0


def test_no_count_or_back_off_weight_tells_the_order_of_a_secret():
    one, other = (
        private(joined(made_up(3000), [1, 2, *secret, 3, END]))
        for secret in (SECRET, [292, 290, 293, 291])
    )
    for name, table in one.named_buffers():
        assert table.equal(other.get_buffer(name)), name


@pytest.mark.parametrize("was_public", [False, True])
@pytest.mark.parametrize("is_public", [False, True])
def test_merging_keeps_old_secrets_only_if_both_texts_are_public(was_public, is_public):
    old, new = (joined(made_up(2000, seed), [*SECRET, *SECRET, END]) for seed in (0, 1))
    earlier = private(old, public_text=was_public)
    own = private(made_up(2000, 1) if is_public else new, public_text=is_public)
    merged = merge_ngrams(earlier, own)
    assert merged.private == (not is_public)
    assert bool(LINKS & phrases_of(merged)) == (was_public and is_public)
    assert (phrases_of(merged) >= phrases_of(earlier)) == (is_public or not was_public)


def test_the_file_says_whether_it_is_private(pinned, tmp_path):
    blend, path = with_random_blend(untuned(pinned("bert"))).blend, tmp_path / "blend.safetensors"
    for public_text in (False, True):
        blend.ngrams = private(made_up(500), public_text=public_text).rescaled(0.5)
        write_blend(path, blend)
        read = read_blend(path)
        assert (read.private, read.ngrams.backoff_scale) == (not public_text, 0.5)
