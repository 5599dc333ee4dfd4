"""Image quality: differentiable functions from two ``(..., c, h, w)`` to ``(...)``."""

import torch
from torch import Tensor

from torchlr.core.images import as_image, as_images

PIXELS = (-3, -2, -1)
SSIM_WINDOW = 11


def ncc(estimate: Tensor, truth: Tensor) -> Tensor:
    """Normalised cross-correlation, with each channel's mean removed; 0 for a flat image.

    No method can tell which layer a constant belongs to, so constants and gain do not count.

    >>> image = torch.rand(3, 8, 8)
    >>> round(ncc(0.5 * image + 0.1, image).item(), 4)
    1.0
    """
    first, second = (x - x.mean((-2, -1), keepdim=True) for x in _as_pair(estimate, truth))
    energy = first.square().sum(PIXELS) * second.square().sum(PIXELS)
    return (first * second).sum(PIXELS) / energy.clamp_min(1e-20).sqrt()


def psnr(estimate: Tensor, truth: Tensor) -> Tensor:
    """Peak signal-to-noise ratio in decibels, with white at 1; infinite for equal images.

    >>> round(psnr(torch.zeros(3, 8, 8), torch.full((3, 8, 8), 0.1)).item(), 2)
    20.0
    """
    estimate, truth = _as_pair(estimate, truth)
    return -10 * (estimate - truth).square().mean(PIXELS).log10()


def ssim(estimate: Tensor, truth: Tensor) -> Tensor:
    """Structural similarity (Wang et al. 2004): 11-pixel Gaussian windows inside the frame.

    >>> image = torch.rand(3, 16, 16)
    >>> round(ssim(image, image).item(), 4)
    1.0
    """
    import kornia.metrics

    estimate, truth = _as_pair(estimate, truth)
    if min(truth.shape[-2:]) < SSIM_WINDOW:
        raise ValueError(f"SSIM needs {SSIM_WINDOW} pixels a side, not {tuple(truth.shape[-2:])}")
    first, second = (x.reshape(-1, *x.shape[-3:]) for x in (estimate, truth))
    similarity = kornia.metrics.ssim(first, second, SSIM_WINDOW, padding="valid")
    return similarity.mean(PIXELS).view(truth.shape[:-3])


def _as_pair(estimate: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    estimate, truth = (
        as_image(images, name) if images.ndim < 4 else as_images(images, name, batched=True)
        for images, name in ((estimate, "estimate"), (truth, "truth"))
    )
    if estimate.shape != truth.shape:
        raise ValueError(f"estimate is {tuple(estimate.shape)} but truth is {tuple(truth.shape)}")
    dtype = torch.promote_types(estimate.dtype, truth.dtype)
    return estimate.to(dtype), truth.to(dtype)
