from typing import NamedTuple

from torch import Tensor

from torchlr import ops
from torchlr.core import Layer, Problem, register
from torchlr.solvers.estimates import Factors, completion_step, spectral_start, unit_columns
from torchlr.solvers.factored import Shrinking, peak_ratio, tangent_step, within


class State(NamedTuple):
    factors: Factors
    beta: Tensor
    pace: Tensor
    threshold: Tensor
    gap: Tensor


@register("accaltproj", family="Projection methods")
class AccAltProj(Shrinking):
    """Alternating projections, with the rank projection confined to the tangent space at L.

    Objective: `|A - L - S|_F` where observed, subject to `rank(L) <= r` and S sparse.

    Reference: Cai, Cai, Wei, "Accelerated alternating projections for robust principal component
    analysis", 2019.

    Choose it: for the fastest exact split of a large matrix of low rank with little noise.

    Departures: it starts from the SVD of the winsorized matrix, whose incoherence sets beta. The
    optional trimming of the factors is left out. The hard threshold learns by a straight-through
    gradient.

    Args:
        rank: The rank of L; estimated by default.
        decay: Gamma. Nearer 1 is slower, and tolerates more outliers and worse conditioning.

    >>> out = AccAltProj()(torch.ones(50, 40) + 5 * torch.eye(50, 40))
    >>> int((out.sparse.abs() > 1).sum())
    40
    """

    learnable = ("threshold", "step")
    continuation = ("pace", "threshold")
    symmetric = True

    decay: float = 0.7

    def start(self, problem: Problem) -> State:
        factors = spectral_start(problem, problem.setup)
        beta = peak_ratio(factors)
        threshold = beta * ops.norm(factors.left[..., :1].detach())
        return State(factors, beta, problem.constant(1), threshold, problem.constant(1))

    def step(self, problem: Problem, state: State, layer: Layer) -> State:
        left, right = state.factors
        rest = within(state.factors.misfit(problem), state.threshold * layer.gain("threshold"))
        size = layer.gain("step") * completion_step(problem)
        along_right, along_left = ops.product(rest, right), (unit_columns(left).mT @ rest).mT
        factors, dropped = tangent_step(
            state.factors, size * along_right, size * along_left, problem.setup
        )
        pace = state.pace * self.decay ** problem.share_observed()
        threshold = state.beta * (dropped + pace * ops.norm(factors.left[..., :1])).detach()
        return State(factors, state.beta, pace, threshold, problem.relative(rest.detach()))

    def residual(self, problem: Problem, before: State, after: State) -> Tensor:
        return after.gap

    def parts(self, problem: Problem, state: State) -> tuple[Tensor, Tensor]:
        low_rank = state.factors.product()
        return low_rank, ops.hard_threshold(problem.matrix - low_rank, state.threshold)
