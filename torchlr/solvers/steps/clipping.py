"""What a threshold leaves of the misfit."""

import torch
from torch import Tensor

from torchlr import ops

_NOISE_ALLOWANCE = 300  # at the default tolerance, a change of 0.3% of the threshold is negligible


def _single_number(threshold: Tensor, misfit: Tensor) -> bool:
    """Whether kernels that take a Python number apply: they are several times as fast."""
    tracked = ops.differentiating(threshold) or ops.differentiating(misfit)
    return not tracked and misfit.is_cpu and threshold.numel() == 1


def clipped(misfit: Tensor, threshold: Tensor) -> Tensor:
    """What a soft threshold leaves."""
    if _single_number(threshold, misfit):
        return misfit.clamp(-float(threshold.detach()), float(threshold.detach()))
    return misfit.clamp(-threshold, threshold)


def within(misfit: Tensor, threshold: Tensor) -> Tensor:
    """What a hard threshold leaves, with a straight-through gradient for the threshold."""
    if _single_number(threshold, misfit):
        bound = float(threshold.detach().nextafter(threshold.detach() * 2 + 1))
        return torch.ops.aten.hardtanh_backward(misfit, misfit, -bound, bound)
    return misfit - ops.hard_threshold(misfit, threshold, softness=0.1)


def discounted(change: Tensor, threshold: Tensor) -> Tensor:
    """A relative change of L as a residual: it counts for less where the noise dwarfs it."""
    return change / (1 + _NOISE_ALLOWANCE * threshold)


def welsch(misfit: Tensor, width: Tensor) -> Tensor:
    """The slope of the Welsch loss: the misfit while small, and nothing far beyond `width`."""
    # The bound keeps clear of denormal numbers, which are slow.
    ratio = (misfit * ops.divide(1.0, width)).clamp(-6, 6)
    return misfit * (-ratio * ratio).exp()
