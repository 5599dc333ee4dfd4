from typing import NamedTuple

import torch
from torch import Tensor

from torchlr import ops
from torchlr.core import Layer, Problem, register
from torchlr.solvers.alm import Lagrangian, pcp_weight
from torchlr.solvers.estimates import robust_deviation


class State(NamedTuple):
    low_rank: Tensor
    sparse: Tensor
    dual: Tensor
    penalty: Tensor
    spectrum: ops.Spectrum


class Setup(NamedTuple):
    weight: Tensor
    spectral_norm: Tensor
    size: Tensor


@register("lhr", family="Other outlier models")
class LHR(Lagrangian):
    """Log-sum heuristic recovery, by reweighted nuclear and l1 norms.

    Objective: `sum log(sigma_i(L) + delta_L) + lambda sum log(|S| + delta_S)` subject to
    `A = L + S` where observed.

    Reference: Deng, Dai, Liu, Zhang, Hu, "Low-rank structure learning via nonconvex heuristic
    recovery", IEEE TNNLS 2013.

    Choose it: when the rank or the share of outliers is too high for principal component pursuit.

    Departures: the majoriser is renewed after every alternating-direction step instead of after a
    full solve, and weights the singular values rather than the two sides of L. Each logarithm is
    scaled to slope 1 at zero.

    Args:
        sparse_weight: Lambda; by default `1 / sqrt(max(m, n) * share observed)`.
        knee: delta_S, in robust deviations of the matrix; delta_L is
            `4 sqrt(max(m, n))` times as large. A large knee gives principal component pursuit.
        growth: The factor on the penalty per iteration.
    """

    learnable = ("penalty", "sparse_weight", "knee")
    takes_mask = symmetric = True

    sparse_weight: float | None = None
    knee: float = 1.0
    growth: float = 1.15

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("sparse_weight", "knee", "growth")

    def prepare(self, problem: Problem) -> Setup:
        spectral_norm = ops.spectral_norm(problem.matrix).clamp_min(0.5)
        size = robust_deviation(problem.matrix, problem.mask).clamp_min(1e-2)
        return Setup(pcp_weight(problem, self.sparse_weight), spectral_norm, size)

    def start(self, problem: Problem) -> State:
        zero = torch.zeros_like(problem.matrix)
        return State(
            zero, zero, zero, 1.25 / problem.setup.spectral_norm, ops.Spectrum.unknown(zero)
        )

    def step(self, problem: Problem, state: State, layer: Layer) -> State:
        weight, spectral_norm, size = problem.setup
        penalty, knee = state.penalty * layer.gain("penalty"), size * self.knee * layer.gain("knee")
        shifted = problem.matrix.addcmul(state.dual, 1 / penalty)
        cuts = weight * layer.gain("sparse_weight") * knee / penalty / (state.sparse.abs() + knee)
        sparse = ops.soft_threshold(shifted - state.low_rank, problem.observed(cuts))
        spectral_knee = 4 * knee * max(problem.rows, problem.columns) ** 0.5
        cuts = spectral_knee / penalty / (state.spectrum.values[:, None] + spectral_knee)
        low_rank, spectrum = ops.shrink_spectrum(
            shifted - sparse, ops.soft_shrinkage(cuts), state.spectrum
        )
        dual = state.dual.addcmul(problem.matrix - low_rank - sparse, penalty)
        ceiling = 0.5 / (torch.finfo(dual.dtype).eps * spectral_norm)
        return State(low_rank, sparse, dual, (penalty * self.growth).minimum(ceiling), spectrum)
