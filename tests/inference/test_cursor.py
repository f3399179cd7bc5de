import pytest
import torch

from cas.model.cursor import Cursor
from cas.model.windows import token_nats
from cas.pretrained.weights import base_traits
from tests.model.models import SAMPLED_READERS, assert_close, random_ids, shaken, tunable

RNNS = [(), ("lstm:8@0",), ("gru:8x2@1",), ("lstm:8@3",), ("lstm:8:plain@0", "gru:8@2")]


def nats_in_steps(model, ids, sizes):
    cursor, parts = Cursor.fresh(model, len(ids)), []
    for part in ids[:, :-1].split(sizes, 1):
        features, cursor = cursor.read(part)
        parts.append(features)
    nats = model.softmax.nats(torch.cat(parts, 1).flatten(0, 1), ids[:, 1:].flatten())
    return nats.detach().view(len(ids), -1)


def assert_steps_equal_a_full_pass(model):
    ids = random_ids(model, 2, 28)
    whole = torch.stack([torch.from_numpy(nats) for nats in token_nats(model, list(ids.numpy()))])
    for sizes in (1, 27, [3, 1, 4, 10, 9]):
        assert_close(nats_in_steps(model, ids, sizes), whole)


def within_depth(base, rnns):
    return [rnn.replace("@3", f"@{base_traits(base).depth}") for rnn in rnns]


@pytest.mark.parametrize("rnns", RNNS, ids=",".join)
@pytest.mark.parametrize(("family", "readout"), SAMPLED_READERS)
@pytest.mark.quick_for("bert", "gpt2", "llama", "transfo-xl", "xlnet")
def test_cached_steps_equal_scoring_across_windows(pinned, family, readout, rnns):
    base = pinned(family)
    model = shaken(tunable(base, readout=readout, rnns=within_depth(base, rnns)))
    assert_steps_equal_a_full_pass(model.eval())


@pytest.mark.parametrize("stride", [1, 6, 8])
@pytest.mark.parametrize("family", ["bert", "xlnet"])
def test_any_stride(pinned, family, stride):
    choices = {"readout": "query", "rnns": ["lstm:8@1"], "memory": 0}
    assert_steps_equal_a_full_pass(shaken(tunable(pinned(family), stride=stride, **choices)).eval())


def test_selected_rows_go_on_as_their_texts_would(pinned):
    model = shaken(tunable(pinned("bert"), readout="query", rnns=["lstm:8@1"])).eval()
    ids, rows = random_ids(model, 3, 20), torch.tensor([2, 2, 0, 1])
    _, cursor = Cursor.fresh(model, 3).read(ids[:, :11])
    expected, _ = Cursor.fresh(model, 4).predict(ids[rows])
    assert_close(cursor.select(rows).predict(ids[rows, 11:])[0], expected)
    assert_close(cursor.predict(ids[:, 11:])[0][rows], expected)


@pytest.mark.parametrize("start", [1, 3, 8, 11])
@pytest.mark.parametrize(("family", "readout"), SAMPLED_READERS)
@pytest.mark.quick_for("bert", "gpt2", "llama", "xlnet")
def test_branches_that_share_a_start_go_on_as_their_texts_would(pinned, family, readout, start):
    model = shaken(tunable(pinned(family), readout=readout, rnns=["lstm:8@1"])).eval()
    ids = random_ids(model, 3, 20)
    ids[:, :start] = ids[0, :start]
    cursor, rows = Cursor.fresh(model).read(ids[:1, :start])[1].sharing(), torch.zeros(3).long()
    for stop in (start + 1, start + 3, 20):
        found, cursor = cursor.select(rows).predict(ids[:, start:stop])
        assert_close(found, Cursor.fresh(model, 3).predict(ids[:, :stop])[0])
        ids, start = ids[rows := torch.tensor([2, 0, 1])], stop


def test_a_text_that_was_begun_in_inference_mode_goes_on_outside_it(pinned):
    model = shaken(tunable(pinned("gpt2"))).eval()
    ids = random_ids(model, 1, 6)
    with torch.inference_mode():
        _, cursor = Cursor.fresh(model).read(ids[:, :2])
        _, cursor = cursor.read(ids[:, 2:4])
    assert_close(cursor.predict(ids[:, 4:])[0], Cursor.fresh(model).predict(ids)[0])
