"""What the solvers of L = U V^T have in common.

Each iteration sets the outliers aside, which leaves a full-size correction to L, and then refits
the factors to L + correction. That sum is never formed unless a solver needs it.
"""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from torchlr import ops
from torchlr.core import Layer, Problem, Solver, WarmStart
from torchlr.ops.linalg import MATRIX
from torchlr.solvers.estimates import (
    Factors,
    active_columns,
    completion_step,
    line_deviations,
    robust_deviation,
    spectral_start,
    unit_columns,
)

_NOISE_ALLOWANCE = 300  # at the default tolerance, a change of 0.3% of the threshold is negligible


def times_right(factors: Factors, correction: Tensor, thin: Tensor) -> Tensor:
    """(L + correction) @ thin."""
    return ops.product(correction, thin) + factors.left @ (factors.right.mT @ thin)


def times_left(factors: Factors, correction: Tensor, thin: Tensor) -> Tensor:
    """(L + correction).mT @ thin."""
    return (thin.mT @ correction).mT + factors.right @ (factors.left.mT @ thin)


def corrected(factors: Factors, correction: Tensor) -> Tensor:
    """L + correction, in full."""
    return torch.baddbmm(correction, factors.left, factors.right.mT)


def distance(before: Factors, after: Factors) -> Tensor:
    """The Frobenius norm of the change in L, from the factors alone and without a gradient."""
    left = torch.cat([after.left, -before.left], -1).detach()
    right = torch.cat([after.right, before.right], -1).detach()
    longer, shorter = (left, right) if left.shape[-2] >= right.shape[-2] else (right, left)
    return ops.norm(longer @ torch.linalg.qr(shorter).R.mT)


def largest_move(before: Factors, after: Factors) -> Tensor:
    """The root mean square change of the row or column of L that changed most."""

    def of_rows(old: Factors, new: Factors) -> Tensor:
        # In the new right factor's span, so that no large terms cancel after squaring.
        basis = ops.orthonormalize(new.right)
        change = new.left @ (new.right.mT @ basis) - old.left @ (old.right.mT @ basis)
        return ops.norm(change, -1).amax(-2, keepdim=True) / basis.shape[-2] ** 0.5

    return of_rows(before, after).maximum(of_rows(before.transposed(), after.transposed()))


def worst_deviation(misfit: Tensor) -> Tensor:
    """The robust deviation of the row or column that is fitted worst."""
    rows, columns = line_deviations(misfit)
    return rows.amax(MATRIX, keepdim=True).maximum(columns.amax(MATRIX, keepdim=True))


def tangent_step(
    factors: Factors, along_right: Tensor, along_left: Tensor, active: Tensor
) -> tuple[Factors, Tensor]:
    """Add a matrix's projection on the tangent space at L = (U diag(s)) V^T, and restore the rank.

    The matrix X enters as X V and X^T U. Returns the same form, and the largest value cut off.
    """
    (left, right), rank = factors, active.shape[-1]
    outside = along_left - right @ (right.mT @ along_left)
    basis = ops.orthonormalize(outside)
    core = torch.cat([left + along_right, unit_columns(left) @ (outside.mT @ basis)], -1)
    left, values, rotation = ops.truncated_svd(core)
    values = values[..., None, :]
    dropped = (values * (1 - F.pad(active, (0, values.shape[-1] - rank)))).amax(-1, keepdim=True)
    right = torch.cat([right, basis], -1) @ rotation[..., :rank]
    return Factors((left * values)[..., :rank] * active, right * active), dropped


class Factored(Solver):
    """A solver whose state has `factors`. `problem.setup` is 1 for the columns of them in use.

    Without `rank`, it is estimated; compile, export and vmap then pay for the largest possible.
    """

    takes_mask = True

    rank: int | None = None

    def prepare(self, problem: Problem) -> Tensor:
        return active_columns(problem, self.rank)

    def residual(self, problem: Problem, before: Any, after: Any) -> Tensor:
        return problem.relative(distance(before.factors, after.factors))

    def resume(self, problem: Problem, warm: WarmStart) -> Any:
        old = getattr(warm.variables, "factors", None)
        fits = old is not None and (len(old.left), old.left.shape[-2], old.right.shape[-2])
        if fits == problem.matrix.shape and old.left.shape[-1] != problem.setup.shape[-1]:
            return self.start(problem)  # the rank has changed, so the old factors do not apply
        return super().resume(problem, warm)


class Annealed(NamedTuple):
    factors: Factors
    margin: Tensor
    threshold: Tensor


class Thresholded(Factored):
    """Alternates a threshold on A - L with `refit`, from a spectral start.

    The threshold is a multiple of the noise level, but no less than a margin for L's own error.
    The margin falls by `decay` per iteration, or more slowly while a row or column still moves.
    The residual is the relative change of L, discounted where the noise dwarfs it.
    """

    learnable: ClassVar[tuple[str, ...]] = ("threshold", "step")
    continuation = ("margin",)
    deviations: ClassVar[float] = 1.345  # Huber's choice, 95% efficient under Gaussian noise
    caution: ClassVar[float] = 4.0  # the margin over the largest move

    threshold: float | None = None
    decay: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("threshold")
        if not 0 <= self.decay < 1:
            raise ValueError(f"decay must be at least 0 and below 1, not {self.decay}")

    def refit(self, problem: Problem, factors: Factors, correction: Tensor) -> Factors:
        """Factors that fit L + `correction`."""
        raise NotImplementedError

    def inliers(self, misfit: Tensor, threshold: Tensor) -> Tensor:
        """A - L - S; by default S is soft-thresholded."""
        return misfit.clamp(-threshold, threshold)

    def final_threshold(self, problem: Problem, misfit: Tensor) -> Tensor:
        """The threshold once L has settled."""
        if self.threshold is not None:
            return self.threshold / problem.scale
        return self.deviations * robust_deviation(misfit, problem.mask)

    def first_factors(self, problem: Problem) -> Factors:
        return spectral_start(problem, problem.setup)

    def start(self, problem: Problem) -> Annealed:
        factors = self.first_factors(problem)
        margin = 2 * worst_deviation(factors.misfit(problem))
        return Annealed(factors, margin, margin)

    def step(self, problem: Problem, state: Annealed, layer: Layer) -> Annealed:
        misfit = state.factors.misfit(problem)
        threshold = self.final_threshold(problem, misfit).maximum(state.margin)
        threshold = threshold * layer.gain("threshold")
        correction = self.inliers(misfit, threshold)
        if layer.gains or problem.mask is not None:
            correction = correction * (layer.gain("step") * completion_step(problem))
        factors = self.refit(problem, state.factors, correction)
        reach = problem.share_observed() * completion_step(problem)
        margin = self.caution * largest_move(state.factors, factors) / reach
        return Annealed(factors, margin.clamp(self.decay * state.margin, state.margin), threshold)

    def residual(self, problem: Problem, before: Annealed, after: Annealed) -> Tensor:
        change, settled = super().residual(problem, before, after), before.margin < after.threshold
        # L can stand still while the margin has yet to reach the small outliers.
        falling = change.maximum(0.1 * (before.margin - after.margin))
        return torch.where(settled, change / (1 + _NOISE_ALLOWANCE * after.threshold), falling)

    def parts(self, problem: Problem, state: Annealed) -> tuple[Tensor, Tensor]:
        low_rank = state.factors.product()
        misfit = problem.observed(problem.matrix - low_rank)
        return low_rank, misfit - self.inliers(misfit, state.threshold)


class Trimmed(Thresholded):
    """A `Thresholded` solver whose S takes the largest entries of A - L whole."""

    deviations = 3.0
    caution = 6.0

    outliers: float | None = None
    decay: float = 0.6

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.outliers is not None and not 0 < self.outliers < 1:
            raise ValueError(f"outliers is a share between 0 and 1, not {self.outliers}")

    def sizes(self, misfit: Tensor) -> Tensor:
        """What is ranked and thresholded."""
        return misfit.abs()

    def inliers(self, misfit: Tensor, threshold: Tensor) -> Tensor:
        return misfit - ops.hard_threshold(misfit, threshold, softness=0.1)

    def cut(self, misfit: Tensor) -> Tensor:
        """The size that the share `outliers` exceed."""
        sizes = self.sizes(misfit)
        total = sizes.shape[-2] * sizes.shape[-1]
        return ops.order_statistic(sizes, total - int(total * (self.outliers or 0)) - 1)

    def final_threshold(self, problem: Problem, misfit: Tensor) -> Tensor:
        if self.outliers is None:
            return super().final_threshold(problem, misfit)
        return self.cut(misfit).clamp_min((self.threshold or 0) / problem.scale)

    def parts(self, problem: Problem, state: Annealed) -> tuple[Tensor, Tensor]:
        if self.outliers is not None:  # L has moved since the last cut
            cut = self.cut(state.factors.misfit(problem))
            state = state._replace(threshold=state.threshold.maximum(cut))
        return super().parts(problem, state)
