from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from torchlr import ops
from torchlr.core import Layer, Problem, register
from torchlr.solvers.tracking.subspace import Fit, SubspaceTracker, misfit_of, refit, ridge_solve

_SPARE = 3
_KNOWN_SUPPORT_WEIGHT = 0.5


class Recursive(NamedTuple):
    basis: Tensor
    values: Tensor  # (batch, r, 1), singular values per frame
    least: Tensor  # (batch, r, 1), the value that keeps a direction; 0 where there is no room
    support: Tensor  # (batch, 1, m), of the last frame
    recent: Tensor  # (batch, period, m), the last cleaned frames


@register("reprocs", family="Online")
class ReProCS(SubspaceTracker):
    """Recursive projected compressive sensing, in its practical form with recursive PCA.

    Objective: `|P (a - s)|^2 / 2 + xi |s|_1` for each frame a, where P projects out the subspace,
    and the l1 weights are lower on the last frame's support. Thresholding gives the new support,
    and least squares the values on it. Every few frames, PCA of `a - s` renews the subspace.

    Reference: Guo, Qiu, Vaswani, "An online algorithm for separating sparse and low-dimensional
    signal sequences from their sum", 2014.

    Choose it: when the rank changes over time, and outliers are well above the noise.

    Departures: The l1 problem is penalised, not constrained, and solved by iterative shrinkage.
    The first frames need not be clean. The support's threshold has a straight-through gradient.
    The rank may grow by three; with `rank=`, it may not.

    Args:
        threshold: Xi, in noise levels. The support's threshold is twice that, or `floor` if higher.
        floor: The least outlier, as a share of the frame's root mean square.
        period: The frames between renewals of the subspace, each of which has a third of the say.
    """

    Model = Recursive
    learnable = ("threshold", "support")

    threshold: float = 2.0
    floor: float = 0.1
    period: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("threshold", "floor", "period")

    def begin(self, basis: Tensor, values: Tensor, count: int) -> Recursive:
        values, spare = values / count**0.5, _SPARE if self.rank is None else 0
        smallest = torch.where(values > 0, values, values[:, :1]).amin(1, keepdim=True)
        room = F.pad((values > 0).to(values), (0, 0, spare, 0), value=1.0)
        basis, values = (F.pad(x, (0, 0, 0, spare)) for x in (basis, values))
        zero = torch.zeros_like(basis[:, :1])
        return Recursive(basis, values, 0.3 * smallest * room, zero, zero.repeat(1, self.period, 1))

    def step(self, problem: Problem, state: Fit, layer: Layer) -> Fit:
        weights = 1 - (1 - _KNOWN_SUPPORT_WEIGHT) * problem.setup.model.support
        threshold = problem.setup.level * (self.threshold * layer.gain("threshold"))
        sparse = ops.weighted_threshold(state.misfit, threshold, weights)
        return Fit(*refit(problem, problem.matrix - sparse), sparse)

    def finish(self, frame: Problem, state: Fit) -> Fit:
        """Least squares on the support, which equals fitting the subspace off it."""
        basis = frame.setup.model.basis
        cut = (2 * self.threshold * frame.setup.level.detach()).clamp_min(self.floor)
        outliers = ops.hard_threshold(state.misfit, cut * self.frame_gain("support"), softness=0.2)
        support = (outliers != 0).to(basis)
        clean = frame.observed(basis * (1 - support))
        pull = basis.bmm((state.misfit - outliers).mT)
        weights = state.weights + ridge_solve(clean.bmm(basis.mT), 1e-3, pull).mT
        misfit = misfit_of(frame, weights, basis)
        return Fit(weights, misfit, misfit * support, support)

    def adapt(self, frame: Problem, state: Fit, count: int) -> Recursive:
        basis, values, least, _, recent = frame.setup.model
        cleaned = (state.misfit - state.sparse).baddbmm(state.weights, basis)
        recent = torch.cat([recent[:, 1:], cleaned], 1)
        if count % self.period == 0:
            rows = torch.cat(
                [values * basis * (2 / 3) ** 0.5, recent / (3 * self.period) ** 0.5], 1
            )
            vectors, found, _ = ops.truncated_svd(rows.mT, basis.shape[1])
            missing = (0, 0, 0, basis.shape[1] - found.shape[1])  # with frames shorter than that
            basis, values = F.pad(vectors.mT, missing), F.pad(found[..., None], missing)
            kept = (values > least) & (least > 0)
            basis, values = basis * kept, values * kept
        return Recursive(basis, values, least, state.extra, recent)
