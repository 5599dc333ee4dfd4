"""What the solvers of L = U V^T have in common.

Each iteration sets the outliers aside, which leaves a full-size correction to L, and then refits
the factors to L + correction. That sum is never formed unless a solver needs it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from torchlr import ops
from torchlr.core import Problem, Solver, WarmStart, trees
from torchlr.ops.linalg import MATRIX
from torchlr.solvers.estimates import (
    Factors,
    active_columns,
    line_deviations,
    unit_columns,
)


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


def _single_number(threshold: Tensor, misfit: Tensor) -> bool:
    """Whether kernels that take a Python number apply: they are several times as fast."""
    tracked = ops.differentiating(threshold) or ops.differentiating(misfit)
    return not tracked and misfit.is_cpu and threshold.numel() == 1


def clipped(misfit: Tensor, threshold: Tensor) -> Tensor:
    """What a soft threshold leaves."""
    if _single_number(threshold, misfit):
        return misfit.clamp(-float(threshold.detach()), float(threshold.detach()))
    return misfit.clamp(-threshold, threshold)


def within(misfit: Tensor, threshold: Tensor) -> Tensor:
    """What a hard threshold leaves, with a straight-through gradient for the threshold."""
    if _single_number(threshold, misfit):
        bound = float(threshold.detach().nextafter(threshold.detach() * 2 + 1))
        return torch.ops.aten.hardtanh_backward(misfit, misfit, -bound, bound)
    return misfit - ops.hard_threshold(misfit, threshold, softness=0.1)


def peak_ratio(factors: Factors) -> Tensor:
    """Half of mu r / sqrt(m n): a bound on L's entries over its norm, for orthogonal columns."""
    left, right = (ops.norm(unit_columns(x), -1).amax(-2, keepdim=True) for x in factors)
    return left * right / 2


def largest_entry(factors: Factors) -> Tensor:
    """Half of a bound on the entries of L = (U diag(s)) V^T."""
    return peak_ratio(factors) * ops.norm(factors.left[..., :1])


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


def check_share(outliers: float | None) -> None:
    if outliers is not None and not 0 < outliers < 1:
        raise ValueError(f"outliers is a share between 0 and 1, not {outliers}")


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
        """Old factors are kept where they fit about as well as a fresh start, or better."""
        fresh = self.start(problem)
        old: Any = getattr(warm.variables, "factors", None)
        fits = old is not None and (len(old.left), old.left.shape[-2], old.right.shape[-2])
        if fits == problem.matrix.shape and old.left.shape[-1] != problem.setup.shape[-1]:
            return fresh  # the rank has changed
        state = super().resume(problem, warm)
        kept, new = (s.factors.misfit(problem).abs().sum(MATRIX) for s in (state, fresh))
        worse = (kept > 1.2 * new)[:, None, None]
        pairs = zip(trees.tensors(fresh), trees.tensors(state), strict=True)
        return trees.with_tensors(state, [torch.where(worse, *pair) for pair in pairs])


class Shrinking(Factored):
    """A `Factored` solver with a threshold that falls by `decay` per iteration."""

    decay: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.decay < 1:
            raise ValueError(f"decay must be at least 0 and below 1, not {self.decay}")


class Alternating(Shrinking):
    """Alternating projections, whose state has a hard `threshold` and the `gap` that it leaves.

    They stop on `|A - L - S| / |A|`, so S ends up with any dense noise.
    """

    learnable = ("threshold", "step")
    continuation = ("pace", "threshold")
    symmetric = True

    def residual(self, problem: Problem, before: Any, after: Any) -> Tensor:
        return after.gap

    def parts(self, problem: Problem, state: Any) -> tuple[Tensor, Tensor]:
        low_rank = state.factors.product()
        misfit = problem.matrix - low_rank
        return low_rank, misfit - within(misfit, state.threshold)
