"""Image gradients, their adjoint, and the linear system that couples them to an image."""

import math

import torch
from torch import Tensor


def image_gradient(image: Tensor, periodic: bool = False) -> Tensor:
    """Forward differences D of images ``(..., h, w)``, as ``(..., 2, h, w)``: x, then y.

    The difference across the last column or row is zero, or wraps around if ``periodic``.

    >>> image_gradient(torch.tensor([[0.0, 1.0, 3.0]]))[0]
    tensor([[1., 2., 0.]])
    """
    end = 0 if periodic else -1
    differences = [image.diff(dim=dim, append=image.narrow(dim, end, 1)) for dim in (-1, -2)]
    return torch.stack(differences, -3)


def image_gradient_adjoint(field: Tensor, periodic: bool = False) -> Tensor:
    """The transpose of :func:`image_gradient`: ``(..., 2, h, w)`` to ``(..., h, w)``.

    >>> image_gradient_adjoint(image_gradient(torch.tensor([[0.0, 1.0, 3.0]])))
    tensor([[-1., -1.,  2.]])
    """
    x, y = field.unbind(-3)
    if periodic:
        return x.roll(1, -1) - x + y.roll(1, -2) - y
    x = torch.nn.functional.pad(x[..., :-1], (1, 1))
    y = torch.nn.functional.pad(y[..., :-1, :], (0, 0, 1, 1))
    return x[..., :-1] - x[..., 1:] + y[..., :-1, :] - y[..., 1:, :]


def solve_screened_poisson(target: Tensor, weight: float | Tensor = 2.0) -> Tensor:
    """Solve ``(DᵀD + weight I) x = target`` by FFT, where D is the periodic gradient.

    With the default weight this is equation 15 of CLORD. ``target`` is ``(..., h, w)``; a tensor
    ``weight`` is positive and broadcasts against ``(..., 1, 1)``.

    >>> solve_screened_poisson(torch.ones(1, 2))
    tensor([[0.5000, 0.5000]])
    """
    height, width = target.shape[-2:]
    rows = torch.fft.fftfreq(height, dtype=target.dtype, device=target.device)
    columns = torch.fft.rfftfreq(width, dtype=target.dtype, device=target.device)
    laplacian = 4 * ((math.pi * rows[:, None]).sin() ** 2 + (math.pi * columns).sin() ** 2)
    spectrum = torch.fft.rfft2(target) * (laplacian + weight).reciprocal()
    return torch.fft.irfft2(spectrum, s=(height, width))
