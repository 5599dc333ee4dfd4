"""Mean-field posteriors over the factors of L = U V^T, with one Gaussian per row."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlr.core import Problem
from torchlr.ops.regression import apply_each, inverses, outer_products, weighted_sums
from torchlr.solvers.steps.deviations import LEAST_DEVIATION, observed_mean
from torchlr.solvers.steps.factors import Factors
from torchlr.solvers.steps.refiner import Refiner


class Rows(NamedTuple):
    """Means (batch, m, r), and covariances (batch, m, r, r) or one for all (batch, 1, r, r)."""

    mean: Tensor
    covariance: Tensor

    @staticmethod
    def certain(mean: Tensor, shared: bool) -> "Rows":
        return Rows(mean, torch.zeros_like(outer_products(mean[:, :1] if shared else mean)))

    def moments(self) -> Tensor:
        """E[u u^T] for each row."""
        return outer_products(self.mean) + self.covariance

    def energies(self) -> Tensor:
        """Each column's expected squared length, (batch, 1, r)."""
        return (self.mean**2 + self.covariance.diagonal(dim1=-2, dim2=-1)).sum(-2, keepdim=True)


def infer_rows(target: Tensor, weights: Tensor, other: Rows, prior: Tensor, active: Tensor) -> Rows:
    """One factor's posterior given the other's.

    Args:
        target: The data times their precisions, (batch, m, n).
        weights: The precisions, in any shape that broadcasts against `target`.
        other: The other factor.
        prior: Each column's prior precision, (batch, 1, r).
        active: 1 for the columns in use, (batch, 1, r).
    """
    weights = weights.expand(-1, -1, target.shape[-1])
    covariance = inverses(weighted_sums(weights, other.moments()) + prior.diag_embed())
    covariance = covariance * outer_products(active)
    return Rows(apply_each(covariance, (other.mean.mT @ target.mT).mT), covariance)


class Posterior(NamedTuple):
    left: Rows
    right: Rows

    @staticmethod
    def certain(factors: Factors, shared: bool = False) -> "Posterior":
        return Posterior(*(Rows.certain(factor, shared) for factor in factors))

    def means(self) -> Factors:
        return Factors(self.left.mean, self.right.mean)

    def variances(self) -> Tensor:
        """The variance of each entry of L, (batch, m, n)."""
        left, right = self
        of_left = torch.broadcast_tensors(left.covariance, outer_products(left.mean))
        of_right = torch.broadcast_tensors(right.moments(), right.covariance)
        return torch.cat(of_left, -1).flatten(-2) @ torch.cat(of_right, -1).flatten(-2).mT

    def relevance(self) -> Tensor:
        """The prior precision that each pair of columns supports; a needless pair's diverges."""
        count = self.left.mean.shape[-2] + self.right.mean.shape[-2]
        return count / (self.left.energies() + self.right.energies() + count * LEAST_DEVIATION)

    def updated(
        self, target: Tensor, weights: Tensor, prior: Tensor, active: Tensor
    ) -> "Posterior":
        """After `infer_rows` for the left factor, then the right."""
        left = infer_rows(target, weights, self.right, prior, active)
        return Posterior(left, infer_rows(target.mT, weights.mT, left, prior, active))


class Variational(Refiner):
    """A solver whose state has a `posterior`, whose means give L."""

    def factors(self, state: Any) -> Factors:
        return state.posterior.means()


def noise_weights(problem: Problem, variance: Tensor) -> Tensor:
    """The precision of each entry under noise of `variance`: zero where it is missing."""
    return problem.observed(1 / variance)


class SparsePosterior(NamedTuple):
    """The mean of S, its next prior variances, and the share of the data that it explains."""

    mean: Tensor
    prior_variance: Tensor
    freedom: Tensor


def first_noise(problem: Problem, misfit: Tensor) -> Tensor:
    """A generous noise variance, since inference lowers it readily and raises it hardly at all."""
    ceiling = (0.2 * problem.setup.size) ** 2
    return observed_mean(problem, misfit**2).minimum(ceiling) + LEAST_DEVIATION**2


def infer_noise(problem: Problem, posterior: Posterior, rest: Tensor, spread: Tensor) -> Tensor:
    """The noise variance, from what L and S leave, L's uncertainty, and that of S in `spread`."""
    squares = problem.observed(posterior.variances().addcmul(rest, rest))
    return observed_mean(problem, squares) + spread + LEAST_DEVIATION**2
