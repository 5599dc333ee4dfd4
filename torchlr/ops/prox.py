"""Thresholding operators. Thresholds are numbers, or tensors that broadcast against the input."""

from typing import Any

import torch
from torch import Tensor

from torchlr.ops.linalg import MATRIX, Dims, divide, norm
from torchlr.ops.modes import differentiating, eager

Threshold = Tensor | float


def _shrink(x: Tensor, threshold: Tensor) -> Tensor:
    single = eager() and x.is_cpu and threshold.numel() == 1 and threshold.dim() <= x.dim()
    if single and 0 <= (value := float(threshold.detach())) <= torch.finfo(x.dtype).max:
        return torch.nn.functional.softshrink(x, value)  # one vectorised pass
    return x - x.clamp(-threshold, threshold)


class _SoftThreshold(torch.autograd.Function):
    """Saves only its output, and skips the comparisons in the backward pass of `clamp`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, threshold: Tensor) -> Tensor:
        shrunk = _shrink(x, threshold)
        ctx.save_for_backward(shrunk)
        ctx.save_for_forward(shrunk)
        return shrunk

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        sign = ctx.saved_tensors[0].detach().sign()
        signed = gradient * sign
        return signed * sign, -signed if ctx.needs_input_grad[1] else None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        sign = ctx.saved_tensors[0].sign()
        return (tangents[0] * sign - tangents[1]) * sign


def soft_threshold(x: Tensor, threshold: Threshold) -> Tensor:
    """The prox of the l1 norm: move each entry towards zero by `threshold`.

    >>> soft_threshold(torch.tensor([-3.0, 0.5, 2.0]), 1.0)
    tensor([-2.,  0.,  1.])
    """
    if not isinstance(threshold, Tensor):
        return torch.nn.functional.softshrink(x, threshold)
    return _SoftThreshold.apply(x, threshold) if eager() else _shrink(x, threshold)


def weighted_threshold(x: Tensor, threshold: Threshold, weights: Tensor) -> Tensor:
    """The prox of the weighted l1 norm, `sum(weights * |x|)`."""
    return soft_threshold(x, threshold * weights)


def hard_threshold(x: Tensor, threshold: Threshold, softness: float = 0.0) -> Tensor:
    """Zero the entries no larger than `threshold`: the prox of the l0 penalty.

    The exact derivative in the threshold is zero. With `softness`, the value is unchanged and the
    threshold gets the gradient of a sigmoid gate that is `softness * threshold` wide. The gradient
    in `x` is always exact.
    """
    size = x.detach().abs()
    kept = x * (size - threshold).detach().sign_().relu_()
    if softness and isinstance(threshold, Tensor) and threshold.requires_grad:
        gate = torch.sigmoid(divide(size - threshold, softness * threshold.detach()))
        return kept + x.detach() * (gate - gate.detach())
    return kept


def group_threshold(x: Tensor, threshold: Threshold, dim: Dims = -2) -> Tensor:
    """The prox of a sum of l2 norms over `dim`; by default each column is a group."""
    length = norm(x, dim)
    return x * divide((length - threshold).relu(), length)


def order_statistic(x: Tensor, index: int, dim: Dims = MATRIX) -> Tensor:
    """The value at 0-based `index` in ascending order over `dim`, which is kept.

    `dim` is one dimension, or by default both of a matrix.
    """
    if not isinstance(dim, int):
        return order_statistic(x.flatten(-2), index, -1)[..., None]
    if not (eager() and x.is_cpu):
        return x.kthvalue(index + 1, dim, keepdim=True).values
    # NumPy's vectorised selection is several times as fast as `kthvalue`.
    lines = x.detach().movedim(dim, -1).clone(memory_format=torch.contiguous_format)
    lines.numpy().partition(index)
    value = lines[..., index, None].movedim(-1, dim).clone()
    if differentiating(x):
        return x.gather(dim, (x == value).byte().argmax(dim, keepdim=True))
    return value


def median(x: Tensor, dim: Dims = MATRIX) -> Tensor:
    """The lower median over `dim`, as in `order_statistic`."""
    count = x.shape[dim] if isinstance(dim, int) else x.shape[-2] * x.shape[-1]
    return order_statistic(x, (count - 1) // 2, dim)


def keep_largest(
    x: Tensor, count: int, dim: Dims = MATRIX, gain: Threshold = 1.0, softness: float = 0.1
) -> Tensor:
    """Zero all but the `count` largest magnitudes over `dim`; entries tied at the cut are dropped.

    `gain` multiplies the cut. It learns through the straight-through gradient of `hard_threshold`.
    """
    total = x.shape[dim] if isinstance(dim, int) else x.shape[-2] * x.shape[-1]
    if count >= total:
        return x
    cut = order_statistic(x.detach().abs(), total - count - 1, dim)
    return hard_threshold(x, cut * gain, softness)
