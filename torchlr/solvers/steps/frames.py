"""Matrix columns as pictures, for solvers with a spatial prior."""

from torch import Tensor
from torch.nn import functional as F


def to_frames(matrix: Tensor, frame_shape: tuple[int, ...] | None) -> Tensor:
    """A view of `matrix` (..., m, n) as frames (..., n, c, h, w).

    `frame_shape` is (h, w) or (c, h, w). Without one, a frame is a single column of m pixels.

    >>> import torch
    >>> to_frames(torch.zeros(12, 5), (4, 3)).shape
    torch.Size([5, 1, 4, 3])
    """
    shape = frame_shape or (matrix.shape[-2], 1)
    return matrix.mT.unflatten(-1, (1, *shape)[-3:])


def to_columns(frames: Tensor) -> Tensor:
    """The inverse of `to_frames`: (..., n, c, h, w) to (..., m, n)."""
    return frames.flatten(-3).mT


def neighbourhood_mean(matrix: Tensor, frame_shape: tuple[int, ...]) -> Tensor:
    """Each entry's mean over the 3 x 3 pixels around it in its frame."""
    frames = to_frames(matrix, frame_shape).transpose(1, 2)  # frames as channels need no copy
    means = F.avg_pool2d(frames.flatten(0, 1), 3, 1, 1, count_include_pad=False)
    return to_columns(means.reshape(frames.shape).transpose(1, 2))
