"""Cheap spatial filters on stacks of images (..., h, w).

Slices and depthwise convolutions are used because torch's pooling is several times slower on CPUs.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from torchlr.ops.flow import Size


def shrink(images: Tensor, factor: int) -> Tensor:
    """Means of `factor` x `factor` blocks. Blocks that overhang the border repeat it."""
    if factor == 1:
        return images
    height, width = images.shape[-2:]
    if height % factor or width % factor:
        images = _extend(images, (0, -width % factor, 0, -height % factor))
    rows = images[..., ::factor, :] + images[..., 1::factor, :]
    for offset in range(2, factor):
        rows += images[..., offset::factor, :]
    blocks = rows[..., ::factor] + rows[..., 1::factor]
    for offset in range(2, factor):
        blocks += rows[..., offset::factor]
    return blocks.mul_(factor**-2)


def enlarge(images: Tensor, factor: int, size: Size) -> Tensor:
    """Interpolate what `shrink` made from images of `size` back to that size."""
    if factor == 1:
        return images
    large = F.interpolate(_as_channels(images), scale_factor=float(factor), mode="bilinear")
    return large[..., : size[0], : size[1]].reshape(*images.shape[:-2], *size)


def blur(images: Tensor, radius: int) -> Tensor:
    """A binomial filter, close to a Gaussian of variance `radius` / 2."""
    taps = images.new_ones(1)
    for _ in range(2 * radius):
        taps = (F.pad(taps, (0, 1)) + F.pad(taps, (1, 0))) / 2
    padded = _as_channels(_extend(images, (radius,) * 4))
    kernel = taps.outer(taps).expand(padded.shape[1], 1, -1, -1)
    return F.conv2d(padded, kernel, groups=padded.shape[1]).view(images.shape)


def dilate(images: Tensor, radius: int = 1) -> Tensor:
    """The largest value within `radius` pixels along each axis."""
    images = _extend(images, (radius,) * 4)
    for dim in (-2, -1):
        covered = 1
        while step := min(covered, 2 * radius + 1 - covered):
            length = images.shape[dim] - step
            images = images.narrow(dim, 0, length).maximum(images.narrow(dim, step, length))
            covered += step
    return images


def erode(images: Tensor, radius: int = 1) -> Tensor:
    """The smallest value within `radius` pixels along each axis."""
    return -dilate(-images, radius)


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


def _as_channels(images: Tensor) -> Tensor:
    return images.reshape(1, -1, *images.shape[-2:])


def _extend(images: Tensor, margins: tuple[int, ...]) -> Tensor:
    padded = F.pad(_as_channels(images), margins, mode="replicate")
    return padded.view(*images.shape[:-2], *padded.shape[-2:])
