"""The typical size of entries apart from outliers, and clipping at a multiple of it."""

import torch
from torch import Tensor

from torchlr import ops
from torchlr.core import Problem
from torchlr.ops.linalg import MATRIX
from torchlr.solvers.steps.clipping import welsch
from torchlr.solvers.steps.sampling import sample_entries, sample_lines

_MEDIAN_TO_DEVIATION = 1.4826
_LINE_SAMPLE = 48
LEAST_DEVIATION = 1e-6  # about what float32 resolves at unit scale


def _median_size(x: Tensor, counted: Tensor | None, dim: int) -> Tensor:
    size = x.abs()
    if counted is not None:
        # The other entries go below and above everything in turn, which leaves the median in place.
        above = (~counted).cumsum(dim, dtype=torch.int32) & 1 == 0
        size = torch.where(counted, size, above * 1e30)
    return ops.median(size, dim)


def robust_deviation(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """The standard deviation of zero-mean `x` apart from outliers, by its median: (batch, 1, 1)."""
    counted = None if mask is None else sample_entries(mask) > 0
    return _MEDIAN_TO_DEVIATION * _median_size(sample_entries(x), counted, -1)


def misfit_level(problem: Problem, misfit: Tensor) -> Tensor:
    """The robust standard deviation of `misfit`, (batch, 1, 1), and never zero."""
    return robust_deviation(misfit, problem.mask) + LEAST_DEVIATION


def observed_mean(problem: Problem, x: Tensor) -> Tensor:
    """The mean over observed entries of `x`, which is zero at the others: (batch, 1, 1)."""
    return x.mean(MATRIX, keepdim=True) / problem.share_observed()


def line_deviations(x: Tensor) -> tuple[Tensor, Tensor]:
    """`robust_deviation` of the non-zero entries per row (batch, m, 1) and column (batch, 1, n)."""

    def along(dim: int) -> Tensor:
        sample = sample_lines(x, _LINE_SAMPLE, dim)
        counted = sample != 0
        everything = ops.eager() and x.is_cpu and bool(counted.all())
        return _MEDIAN_TO_DEVIATION * _median_size(sample, None if everything else counted, dim)

    return along(-1), along(-2)


def entry_deviations(x: Tensor) -> Tensor:
    rows, columns = line_deviations(x)
    typical = (ops.median(rows) + ops.median(columns)) / 2
    # Where most lines are blank, so is the median.
    typical = typical.maximum((rows.mean(MATRIX, True) + columns.mean(MATRIX, True)) / 8)
    return ops.divide(rows, typical) * columns


def misfit_deviations(misfit: Tensor) -> Tensor:
    """Per entry, the larger of its row's and its column's robust deviation."""
    return torch.maximum(*line_deviations(misfit))


def worst_deviation(misfit: Tensor) -> Tensor:
    """The robust deviation of the row or column that is fitted worst."""
    rows, columns = line_deviations(misfit)
    return rows.amax(MATRIX, keepdim=True).maximum(columns.amax(MATRIX, keepdim=True))


def winsorize(x: Tensor, deviations: Tensor | float = 3.0) -> Tensor:
    """Clip each entry at so many robust deviations, judged by its own row and column."""
    return ops.clip(x, entry_deviations(x) * deviations)


def clip_misfit(misfit: Tensor) -> Tensor:
    # The errors of a row's and a column's factors add up, where their sizes multiply.
    return ops.clip(misfit, 2 * misfit_deviations(misfit))


def fade_misfit(misfit: Tensor) -> Tensor:
    """The misfit with outliers near zero. Clipped ones of one sign would add up to a component."""
    return welsch(misfit, 3 * misfit_deviations(misfit))
