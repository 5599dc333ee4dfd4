"""What a threshold leaves of the misfit."""

import torch
from torch import Tensor

from torchlr import ops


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
