import pytest
import torch

from torchlr.reflection.edge_weights import edge_weights


def weights(total, other, **options):
    """The weights of one horizontal edge, given its height in each view."""
    views, layer = (torch.tensor([[0.0, x] for x in v]).view(-1, 1, 1, 2) for v in (total, other))
    return edge_weights(views, layer, **options)[:, 0, 0, 0, 0].tolist()


CASES = {
    "own edge": ([0.3, 0.3, 0.3], [0, 0, 0], [0, 0, 0]),
    "the majority overrides": ([0.3, -0.3, 0.3], [0, 0, 0.3], [0, 0, 0]),
    "a minority does not": ([0.3, 0, 0.3], [0, 0, 0.3], [1, 1, 5]),
    "phantom edge": ([0, 0, 0], [0.2, 0, -0.2], [5, 1, 5]),
    "shared edge": ([0.4, 0.4, 0.4], [0.2, 0.2, 0.2], [1, 1, 1]),
    "below the threshold": ([0.04, 0.04, 0.04], [0, 0, 0.04], [1, 1, 1]),
}


@pytest.mark.parametrize("case", CASES)
def test_each_case_of_equation_17(case):
    total, other, expected = CASES[case]
    assert weights(total, other) == expected
    assert weights(total, other, softness=0.01) == pytest.approx(expected, abs=1e-3)


def test_the_smooth_form_is_differentiable_in_everything():
    images = 0.2 * torch.rand(2, 3, 1, 3, 3, generator=torch.Generator().manual_seed(0))
    inputs = [x.double().requires_grad_() for x in (*images, *torch.tensor([0.05, 1.2]))]
    assert torch.autograd.gradcheck(lambda *x: edge_weights(*x, softness=0.3), inputs)
