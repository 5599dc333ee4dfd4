"""L = U V^T as a pair of factors, and what can be computed without forming it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from torchlr import ops
from torchlr.core import Problem


class Factors(NamedTuple):
    """L = left @ right.mT, with left (batch, m, r) and right (batch, n, r)."""

    left: Tensor
    right: Tensor

    def product(self) -> Tensor:
        return self.left @ self.right.mT

    def transposed(self) -> "Factors":
        return Factors(self.right, self.left)

    def misfit(self, problem: Problem) -> Tensor:
        """A - L where observed, and zero elsewhere."""
        return problem.observed(torch.baddbmm(problem.matrix, self.left, self.right.mT, alpha=-1))


def unit_columns(x: Tensor) -> Tensor:
    """`x` with each non-zero column at length 1."""
    return ops.divide(x, ops.norm(x, -2))


def balanced(factors: Factors) -> Factors:
    """The same product, with each pair of columns equally long."""
    length = ops.sqrt(ops.norm(factors.left, -2) * ops.norm(factors.right, -2))
    return Factors(*(unit_columns(x) * length for x in factors))


def with_mean(mean: Tensor, factors: Factors) -> Factors:
    """The factors of `mean` + L: the mean is the first left column, and its partner all ones."""
    return Factors(torch.cat([mean, factors.left], -1), F.pad(factors.right, (1, 0), value=1.0))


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


def peak_ratio(factors: Factors) -> Tensor:
    """Half of mu r / sqrt(m n): a bound on L's entries over its norm, for orthogonal columns."""
    left, right = (ops.norm(unit_columns(x), -1).amax(-2, keepdim=True) for x in factors)
    return left * right / 2


def largest_entry(factors: Factors) -> Tensor:
    """Half of a bound on the entries of L = (U diag(s)) V^T."""
    return peak_ratio(factors) * ops.norm(factors.left[..., :1])
