import pytest
import torch
from torch.autograd import gradcheck

from torchlr import ops


def draw(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


WEIGHTS = draw(4, 3, seed=1).abs()
PROX_AND_PENALTY = {
    "soft": (ops.soft_threshold, lambda z, t: t * z.abs().sum()),
    "weighted": (
        lambda x, t: ops.weighted_threshold(x, t, WEIGHTS),
        lambda z, t: t * (WEIGHTS * z).abs().sum(),
    ),
    "hard": (ops.hard_threshold, lambda z, t: t**2 / 2 * z.count_nonzero()),
    "group": (ops.group_threshold, lambda z, t: t * z.norm(dim=-2).sum()),
    "svt": (ops.svt, lambda z, t: t * torch.linalg.svdvals(z).sum()),
}


@pytest.mark.parametrize("name", PROX_AND_PENALTY)
def test_prox_beats_its_neighbours(name):
    prox, penalty = PROX_AND_PENALTY[name]
    x = draw(4, 3)
    best = prox(x, 0.8)

    def cost(z):
        return penalty(z, 0.8) + (z - x).square().sum() / 2

    for seed in range(30):
        assert cost(best) < cost(best + 0.01 * draw(4, 3, seed=seed))
    assert cost(best) <= min(cost(x), cost(0 * x), cost(best * 1.01), cost(best * 0.99))


@pytest.mark.parametrize("name", PROX_AND_PENALTY)
@pytest.mark.parametrize("threshold_shape", [(), (2, 1, 1)])
def test_gradients_in_input_and_threshold(name, threshold_shape):
    threshold = torch.full(threshold_shape, 0.8, dtype=torch.float64, requires_grad=True)
    assert gradcheck(PROX_AND_PENALTY[name][0], (draw(2, 4, 3).requires_grad_(), threshold))


@pytest.mark.parametrize("bound_shape", [(), (2, 1, 1), (2, 4, 3)])
def test_clip_matches_clamp(bound_shape):
    x, bound = draw(2, 4, 3), 0.3 + draw(*bound_shape, seed=2).abs() / 2
    assert torch.equal(ops.clip(x, bound), x.clamp(-bound, bound))
    assert torch.equal(ops.clip(x, 0.5), x.clamp(-0.5, 0.5))
    assert torch.equal(ops.within(x, bound), x * (x.abs() <= bound))
    assert gradcheck(ops.clip, (x.requires_grad_(), bound.requires_grad_()), check_forward_ad=True)


def test_soft_hard_threshold_keeps_its_value_and_teaches_the_threshold():
    x, threshold = draw(50).abs(), torch.tensor(0.8, requires_grad=True)
    out = ops.hard_threshold(x, threshold, softness=0.1)
    assert torch.equal(out, torch.where(x > 0.8, x, 0))
    assert torch.autograd.grad(out.sum(), threshold)[0] < 0


@pytest.mark.parametrize("dim", [-1, -2])
def test_median_matches_torch(dim):
    x = draw(2, 6, 5).requires_grad_()
    assert torch.equal(ops.median(x, dim), x.median(dim, keepdim=True).values)
    assert gradcheck(lambda x: ops.median(x, dim), x)


def test_order_statistic_takes_an_index_per_line():
    x, index = torch.tensor([[3.0, 1, 2], [5, 6, 4]]), torch.tensor([[2], [0]])
    assert ops.order_statistic(x, index, -1).tolist() == [[3], [4]]
    assert ops.order_statistic(x.T, index.T, -2).tolist() == [[3, 4]]
    assert ops.order_statistic(x, torch.tensor([[4]])).tolist() == [[5]]


def test_keep_largest_matches_topk():
    x = draw(2, 6, 5)
    top = x.flatten(1).abs().topk(7).indices
    expected = torch.zeros(2, 30).double().scatter(1, top, x.flatten(1).gather(1, top))
    assert torch.equal(ops.keep_largest(x, 7).flatten(1), expected)
