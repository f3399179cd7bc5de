"""The heads' fast paths against a plain softmax and plain autograd."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F

from cas.model import softmax
from cas.model.heads import FlatVocabulary, Linear, Mixture, Shortlist
from tests.model.models import assert_close, shaken, tunable

SIZE, WIDTH, ROWS = 600, 16, 300
HEADS = [Shortlist, Linear, Mixture]


@pytest.fixture
def base():
    torch.manual_seed(0)
    base = FlatVocabulary(SIZE, WIDTH, tied=True).requires_grad_(False)
    base.input.normal_(std=0.3)
    base.bias.normal_()
    return base


@pytest.fixture(params=["one chunk", "three chunks"])
def _chunking(request, monkeypatch):
    if request.param == "three chunks":
        monkeypatch.setitem(softmax._SLICE_LOGITS, "cpu", 1)
        assert len(list(softmax.row_slices(torch.empty(ROWS), SIZE))) == 3


def gradients(head):
    found = {name: p.grad for name, p in head.named_parameters()}
    head.zero_grad()
    return found


def learn(head, features, targets, weight):
    return head.learn(features, targets, torch.tensor(weight), head.loss_shape(targets))


def plain_learning(head, features, targets, weight):
    features = features.clone().requires_grad_()
    total = F.nll_loss(head.log_probs(features), targets, reduction="sum")
    (weight * total).backward()
    return total.detach(), features.grad, gradients(head)


def assert_learns_plainly(head, features, targets):
    expected = plain_learning(head, features, targets, 0.25)
    found = (*learn(head, features, targets, 0.25), gradients(head))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_shortlist_is_a_softmax_whose_last_class_the_base_divides(base):
    kept = torch.arange(0, SIZE, 3)
    head, features = shaken(Shortlist(base, kept)), torch.randn(5, WIDTH)
    classes = (features @ head.rows.T + head.bias).softmax(-1)
    chances = (features @ base.input.T + base.bias).softmax(-1).index_fill(1, kept, 0)
    chances = chances / chances.sum(-1, keepdim=True) * classes[:, -1:]
    chances[:, kept] = classes[:, :-1]
    assert_close(head.log_probs(features), chances.log())


def test_a_shortlist_of_everything_is_the_base(base):
    head, features = Shortlist(base, torch.arange(SIZE)), torch.randn(5, WIDTH)
    assert_close(head.log_probs(features), base.log_probs(features))
    head.calibrate(features, torch.randint(9, (SIZE,)))
    assert_close(head.log_probs(features).logsumexp(-1), torch.zeros(5))


@pytest.mark.usefixtures("_chunking")
@pytest.mark.parametrize("kind", HEADS)
@pytest.mark.parametrize("step", [1, 3], ids=["all kept", "a third kept"])
def test_learning_equals_autograd(base, kind, step):
    head = shaken(kind(base, torch.arange(0, SIZE, step)))
    assert_learns_plainly(head, torch.randn(ROWS, WIDTH), torch.randint(SIZE, (ROWS,)))


@pytest.mark.usefixtures("_chunking")
def test_the_adaptive_softmax_learns_as_autograd_does(pinned):
    head = tunable(pinned("transfo-xl")).head
    assert_learns_plainly(head, torch.randn(ROWS, 64), torch.randint(120, (ROWS,)))


@pytest.mark.parametrize("kind", HEADS)
def test_gradients_add_up_over_micro_batches(base, kind):
    head = shaken(kind(base, torch.arange(0, SIZE, 3)))
    features, targets = torch.randn(40, WIDTH), torch.randint(SIZE, (40,))
    expected = plain_learning(head, features, targets, 1.0)[2]
    for part in (slice(25), slice(25, None)):
        learn(head, features[part], targets[part], 1.0)
    assert_close(gradients(head), expected)


def test_learning_in_low_precision_survives_large_logits(base):
    """GPT-2's logits share an offset near -100, which bfloat16 resolves only to 0.5."""
    base.input[:, 0] = -10
    head = Shortlist(base, torch.arange(0, SIZE, 3))
    features, targets = torch.randn(ROWS, WIDTH), torch.randint(SIZE, (ROWS,))
    features[:, 0] = 10
    total, gradient, own = plain_learning(head, features, targets, 1.0)
    with torch.autocast("cpu", torch.bfloat16):
        rough_total, rough_gradient = learn(head, features, targets, 1.0)
    assert float(rough_total) == pytest.approx(float(total), rel=1e-3)
    assert (rough_gradient - gradient).norm() < 0.02 * gradient.norm()
    assert (head.rows.grad - own["rows"]).norm() < 0.02 * own["rows"].norm()


@pytest.mark.parametrize("kind", [Shortlist, Mixture])
def test_sampled_classes_are_nearly_unbiased(base, kind):
    """Over batches drawn from the corpus's frequencies, against the full softmax on each."""
    counts = 1e6 / torch.arange(1, SIZE + 1)
    base.bias.copy_(counts.log())
    sampled = deepcopy(full := kind(base, torch.arange(SIZE - 1)))
    sampled.sample_classes(counts, 150)
    draws, gap, to_features = 200, 0.0, []
    for _ in range(draws):
        features, targets = torch.randn(64, WIDTH), torch.multinomial(counts, 64, replacement=True)
        (exact, wanted), (rough, got) = (
            learn(h, features, targets, 1 / 64) for h in (full, sampled)
        )
        gap += float(rough - exact) / 64 / draws
        to_features.append((got - wanted).norm() / wanted.norm())
    assert 0 < abs(gap) < 0.02
    assert torch.stack(to_features).mean() < 0.15
    assert (sampled.rows.grad - full.rows.grad).norm() < 0.1 * full.rows.grad.norm()
    # The rare half's total probability: uncorrected sampling would see only a part of it.
    assert abs((sampled.bias.grad - full.bias.grad)[SIZE // 2 :].sum() / draws) < 0.005


def test_sampling_stands_aside_when_the_targets_would_not_fit(base):
    head = Shortlist(base, torch.arange(SIZE))
    head.sample_classes(torch.ones(SIZE), 100)
    assert_learns_plainly(head, torch.randn(ROWS, WIDTH), torch.randint(SIZE, (ROWS,)))


@pytest.mark.parametrize("kind", HEADS)
def test_calibration_moves_predictions_towards_the_corpus(base, kind):
    head, features = kind(base, torch.arange(0, SIZE, 3)), torch.randn(ROWS, WIDTH)
    counts = torch.zeros(SIZE).index_fill(0, head.kept[:20], 500)
    targets = torch.multinomial(counts, ROWS, replacement=True)
    before = head.nats(features, targets).mean()
    head.calibrate(features, counts)
    assert head.nats(features, targets).mean() < before - 1
