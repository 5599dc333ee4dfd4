"""The last passes, at full size and a strip at a time: fine detail, and the final background."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchlr.ops.flow import Size, extent, size_of
from torchlr.ops.warp import Warp
from torchlr.reflection.filters import blur, consensus, energy, resize
from torchlr.reflection.photometry import Tone
from torchlr.reflection.sampling import gather, round_trip, to_grid, within

STRIP_PIXELS = 2**18
EDGE_TRUST = 4.0
GLINT = 0.05  # a smaller correction of the background is more likely noise than reflection


class Source(NamedTuple):
    """The full-size views, and how to turn them into light at the reference's exposure.

    `gain`, `offset` and `aligned` start at the view `first`, the reference, and wrap around.
    """

    views: Tensor
    first: int
    tone: Tone
    gain: Tensor
    offset: Tensor
    aligned: Tensor

    def reference(self, rows: slice = slice(None)) -> Tensor:
        return self.tone.to_light(self.views[:, self.first, :, rows])


def add_detail(source: Source, reflection: Tensor, warps: list[Warp]) -> Tensor:
    """The full-size reflection: the reduced one, plus the finer edges on which the views agree."""
    size = size_of(source.views)
    zoom = size[0] / reflection.shape[-2]
    if size == size_of(reflection):
        return reflection.clamp_min(0)
    reflection = resize(reflection, size, "bicubic")
    behind = _Vote(source, reflection, warps[0], warps[1])
    (background,) = _in_strips(lambda rows: behind(rows)[:1], size, 0)
    mirrored = _Vote(source, background, warps[1], warps[0])

    def sharpen(rows: slice) -> tuple[Tensor]:
        voted, spread = mirrored(rows)
        detail = voted - reflection[..., rows, :]
        detail = detail - blur(detail, zoom)
        signal = energy(detail, 1.5)
        trust = signal / (signal + blur(spread, 1.5).square() / 2 + 1e-7)
        return (reflection[..., rows, :].addcmul(detail, trust).clamp_min(0),)

    return _in_strips(sharpen, size, math.ceil(2.5 * zoom) + 4)[0]


def final_layers(source: Source, reflection: Tensor, warps: list[Warp]) -> list[Tensor]:
    """The background, as the reference less the reflection, and the reflection.

    The reference keeps all its sharpness. The median of all views takes its place where they agree
    on something else, as behind a glint, and on the reflection's edges, which never cancel exactly.
    """
    size = size_of(reflection)
    vote, sigma = _Vote(source, reflection, warps[0], warps[1]), max(1.0, max(size) / 800)

    def compose(rows: slice) -> tuple[Tensor, Tensor]:
        (voted, spread), photo, mirrored = (
            vote(rows),
            source.reference(rows),
            reflection[..., rows, :],
        )
        own = photo - mirrored
        change = voted.minimum(photo) - own
        grey = mirrored.mean(1, keepdim=True)
        edges = energy(grey - blur(grey, 2 * sigma), 2 * sigma)
        dissent = blur(change.abs().mean(1, keepdim=True), sigma).square()
        doubt = (2 * blur(spread, sigma) + 0.01).square()
        background = own.addcmul(change, 1 - doubt / (doubt + dissent + EDGE_TRUST * edges))
        glints = (-change).clamp_min(0) * (dissent / (dissent + doubt + GLINT**2))
        return source.tone.to_values(background).clamp_min(0), mirrored + glints

    return _in_strips(compose, size, 2 * math.ceil(5 * sigma))


def _in_strips(work: Callable[[slice], Sequence[Tensor]], size: Size, margin: int) -> list[Tensor]:
    """Join the images that `work` makes of bands of rows, which overlap by `margin`."""
    step = max(STRIP_PIXELS // size[1], 4 * margin, 1)
    wholes: list[Tensor] = []
    for top in range(0, size[0], step):
        first = max(0, top - margin)
        strips = work(slice(first, min(size[0], top + step + margin)))
        wholes = wholes or [strip.new_empty(*strip.shape[:-2], *size) for strip in strips]
        for whole, strip in zip(wholes, strips, strict=True):
            whole[..., top : top + step, :] = strip[..., top - first : top - first + step, :]
    return wholes


class _Vote:
    """One layer as the median of the views less the other layer, and their spread about it."""

    def __init__(self, source: Source, other_layer: Tensor, own: Warp, other: Warp) -> None:
        self.source, self.other_layer = source, other_layer
        there, back = own[:, 1:].flow(), own[:, 1:].inverse().flow()
        to_view = to_grid(there)
        relative = there + gather(other[:, 1:].inverse().flow(), to_view)
        shown = round_trip(there, back, to_view) * within(to_view) * within(to_grid(relative))
        shown = (4 * shown).clamp_max(1) * source.aligned[:, 1:, None, None, None]
        scale = 2 / extent(size_of(there), there)
        self.fields = torch.cat([there * scale, relative * scale, shown], 2)

    def __call__(self, rows: slice) -> tuple[Tensor, Tensor]:
        source, (height, width) = self.source, size_of(self.other_layer)
        x = (torch.arange(width).to(self.fields) + 0.5) / width
        y = (torch.arange(rows.start, rows.stop).to(self.fields) + 0.5) / height
        identity = 2 * torch.stack(torch.meshgrid(x, y, indexing="xy")) - 1
        place = (y * self.fields.shape[-2] - 0.5).clamp(0, self.fields.shape[-2] - 1)
        above, below = (self.fields.index_select(-2, p.long()) for p in (place, place.ceil()))
        fields = resize(above.lerp(below, place.frac()[:, None]), (len(y), width))

        seen = _read_views(source, fields[:, :, :2] + identity)
        light = source.offset[:, 1:].addcmul(source.tone.to_light(seen), source.gain[:, 1:])
        cleaned = light - gather(self.other_layer[:, None], fields[:, :, 2:4] + identity)
        own = (source.reference(rows) - self.other_layer[..., rows, :])[:, None]
        votes = torch.cat([own, own.lerp(cleaned, fields[:, :, 4:])], 1)
        median = consensus(votes, own[:, 0])
        return median, consensus((votes - median[:, None]).abs().mean(2, keepdim=True), 1.0)


def _read_views(source: Source, grid: Tensor) -> Tensor:
    """The views after the reference and those before it, sampled where they lie."""
    groups = source.views[:, source.first + 1 :], source.views[:, : source.first]
    grids = grid.split([views.shape[1] for views in groups], 1)
    pairs = zip(groups, grids, strict=True)
    return torch.cat([gather(views, part, "bicubic") for views, part in pairs if views.numel()], 1)
