import pytest
import torch
from torch.autograd import gradcheck

from torchlr.ops.image import image_gradient, image_gradient_adjoint, solve_screened_poisson

SIZES = [(5, 6), (4, 7), (1, 5), (3, 1)]


def noise(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def test_gradient_of_a_ramp_is_its_slope():
    ramp = 2.0 * torch.arange(5) + 3.0 * torch.arange(4)[:, None]
    x, y = image_gradient(ramp)
    assert x.tolist() == [[2, 2, 2, 2, 0]] * 4
    assert y.T.tolist() == [[3, 3, 3, 0]] * 5
    assert image_gradient(ramp, periodic=True)[0].tolist() == [[2, 2, 2, 2, -8]] * 4


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize("size", SIZES)
def test_adjoint_is_the_transpose(size, periodic):
    image, field = noise(3, *size), noise(3, 2, *size)
    left = (image_gradient(image, periodic) * field).sum()
    torch.testing.assert_close(left, (image * image_gradient_adjoint(field, periodic)).sum())


@pytest.mark.parametrize("size", SIZES)
def test_fft_solve_satisfies_its_equation(size):
    target, weight = noise(2, *size), torch.tensor([2.0, 0.1]).double().view(2, 1, 1)
    solution = solve_screened_poisson(target, weight)
    laplacian = image_gradient_adjoint(image_gradient(solution, True), True)
    torch.testing.assert_close(laplacian + weight * solution, target)


def test_derivatives():
    weight = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    assert gradcheck(image_gradient, noise(4, 5).requires_grad_())
    assert gradcheck(image_gradient_adjoint, noise(2, 4, 5).requires_grad_())
    assert gradcheck(solve_screened_poisson, (noise(4, 5).requires_grad_(), weight))
