"""Matrices with a known decomposition."""

from typing import NamedTuple

import torch
from torch import Tensor


class Planted(NamedTuple):
    """A matrix and its true parts, each (..., m, n)."""

    matrix: Tensor
    low_rank: Tensor
    sparse: Tensor


def planted_matrix(
    *shape: int,
    rank: int = 2,
    outliers: float = 0.05,
    magnitude: float = 5.0,
    noise: float = 0.0,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
) -> Planted:
    """A Gaussian low-rank matrix with entries of unit variance, plus outliers and noise.

    Args:
        shape: (..., m, n).
        rank: The rank of the clean part.
        outliers: The share of entries that get a gross error.
        magnitude: Errors are uniform within this multiple of the mean size of a clean entry.
        noise: The standard deviation of Gaussian noise on every entry.
        seed: Equal seeds give equal matrices.
        dtype: The precision.

    >>> int(torch.linalg.matrix_rank(planted_matrix(30, 20, rank=3).low_rank))
    3
    """
    *batch, rows, columns = shape
    generator = torch.Generator().manual_seed(seed)

    def gaussian(*size: int) -> Tensor:
        return torch.randn(size, generator=generator).to(dtype)

    low_rank = gaussian(*batch, rows, rank) @ gaussian(*batch, rank, columns) / rank**0.5
    place, value = torch.rand(2, *shape, generator=generator).to(dtype)
    bound = magnitude * low_rank.abs().mean((-2, -1), keepdim=True)
    sparse = (place < outliers) * (2 * value - 1) * bound
    matrix = low_rank + sparse
    return Planted(matrix + noise * gaussian(*shape) if noise else matrix, low_rank, sparse)
