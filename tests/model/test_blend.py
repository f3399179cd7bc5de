"""A blend is a proper distribution, the same by every path, and fitted honestly."""

import random
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from cas.errors import InputError
from cas.model import windows
from cas.model.blend import blend as blend_module
from cas.model.blend import cache, fitting, gate
from cas.model.blend.blend import Scored, read_blend, write_blend
from cas.model.blend.cache import CACHE_TOKENS
from cas.model.blend.counting import count_ngrams
from cas.model.blend.gate import Examples, fit_gate
from cas.model.blend.parts import Text
from cas.model.cursor import Cursor
from cas.model.evaluation import LeakError, evaluate, probe_for_leaks
from cas.model.tensor_files import read_tensors, write_tensors
from cas.model.windows import token_nats
from cas_workers.training import blending
from cas_workers.training.blending import blend_and_score
from tests import tiny
from tests.model.blends import PARTS, repetitive, with_random_blend
from tests.model.models import SAMPLED_READERS, assert_close, shaken, tokens_of, tunable, untuned


@pytest.fixture(autouse=True)
def _quick_fits(monkeypatch):
    monkeypatch.setattr(gate, "_STEPS", (30, 30))
    monkeypatch.setattr(gate, "_BATCH_ROWS", 128)


@pytest.fixture
def small_sizes(monkeypatch):
    """Short texts overflow the cache, and are cut into several runs and blocks."""
    for module in (cache, blend_module):
        monkeypatch.setattr(module, "CACHE_TOKENS", 11)
    monkeypatch.setitem(cache._BLOCK_ROWS, "cpu", 5)
    monkeypatch.setitem(windows._RUN_TOKENS, "cpu", 13)


def log_probs_in_steps(model, ids, sizes):
    cursor, parts = Cursor.fresh(model, len(ids)), []
    for part in torch.tensor(ids[:, :-1]).long().split(sizes, 1):
        features, cursor = cursor.read(part)
        parts.append(cursor.log_probs(features))
    return torch.cat(parts, 1)


def assert_proper_and_the_same_by_both_paths(model):
    ids = repetitive(model, 2, 28)
    scored = torch.tensor(np.stack(token_nats(model, list(ids))))
    for sizes in (27, [3, 1, 1, 4, 17, 1]):
        log_probs = log_probs_in_steps(model, ids, sizes)
        assert_close(log_probs.logsumexp(-1), torch.zeros_like(scored))
        assert_close(
            F.nll_loss(log_probs.mT, torch.tensor(ids[:, 1:]).long(), reduction="none"), scored
        )
    probe_for_leaks(model)


@pytest.mark.parametrize(("family", "readout"), SAMPLED_READERS)
def test_every_family_sums_to_one_and_steps_as_it_scores(pinned, small_sizes, family, readout):
    model = shaken(tunable(pinned(family), readout=readout, rnns=["lstm:8@1"]))
    assert_proper_and_the_same_by_both_paths(with_random_blend(model))


@pytest.mark.parametrize("parts", PARTS, ids="+".join)
def test_each_choice_of_parts_with_a_mixture_head(pinned, small_sizes, parts):
    model = shaken(tunable(pinned("bert"), head="mixture"))
    assert_proper_and_the_same_by_both_paths(with_random_blend(model, parts))


def test_the_cache_equals_a_plain_loop(small_sizes):
    torch.manual_seed(0)
    features, ids = torch.randn(1, 40, 6), torch.randint(4, (1, 41))
    positions = torch.cat([torch.arange(length) for length in (3, 1, 30, 6)])
    part = cache.Cache.around(torch.randn(6), 8, torch.randn(2, 6))
    ours = part.evidence(Text(ids[:, :-1], positions, part.keys(features)), ids[:, 1:]).probs
    centred = features[0] - part.centre
    for at, position in enumerate(positions.tolist()):
        first = at - min(position, 11)
        likeness = F.cosine_similarity(centred[first:at], centred[at, None])
        ages, right = at - torch.arange(first, at), ids[0, first + 1 : at + 1] == ids[0, at + 1]
        for view, (sharpness, fading) in enumerate([(10, 0.25), (4, 1)]):
            votes = (sharpness * likeness - fading * (1 + ages / 20).log()).softmax(0)
            assert_close(ours[at, view], votes[right].sum())


@pytest.mark.parametrize("family", ["bert", "transfo-xl"])
def test_scores_depend_on_neither_later_tokens_nor_other_texts(
    pinned, small_sizes, monkeypatch, family
):
    monkeypatch.setattr(windows, "_CHUNK_TOKENS", 16)
    monkeypatch.setattr(windows, "_CHUNK_MEMORIES", 1)
    model = with_random_blend(untuned(pinned(family)))
    texts = [repetitive(model, length, seed=length) for length in (2, 70, 9, 1, 41, 30, 3)]
    monkeypatch.setitem(windows.BATCH_TOKENS, "cpu", 1)
    alone = [token_nats(model, [text])[0] for text in texts]
    for batch_tokens in (24, 4096):
        monkeypatch.setitem(windows.BATCH_TOKENS, "cpu", batch_tokens)
        together = token_nats(model, texts)
        np.testing.assert_allclose(np.concatenate(together), np.concatenate(alone), atol=1e-4)
    for cut in (2, 17, 50):
        changed = np.concatenate([texts[1][:cut], texts[4]])
        (nats,) = token_nats(model, [changed])
        np.testing.assert_allclose(nats[: cut - 1], alone[1][: cut - 1], atol=1e-4)


def test_the_probe_catches_a_cache_that_hears_the_present_place(pinned, monkeypatch):
    model = with_random_blend(untuned(pinned("bert")))
    monkeypatch.setattr(cache.Cache, "_fades", lambda _, *shape: torch.zeros(2, 1, *shape))
    with pytest.raises(LeakError):
        probe_for_leaks(model)


def test_selected_rows_take_their_caches_with_them(pinned):
    model = with_random_blend(untuned(pinned("gpt2")))
    ids, rows = torch.tensor(repetitive(model, 3, 20)).long(), torch.tensor([2, 2, 0, 1])
    _, cursor = Cursor.fresh(model, 3).read(ids[:, :11])
    expected, _ = Cursor.fresh(model, 4).predict(ids[rows])
    assert_close(cursor.select(rows).predict(ids[rows, 11:])[0], expected)


def test_a_blend_moves_with_its_model_but_is_none_of_its_weights(pinned):
    model = shaken(tunable(pinned("bert")))
    names = model.state_dict().keys()
    assert with_random_blend(model).state_dict().keys() == names
    assert all(tensor.is_meta for tensor in model.to("meta").blend.buffers())


@pytest.mark.parametrize("parts", PARTS, ids="+".join)
def test_the_file_gives_the_same_scores(pinned, tmp_path, parts):
    model = with_random_blend(untuned(pinned("bert")), parts)
    text, path = [repetitive(model, 30)], tmp_path / "blend.safetensors"
    before = token_nats(model, text)
    write_blend(path, model.blend)
    model.blend = read_blend(path)
    assert model.blend.parts == parts
    np.testing.assert_array_equal(token_nats(model, text), before)
    tensors, note = read_tensors(path)
    write_tensors(path, tensors, {"format": 99})
    with pytest.raises(InputError, match="Upgrade"):
        read_blend(path)
    write_tensors(
        path, {name: each for name, each in tensors.items() if name != "gate.inner"}, note
    )
    with pytest.raises(InputError, match="does not hold a blend"):
        read_blend(path)


def test_no_gate_is_fitted_on_the_places_it_serves():
    torch.manual_seed(0)
    folds, absent = torch.arange(400) % 4, torch.zeros(400, 2, dtype=torch.bool)
    examples = Examples(torch.randn(400, 3), -torch.rand(400, 2), folds, absent)
    changed = examples._replace(
        log_probs=examples.log_probs - (folds == 1)[:, None] * torch.rand(2)
    )
    first, second = (examples.nats(fit_gate(each, 4, lambda: None)) for each in (examples, changed))
    assert first[folds == 1].equal(second[folds == 1])
    assert not first[folds == 0].allclose(second[folds == 0])


SIZE = 500


def fitted_to(train, held, network_nats=None):
    """On a network that knows nothing, and whose features tell only the last token."""
    table = torch.randn(SIZE, 32, generator=torch.Generator().manual_seed(0))
    ids, places = torch.tensor(held), np.arange(len(held) - 1)
    nats = torch.full((len(places),), np.log(SIZE) if network_nats is None else network_nats)
    run = Scored(places, ids[:-1], torch.tensor(places), ids[1:], table[ids[:-1]], nats)
    ngrams = count_ngrams(np.int32([0, *train]), SIZE, 0, public_text=True)
    return fitting.fit_blend([run], ngrams, 0)


def test_what_does_not_help_is_left_out():
    train, other = np.random.default_rng(0).integers(1, SIZE, (2, 1200))
    assert fitted_to(train, other) is None
    assert fitted_to(train, train, network_nats=1e-3) is None
    assert fitted_to(train, train[:50]) is None
    assert fitted_to(train, train[:300]).parts == ("ngrams",)
    assert fitted_to(train, np.tile(other[:100], 4)).parts == ("cache",)
    assert fitted_to(train, np.tile([*train[:300], *other[:300]], 2)).parts == ("ngrams", "cache")


def splits(base, layout, lines=tiny.sentences):
    sizes = (600, 130, 60)
    return [tokens_of(base, lines(count, seed), layout) for seed, count in enumerate(sizes)]


@pytest.mark.parametrize("layout", ["stream", "documents"])
def test_finishing_reads_each_split_once_and_reports_what_evaluation_gives(
    pinned, monkeypatch, layout
):
    monkeypatch.setattr(fitting, "_MOST_TOKENS", 500)  # The rest is scored after the fit.
    monkeypatch.setitem(windows._RUN_TOKENS, "cpu", 300)
    model, (train, valid, test) = untuned(pinned("bert"), window=16), splits(pinned("bert"), layout)
    monkeypatch.setattr(windows, "_score_chunks", score := Mock(wraps=windows._score_chunks))
    done = blend_and_score(model, train, valid, test)
    chunks = [chunk for call in score.call_args_list for chunk in call.args[1]]
    assert sum(len(chunk.scored) for chunk in chunks) == len(valid) + len(test)
    assert (done.network.valid, done.network.test) == tuple(
        evaluate(model, split).metrics for split in (valid, test)
    )
    lines = [
        test.ids[start : stop + 1] for start, stop in zip(test.marks, test.marks[1:], strict=False)
    ]
    alone = np.concatenate(token_nats(model, lines)).sum()
    model.blend = done.blend
    assert (done.held_out.valid, done.held_out.test) == tuple(
        evaluate(model, split).metrics for split in (valid, test)
    )
    assert done.held_out.test.nats < 0.5 * done.network.test.nats
    assert np.concatenate(token_nats(model, lines)).sum() < 0.5 * alone


def test_random_words_stay_at_the_perplexity_of_their_vocabulary(pinned):
    def lines(count, seed):
        rng = random.Random(seed)
        return [" ".join(rng.choices(tiny.WORDS[:8], k=10 * count))]

    base = pinned("bert")
    done = blend_and_score(untuned(base), *splits(base, "stream", lines))
    assert 8 <= done.held_out.valid.word_perplexity < 9
    assert 8 <= done.held_out.test.word_perplexity < 9


def test_finishing_without_a_blend(pinned):
    model, parts = untuned(pinned("bert")), splits(pinned("bert"), "stream")
    done = blend_and_score(model, None, *parts[1:], words=300)
    assert (done.blend, done.held_out) == (None, done.network)
    assert done.held_out.valid == evaluate(model, parts[1], 300).metrics


def test_a_part_of_a_split_is_marked_and_has_an_interval(pinned):
    model, (train, _, _) = untuned(pinned("bert")), splits(pinned("bert"), "stream")
    done = blend_and_score(model, train, train, train, words=500)
    for part in (done.held_out.valid, done.held_out.test):
        assert (part.complete, 500 <= part.words < 1000) == (False, True)
        low, high = part.word_perplexity_interval
        assert low < part.word_perplexity < high


@pytest.mark.parametrize("words", [9000, 20_000])
def test_a_part_of_a_stream_is_long_enough_to_fill_the_cache(pinned, monkeypatch, words):
    base, reached = pinned("bert"), []
    train, _, test = splits(base, "stream")
    valid = tokens_of(base, tiny.sentences(6000, 1), "stream")
    assert valid.words > 1.5 * words

    def fit(runs, *_):
        reached.extend(int(run.positions.max()) for run in runs)

    monkeypatch.setattr(blending, "fit_blend", fit)
    blend_and_score(untuned(base), train, valid, test, words=words)
    assert max(reached) > CACHE_TOKENS


def test_ample_text_gets_a_wider_gate_that_scores_better(monkeypatch):
    train, other = np.random.default_rng(0).integers(1, SIZE, (2, 1200))
    held, widths = np.tile([*train[:300], *other[:300]], 4), []
    for ample in (10_000, 500):
        monkeypatch.setattr(fitting, "_AMPLE_TOKENS", ample)
        widths.append(fitted_to(train, held).gate.inner.shape[1])
    assert widths == [16, 32]
