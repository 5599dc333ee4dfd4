from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchlr import ops
from torchlr.core import Layer, Problem, register
from torchlr.ops.linalg import MATRIX
from torchlr.solvers.steps.lagrangian import Lagrangian
from torchlr.solvers.steps.pursuit import Iterate, Pursuit, grown, shrink_nuclear

_FAST = 2.2
_PATIENCE = 40  # iterations after which the penalty only grows, so that the loop ends


class State(NamedTuple):
    low_rank: Tensor
    sparse: Tensor
    dual: Tensor
    penalty: Tensor
    spectrum: ops.Spectrum
    infeasibility: Tensor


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

    def start(self, problem: Problem) -> State:
        matrix, setup = problem.matrix, problem.setup
        dual_norm = setup.spectral_norm.maximum(ops.peak(matrix) / setup.weight)
        zero = Iterate.zero(problem, 1.25 / setup.spectral_norm)
        return State(*zero, problem.constant(1))._replace(dual=matrix / dual_norm)

    def step(self, problem: Problem, state: State, layer: Layer) -> State:
        penalty = state.penalty * layer.gain("penalty")
        level = problem.setup.weight * layer.gain("sparse_weight") / penalty
        shifted = problem.matrix.addcmul(state.dual, 1 / penalty)
        rest, threshold = shifted - state.low_rank, problem.observed(level)
        if self.sparse_prox is None:
            sparse = ops.soft_threshold(rest, threshold)
        else:
            sparse = self.sparse_prox(rest, threshold, problem.frame_shape, layer.number)
        low_rank, spectrum = shrink_nuclear(shifted.sub_(sparse), 1 / penalty, state.spectrum)
        gap = (problem.matrix - low_rank).sub_(sparse)
        dual = state.dual.addcmul(gap, penalty * layer.gain("dual_step"))
        after = State(low_rank, sparse, dual, penalty, spectrum, problem.relative(gap.detach()))
        growth = self.growth or _pace(problem, layer, state, after, gap.detach(), level.detach())
        return after._replace(penalty=grown(penalty, growth, problem.setup.spectral_norm))

    def residual(self, problem: Problem, before: State, after: State) -> Tensor:
        return after.infeasibility


def _pace(
    problem: Problem, layer: Layer, before: State, after: State, gap: Tensor, level: Tensor
) -> Tensor | float:
    """The penalty's growth: slow while L still travels towards an exact split, otherwise fast.

    An entry of L moves by a fraction of the threshold per iteration, so a threshold that falls too
    fast strands it; a move larger than the constraint's gap shows that this has begun. The denser
    S is, and the longer the rank keeps rising, the less there is of an exact split to wait for.
    """
    stride = problem.rows * problem.columns // 2**17 | 1  # a sample is enough for a share
    sample = problem.observed(after.sparse.detach()).flatten(1)[:, None, ::stride]
    share = sample.sign().abs_().mean(MATRIX, keepdim=True) / problem.share_observed()
    hopeful = (share > 0) & (share < 0.7)
    if ops.eager() and share.is_cpu and not hopeful.any():
        return _FAST
    travel = ops.peak(after.low_rank.detach() - before.low_rank.detach())
    ranks = [state.spectrum.values.count_nonzero(-1)[:, None, None] for state in (before, after)]
    near_split = (share < 0.3) & ((ranks[1] <= ranks[0]) | (ranks[0] == 0) | (layer.number < 2))
    stranding = (travel > ops.peak(gap)) & (share < 0.3) & (layer.number < _PATIENCE)
    cautious = torch.where(stranding, 0.7, torch.where(near_split, 1.3, 1.55))
    return torch.where((travel > 0.1 * level) & hopeful, cautious.to(level), _FAST)
