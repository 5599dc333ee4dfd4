"""Brightness and colour apart, since light, shadow and water mostly change the first."""

import torch
from torch import Tensor

_OPPONENT = ((1 / 3, 1 / 3, 1 / 3), (1 / 2, 0, -1 / 2), (-1 / 4, 1 / 2, -1 / 4))
_RGB = ((1, 1, -2 / 3), (1, 0, 4 / 3), (1, -1, -2 / 3))


def _mix(images: Tensor, matrix: tuple[tuple[float, ...], ...]) -> Tensor:
    if images.shape[1] == 1:
        return images
    mixing = images.new_tensor(matrix).expand(len(images), 3, 3)
    return torch.bmm(mixing, images.flatten(2)).view(images.shape)


def to_opponent(images: Tensor) -> Tensor:
    """RGB images (t, 3, h, w) as brightness, red-blue and green-magenta. Grey ones pass."""
    return _mix(images, _OPPONENT)


def to_rgb(images: Tensor) -> Tensor:
    """The inverse of `to_opponent`."""
    return _mix(images, _RGB)


def deviation(images: Tensor, background: Tensor) -> Tensor:
    """Opponent images less their background, without the loss of colour that shade explains."""
    difference = images - background
    darker = (images[:, :1] - background[:, :1]).clamp_max_(0)
    shade = darker.div_(background[:, :1].clamp_min(0.03)).clamp_min_(-1)
    difference[:, 1:].addcmul_(shade, background[:, 1:], value=-1)
    return difference


def energy(difference: Tensor) -> Tensor:
    """The squared change of brightness and of colour, (t, 2, h, w)."""
    if difference.shape[1] == 1:
        return torch.cat([difference * difference, torch.zeros_like(difference)], 1)
    squares = difference[:, :2] * difference[:, :2]
    squares[:, 1].addcmul_(difference[:, 2], difference[:, 2])
    return squares
