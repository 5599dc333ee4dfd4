"""Linear algebra whose values and gradients stay finite on zero and rank-deficient input."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight

from torchlr.ops import random
from torchlr.ops.modes import differentiating, eager

Dims = int | tuple[int, ...]
MATRIX = (-2, -1)
_TILE_ENTRIES = 2**20
_STRIPS = 16


def widen(small: Tensor) -> Tensor:
    """`small` in float64, on the CPU if its device has no float64. Undo with `unwiden`."""
    return (small.cpu() if small.device.type == "mps" else small).double()


def unwiden(wide: Tensor, like: Tensor) -> Tensor:
    """What `widen` made, back in `like`'s precision and on its device."""
    # In two steps, since the gradient of `.to(like)` would become float64 before it left MPS.
    return wide.to(like.dtype).to(like.device)


def identity(size: int, like: Tensor) -> Tensor:
    """The identity matrix on `like`'s device and in its precision."""
    return torch.eye(size, dtype=like.dtype, device=like.device)


def norm(x: Tensor, dim: Dims = MATRIX) -> Tensor:
    """The l2 norm over `dim`, which is kept; by default the Frobenius norm, as (..., 1, 1)."""
    if dim == MATRIX:
        # Row by row: one float32 accumulator over millions of entries loses three digits.
        x = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.linalg.vector_norm(x, dim=dim, keepdim=True)


def peak(x: Tensor) -> Tensor:
    """The largest magnitude in each matrix, as (..., 1, 1)."""
    return x.amax(MATRIX, keepdim=True).maximum(-x.amin(MATRIX, keepdim=True))


def inner(a: Tensor, b: Tensor) -> Tensor:
    """The Frobenius inner product, as (..., 1, 1)."""
    return (a * b).sum(MATRIX, keepdim=True)


def divide(numerator: Tensor | float, denominator: Tensor) -> Tensor:
    """The quotient by a non-negative denominator, and 0 where that vanishes."""
    usable = denominator > torch.finfo(denominator.dtype).tiny ** 0.5
    return numerator * (usable / torch.where(usable, denominator, 1))


def sqrt(x: Tensor) -> Tensor:
    """The square root of the positive part, with a zero gradient at 0."""
    positive = x > torch.finfo(x.dtype).tiny
    return torch.where(positive, x, 1).sqrt() * positive


def _suits_convolution(tall: Tensor, columns: int) -> bool:
    # oneDNN's 1x1 convolution uses the widest vector unit on every x86 processor, MKL's product
    # only on Intel's: on AMD's it is over twice as fast.
    return (
        eager()
        and tall.is_cpu
        and tall.dtype == torch.float32
        and tall.shape[:-2].numel() == 1
        and tall.is_contiguous()
        and min(columns, tall.shape[-1]) >= 4
        and tall.shape[-2] >= 512
        and tall.numel() * columns >= 2**24
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
    )


def product(tall: Tensor, small: Tensor) -> Tensor:
    """`tall @ small`, by the fastest kernel for a large left factor."""
    if small.shape[-1] < 8:
        return tall @ small.mT.contiguous().mT  # MKL is several times as fast on long columns
    if small.shape[:-2] != tall.shape[:-2] or not _suits_convolution(tall, small.shape[-1]):
        return tall @ small
    shape = (*tall.shape[:-1], small.shape[-1])
    if differentiating(tall) or differentiating(small) or math.prod(shape) < 2 * _TILE_ENTRIES:
        return _convolve(tall, small)
    # A convolution takes no `out=`, and a fresh large result costs more than its arithmetic.
    result = tall.new_empty(shape)
    places = row_tiles(result)
    for place, tile in zip(places, tall.split(places[0].shape[-2], -2), strict=True):
        place.copy_(_convolve(tile, small))
    return result


def _convolve(tall: Tensor, small: Tensor) -> Tensor:
    kernel = small.mT.reshape(small.shape[-1], -1, 1, 1)
    picture = tall.reshape(1, 1, *tall.shape[-2:]).permute(0, 3, 1, 2)
    # The stride is idle on a picture one row high, but selects oneDNN on one thread too.
    channels = F.conv2d(picture, kernel, stride=(2, 1))
    return channels.permute(0, 2, 3, 1).reshape(*tall.shape[:-1], -1)


def gram(tall: Tensor) -> Tensor:
    """`tall.mT @ tall`, by the fastest kernel."""
    size = tall.shape[-1]
    if size < 32 or differentiating(tall) or not _suits_convolution(tall, size):
        return tall.mT @ tall
    # The weight gradient of a convolution is a Gram matrix; it is fast on a batch of short rows.
    whole = tall.shape[-2] // _STRIPS * _STRIPS
    strips, rest = tall[..., :whole, :].reshape(_STRIPS, 1, -1, size), tall[..., whole:, :]
    channels = strips.permute(0, 3, 1, 2)
    kernel = conv2d_weight(channels, (size, size, 1, 1), channels)
    return kernel.reshape(size, size) + rest.mT @ rest


def row_tiles(tall: Tensor) -> tuple[Tensor, ...]:
    """`tall` in about equal bands that fit the CPU's cache."""
    count = tall.shape[-2] * tall.shape[-1] // _TILE_ENTRIES + 1 if eager() and tall.is_cpu else 1
    return tall.chunk(count, -2)


def wide_gram(tall: Tensor) -> Tensor:
    """`tall.mT @ tall` summed in float64, which keeps every singular value of float32 data."""
    tiles = map(widen, row_tiles(tall))
    total = gram(next(tiles))
    for tile in tiles:
        total = total + gram(tile)
    return total


def cholesky(symmetric: Tensor, precision: torch.dtype | None = None) -> Tensor:
    """The float64 Cholesky factor of a small positive semi-definite matrix.

    A ridge at the rounding level of `precision`, by default the matrix's own, keeps it invertible.
    """
    rounding = max(torch.finfo(precision or symmetric.dtype).eps, 1e-14)
    wide = widen(symmetric)
    diagonal = wide.diagonal(dim1=-2, dim2=-1)
    largest = diagonal.amax(-1, keepdim=True)
    ridge = rounding * wide.shape[-1] * diagonal + 1e-14 * largest + (largest == 0)
    return torch.linalg.cholesky_ex(wide + ridge.diag_embed()).L


def inverse(symmetric: Tensor) -> Tensor:
    """The inverse of a small positive semi-definite matrix, with the ridge of `cholesky`."""
    root = _triangular_inverse(cholesky(symmetric))
    return unwiden(root.mT @ root, symmetric)


def _triangular_inverse(lower: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(lower, identity(lower.shape[-1], lower), upper=False)


def _whitening(tall: Tensor) -> Tensor:
    """The triangular W for which `tall @ W` is orthonormal, damped where rounding decides."""
    square = wide_gram(tall)
    energy = square.diagonal(dim1=-2, dim2=-1)
    damping = (4 * torch.finfo(tall.dtype).eps) ** 2 * energy.amax(-1, keepdim=True)
    factor = cholesky(square + damping[..., None] * identity(square.shape[-1], square))
    return unwiden(_triangular_inverse(factor).mT, tall)


def orthonormalize(tall: Tensor) -> Tensor:
    """The Q of a thin QR decomposition (..., m, r). Dependent columns come back shorter than 1."""
    for _ in range(2):  # the second pass removes what squaring the condition number cost
        tall = product(tall, _whitening(tall))
    return tall


def pseudo_inverse(tall: Tensor) -> Tensor:
    """The (..., r, m) matrix that gives least-squares coefficients in a thin basis (..., m, r)."""
    whitening = _whitening(tall)
    return whitening @ (tall @ whitening).mT


def spectral_norm(matrix: Tensor, steps: int = 8) -> Tensor:
    """A lower estimate of the largest singular value, (..., 1, 1), by power iteration."""
    tall = matrix if matrix.shape[-2] >= matrix.shape[-1] else matrix.mT
    row = 1 + random.normal((1, tall.shape[-1]), tall, 0)
    for _ in range(steps):
        column = divide(row, norm(row)) @ tall.mT
        row = divide(column, norm(column)) @ tall
    return norm(row)
