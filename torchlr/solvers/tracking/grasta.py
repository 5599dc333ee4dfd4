from torch import Tensor

from torchlr.core import Problem, register
from torchlr.solvers.tracking.least_deviations import LeastDeviations
from torchlr.solvers.tracking.paced import PacedSubspace
from torchlr.solvers.tracking.subspace import Fit, per_direction


@register("grasta", family="Online")
class GRASTA(LeastDeviations):
    """The Grassmannian robust adaptive subspace tracking algorithm.

    Objective: `|s|_1` subject to `a = U w + s` where observed, for each frame a, with U
    orthonormal. ADMM finds w and s; then U takes one geodesic step along the multiplier.

    Reference: He, Balzano, Szlam, "Incremental gradient on the Grassmannian for online foreground
    and background separation in subsampled video", 2012.

    Choose it: first among the trackers, and when frames have missing entries.

    Departures: U starts from a robust fit of the first frames. The step is in units of the frame's
    noise level, and adapts continuously where the paper has levels.

    Args:
        rate: The most that a frame moves the background, in noise levels per dimension.
    """

    Model = PacedSubspace

    rate: float = 0.4

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("rate")

    def begin(self, basis: Tensor, values: Tensor, count: int) -> PacedSubspace:
        return PacedSubspace.resting(basis)

    def adapt(self, frame: Problem, state: Fit, count: int) -> PacedSubspace:
        rate = per_direction(self.rate, frame.setup.model.basis) * self.frame_gain("rate")
        direction = state.extra / (frame.setup.level * frame.columns**0.5)
        direction = direction / (direction.square().sum(-1, keepdim=True) + 0.01).sqrt()
        return frame.setup.model.descend(
            state.weights, direction, rate * frame.setup.level, slowest=-2.0
        )
