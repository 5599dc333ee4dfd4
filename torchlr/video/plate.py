"""The clean plate: one picture of the empty scene, from frames in which it may never be empty."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchlr import ops
from torchlr.ops.flow import size_of
from torchlr.video.filters import blur, dilate, enlarge, label_regions, median, shrink

SMALLEST_GHOST = 12
"""In pixels at half size. A smaller region has too little outline to judge it by."""
GHOST_ODDS = 0.5
"""The log of how much stronger a region's outline must be than its rival's, to be replaced."""


class Candidate(NamedTuple):
    """A picture (c, h, w) of the scene, and at half size how much its sources were changing."""

    picture: Tensor
    unrest: Tensor


def exposures(images: Tensor, reference: Tensor | None, seen: Tensor | None) -> Tensor:
    """The gain (k, 1, 1, 1) of each image over `reference` (c, h, w), or over their median."""
    step = max(1, min(size_of(images)) // 24)

    def grid(x: Tensor) -> Tensor:
        return x[..., 0, ::step, ::step].flatten(-2).detach().clamp_min(0)

    samples = grid(images) + 0.02
    ratios = samples / (ops.median(samples, 0) if reference is None else grid(reference) + 0.02)
    if seen is None:
        return ops.median(ratios, -1).view(-1, 1, 1, 1)
    gains = ratios.masked_fill(grid(seen) == 0, torch.nan).nanmedian(1).values
    return gains.nan_to_num(1).view(-1, 1, 1, 1)


def clean_plate(images: Tensor, seen: Tensor | None, tolerance: Tensor, rivals: int) -> Candidate:
    """The scene behind images (k, c, h, w), in order of time and at one exposure.

    Each place is taken from the moments at which it was calmest, since even people who stand are
    never quite still. That cannot tell a parked car from the road, so the result is compared with
    `rivals` stretches of the clip, and a region whose outline betrays an object is replaced.

    Args:
        seen: (k, 1, h, w), 1 where each image shows the scene; None if they all show all of it.
        tolerance: The difference between two pictures that counts as an object.
    """
    with torch.no_grad():
        unrest = _unrest(shrink(images, 2), None if seen is None else shrink(seen, 2))
        pooling = 2 if min(size_of(images)) > 72 else 1
        around = blur(dilate(shrink(unrest, pooling), 2), 2) + tolerance / 15
        calm = (around.amin(0) / around).square().square()
        weights = enlarge(calm, 2 * pooling, size_of(images))
        weights = weights if seen is None else (weights + 1e-6) * seen + 1e-12
        weights = weights / weights.sum(0)
    plate = Candidate((weights * images).sum(0), (shrink(weights, 2) * unrest).sum(0))
    starts = torch.linspace(0, max(len(images) - 3, 0), rivals).round().long().unique()
    for stretch in (slice(start, start + 3) for start in starts.tolist()):
        shown = images[stretch]
        shown = shown if seen is None else plate.picture.lerp(shown, seen[stretch])
        rival = Candidate(median(shown), median(unrest[stretch]))
        wrong = _ghosts(plate, rival, tolerance)
        plate = Candidate(
            plate.picture.lerp(rival.picture, enlarge(wrong, 2, size_of(images))),
            plate.unrest.lerp(rival.unrest, wrong),
        )
    return plate


def _unrest(images: Tensor, seen: Tensor | None) -> Tensor:
    """How much each image differs from its neighbours in time, (k, 1, h, w)."""
    if len(images) == 1:
        return torch.zeros_like(images[:, :1])
    change = images.diff(dim=0).abs().sum(1, keepdim=True)
    # Against brightness, or else dark clothes would pass for calm.
    change = 0.6 * change / (images[1:, :1].minimum(images[:-1, :1]).relu() + 0.2)
    if seen is not None:
        change = change.lerp(change.mean() * 3, 1 - seen[1:] * seen[:-1])
    return torch.cat([change[:1], (change[1:] + change[:-1]) / 2, change[-1:]])


def _slopes(images: Tensor) -> Tensor:
    return torch.stack(torch.gradient(images, dim=(-2, -1))).abs()


@torch.no_grad()
def _ghosts(plate: Candidate, rival: Candidate, tolerance: Tensor) -> Tensor:
    """Where `plate` holds an object that `rival` lacks, as a float mask at half size.

    Where the two differ, the outline of the difference is an edge in the picture that has the
    object, while the other continues smoothly across it.
    """
    ours, theirs = shrink(plate.picture, 2), shrink(rival.picture, 2)
    differs = ((ours - theirs).abs().sum(0) - tolerance).sign().relu()
    differs = differs * (blur(differs, 1) > 0.5)
    if differs.sum() < SMALLEST_GHOST or min(differs.shape) < 2:
        return torch.zeros_like(differs)
    outline = _slopes(differs)
    seams = [(outline * _slopes(picture).sum(1)).sum(0) for picture in (ours, theirs)]
    unrest = ((plate.unrest + tolerance / 20) / (rival.unrest + tolerance / 20)).log()[0]
    regions = dilate(label_regions(differs)).long().flatten()
    measures = torch.stack([*seams, differs * unrest, differs]).flatten(1)
    totals = measures.new_zeros(4, len(regions) + 1).index_add(1, regions, measures)
    our_seam, their_seam, unrest, area = totals
    odds = ((our_seam + tolerance) / (their_seam + tolerance)).log() + unrest / (2 * area + 1)
    return ((odds > GHOST_ODDS) & (area >= SMALLEST_GHOST)).to(ours)[regions].view_as(differs)
