from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import SentencePieceUnigramTokenizer

from cas.data.lexicon import Conventions
from cas.data.tokens import open_tokens
from cas.model.backbones import empty_backbone
from cas.model.model import LanguageModel
from cas.pretrained.pruning import (
    Ranks,
    block_widths,
    first_ranks,
    head_group,
    prune,
    prune_vocabulary,
)
from cas_spaces.coordinates.pruning import Width
from cas_workers.training.pruner import Pruner
from cas_workers.training.refit import refit, residual_streams
from tests import tiny
from tests.model.models import assert_close, pin, predictions, spec_for, weights
from tests.training.prepared import job_inputs


@pytest.mark.parametrize("family", tiny.MAKERS)
def test_the_kept_blocks_are_the_bases_own(tiny_base, family):
    base = pin(tiny_base(family))
    whole = spec_for(base)
    model = LanguageModel(
        *prune(whole, weights(base), replace(whole.architecture, depth=2, keep_blocks=(0, 2)))
    )
    for name, tensor in model.backbone.blocks[1].state_dict().items():
        assert torch.equal(tensor, weights(base)[f"backbone.blocks.2.{name}"])
    assert (
        len(empty_backbone(model.spec.config).blocks) == 2 and predictions(model).isfinite().all()
    )


@pytest.mark.parametrize("family", sorted(tiny.MAKERS.keys() - {"bloom", "mixtral"}))
def test_narrowing_is_silencing_the_other_units(tiny_base, family):
    base = pin(tiny_base(family))
    whole = spec_for(base)
    full = LanguageModel(whole, {name: each.clone() for name, each in weights(base).items()})
    inner, units = full.backbone.inner, {}
    for number in range(whole.architecture.depth):
        units[number] = torch.randperm(inner, generator=torch.Generator().manual_seed(number))
    ranks = {n: Ranks(own.head_groups, units[n]) for n, own in first_ranks(whole.config).items()}
    shape = replace(whole.architecture, feed_forward=0.5)
    narrow = LanguageModel(*prune(whole, weights(base), shape, ranks))
    assert narrow.backbone.inner < inner
    for number, block in enumerate(full.backbone.blocks):
        *_, down = (m for m in block.modules() if getattr(m, "in_features", 0) == inner)
        down.weight.data[:, units[number][narrow.backbone.inner :]] = 0
    assert_close(predictions(narrow), predictions(full))


@pytest.mark.parametrize("family", ["bert", "modernbert", "gpt2", "llama", "qwen3"])
def test_uneven_widths_are_silencing_the_other_heads_and_units(tiny_base, family):
    base = pin(tiny_base(family))
    whole, generator = spec_for(base), torch.Generator().manual_seed(0)
    full = LanguageModel(whole, {name: each.clone() for name, each in weights(base).items()})
    group, (heads, _) = head_group(whole.config), block_widths(whole.config)[0]
    widths = (Width(group, 8), Width(heads, 16), Width(heads - group, 24))
    ranks = {
        number: Ranks(*(each[torch.randperm(len(each), generator=generator)] for each in own))
        for number, own in first_ranks(whole.config).items()
    }
    narrow = LanguageModel(
        *prune(whole, weights(base), replace(whole.architecture, widths=widths), ranks)
    )
    assert block_widths(narrow.spec.config) == widths
    for block, width, own in zip(full.backbone.blocks, widths, ranks.values(), strict=True):
        block.feed.down.weight.data[:, own.units[width.units :]] = 0
        out = block.attention.out.weight.data.unflatten(1, (heads // group, -1))
        out[:, own.head_groups[width.heads // group :]] = 0
    assert_close(predictions(narrow), predictions(full))


@pytest.mark.parametrize("family", ["bert", "gpt2", "llama", "xlnet", "transfo-xl"])
def test_refitting_brings_the_stream_nearer_the_bases_and_leaves_the_base_alone(tiny_base, family):
    base = pin(tiny_base(family))
    whole, before = spec_for(base), {name: each.clone() for name, each in weights(base).items()}
    ids = torch.randint(5, 50, (48, whole.window), generator=torch.Generator().manual_seed(0))
    streams = residual_streams(LanguageModel(whole, weights(base)), ids)
    shape = replace(whole.architecture, depth=2, keep_blocks=(0, 2), feed_forward=0.5)
    model = LanguageModel(*prune(whole, weights(base), shape))

    def held_out_error():
        return (residual_streams(model, ids[40:])[-1] - streams[-1][40:]).square().mean()

    unfitted = held_out_error()
    refit(model, ids[:40], [each[:40] for each in streams], shape.keep_blocks)
    assert held_out_error() < 0.9 * unfitted
    assert all(torch.equal(weights(base)[name], each) for name, each in before.items())


@pytest.mark.parametrize(("family", "kept"), [("gpt2", [0]), ("llama", [0]), ("bert", [2])])
def test_the_first_block_stays_where_norms_come_first(
    tiny_base, corpus_folder, monkeypatch, family, kept
):
    inputs = job_inputs(tiny_base(family), corpus_folder)
    train = open_tokens(inputs.tokens_folder, "train")
    pruner = Pruner(spec_for(inputs.base), weights(inputs.base), train, "shift", 60, lambda: None)
    monkeypatch.setattr(pruner, "_untuned", lambda shape, _: shape.keep_blocks)
    monkeypatch.setattr(
        pruner, "_nats", lambda blocks, _: -sum(blocks)
    )  # The lowest is worth least.
    assert pruner.best_blocks(1) == kept


def unigram():
    tokenizer = SentencePieceUnigramTokenizer()
    tokenizer.train_from_iterator(tiny.sentences(99), 80, False, ["<unk>"], unk_token="<unk>")
    return tokenizer


@pytest.fixture(
    scope="module", params=[tiny.wordpiece_tokenizer, lambda: tiny.byte_tokenizer("</s>"), unigram]
)
def tokenizers(request):
    whole = request.param()._tokenizer
    used = set(whole.encode(" the cat was working", add_special_tokens=False).ids)
    return whole, prune_vocabulary(whole, used, Conventions(end_id=0, unknown_id=0))


def test_a_cut_vocabulary_spells_its_corpus_as_before(tokenizers):
    whole, (narrow, ids) = tokenizers
    assert narrow.get_vocab_size() == len(ids) < whole.get_vocab_size()
    text = " working was the cat"
    assert ids[narrow.encode(text).ids].tolist() == whole.encode(text, add_special_tokens=False).ids


@given(st.text(max_size=12) | st.sampled_from(tiny.sentences(30)))
def test_a_cut_vocabulary_spells_whatever_the_whole_did(tokenizers, text):
    whole, (narrow, _) = tokenizers
    assert narrow.decode(narrow.encode(text).ids) == whole.decode(whole.encode(text).ids)
