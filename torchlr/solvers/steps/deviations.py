"""The typical size of entries apart from outliers, and clipping at a multiple of it."""

from collections.abc import Callable

from torch import Tensor

from torchlr import ops
from torchlr.core import Problem
from torchlr.ops.linalg import MATRIX
from torchlr.solvers.steps.clipping import welsch
from torchlr.solvers.steps.sampling import sample_entries, sample_lines

_MEDIAN_TO_DEVIATION = 1.4826
_LINE_SAMPLE = 48
LEAST_DEVIATION = 1e-6  # about what float32 resolves at unit scale


def _median_beyond(size: Tensor, counted: Tensor, dim: int) -> Tensor:
    """The median of the entries that are `counted`; the others are zero, and so sort first."""
    skipped = size.shape[dim] - counted.sum(dim, keepdim=True).long()
    return ops.order_statistic(size, (size.shape[dim] - 1) // 2 + skipped // 2, dim)


def robust_deviation(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """The standard deviation of zero-mean `x` apart from outliers, by its median: (batch, 1, 1)."""
    size = sample_entries(x).abs()
    if mask is None:
        return _MEDIAN_TO_DEVIATION * ops.median(size, -1)
    counted = sample_entries(mask.detach()).sign()
    return _MEDIAN_TO_DEVIATION * _median_beyond(size * counted, counted, -1)


def misfit_level(problem: Problem, misfit: Tensor) -> Tensor:
    """The robust standard deviation of `misfit`, (batch, 1, 1), and never zero."""
    return robust_deviation(misfit, problem.mask) + LEAST_DEVIATION


def observed_count(problem: Problem) -> Tensor:
    """The number of observed entries, at least 1: (batch, 1, 1)."""
    return problem.rows * problem.columns * problem.share_observed()


def observed_mean(problem: Problem, x: Tensor) -> Tensor:
    """The mean over observed entries of `x`, which is zero at the others: (batch, 1, 1)."""
    mean = x.mean(MATRIX, keepdim=True)
    return mean if problem.mask is None else mean / problem.share_observed()


def line_deviations(x: Tensor) -> tuple[Tensor, Tensor]:
    """`robust_deviation` of the non-zero entries per row (batch, m, 1) and column (batch, 1, n)."""
    return row_deviations(x), _deviations_along(x, -2)


def row_deviations(x: Tensor) -> Tensor:
    return _deviations_along(x, -1)


def _deviations_along(x: Tensor, dim: int) -> Tensor:
    size = sample_lines(x, _LINE_SAMPLE, dim).abs()
    return _MEDIAN_TO_DEVIATION * _median_beyond(size, size.detach().sign(), dim)


def entry_deviations(x: Tensor) -> tuple[Tensor, Tensor]:
    """A factor per row and per column, whose product is an entry's robust deviation."""
    rows, columns = line_deviations(x)
    typical = (ops.median(rows) + ops.median(columns)) / 2
    # Where most lines are blank, so is the median.
    typical = typical.maximum((rows.mean(MATRIX, True) + columns.mean(MATRIX, True)) / 8)
    return ops.divide(rows, typical), columns


def worst_deviation(misfit: Tensor) -> Tensor:
    """The robust deviation of the row or column that is fitted worst."""
    rows, columns = line_deviations(misfit)
    return rows.amax(MATRIX, keepdim=True).maximum(columns.amax(MATRIX, keepdim=True))


def winsorize(x: Tensor, deviations: Tensor | float = 3.0) -> Tensor:
    """Clip each entry at so many robust deviations, judged by its own row and column."""
    rows, columns = entry_deviations(x)
    return ops.in_bands(lambda x, rows: ops.clip(x, rows * columns), x, rows * deviations)


def _tamed(tame: Callable, misfit: Tensor, deviations: float) -> Tensor:
    # The errors of a row's and a column's factors add up, where their sizes multiply.
    rows, columns = (deviations * x for x in line_deviations(misfit))
    return ops.in_bands(lambda x, rows: tame(x, rows.maximum(columns)), misfit, rows)


def clip_misfit(misfit: Tensor) -> Tensor:
    """The misfit within two robust deviations of each entry's row or column, whichever is more."""
    return _tamed(ops.clip, misfit, 2)


def fade_misfit(misfit: Tensor) -> Tensor:
    """The misfit with outliers near zero. Clipped ones of one sign would add up to a component."""
    return _tamed(welsch, misfit, 3)
