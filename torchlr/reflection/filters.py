"""Small image operations that the motion estimator and the layer solver share."""

import math

import torch
from torch import Tensor
from torch.nn.functional import conv2d, interpolate, pad

from torchlr.ops.flow import Size, size_of

NOISE = 2e-3
"""The band-pass amplitude below which an 8-bit picture holds nothing but noise."""


def fit_area(size: Size, area: int) -> Size:
    """`size`, reduced to about `area` pixels if it is larger."""
    scale = min(1.0, math.sqrt(area / (size[0] * size[1])))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def resize(images: Tensor, size: Size, mode: str = "bilinear") -> Tensor:
    """Images `(..., c, h, w)` at another size, without aliasing."""
    if size_of(images) == size:
        return images
    shrinking = size[0] < images.shape[-2] or size[1] < images.shape[-1]
    flat = images.reshape(-1, *images.shape[-3:])
    return interpolate(flat, size, mode=mode, antialias=shrinking).view(*images.shape[:-2], *size)


def blur(images: Tensor, sigma: float) -> Tensor:
    """A Gaussian blur of `(..., h, w)`."""
    radius = math.ceil(2.5 * sigma)
    taps = torch.arange(-radius, radius + 1, dtype=images.dtype, device=images.device)
    kernel = (-0.5 * (taps / sigma).square()).softmax(0)
    planes = pad(images.reshape(1, -1, *size_of(images)), (radius,) * 4, mode="replicate")
    count = planes.shape[1]
    planes = conv2d(planes, kernel.expand(count, 1, 1, -1), groups=count)
    return conv2d(planes, kernel[:, None].expand(count, 1, -1, 1), groups=count).view(images.shape)


def band_pass(images: Tensor) -> Tensor:
    """Edges and texture a few pixels wide, in which each place tends to show one layer only."""
    return blur(images, 0.6) - blur(images, 1.6)


def energy(images: Tensor, sigma: float = 2.0) -> Tensor:
    """The local mean square of `(..., c, h, w)`, as `(..., 1, h, w)`."""
    return blur(images.square().mean(-3, keepdim=True), sigma)


def squared_length(flow: Tensor) -> Tensor:
    """Of each vector in `(..., 2, h, w)`, as `(..., 1, h, w)`."""
    return flow.square().sum(-3, keepdim=True)


def consensus(aligned: Tensor, tie: Tensor | float = 0.0) -> Tensor:
    """The median over the views of `(..., n, c, h, w)`; for even n, `tie` casts one more vote."""
    values = list(aligned.unbind(-4))
    count = len(values)
    for sweep in range(count):  # an odd-even sort: many times faster than torch.median
        for i in range(sweep % 2, count - 1, 2):
            pair = values[i], values[i + 1]
            values[i], values[i + 1] = torch.minimum(*pair), torch.maximum(*pair)
    middle = values[count // 2]
    return middle if count % 2 else torch.minimum(values[count // 2 - 1].clamp_min(tie), middle)
