import pytest
import torch

from torchlr.reflection.filters import consensus
from torchlr.reflection.sampling import gather, round_trip, scatter, to_grid, two_way


def random(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def test_scatter_is_the_adjoint_of_gather():
    x, y = random(2, 3, 6, 7), random(2, 3, 6, 7, seed=1)
    grid = to_grid(6 * random(2, 2, 6, 7, seed=2) - 3)
    forward = (gather(x, grid, padding="zeros") * y).sum()
    assert forward == pytest.approx((x * scatter(y, grid)).sum())


def test_scatter_gradcheck():
    inputs = random(1, 2, 4, 5), to_grid(2 * random(1, 2, 4, 5, seed=1) - 1)
    assert torch.autograd.gradcheck(scatter, [x.requires_grad_() for x in inputs])


@pytest.mark.parametrize("count", [2, 3, 4, 5, 12])
def test_consensus_is_the_median_with_zero_breaking_ties(count):
    values = random(count, 3, 4, 5) - 0.5
    votes = values if count % 2 else torch.cat([values, torch.zeros_like(values[:1])])
    assert torch.equal(consensus(values), votes.median(0).values)


def test_inverse_flow_is_exact_beside_a_depth_edge_and_flags_the_gap():
    flow = torch.zeros(1, 2, 8, 40)
    flow[:, 0, :, 20:] = 6
    back = two_way(flow).inverse().flow()
    torch.testing.assert_close(back[0, 0, :, :20], torch.zeros(8, 20), atol=0.01, rtol=0)
    torch.testing.assert_close(back[0, 0, :, 26:], torch.full((8, 14), -6.0), atol=0.01, rtol=0)
    seen = round_trip(back, flow, to_grid(back))[0, 0, 4]
    assert seen[:20].min() > 0.99
    assert seen[21:25].max() < 0.1
