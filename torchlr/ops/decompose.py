"""Singular values and right singular vectors of a tall matrix, fast and without gradients."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from torchlr.ops import random
from torchlr.ops.linalg import divide, gram, norm, orthonormalize, peak, product, wide_gram, widen
from torchlr.ops.modes import eager

Shrink = Callable[[Tensor], Tensor]

_LARGE = 2**18  # entries below which a warm start saves less than it costs
_SPARE = 8  # vectors beyond the last rank, which show whether the rank has grown


class Spectrum(NamedTuple):
    """What one spectral operation found, and a warm start for the next on a similar matrix.

    With k the shorter side, `values` (..., k) are the result's singular values, largest first.
    `vectors` (..., k, k) holds that side's singular vectors, detached; those not computed are zero.
    """

    values: Tensor
    vectors: Tensor

    @staticmethod
    def unknown(matrix: Tensor) -> "Spectrum":
        """The start for a first call on a matrix of this shape."""
        batch, size = matrix.shape[:-2], min(matrix.shape[-2:])
        return Spectrum(matrix.new_zeros(*batch, size), matrix.new_zeros(*batch, size, size))


def can_start_warm(tall: Tensor) -> bool:
    """Warm starts branch on values, which is free only on the CPU in eager mode."""
    return eager() and tall.is_cpu and tall.numel() >= _LARGE


def _from_gram(square: Tensor) -> tuple[Tensor, Tensor]:
    energies, vectors = torch.linalg.eigh(square)
    return energies.flip(-1).clamp_min(0).sqrt(), vectors.flip(-1)


def _above_rounding(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Values that can be divided by."""
    return values.maximum(0.1 * torch.finfo(dtype).eps * values[..., :1]).clamp_min(1e-38)


def complete(tall: Tensor, warm: Spectrum | None = None) -> tuple[Tensor, Tensor]:
    """All singular values (..., k) and vectors (..., k, k), in float64."""
    if tall.dtype == torch.float64:
        # A Gram matrix would halve the digits, and there is no wider type to sum it in.
        _, values, rows = torch.linalg.svd(torch.linalg.qr(tall, mode="r").R)
        vectors = rows.mT
    elif warm is not None and _can_rotate(tall, warm):
        # In a nearly singular basis, each entry of the Gram matrix rounds relative to its own
        # columns, so that float32 keeps the small singular values.
        basis = torch.linalg.qr(widen(warm.vectors)).Q
        size = widen(warm.values[..., :1, None]).clamp_min(1e-30)
        square = widen(gram(product(tall, (basis / size).to(tall)))) * size**2
        values, rotation = _from_gram(square)
        vectors = basis @ rotation
    else:
        values, vectors = _from_gram(wide_gram(tall))
    return _above_rounding(values, tall.dtype), vectors


def _is_thin(tall: Tensor) -> bool:
    """Whether the products cost more than the eigenvalues."""
    return tall.shape[-2] >= 16 * tall.shape[-1]


def _can_rotate(tall: Tensor, warm: Spectrum) -> bool:
    return (
        can_start_warm(tall)
        and _is_thin(tall)
        and bool((warm.vectors[..., -1].any(-1) & (warm.values[..., 0] > 0)).all())
    )


def leading(tall: Tensor, shrink: Shrink, warm: Spectrum) -> tuple[Tensor, Tensor] | None:
    """The singular values (..., w) and vectors (..., k, w) that survive `shrink`, and some spare.

    By subspace iteration from `warm`. None where that cannot be shown accurate, or would not pay.
    """
    size, rounding = tall.shape[-1], torch.finfo(tall.dtype).eps
    budget = size // 2 if _is_thin(tall) else 3 * size // 2  # vectors times sweeps
    rank = int(warm.values.count_nonzero(-1).max())
    width = rank + _SPARE + rank // 8
    if _is_thin(tall) and 5 * width > budget:
        return None
    block, last_excess, sweeps_due = warm.vectors[..., :width], torch.inf, 2
    while True:
        fresh = ~(block := F.pad(block, (0, width - block.shape[-1]))).any(-2, keepdim=True)
        if fresh.any():
            block = torch.where(fresh, random.normal((size, width), tall, width), block)
            last_excess, sweeps_due = torch.inf, 3
        if sweeps_due * width > budget or 4 * width > size:
            return None
        if sweeps_due > 1:  # no verdict is due yet, so a plain power step will do
            block = (product(tall, orthonormalize(block)).mT @ tall).mT
            block = divide(block, peak(block))
            block, budget, sweeps_due = (
                divide(block, norm(block, -2)),
                budget - width,
                sweeps_due - 1,
            )
            continue
        budget -= width
        values, vectors, block, error = _sweep(tall, block)
        kept = _survivors(shrink, values, size)
        largest_dropped = (values * ~kept).amax(-1, keepdim=True)
        allowed = rounding**0.5 * largest_dropped + 8 * rounding * values[..., :1]
        excess = float((error * kept / allowed).max())
        crowded = kept[..., -_SPARE // 2].any()
        # A value that is still rising could yet cross the threshold.
        undecided = (_survivors(shrink, values + 2 * error, size) != kept).any()
        if excess <= 1 and not (crowded or undecided):
            return values, vectors
        if crowded or 3 * excess > last_excess:
            width *= 2
        last_excess = excess if excess > 1 else torch.inf


def _sweep(tall: Tensor, block: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The Ritz values and vectors in `block`, the next block, and each value's error bound."""
    block = orthonormalize(block)
    image = product(tall, block)
    values, rotation = _from_gram(wide_gram(image))
    values, vectors = _above_rounding(values, tall.dtype), widen(block) @ rotation
    left = image @ (rotation / values[..., None, :]).to(tall)
    back = (left.mT @ tall).mT
    error = norm(widen(back) - vectors * values[..., None, :], -2)[..., 0, :]
    return values, vectors, divide(back, norm(back, -2)), error


def _survivors(shrink: Shrink, values: Tensor, size: int) -> Tensor:
    width = values.shape[-1]
    return shrink(F.pad(values, (0, size - width), value=1e-38))[..., :width] > 0
