from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchlr import ops
from torchlr.core import Layer, Problem, register
from torchlr.ops.linalg import MATRIX
from torchlr.solvers.alm import Lagrangian, pcp_weight


class State(NamedTuple):
    low_rank: Tensor
    sparse: Tensor
    dual: Tensor
    penalty: Tensor
    spectrum: ops.Spectrum


class Setup(NamedTuple):
    weight: Tensor
    spectral_norm: Tensor


@register("ialm", family="Principal component pursuit")
class IALM(Lagrangian):
    """Principal component pursuit by the inexact augmented Lagrange multiplier method.

    Objective: `|L|_* + lambda |S|_1` subject to `A = L + S` where observed.

    Reference: Lin, Chen, Ma, "The augmented Lagrange multiplier method for exact recovery of
    corrupted low-rank matrices", 2009, Algorithm 5.

    Choose it: first, when the rank is unknown and the noise is small.

    Departures: S is updated before L, as in the authors' program. The spectral norm that sets the
    first penalty is an estimate.

    Args:
        sparse_weight: Lambda; by default `1 / sqrt(max(m, n) * share observed)`.
        growth: The factor on the penalty per iteration. Nearer 1 is slower, and nearer the optimum.
        sparse_prox: Replaces soft thresholding. It is called with the matrix, the threshold,
            `frame_shape` and the layer's number.

    >>> out = IALM()(torch.ones(50, 40) + 5 * torch.eye(50, 40))
    >>> int((out.sparse.abs() > 0.1).sum()), bool(out.converged)
    (40, True)
    """

    learnable = ("penalty", "sparse_weight", "dual_step")
    takes_mask = symmetric = stationary = True

    sparse_weight: float | None = None
    growth: float = 1.6
    sparse_prox: nn.Module | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("sparse_weight", "growth")

    def prepare(self, problem: Problem) -> Setup:
        spectral_norm = ops.spectral_norm(problem.matrix).clamp_min(0.5)
        return Setup(pcp_weight(problem, self.sparse_weight), spectral_norm)

    def start(self, problem: Problem) -> State:
        matrix, (weight, spectral_norm) = problem.matrix, problem.setup
        dual = matrix / spectral_norm.maximum(matrix.abs().amax(MATRIX, keepdim=True) / weight)
        zero = torch.zeros_like(matrix)
        return State(zero, zero, dual, 1.25 / spectral_norm, ops.Spectrum.unknown(matrix))

    def step(self, problem: Problem, state: State, layer: Layer) -> State:
        penalty = state.penalty * layer.gain("penalty")
        threshold = problem.observed(problem.setup.weight * layer.gain("sparse_weight") / penalty)
        shifted = problem.matrix.addcmul(state.dual, 1 / penalty)
        rest = shifted - state.low_rank
        if self.sparse_prox is None:
            sparse = ops.soft_threshold(rest, threshold)
        else:
            sparse = self.sparse_prox(rest, threshold, problem.frame_shape, layer.number)
        low_rank, spectrum = ops.shrink_spectrum(
            shifted - sparse, ops.soft_shrinkage(1 / penalty), state.spectrum
        )
        gap = (problem.matrix - low_rank).sub_(sparse)
        dual = state.dual.addcmul(gap, penalty * layer.gain("dual_step"))
        # Past this penalty the threshold is below rounding, which the multiplier would amplify.
        ceiling = 0.5 / (torch.finfo(gap.dtype).eps * problem.setup.spectral_norm)
        return State(low_rank, sparse, dual, (penalty * self.growth).minimum(ceiling), spectrum)
