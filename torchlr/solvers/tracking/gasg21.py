from typing import ClassVar

from torch import Tensor

from torchlr.core import Layer, Problem, register
from torchlr.solvers.tracking.paced import PacedSubspace
from torchlr.solvers.tracking.subspace import Fit, SubspaceTracker


@register("gasg21", family="Online")
class GASG21(SubspaceTracker):
    """Grassmannian adaptive stochastic gradient descent on the l2,1 norm.

    Objective: the sum of `|a - U w|_2` over columns a at unit length, with U orthonormal. Each
    column turns U by the same angle however badly it fits, so outlying columns count little.

    Reference: He, Zhang, "Adaptive stochastic gradient descent on the Grassmannian for robust
    low-rank subspace recovery", 2014.

    Choose it: when whole columns of a stream are outliers; S is each column's whole residual.

    Departures: The columns come once and in order, not at random; pass `state=` for another pass.
    U starts from a robust fit of the first columns, and the step adapts continuously. A column's
    fit is closed-form, so one layer is enough.

    Args:
        rate: The largest angle of a step, in radians.
    """

    Model = PacedSubspace
    learnable = ("rate",)
    clipping_rounds: ClassVar[int] = 0

    rate: float = 0.02

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("rate")

    def begin(self, basis: Tensor, values: Tensor, count: int) -> PacedSubspace:
        return PacedSubspace.resting(basis)

    def step(self, problem: Problem, state: Fit, layer: Layer) -> Fit:
        return state._replace(sparse=state.misfit)

    def adapt(self, frame: Problem, state: Fit, count: int) -> PacedSubspace:
        length = (state.misfit.square().sum(-1, keepdim=True) + 1e-8 * frame.columns).sqrt()
        angle = self.rate * self.frame_gain("rate")
        return frame.setup.model.descend(state.weights, state.misfit / length, angle, slowest=-8.0)
