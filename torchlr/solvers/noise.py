"""How much dense noise a stable model tolerates, at the problem's unit scale."""

import torch
from torch import Tensor

from torchlr.core import Problem
from torchlr.ops.linalg import MATRIX
from torchlr.solvers import estimates

_ROUNDS = 16  # what the fit leaves of noiseless data bounds the solver's accuracy
_QUIETEST = 1e-5
_FEWEST_LEVELS = 256


def deviation(problem: Problem, given: float | None = None) -> Tensor:
    """The noise's standard deviation (batch, 1, 1): `given` in the input's units, or estimated."""
    if given is not None:
        return given / problem.scale
    if problem.rows < problem.columns:  # so that a matrix and its transpose agree
        mask = None if problem.mask is None else problem.mask.mT
        problem = problem._replace(matrix=problem.matrix.mT, mask=mask)
    return estimates.noise_level(problem, rounds=_ROUNDS).clamp_min(_QUIETEST)


def radius(problem: Problem, given: float | None = None) -> Tensor:
    """A Frobenius norm that Gaussian noise of that `deviation` rarely exceeds."""
    count = problem.rows * problem.columns * problem.share_observed()
    return deviation(problem, given) * (count + (8 * count).sqrt()).sqrt()


def rounding_error(problem: Problem) -> Tensor:
    """Half the least gap between the matrix's values, for data with 256 levels or more.

    That is half a grey level for 8-bit pictures at any scale, and near zero for continuous data.
    """
    values = estimates.sample_entries(problem.matrix).sort().values
    coarsest = (values[..., -1:] - values[..., :1]) / (_FEWEST_LEVELS - 1)
    gaps = values.diff(prepend=values[..., :1])
    return torch.where(gaps > 0, gaps, coarsest).amin(MATRIX, keepdim=True) / 2
