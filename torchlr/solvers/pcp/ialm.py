import torch
from torch import Tensor, nn

from torchlr import ops
from torchlr.core import Layer, Problem, register
from torchlr.ops.linalg import MATRIX
from torchlr.solvers.alm import Lagrangian
from torchlr.solvers.pursuit import Iterate, Pursuit, ascend, grown, shrink_nuclear


@register("ialm", family="Principal component pursuit")
class IALM(Lagrangian, Pursuit):
    """Principal component pursuit by the inexact augmented Lagrange multiplier method.

    Objective: `|L|_* + lambda |S|_1` subject to `A = L + S` where observed.

    Reference: Lin, Chen, Ma, "The augmented Lagrange multiplier method for exact recovery of
    corrupted low-rank matrices", 2009, Algorithm 5.

    Choose it: first, when the rank is unknown and the noise is small.

    Departures: S is updated before L, and the spectral norm that sets the first penalty is an
    estimate. By default the penalty's growth adapts, because a constant one near 1.5 often
    freezes L some percent from the optimum.

    Args:
        sparse_weight: Lambda; by default `1 / sqrt(max(m, n) * share observed)`.
        growth: A constant factor on the penalty per iteration. Nearer 1 is slower, and nearer
            the optimum.
        sparse_prox: Replaces soft thresholding. It is called with the matrix, the threshold,
            `frame_shape` and the layer's number.

    >>> out = IALM()(torch.ones(50, 40) + 5 * torch.eye(50, 40))
    >>> int((out.sparse.abs() > 0.1).sum()), bool(out.converged)
    (40, True)
    """

    learnable = ("penalty", "sparse_weight", "dual_step")
    stationary = True

    growth: float | None = None
    sparse_prox: nn.Module | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("growth")

    def start(self, problem: Problem) -> Iterate:
        matrix, setup = problem.matrix, problem.setup
        dual_norm = setup.spectral_norm.maximum(ops.peak(matrix) / setup.weight)
        return Iterate.zero(problem, 1.25 / setup.spectral_norm)._replace(dual=matrix / dual_norm)

    def step(self, problem: Problem, state: Iterate, layer: Layer) -> Iterate:
        penalty = state.penalty * layer.gain("penalty")
        level = problem.setup.weight * layer.gain("sparse_weight") / penalty
        shifted = problem.matrix.addcmul(state.dual, 1 / penalty)
        rest, threshold = shifted - state.low_rank, problem.observed(level)
        if self.sparse_prox is None:
            sparse = ops.soft_threshold(rest, threshold)
        else:
            sparse = self.sparse_prox(rest, threshold, problem.frame_shape, layer.number)
        low_rank, spectrum = shrink_nuclear(shifted.sub_(sparse), 1 / penalty, state.spectrum)
        dual = ascend(problem, state.dual, penalty * layer.gain("dual_step"), low_rank, sparse)
        growth = self.growth or _pace(problem, state.low_rank, low_rank, sparse, level)
        penalty = grown(penalty, growth, problem.setup.spectral_norm)
        return Iterate(low_rank, sparse, dual, penalty, spectrum)


def _pace(problem: Problem, before: Tensor, after: Tensor, sparse: Tensor, level: Tensor) -> Tensor:
    """The penalty's growth: slow while an exact split is in reach and L still travels towards it.

    An entry of L moves by about one threshold per iteration at most, so a threshold that falls too
    fast strands it. Once S is dense the matrix has no exact split, and waiting gains nothing.
    """
    travelling = ops.peak(after.detach() - before.detach()) > 0.12 * level
    stride = 1 + problem.rows * problem.columns // 2**17 | 1  # a sample is enough for a share
    sample = problem.observed(sparse.detach()).flatten(1)[:, None, ::stride]
    share = sample.sign().abs().mean(MATRIX, keepdim=True) / problem.share_observed()
    return torch.where(travelling & (share > 0) & (share < 0.3), 1.2, 2.2)
