"""Geodesic steps whose length adapts."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchlr.solvers.tracking.subspace import turned, unit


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
