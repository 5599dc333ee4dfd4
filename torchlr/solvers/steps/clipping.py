"""What a threshold leaves of the misfit."""

import math

from torch import Tensor

from torchlr import ops
from torchlr.ops.bands import entrywise

LOG2_E = math.log2(math.e)  # for `exp2`, which is three times as fast as `exp` on some CPUs
_NOISE_ALLOWANCE = 300  # at the default tolerance, a change of 0.3% of the threshold is negligible


def discounted(change: Tensor, threshold: Tensor) -> Tensor:
    """A relative change of L as a residual: it counts for less where the noise dwarfs it."""
    return change / (1 + _NOISE_ALLOWANCE * threshold)


@entrywise
def welsch(misfit: Tensor, width: Tensor) -> Tensor:
    """The slope of the Welsch loss: the misfit while small, and nothing far beyond `width`."""
    # The bound keeps clear of denormal numbers, which are slow.
    ratio = ops.clip(ops.divide(misfit, width), 6)
    return misfit * ratio.new_zeros(()).addcmul(ratio, ratio, value=-LOG2_E).exp2()
