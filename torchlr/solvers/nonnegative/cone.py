"""What the non-negative factorisations share."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from torchlr import ops
from torchlr.core import Problem
from torchlr.solvers.estimates import Factors
from torchlr.solvers.reweighted import Refiner, Start

Prox = Callable[[Tensor, Tensor], Tensor]


def coordinate_sweep(
    rows: Tensor, target: Tensor, normal: Tensor, prox: Prox | None = None
) -> Tensor:
    """One pass over the columns of `rows` (batch, m, r) on `u^T N u / 2 - t^T u`, with u >= 0.

    `target` holds each row's t, and `normal` (batch, m or 1, r, r) its N. `prox(column, step)`
    replaces the projection. Columns without curvature stay as they are.
    """
    steps = ops.divide(1, normal.diagonal(dim1=-2, dim2=-1))
    columns = list(rows.unbind(-1))
    slope = (normal * rows[..., None, :]).sum(-1) - target
    for k, old in enumerate(columns):
        free = old - slope[..., k] * steps[..., k]
        columns[k] = free.relu() if prox is None else prox(free, steps[..., k])
        slope = slope.addcmul(normal[..., k], (columns[k] - old)[..., None])
    return torch.stack(columns, -1)


def nonnegative_factors(factors: Factors) -> Factors:
    """Non-negative factors of about the same product, without forming it.

    The start is the larger signed half of each singular pair (Boutsidis and Gallopoulos, 2008).
    """
    basis = ops.orthonormalize(factors.left)
    right, values, rotation = ops.truncated_svd(factors.right @ (factors.left.mT @ basis))
    roots = ops.sqrt(values)[:, None]
    whole = Factors(basis @ rotation * roots, right * roots)
    positive, negative = (
        ops.norm((sign * whole.left).relu(), -2) * ops.norm((sign * whole.right).relu(), -2)
        for sign in (1, -1)
    )
    left, right = (torch.where(positive >= negative, x, -x).relu() for x in whole)
    # Alternating least squares. Reflecting negative entries halfway enters the cone much sooner.
    for slope in [-0.5] * 20 + [0.0] * 2:
        left = F.leaky_relu(whole.left @ (ops.pseudo_inverse(right) @ whole.right).mT, slope)
        right = F.leaky_relu(whole.right @ (ops.pseudo_inverse(left) @ whole.left).mT, slope)
    return Factors(left, right)


class NonNegative(Refiner):
    """A factorisation that refuses negative input."""

    def prepare(self, problem: Problem) -> Start:
        if ops.eager() and problem.matrix.amin() < 0:
            lowest = float((problem.matrix * problem.scale).detach().amin())
            raise ValueError(
                f"{type(self).__name__} needs a non-negative matrix, and this one goes down to"
                f" {lowest:.3g}; clamp it at zero, or use a solver of another family"
            )
        return super().prepare(problem)
