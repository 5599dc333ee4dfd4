"""Fixed samples of a large matrix, for statistics that need not see all of it."""

import math

import torch
from torch import Tensor

from torchlr import ops
from torchlr.core import Problem

_ENTRY_SAMPLE = 2**14


def sample_entries(x: Tensor) -> Tensor:
    """Some 16000 entries of `x`, or all, spread over its rows and columns: (batch, 1, count)."""
    rows, columns = map(int, x.shape[-2:])
    stride = max(rows * columns // _ENTRY_SAMPLE, 1)
    while math.gcd(stride, columns) > 1:
        stride += 1
    line = x if rows == 1 else x.reshape(*x.shape[:-2], 1, -1)
    return line if stride == 1 else line[..., ::stride]


def sample_lines(x: Tensor, count: int, dim: int, seed: int = 0) -> Tensor:
    """At most `count` rows (dim -2) or columns (dim -1): one from each of `count` equal bands."""
    size = x.shape[dim]
    if size <= count:
        return x
    edges = torch.arange(count + 1, device=x.device) * size // count
    within = ops.random.uniform((count,), x.new_zeros((), dtype=torch.float32), seed) * 0.999
    index = edges[:-1] + (within * edges.diff()).long()
    if dim == -1:  # where `index_select` is seven times as slow
        return x.gather(-1, index.expand(*x.shape[:-1], -1))
    return x.index_select(dim, index)


def sample_problem(problem: Problem, count: int, dim: int, seed: int = 0) -> Problem:
    """The problem on `sample_lines` of its matrix."""
    mask = None if problem.mask is None else sample_lines(problem.mask, count, dim, seed)
    return problem._replace(matrix=sample_lines(problem.matrix, count, dim, seed), mask=mask)


def upright(problem: Problem) -> Problem:
    """The problem, transposed if it is wide, so that both orientations agree."""
    if problem.rows >= problem.columns:
        return problem
    mask = None if problem.mask is None else problem.mask.mT
    return problem._replace(matrix=problem.matrix.mT, mask=mask)


def tall_sample(problem: Problem, rows: int, columns: int) -> Problem:
    """A sample of the `upright` problem."""
    return sample_problem(sample_problem(upright(problem), rows, -2), columns, -1)
