"""What the solvers share that refine factors of L under a changing model of the misfit."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from torchlr import ops
from torchlr.core import Problem, Solver, WarmStart
from torchlr.ops.linalg import MATRIX
from torchlr.ops.regression import weighted_regression
from torchlr.solvers.estimates import (
    Factors,
    active_columns,
    estimate_rank,
    partial_svd,
    robust_deviation,
    robust_fit,
    winsorize,
)
from torchlr.solvers.factored import corrected, distance
from torchlr.solvers.frames import to_columns, to_frames

LEAST_DEVIATION = 1e-6  # about what float32 resolves at unit scale
_NOISE_ALLOWANCE = 100  # at the default tolerance, a change of 1% of the noise is negligible


class Start(NamedTuple):
    """The robust fit that a solver starts from.

    Attributes:
        factors: With equally long columns on both sides.
        active: (batch, 1, r), 1 for the columns in use.
        size: (batch, 1, 1), the root mean square of the fit.
        noise: (batch, 1, 1), the robust deviation of its misfit.
        extra: Whatever else the solver prepares.
    """

    factors: Factors
    active: Tensor
    size: Tensor
    noise: Tensor
    extra: Any = None


def deviation(problem: Problem, misfit: Tensor) -> Tensor:
    """The robust standard deviation of `misfit`, (batch, 1, 1), and never zero."""
    return robust_deviation(misfit, problem.mask) + LEAST_DEVIATION


def observed_mean(problem: Problem, x: Tensor) -> Tensor:
    """The mean over observed entries of `x`, which is zero at the others: (batch, 1, 1)."""
    return x.mean(MATRIX, keepdim=True) / problem.share_observed()


def laplace_weights(problem: Problem, misfit: Tensor, knee: Tensor | float) -> Tensor:
    """Weights under which squares bound the l1 loss, rounded within `knee` deviations."""
    return problem.observed(misfit.abs().clamp_min(knee * deviation(problem, misfit)).reciprocal())


def weighted_sweep(
    problem: Problem, factors: Factors, weights: Tensor, ridge: Tensor | float = 0.0
) -> Factors:
    """Fit the left factor, then the right, by weighted least squares."""
    left = weighted_regression(problem.matrix, weights, factors.right, ridge)
    return Factors(left, weighted_regression(problem.matrix.mT, weights.mT, left, ridge))


def neighbourhood_mean(matrix: Tensor, frame_shape: tuple[int, ...]) -> Tensor:
    """Each entry's mean over the 3 x 3 pixels around it in its frame."""
    frames = to_frames(matrix, frame_shape).transpose(1, 2)  # frames as channels need no copy
    means = F.avg_pool2d(frames.flatten(0, 1), 3, 1, 1, count_include_pad=False)
    return to_columns(means.reshape(frames.shape).transpose(1, 2))


class Refiner(Solver):
    """A solver that starts from a robust fit, and stops on the relative change of L.

    A subclass whose state is more than `Factors` gives `factors`.
    """

    takes_mask = True
    prunes: ClassVar[bool] = False  # whether `rank` is only a bound
    polishing: ClassVar[int] = 4  # l1 sweeps at the start, for losses that give up on a bad row

    rank: int | None = None
    tolerance: float = 1e-4

    def rank_bound(self) -> int | None:
        """The width of the start, if the data may well have a lower rank."""
        return self.rank if self.prunes else None

    def prepare(self, problem: Problem) -> Start:
        bound = self.rank_bound()
        rank = self.rank if bound is None else estimate_rank(problem).clamp_max(bound)
        factors = robust_fit(problem, rank)
        for _ in range(self.polishing):
            weights = laplace_weights(problem, factors.misfit(problem), 0.3)
            factors = weighted_sweep(problem, factors, weights)
        if bound is not None:
            # Columns beyond the estimated rank start too small to have taken in outliers.
            cleaned = corrected(factors, winsorize(factors.misfit(problem), 2.0))
            factors = partial_svd(cleaned, active_columns(problem, bound), problem.seed)
        left, right = factors
        lengths = ops.norm(left, -2), ops.norm(right, -2)
        values = lengths[0] * lengths[1]
        balance = ops.sqrt(ops.divide(*lengths))
        size = ops.norm(values) / (problem.rows * problem.columns) ** 0.5
        factors = Factors(ops.divide(left, balance), right * balance)
        noise = deviation(problem, factors.misfit(problem))
        return Start(factors, (values > 0).to(values), size.clamp_min(1e-3), noise)

    def start(self, problem: Problem) -> Any:
        return problem.setup.factors

    def factors(self, state: Any) -> Factors:
        """The factors of the state's L."""
        return state

    def outliers(self, problem: Problem, state: Any, misfit: Tensor) -> Tensor:
        """The part of A - L that counts as sparse; by default all."""
        return misfit

    def parts(self, problem: Problem, state: Any) -> tuple[Tensor, Tensor]:
        low_rank = self.factors(state).product()
        return low_rank, self.outliers(problem, state, problem.observed(problem.matrix - low_rank))

    def residual(self, problem: Problem, before: Any, after: Any) -> Tensor:
        return self.significance(problem, distance(self.factors(before), self.factors(after)))

    def significance(self, problem: Problem, change: Tensor) -> Tensor:
        """A change of L relative to L, discounted where the noise dwarfs it."""
        yardstick = problem.setup.size + _NOISE_ALLOWANCE * problem.setup.noise
        return problem.relative(change) / yardstick

    def resume(self, problem: Problem, warm: WarmStart) -> Any:
        fresh = self.start(problem)
        if type(warm.variables) is type(fresh):
            old, new = ([x.shape for x in self.factors(s)] for s in (warm.variables, fresh))
            if old != new and [shape[:2] for shape in old] == [shape[:2] for shape in new]:
                return fresh  # the rank has changed, so the old factors do not apply
        return super().resume(problem, warm)


class Centred(Refiner):
    """A solver of L = mean + a matrix of rank `rank`, with one mean for each row."""

    def rank_bound(self) -> int | None:
        return self.rank and self.rank + 1

    def centred_start(self, problem: Problem) -> tuple[Tensor, Factors]:
        """The mean (batch, m, 1), and factors of the rest, the left one orthonormal."""
        left, right = problem.setup.factors
        centre, basis = right.mean(-2, keepdim=True), ops.orthonormalize(left)
        scores = (right - centre) @ (left.mT @ basis)
        if self.rank is not None:
            rotation = ops.truncated_svd(scores, self.rank)[2]
            basis, scores = basis @ rotation, scores @ rotation
        return left @ centre.mT, Factors(basis, scores)


def with_mean(mean: Tensor, factors: Factors) -> Factors:
    """The factors of `mean` + L: the mean is the first left column, and its partner all ones."""
    return Factors(torch.cat([mean, factors.left], -1), F.pad(factors.right, (1, 0), value=1.0))
