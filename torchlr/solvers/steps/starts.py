"""Differentiable low-rank fits that outliers barely move, for solvers to start from."""

import torch
from torch import Tensor
from torch.nn import functional as F

from torchlr import ops
from torchlr.core import Problem
from torchlr.solvers.steps.deviations import clip_misfit, fade_misfit, winsorize
from torchlr.solvers.steps.factors import Factors, corrected, unit_columns
from torchlr.solvers.steps.rank import CLEAR_GAP, active_columns, estimate_rank, one_more
from torchlr.solvers.steps.refits import completion_step, least_squares_sweep, partial_svd
from torchlr.solvers.steps.sampling import sample_problem

_STRONG = 0.3  # of the largest singular value
_SPREAD_SAMPLE = 4096  # rows
_LEAST_SPREAD = 0.6  # mean size over root mean square; 0.8 for a Gaussian vector


def spectral_start(problem: Problem, active: Tensor, gain: Tensor | float = 1.0) -> Factors:
    """`partial_svd` of the winsorized matrix; `gain` multiplies the level that it is clipped at.

    Components that do not stand clear of the rest may be outliers. They are sought again, up to
    three times, in the clipped misfit of the clear ones, while that uncovers more.
    """
    wider, width = one_more(problem, active), active.shape[-1]
    matrix = winsorize(problem.matrix, 2.0 * gain)
    left, right = partial_svd(matrix, wider, problem.seed)
    factors = Factors(left / problem.share_observed(), right)
    found = torch.zeros_like(active[..., :1])
    for _ in range(3):
        values = F.pad(ops.norm(factors.left.detach(), -2), (0, 1))
        clear = values[..., :width] >= CLEAR_GAP * values.gather(-1, active.sum(-1, True).long())
        before, found = found, (clear * active).sum(-1, keepdim=True)
        doubt = (found > before) & (found < active.sum(-1, keepdim=True))
        if ops.ruled_out(doubt):
            break
        known = Factors(factors.left[..., :width] * clear * active, factors.right[..., :width])
        rest = clip_misfit(known.misfit(problem)) * completion_step(problem)
        again = partial_svd(known.product() + rest, wider, problem.seed)
        factors = Factors(*(torch.where(doubt, *pair) for pair in zip(again, factors, strict=True)))
    return Factors(*(x[..., :width] * active for x in factors))


def _pull(problem: Problem, factors: Factors) -> Tensor:
    """A correction to L that lowers the Welsch loss."""
    return fade_misfit(factors.misfit(problem)).mul_(
        (1.2 * completion_step(problem)).clamp_max(1.8)
    )


def staged_start(problem: Problem, active: Tensor) -> Factors:
    """U diag(s) and V, with weak components sought in the misfit of the strong ones.

    It takes longer than `spectral_start`, and also finds components that outliers dwarf.
    """
    left, right = partial_svd(winsorize(problem.matrix, 2.0), active[..., :1], problem.seed)
    factors = Factors(left / problem.share_observed(), right)
    for _ in range(2):
        values = ops.norm(factors.left.detach(), -2)
        strong = factors._replace(left=factors.left * (values >= _STRONG * values[..., :1]))
        factors = partial_svd(corrected(strong, _pull(problem, strong)), active, problem.seed)
    return factors


def robust_fit(problem: Problem, rank: int | Tensor | None = None, rounds: int = 4) -> Factors:
    """A low-rank fit that outliers barely move: `staged_start`, then `rounds` Welsch sweeps."""
    factors = staged_start(problem, active_columns(problem, rank))
    for _ in range(rounds):
        factors = least_squares_sweep(factors, _pull(problem, factors))
    return factors


def background_rank(problem: Problem) -> Tensor:
    """The estimated rank, less the components that live on few entries: those are slow objects."""
    rank = estimate_rank(problem)
    if ops.ruled_out(rank > 1):
        return rank
    sample = sample_problem(problem._replace(matrix=problem.matrix.detach()), _SPREAD_SAMPLE, -2)
    left = staged_start(sample, active_columns(sample, rank)).left[..., 1:]
    spread = unit_columns(left).abs().sum(-2, keepdim=True) / sample.rows**0.5
    return 1 + (spread > _LEAST_SPREAD).long().cumprod(-1).sum(-1, keepdim=True)
