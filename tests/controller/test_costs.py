from dataclasses import replace

import pytest

from benchmarks.replay import bert
from cas.controller.costs import Cost
from cas.controller.recipe import make_recipe, plain_architecture
from cas.model.blend.fitting import fitting_seconds
from cas.records import BlendCost

TOKEN_SECONDS = 6e-5


def price_of(corpus_tokens):
    workload = bert("tiny", 2, 128, corpus_tokens, training=8000, scoring=8000)
    fitting = fitting_seconds(workload.held_out_tokens // 2, TOKEN_SECONDS)
    workload = replace(workload, blend=BlendCost(3, fitting, TOKEN_SECONDS))
    recipe = make_recipe(workload.traits, corpus_tokens, corpus_tokens, gpu=False)
    return Cost(workload, recipe, plain_architecture(workload.traits, recipe))


@pytest.mark.parametrize("corpus_tokens", [400_000, 1_000_000, 50_000_000])
@pytest.mark.parametrize("words", [3000, 10_000, 30_000])
def test_a_blend_on_a_part_is_given_the_time_that_the_part_takes(corpus_tokens, words):
    price = price_of(corpus_tokens)
    given = price.preparing_seconds(60, words) - price.preparing_seconds(60, 0)
    assert 0.8 < given / fitting_seconds(round(1.1 * words), TOKEN_SECONDS) < 1.4


@pytest.mark.parametrize("corpus_tokens", [1_000_000, 50_000_000])
def test_a_short_budget_keeps_three_quarters_for_training(corpus_tokens):
    price = price_of(corpus_tokens)
    assert not price.scores_in_full(60)
    seconds = price.finish_seconds(60, 3000)
    assert seconds < 15
    words = price.part_words(seconds, 60)
    assert words > 3000
    assert (
        0.9 * seconds < price.preparing_seconds(60, words) + price.figures_seconds(words) < seconds
    )


def test_no_time_buys_no_words():
    assert price_of(1_000_000).part_words(-1, 60) == 0
