"""Cheap spatial filters on images (h, w), and on stacks of them with one or two more axes.

They are written with slices, which on a CPU beat torch's pooling and resizing three to tenfold.
"""

from collections.abc import Callable
from functools import cache, reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from torchlr.ops.flow import Size


def whole_blocks(images: Tensor, factor: int) -> Tensor:
    """Images with their last row and column repeated until `factor` divides their size."""
    right, below = -images.shape[-1] % factor, -images.shape[-2] % factor
    return _extend(images, (0, right, 0, below)) if right or below else images


def shrink(images: Tensor, factor: int) -> Tensor:
    """Means of `factor` x `factor` blocks."""
    if factor == 1:
        return images
    return block_sums(images, factor).mul_(factor**-2)


def block_sums(images: Tensor, factor: int) -> Tensor:
    """Sums of `factor` x `factor` blocks, in the images' own type. `factor` is 2 or more."""
    images = whole_blocks(images, factor)
    for dim in (-2, -1):
        first, second, *others = images.unflatten(dim, (-1, factor)).unbind(dim)
        images = reduce(Tensor.add_, others, first + second)
    return images


def enlarge(images: Tensor, factor: int, size: Size) -> Tensor:
    """Interpolate what `shrink` made from images of `size` back to that size.

    An even factor is applied as doublings first, which shipped weights depend on.
    """
    if factor == 1:
        return images
    while factor > 2 and factor % 2 == 0:
        images = enlarge(images, 2, (2 * images.shape[-2], 2 * images.shape[-1]))
        factor //= 2
    wide = _widen(images, factor)[..., None, : size[1]]
    first = (factor + 1) % 2 / 2 / factor
    shares = torch.linspace(
        first, first + 1 - 1 / factor, factor, dtype=wide.dtype, device=wide.device
    )
    large = wide[..., :-1, :, :].addcmul(wide.diff(dim=-3), shares[:, None]).flatten(-3, -2)
    return large.narrow(-2, (factor + 1) // 2, size[0])


def _widen(images: Tensor, factor: int) -> Tensor:
    """Images interpolated along their rows, with the first and last row repeated."""
    if factor == 2:  # Complex numbers are torch's one quick way to interleave columns.
        padded = _extend(images, (1, 1, 1, 1))
        halves = (
            padded[..., 1:-1].lerp(side, 0.25) for side in (padded[..., :-2], padded[..., 2:])
        )
        return torch.view_as_real(torch.complex(*halves)).flatten(-2)
    padded = _extend(images, (0, 0, 1, 1))
    wide = F.interpolate(padded.reshape(1, -1, padded.shape[-1]), None, float(factor), "linear")
    return wide.view(*padded.shape[:-1], -1)


def blur(images: Tensor, radius: int) -> Tensor:
    """A binomial filter, close to a Gaussian of variance `radius` / 2."""
    images = _extend(images, (radius,) * 4)
    for dim in (-2, -1) * radius:
        length = images.shape[dim] - 2
        before, centre, after = (images.narrow(dim, start, length) for start in range(3))
        images = (before + after).add_(centre, alpha=2)
    return images.mul_(16.0**-radius)


def dilate(images: Tensor, radius: int = 1) -> Tensor:
    """The largest value within `radius` pixels along each axis."""
    return _extreme(images, radius, torch.maximum)


def erode(images: Tensor, radius: int = 1) -> Tensor:
    """The smallest value within `radius` pixels along each axis."""
    return _extreme(images, radius, torch.minimum)


def _extreme(images: Tensor, radius: int, pick: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    images = _extend(images, (radius,) * 4)
    for dim in (-2, -1):
        covered = 1
        while step := min(covered, 2 * radius + 1 - covered):
            length = images.shape[dim] - step
            images = pick(images.narrow(dim, 0, length), images.narrow(dim, step, length))
            covered += step
    return images


def median(stack: Tensor) -> Tensor:
    """The median along the first axis; the lower one of an even count."""
    return ranked(stack, (len(stack) - 1) // 2)


def ranked(stack: Tensor, rank: int) -> Tensor:
    """The value at place `rank` along the first axis, counted from the smallest.

    Batcher's sorting network works on whole images at once, and beats `torch.median` tenfold.
    """
    rows = list(stack)
    for low, high in _comparisons(len(rows), rank):
        rows[low], rows[high] = rows[low].minimum(rows[high]), rows[low].maximum(rows[high])
    return rows[rank]


@cache
def _comparisons(count: int, rank: int) -> list[tuple[int, int]]:
    """The steps of Batcher's odd-even merge sort on which place `rank` depends."""
    steps = []
    for run in (2**power for power in range((count - 1).bit_length())):
        for gap in (run >> power for power in range(run.bit_length())):
            for start in range(gap % run, count - gap, 2 * gap):
                lows = range(start, min(start + gap, count - gap))
                steps += [(i, i + gap) for i in lows if i // (2 * run) == (i + gap) // (2 * run)]
    needed, kept = {rank}, []
    for step in reversed(steps):
        if needed.intersection(step):
            needed.update(step)
            kept.append(step)
    return kept[::-1]


def label_regions(mask: Tensor) -> Tensor:
    """Number the connected regions of a float mask (h, w): 0 outside, one integer in each."""
    labels = mask * torch.arange(1, mask.numel() + 1).to(mask).view_as(mask)
    while True:
        grown = F.pad((dilate(labels) * mask).flatten(), (1, 0))
        for _ in range(3):  # A label is a pixel's index: jump to that pixel's own label.
            grown = grown.index_select(0, grown.long())
        before, labels = labels, grown[1:].view_as(mask)
        if torch.equal(before, labels):
            return labels


def _extend(images: Tensor, margins: tuple[int, ...]) -> Tensor:
    if images.ndim == 2:
        return _extend(images[None], margins)[0]
    return F.pad(images, margins, mode="replicate")
