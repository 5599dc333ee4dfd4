"""Mixtures of Gaussians as a model of the misfit. Components lie along dimension 1."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchlr.core import Problem
from torchlr.ops.linalg import MATRIX
from torchlr.solvers.steps.deviations import LEAST_DEVIATION, misfit_level, observed_mean


class Mixture(NamedTuple):
    """Each field is (batch, components, 1, 1)."""

    log_share: Tensor
    variance: Tensor

    @staticmethod
    def covering(problem: Problem, misfit: Tensor, components: int) -> "Mixture":
        """Equal shares, with widths in steps from the typical misfit to beyond the largest."""
        narrow = misfit_level(problem, misfit) ** 2
        wide = 10 * observed_mean(problem, misfit**2) + 10 * narrow
        steps = torch.linspace(0, 1, components, dtype=misfit.dtype, device=misfit.device)
        variance = narrow[:, None] * (wide / narrow)[:, None] ** steps[:, None, None]
        return Mixture(torch.zeros_like(variance), variance)

    def responsibilities(self, problem: Problem, squares: Tensor) -> Tensor:
        """Each component's posterior (batch, components, m, n), given squared distances from it."""
        height = self.log_share - self.variance.log() / 2
        posterior = height.addcmul(squares, -0.5 / self.variance).softmax(1)
        return posterior if problem.mask is None else posterior * problem.mask[:, None]

    def precisions(self, responsibilities: Tensor) -> Tensor:
        """Each entry's expected precision, (batch, m, n)."""
        return mix(responsibilities, 1 / self.variance)

    def outliers(self, problem: Problem, misfit: Tensor) -> Tensor:
        """What of `misfit` belongs to components over three times as wide as the commonest."""
        commonest = self.variance.gather(1, self.log_share.argmax(1, keepdim=True))
        wide = (self.variance > 9 * commonest).to(misfit)
        return misfit * mix(self.responsibilities(problem, misfit[:, None] ** 2), wide)


def mix(responsibilities: Tensor, values: Tensor) -> Tensor:
    """The expectation (batch, m, n) of one value per component."""
    mixed = values.flatten(1)[:, None] @ responsibilities.flatten(2)
    return mixed[:, 0].unflatten(-1, responsibilities.shape[-2:])


def component_variances(responsibilities: Tensor, squares: Tensor) -> tuple[Tensor, Tensor]:
    """Each component's count of entries and their mean square, both above zero."""
    counts = responsibilities.sum(MATRIX, keepdim=True) + 1e-3
    energies = (responsibilities * squares).sum(MATRIX, keepdim=True)
    return counts, energies / counts + LEAST_DEVIATION**2
