"""What a threshold leaves of the misfit."""

from torch import Tensor

from torchlr import ops

_NOISE_ALLOWANCE = 300  # at the default tolerance, a change of 0.3% of the threshold is negligible


def discounted(change: Tensor, threshold: Tensor) -> Tensor:
    """A relative change of L as a residual: it counts for less where the noise dwarfs it."""
    return change / (1 + _NOISE_ALLOWANCE * threshold)


def welsch(misfit: Tensor, width: Tensor) -> Tensor:
    """The slope of the Welsch loss: the misfit while small, and nothing far beyond `width`."""
    # The bound keeps clear of denormal numbers, which are slow.
    ratio = ops.clip(misfit * ops.divide(1.0, width), 6)
    return misfit * (-ratio * ratio).exp()
