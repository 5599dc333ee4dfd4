"""What solvers read off the data for their defaults: the rank, the noise level and a start.

All but the rank are differentiable. Where ranks differ within a batch, factors share one width and
the surplus columns are zero.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from torchlr import ops
from torchlr.core import Problem
from torchlr.ops.linalg import MATRIX, wide_gram

_MEDIAN_TO_DEVIATION = 1.4826
_ENTRY_SAMPLE = 2**14
_LINE_SAMPLE = 48
_RANK_SAMPLE = 512  # of the shorter side; twice as many of the longer
_GAP = 1.4
_SPARE = 4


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


def sample_entries(x: Tensor) -> Tensor:
    """Some 16000 entries of `x`, or all, spread over its rows and columns: (batch, 1, count)."""
    rows, columns = map(int, x.shape[-2:])
    stride = max(rows * columns // _ENTRY_SAMPLE, 1)
    while math.gcd(stride, columns) > 1:
        stride += 1
    return x.flatten(-2)[..., None, ::stride]


def sample_lines(x: Tensor, count: int, dim: int, seed: int = 0) -> Tensor:
    """At most `count` rows (dim -2) or columns (dim -1): one from each of `count` equal bands."""
    size = x.shape[dim]
    if size <= count:
        return x
    edges = torch.arange(count + 1, device=x.device) * size // count
    within = ops.random.uniform((count,), x.new_zeros((), dtype=torch.float32), seed) * 0.999
    return x.index_select(dim, edges[:-1] + (within * edges.diff()).long())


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


def line_deviations(x: Tensor) -> tuple[Tensor, Tensor]:
    """`robust_deviation` of the non-zero entries per row (batch, m, 1) and column (batch, 1, n)."""

    def along(dim: int) -> Tensor:
        sample = sample_lines(x, _LINE_SAMPLE, dim)
        counted = sample != 0
        everything = ops.eager() and x.is_cpu and bool(counted.all())
        return _MEDIAN_TO_DEVIATION * _median_size(sample, None if everything else counted, dim)

    return along(-1), along(-2)


def _entry_deviations(x: Tensor) -> Tensor:
    rows, columns = line_deviations(x)
    typical = (ops.median(rows) + ops.median(columns)) / 2
    # Where most lines are blank, so is the median.
    typical = typical.maximum((rows.mean(MATRIX, True) + columns.mean(MATRIX, True)) / 8)
    return ops.divide(rows, typical) * columns


def winsorize(x: Tensor, deviations: Tensor | float = 3.0) -> Tensor:
    """Clip each entry at so many robust deviations, judged by its own row and column."""
    bound = _entry_deviations(x) * deviations
    return x.clamp(-bound, bound)


def misfit_deviations(misfit: Tensor) -> Tensor:
    """Per entry, the larger of its row's and its column's robust deviation."""
    return torch.maximum(*line_deviations(misfit))


def _clip_misfit(misfit: Tensor) -> Tensor:
    # The errors of a row's and a column's factors add up, where their sizes multiply.
    bound = 2 * misfit_deviations(misfit)
    return misfit.clamp(-bound, bound)


def rank_at_gap(values: Tensor, shape: tuple[int, ...], admissible: Tensor | None = None) -> Tensor:
    """The rank (..., 1) that singular values (..., k) suggest: at most k / 2, and at least 1.

    It is the last clear gap above Gavish and Donoho's noise threshold, or else the count above it.
    `admissible` (..., k / 2) rules ranks out.
    """
    half, aspect = values.shape[-1] // 2, min(shape[-2:]) / max(shape[-2:])
    if half == 0:
        return torch.ones_like(values, dtype=torch.long)
    values = values.detach()
    values = values.maximum(1e-5 * values[..., :1])
    gaps = ops.divide(values[..., :half], values[..., 1 : half + 1])
    noise = (0.56 * aspect**3 - 0.95 * aspect**2 + 1.82 * aspect + 1.43) * values[..., half, None]
    ranks = torch.arange(1, half + 1, device=values.device) * (values[..., :half] > noise)
    ranks = ranks if admissible is None else ranks * admissible
    at_gap = (ranks * (gaps > _GAP)).amax(-1, keepdim=True)
    return torch.where(at_gap > 0, at_gap, ranks.amax(-1, keepdim=True)).clamp_min(1)


def _spread_out(left: Tensor, right: Tensor) -> Tensor:
    """Per rank, whether its components reach many entries, unlike those that fit a few outliers."""
    ranks = torch.arange(1, left.shape[-1] + 1, device=left.device)
    shared, kurtosis = [], []
    for vectors in (left, right):
        shares, size = unit_columns(vectors) ** 2, vectors.shape[-2]
        leverage = shares.cumsum(-1).amax(-2, keepdim=True)
        shared.append(leverage < (0.25 + (2 * ranks + 10) / size).clamp_max(0.9))
        kurtosis.append(size * (shares**2).sum(-2, keepdim=True))
    # Gaussian vectors give 9. Any component is wide enough that reaches 150 entries.
    limit = max(18, left.shape[-2] * right.shape[-2] / 150)
    return shared[0] & shared[1] & (kurtosis[0] * kurtosis[1] < limit)


def estimate_rank(problem: Problem) -> Tensor:
    """The rank under the outliers, (batch, 1, 1), from a sample of at most 1024 x 512 entries.

    Each round fits the rank found so far and clips what is left, which uncovers weaker components.
    """

    def sample(x: Tensor) -> Tensor:
        tall = x.detach() if problem.rows >= problem.columns else x.detach().mT
        return sample_lines(sample_lines(tall, 2 * _RANK_SAMPLE, -2), _RANK_SAMPLE, -1)

    matrix = sample(problem.matrix)
    matrix = ops.divide(matrix, _entry_deviations(matrix))
    mask = None if problem.mask is None else sample(problem.mask)
    stretch = 1 / problem.share_observed()
    cleaned, half = matrix.clamp(-4, 4) * stretch, matrix.shape[-1] // 2
    for remaining in reversed(range(4 if mask is None else 7)):
        energies, vectors = torch.linalg.eigh(wide_gram(cleaned))
        values = ops.sqrt(energies.flip(-1)).to(matrix)[..., None, :]
        right = vectors.flip(-1)[..., :half].to(matrix)
        left = cleaned @ right
        rank = rank_at_gap(values, matrix.shape, _spread_out(left, right))
        if remaining:
            fit = left @ (right * (torch.arange(half, device=rank.device) < rank)).mT
            rest = _clip_misfit(matrix - fit if mask is None else (matrix - fit) * mask)
            cleaned = fit + rest * stretch.clamp_max(1.8)
    return rank


def active_columns(problem: Problem, rank: int | Tensor | None = None) -> Tensor:
    """(batch, 1, width): 1 for each item's first `rank` columns, by default `estimate_rank`'s."""
    shorter = min(problem.rows, problem.columns)
    rank = estimate_rank(problem) if rank is None else rank
    if not isinstance(rank, Tensor):
        return problem.constant(1).expand(-1, -1, min(int(rank), shorter))
    widest = max(min(shorter, _RANK_SAMPLE) // 2, 1)
    width = min(int(rank.max()), widest) if ops.eager() else widest
    return (torch.arange(width, device=rank.device) < rank).to(problem.matrix)


def one_more(problem: Problem, active: Tensor) -> Tensor:
    """`active` with one more column in use, as far as the matrix has one."""
    return F.pad(active, (1, 0), value=1.0)[..., : min(problem.rows, problem.columns)]


def partial_svd(matrix: Tensor, active: Tensor, seed: int, near: Factors | None = None) -> Factors:
    """The leading components as U diag(s) and V, by subspace iteration with spare vectors.

    Three sweeps from a random start, or one from the factors of a matrix `near` this one.
    """
    if matrix.shape[-2] < matrix.shape[-1]:
        left, right = partial_svd(matrix.mT, active, seed, near and near.transposed())
        return Factors(right * ops.norm(left, -2), unit_columns(left))
    size, rank = matrix.shape[-1], active.shape[-1]
    width = min(rank + _SPARE, size)
    block = ops.random.normal((width, size), matrix, seed).mT
    if near is not None:
        known = F.pad(unit_columns(near.right), (0, width - near.right.shape[-1]))
        block = torch.where(ops.norm(known, -2) > 0.5, known, block)
    block = block * F.pad(active, (_SPARE, 0), value=1.0)[..., :width]
    for _ in range(3 if near is None else 1):
        image = ops.orthonormalize(ops.product(matrix, block))
        block = ops.orthonormalize((image.mT @ matrix).mT)
    left, values, rotation = ops.truncated_svd(ops.product(matrix, block), rank)
    return Factors(left * values[..., None, :] * active, block @ rotation * active)


def spectral_start(
    problem: Problem, active: Tensor, gain: Tensor | float = 1.0, retries: int = 3
) -> Factors:
    """`partial_svd` of the winsorized matrix; `gain` multiplies the level that it is clipped at.

    Components that do not stand clear of the rest may be outliers. They are sought again, up to
    `retries` times, in the clipped misfit of the clear ones, while that uncovers more.
    """
    wider, width = one_more(problem, active), active.shape[-1]
    matrix = winsorize(problem.matrix, 2.0 * gain)
    left, right = partial_svd(matrix, wider, problem.seed)
    factors = Factors(left / problem.share_observed(), right)
    found = torch.zeros_like(active[..., :1])
    for _ in range(retries):
        values = F.pad(ops.norm(factors.left.detach(), -2), (0, 1))
        clear = values[..., :width] >= _GAP * values.gather(-1, active.sum(-1, True).long())
        before, found = found, (clear * active).sum(-1, keepdim=True)
        doubt = (found > before) & (found < active.sum(-1, keepdim=True))
        if ops.eager() and matrix.is_cpu and not doubt.any():
            break
        known = Factors(factors.left[..., :width] * clear * active, factors.right[..., :width])
        rest = _clip_misfit(known.misfit(problem)) * completion_step(problem)
        again = partial_svd(known.product() + rest, wider, problem.seed)
        factors = Factors(*(torch.where(doubt, *pair) for pair in zip(again, factors, strict=True)))
    return Factors(*(x[..., :width] * active for x in factors))


def completion_step(problem: Problem) -> Tensor:
    """A step on observed entries that makes up for missing ones, as far as is always stable."""
    return 1 / problem.share_observed().clamp_min(0.55)


def least_squares_sweep(factors: Factors, correction: Tensor) -> Factors:
    """Fit the left factor, then the right, to L + `correction`. The left comes back orthonormal."""
    left, right = factors
    basis = ops.orthonormalize(left + correction @ ops.pseudo_inverse(right).mT)
    return Factors(basis, right @ (left.mT @ basis) + (basis.mT @ correction).mT)


def robust_fit(problem: Problem, rank: int | Tensor | None = None, rounds: int = 4) -> Factors:
    """A low-rank fit that outliers barely move: `spectral_start`, then `rounds` Huber sweeps."""
    factors = spectral_start(problem, active_columns(problem, rank))
    for _ in range(rounds):
        correction = _clip_misfit(factors.misfit(problem)) * completion_step(problem)
        factors = least_squares_sweep(factors, correction)
    return factors


def noise_level(problem: Problem, rank: int | None = None, rounds: int = 8) -> Tensor:
    """The standard deviation of the dense noise, (batch, 1, 1), at the problem's unit scale.

    It is that of what `robust_fit` leaves of a sample. Without noise, it shrinks with `rounds`.
    """

    def sample(x: Tensor) -> Tensor:
        return sample_lines(sample_lines(x, 2 * _RANK_SAMPLE, -2), 2 * _RANK_SAMPLE, -1)

    mask = None if problem.mask is None else sample(problem.mask)
    problem = problem._replace(matrix=sample(problem.matrix), mask=mask)
    return robust_deviation(robust_fit(problem, rank, rounds).misfit(problem), mask)
