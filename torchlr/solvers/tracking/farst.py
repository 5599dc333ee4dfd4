from typing import ClassVar, NamedTuple

from torch import Tensor

from torchlr import ops
from torchlr.core import Problem, register
from torchlr.solvers.tracking.least_deviations import LeastDeviations
from torchlr.solvers.tracking.subspace import Fit, ridge_solve


class Recursion(NamedTuple):
    basis: Tensor
    correlation: Tensor  # (batch, r, r), of the weights


@register("farst", family="Online")
class FARST(LeastDeviations):
    """Fast adaptive robust subspace tracking.

    Objective: `|a - U w|_1` over w for each frame a, by ADMM; then exponentially weighted least
    squares over U, by its recursion.

    Reference: Ahn, "Fast adaptive robust subspace tracking for online background subtraction",
    2014.

    Choose it: when the background changes quickly.

    Departures: The iteration is derived from the survey's description. An exact l1 fit leaves no
    residual, so the recursion is driven by ADMM's scaled multiplier, a clipped residual. U starts
    from a robust fit of the first frames.

    Args:
        memory: The number of frames after which one's weight has fallen to 1 / e.
    """

    Model = Recursion
    orthonormal: ClassVar[bool] = False

    memory: float = 15.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("memory")

    def begin(self, basis: Tensor, values: Tensor, count: int) -> Recursion:
        energies = values[..., 0] ** 2 * min(self.memory / count, 1)
        return Recursion(basis, energies.diag_embed())

    def adapt(self, frame: Problem, state: Fit, count: int) -> Recursion:
        basis, correlation = frame.setup.model
        kept = 1 / (1 + self.frame_gain("rate") / self.memory)
        correlation = (kept * correlation).addcmul(state.weights.mT, state.weights)
        # The ridge bounds the gain along directions that recent frames have not used.
        gain = ridge_solve(correlation, 1e-3 * frame.columns, state.weights.mT)
        basis = basis.addcmul(gain, state.extra)
        length = ops.norm(basis, -1)  # which noise would otherwise raise without bound
        return Recursion(ops.divide(basis, length), correlation * length * length.mT)
