"""The rank under the outliers. It has no gradient.

Where ranks differ within a batch, factors share one width and the surplus columns are zero.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from torchlr import ops
from torchlr.core import Problem
from torchlr.ops.linalg import wide_gram
from torchlr.solvers.steps.deviations import clip_misfit, entry_deviations
from torchlr.solvers.steps.factors import unit_columns
from torchlr.solvers.steps.sampling import sample_lines

_RANK_SAMPLE = 512  # of the shorter side; twice as many of the longer
CLEAR_GAP = 1.4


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
    at_gap = (ranks * (gaps > CLEAR_GAP)).amax(-1, keepdim=True)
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
    matrix = ops.divide(matrix, entry_deviations(matrix))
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
            rest = clip_misfit(matrix - fit if mask is None else (matrix - fit) * mask)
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
