"""Steps that several trackers take."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchlr import ops
from torchlr.core import Layer, Problem
from torchlr.solvers.tracking.subspace import Fit, SubspaceTracker, refit, turned, unit


class LeastDeviations(SubspaceTracker):
    """Fits each frame in the l1 norm by ADMM; `extra` is the multiplier over the penalty.

    Args:
        threshold: One over the penalty, in noise levels.
    """

    learnable = ("threshold", "rate")

    threshold: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("threshold")

    def start(self, problem: Problem) -> Fit:
        fit = super().start(problem)
        return fit._replace(extra=fit.sparse)

    def step(self, problem: Problem, state: Fit, layer: Layer) -> Fit:
        threshold = problem.setup.level * (self.threshold * layer.gain("threshold"))
        sparse = ops.soft_threshold(state.misfit + state.extra, threshold)
        shift = state.extra - sparse
        weights, misfit = refit(problem, problem.matrix + shift)
        return Fit(weights, misfit, sparse, misfit + shift)


class PacedSubspace(NamedTuple):
    """A basis, the factors of its last gradient at unit length, and the log of its step's share."""

    basis: Tensor
    weights: Tensor
    direction: Tensor
    pace: Tensor

    @staticmethod
    def resting(basis: Tensor) -> "PacedSubspace":
        zero = torch.zeros_like(basis)
        return PacedSubspace(basis, zero[:, :, :1].mT, zero[:, :1], zero[:, :1, :1])

    def descend(
        self, weights: Tensor, direction: Tensor, angle: Tensor | float, slowest: float
    ) -> "PacedSubspace":
        """A geodesic step of at most `angle`: longer while gradients agree, shorter otherwise."""
        weights = unit(weights)
        agreement = weights.bmm(self.weights.mT) * direction.bmm(self.direction.mT)
        pace = (self.pace + _sigmoid(agreement)).clamp(slowest, 0)
        move = direction * (pace.exp() * (angle * direction.shape[-1] ** 0.5))
        return PacedSubspace(turned(self.basis, weights, move), weights, direction, pace)


def _sigmoid(agreement: Tensor) -> Tensor:
    """From -0.5 to 0.25, through the origin."""
    return 0.75 * (10 * agreement + 0.693).sigmoid() - 0.5
