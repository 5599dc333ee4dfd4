"""Correlation searches: of whole views, of patches, and of all pairs of views at once."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fft import irfft2, rfft2
from torch.nn.functional import max_pool2d, pad

from torchlr.ops.flow import Size, extent, pixel_grid, size_of
from torchlr.reflection.filters import NOISE, energy
from torchlr.reflection.sampling import gather, to_grid

ANGLES = [math.radians(3.5 * step) for step in range(-4, 5)]
ZOOMS = [0.89, 1.0, 1.12]
SEEDS = 12


class Tracks(NamedTuple):
    """Patch centres `(m, 2)` in view 0, their flows `(n, m, 2)` and correlations `(n, m)`."""

    points: Tensor
    flows: Tensor
    scores: Tensor


def equalize(band: Tensor, floor: Tensor | float = 0.0) -> Tensor:
    """Unit local contrast, so that faint texture counts too. Energy below `floor` stays small."""
    return band * (energy(band) + floor + NOISE**2).rsqrt()


def align(features: Tensor, flow: Tensor) -> Tensor:
    """Features in the frame of view 0, and zero where a view shows nothing."""
    return gather(features, to_grid(flow), padding="zeros")


def read_at(field: Tensor, points: Tensor) -> Tensor:
    """A field `(n, c, h, w)` at points `(m, 2)` or `(n, m, 2)`, as `(n, m, c)`."""
    grid = (points.expand(len(field), -1, -1).mT[..., None] + 0.5) / extent(size_of(field), field)
    return gather(field, 2 * grid - 1)[..., 0].mT


def search_similarity(features: Tensor) -> Tensor:
    """The flow of the rotation, zoom and shift that best takes view 0 to each view."""
    size = size_of(features)
    grey, padded = features.mean(1, keepdim=True), _padded(size, max(size) // 3)
    angle, zoom = torch.cartesian_prod(grey.new_tensor(ANGLES), grey.new_tensor(ZOOMS)).T
    cos, sin = zoom * angle.cos(), zoom * angle.sin()
    matrices = torch.stack([cos, -sin, sin, cos], 1).view(-1, 2, 2)
    centred = pixel_grid(size, grey) - (extent(size, grey) - 1) / 2

    def flow_of(linear: Tensor) -> Tensor:
        return torch.einsum("kab,bhw->kahw", linear, centred) - centred

    templates = align(grey[0], flow_of(matrices.inverse()))[:, 0] / zoom[:, None, None]
    spectra = rfft2(templates, padded).conj()
    best = torch.stack([irfft2(rfft2(v, padded) * spectra, padded).argmax() for v in grey[1:]])
    shifts = _signed(best % math.prod(padded), padded)
    flow = flow_of(matrices[best // math.prod(padded)]) + shifts[..., None, None]
    return torch.cat([torch.zeros_like(flow[:1]), flow])


def track(features: Tensor, flow: Tensor, window: int, radius: int, pooled: bool = False) -> Tracks:
    """Follow a lattice of patches through the views, within `radius` pixels of `flow`.

    Each view is matched with view 0, or if `pooled` with all the others, which is less noisy and
    needs a `flow` that is nearly right.
    """
    aligned = align(features, flow)
    template = (aligned.sum(0) + aligned[0] - aligned) / len(flow) if pooled else aligned[:1]
    stride, span = window * 2 // 3, window + 2 * radius
    top, left = ((side - window) % stride // 2 for side in size_of(flow))

    def patches(images: Tensor, side: int) -> Tensor:
        return (
            images[..., top:, left:].unfold(2, side, stride).unfold(3, side, stride).flatten(2, 3)
        )

    wanted = rfft2(patches(template, window), (span, span)).conj().expand(len(flow), -1, -1, -1, -1)
    found = patches(pad(aligned, (radius,) * 4), span)
    products = torch.stack([(rfft2(f) * w).sum(0) for f, w in zip(found, wanted, strict=True)])
    correlation = irfft2(products, (span, span))[..., : 2 * radius + 1, : 2 * radius + 1]
    offsets, heights = _peak(correlation / (window**2 * features.shape[1]))
    offsets = offsets - offsets[0]
    points = patches(pixel_grid(size_of(flow), flow)[None], window)[0].mean((-1, -2)).T
    return Tracks(points, offsets + read_at(flow, points + offsets), heights.clamp_min(0))


def search_shifts(features: Tensor, line: Tensor) -> list[Tensor]:
    """Guesses `(n, 2)` of how a faint layer shifts, from the correlations of all pairs.

    One is free, and one is a multiple of `line`, as in a rigid scene.
    """
    count, reach = len(features), max(size_of(features)) // 3
    padded = _padded(size_of(features), reach)
    spectra = rfft2(features, padded)
    pairs = torch.stack([irfft2((own.conj() * spectra).sum(1), padded) for own in spectra])
    views = torch.arange(count, device=features.device)
    if count > 2:  # what moves with the first layer adds a copy of the autocorrelation to each pair
        own = pairs[views, views].mean(0)
        pairs -= pairs[..., :1, :1] / own[0, 0].clamp_min(1e-9) * own
    pairs[views, views] = 0
    # Two views leave opposite remainders, which hide small shifts and the sign of any shift.
    radius = 4 if count == 2 else 1
    for y in range(-radius, radius + 1):
        for x in range(-radius, radius + 1):
            pairs[..., y, x].clamp_(max=0)

    def best_of(shifts: Tensor) -> Tensor:
        x, y = (shifts[:, None] - shifts[:, :, None]).unbind(-1)
        totals = pairs[views[:, None], views, y % padded[0], x % padded[1]].sum((1, 2))
        return shifts[totals.argmax()]

    def complete(placed: dict[int, list[int]]) -> list[list[int]]:
        """Place the other views one by one, then revisit each."""
        for view in [*(v for v in range(count) if v not in placed), *range(1, count)]:
            votes = torch.zeros_like(pairs[0, 0])
            for other, shift in placed.items():
                votes += pairs[other, view].roll(shift, (1, 0))
            placed[view] = _signed(votes.flatten().max(0).indices, padded).tolist()
        return [placed[view] for view in range(count)]

    multiples = torch.arange(-reach, reach, 0.5, device=line.device)
    rigid = best_of((multiples[:, None, None] * line).round().long())
    summits = max_pool2d(pad(pairs[0][None], (1, 1, 1, 1), mode="circular"), 3, 1)[0]
    peaks = (pairs[0] * (pairs[0] >= summits)).flatten(1).topk(max(1, SEEDS // (count - 1))).indices
    seeds = [
        {0: [0, 0], view: shift}
        for view in range(1, count)
        for shift in _signed(peaks[view], padded).tolist()
    ]
    guesses = [complete(seed) for seed in [*seeds, dict(enumerate(rigid.tolist()))]]
    free = best_of(rigid.new_tensor(guesses))
    return [x.to(line) for x in ([free, -free, rigid, -rigid] if count == 2 else [free, rigid])]


def _padded(size: Size, reach: int) -> Size:
    return (size[0] + reach + 15) // 16 * 16, (size[1] + reach + 15) // 16 * 16


def _signed(index: Tensor, size: Size) -> Tensor:
    """Flat indices into a circular correlation, as shifts (x, y) around zero."""
    period = index.new_tensor(size[::-1])
    position = torch.stack([index % size[1], index // size[1]], -1)
    return (position + period // 2) % period - period // 2


def vertex(before: Tensor, best: Tensor, after: Tensor) -> Tensor:
    """How far the top of the parabola through three scores lies from the middle one."""
    return (0.5 * (after - before) / (2 * best - before - after).clamp_min(1e-6)).clamp(-0.5, 0.5)


def _peak(scores: Tensor) -> tuple[Tensor, Tensor]:
    """The highest point of each square `(..., k, k)`: its offset from the centre, and height."""
    side = scores.shape[-1]
    height, index = scores[..., 1:-1, 1:-1].flatten(-2).max(-1)
    x, y = index % (side - 2) + 1, index // (side - 2) + 1
    steps = index.new_tensor([-1, 1, -side, side])
    left, right, up, down = (
        scores.flatten(-2).gather(-1, (y * side + x)[..., None] + steps).unbind(-1)
    )
    place = torch.stack([x + vertex(left, height, right), y + vertex(up, height, down)], -1)
    return place - side // 2, height
